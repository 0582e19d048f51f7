"""A model's chat template, in Jinja's sandbox, with what transformers gives a template."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from glinfer.errors import InputError, ModelError
from glinfer_text._files import ModelFiles


class ChatTemplate:
    def __init__(self, files: ModelFiles, special_tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _Generation]
        )
        environment.filters["tojson"] = _to_json
        variables = {**special_tokens, "raise_exception": _refuse, "strftime_now": _now}
        try:
            self._template = environment.from_string(_source(files), variables)
        except TemplateError as error:
            raise ModelError(f"the chat template of {files.name} is not valid: {error}") from error
        self._model = files.name

    def render(self, messages: Sequence[Mapping[str, Any]]) -> str:
        """The conversation, up to where the assistant's next answer begins."""
        try:
            return self._template.render(messages=messages, tools=None, documents=None, add_generation_prompt=True)
        except InputError:
            raise
        except Exception as error:  # a template is a program, and may fail in any way
            raise ModelError(f"the chat template of {self._model} failed: {error}") from error


def _source(files: ModelFiles) -> str:
    source: Any = files.text("chat_template.jinja")
    for name in ("tokenizer_config.json", "chat_template.json"):
        source = source or files.json(name).get("chat_template")
    if isinstance(source, list):
        source = {entry.get("name"): entry.get("template") for entry in source if isinstance(entry, dict)}
    if isinstance(source, dict):
        source = source.get("default")
    if not source or not isinstance(source, str):
        raise ModelError(
            f"{files.name} has no chat template in chat_template.jinja or tokenizer_config.json. If it is not tuned "
            "for chat, continue plain text with --raw (raw=True in Python)"
        )
    return source


class _Generation(Extension):
    """The tag `generation` marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **layout: Any) -> str:
    """Jinja's own filter would escape HTML and sort the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **layout)


def _now(format: str) -> str:
    return time.strftime(format)


def _refuse(reason: object) -> NoReturn:
    raise InputError(f"the model's chat template refuses the conversation: {reason}")
