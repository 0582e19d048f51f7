"""Chat: a conversation with a language model."""

from __future__ import annotations

import contextlib
import logging
import os
import time
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from glinfer.backend import DeviceInfo
from glinfer.errors import InputError
from glinfer_text._config import read_config
from glinfer_text._decoder import Decoder
from glinfer_text._files import find_files
from glinfer_text._sampling import Sampling, checked
from glinfer_text._template import ChatTemplate
from glinfer_text._tokenizer import Detokenizer, Tokenizer

_log = logging.getLogger("glinfer.text")


class ContextLengthError(InputError):
    """The conversation does not fit in the model's context. Its messages are kept."""


@dataclass
class Usage:
    """The work of one turn. `prompt_tokens` were computed, and `cached_tokens` before them were not."""

    cached_tokens: int = 0
    prompt_tokens: int = 0
    prompt_seconds: float = 0.0
    answer_tokens: int = 0
    answer_seconds: float = 0.0


class Chat:
    """A conversation with a decoder, whose key-value cache stays on the device between turns. It is for one thread.

    `model` is a folder, an ONNX file in one, or a Hugging Face repository, and `file` chooses among its ONNX files.
    With `raw`, the model continues the messages as plain text, with no chat template. Sampling settings that are None
    come from the model's files, and a `temperature` of 0 is greedy. Other keywords go to `glinfer.InferenceSession`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        file: str | os.PathLike[str] | None = None,
        system: str | None = None,
        raw: bool = False,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
        **session_options: Any,
    ) -> None:
        given = checked(
            max_tokens=max_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            repetition_penalty=repetition_penalty,
        )
        self._random = np.random.default_rng(**checked(seed=seed))
        #: The conversation so far, as dicts with a "role" and a "content". It may be edited between turns.
        self.messages: list[dict[str, str]] = [] if system is None else [{"role": "system", "content": system}]
        #: The work of the latest turn.
        self.usage = Usage()
        self._answer: Generator[str, None, None] | None = None

        files = find_files(model, file)
        config = read_config(files)
        self._sampling = Sampling.of(config.generation, given)
        #: The most tokens that the model takes, or None if its files do not say.
        self.context_length = config.context_length
        self._decoder = Decoder(files, config, session_options)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self._decoder.close)
            _log.info("reading the tokenizer")
            self._tokenizer = Tokenizer(files)
            self._template = None if raw else ChatTemplate(files, self._tokenizer.special)
            self._stop_tokens = config.stop_tokens | self._tokenizer.stop_tokens
            on_failure.pop_all()

    @property
    def device(self) -> DeviceInfo:
        """The backend and the device in use."""
        return self._decoder.session.device

    def send(self, text: str) -> Generator[str, None, None]:
        """The answer to a message, piece by piece as it is generated.

        The turn joins `messages` as it is read, so an answer that is left early is kept as far as it got.
        """
        if self._answer is not None:
            self._answer.close()
        question = {"role": "user", "content": text}
        tokens = self._tokens_of([*self.messages, question])
        if self.context_length is not None and len(tokens) > self.context_length:
            raise ContextLengthError(
                f"with this message the conversation has {len(tokens)} tokens, "
                f"but the model's context length is {self.context_length}"
            )
        self._answer = self._recorded(question, tokens)
        return self._answer

    def _tokens_of(self, messages: list[dict[str, str]]) -> list[int]:
        for message in messages:
            if not isinstance(message, Mapping) or not all(
                isinstance(message.get(k), str) for k in ("role", "content")
            ):
                raise InputError(f"a message has a role and a content, which are strings: {message!r} does not")
        if self._template is None:
            tokens = self._tokenizer.encode("".join(one["content"] for one in messages), add_special_tokens=True)
        else:  # a template writes the special tokens itself
            tokens = self._tokenizer.encode(self._template.render(messages), add_special_tokens=False)
        if not tokens:
            raise InputError("there is no text to continue")
        return tokens

    def _recorded(self, question: dict[str, str], tokens: list[int]) -> Generator[str, None, None]:
        answer = {"role": "assistant", "content": ""}
        for piece in self._pieces(tokens):
            if not answer["content"]:
                self.messages += [question, answer]
            answer["content"] += piece
            yield piece
        if not answer["content"]:
            self.messages += [question, answer]

    def _pieces(self, tokens: list[int]) -> Generator[str, None, None]:
        detokenizer = Detokenizer(self._tokenizer, tokens if self._template is None else [])
        start = time.perf_counter()
        cached = self._decoder.rewind(tokens)
        _log.info("reading a prompt of %d tokens", len(tokens) - cached)
        logits = self._decoder.extend(tokens[cached:])
        usage = self.usage = Usage(cached, len(tokens) - cached, time.perf_counter() - start)
        start, is_full = time.perf_counter(), False
        while True:
            token = self._sampling.choose(logits, tokens, self._random)
            usage.answer_tokens += 1
            usage.answer_seconds += time.perf_counter() - start
            if token in self._stop_tokens:
                break
            if piece := detokenizer.step(token):
                yield piece
            if usage.answer_tokens == self._sampling.max_tokens or (is_full := len(tokens) == self.context_length):
                break
            start = time.perf_counter()
            tokens.append(token)
            logits = self._decoder.extend([token])
        if rest := detokenizer.rest():
            yield rest
        if is_full:
            raise ContextLengthError(f"the answer was cut off at the model's context length of {len(tokens)} tokens")

    def close(self) -> None:
        """Free the model and its cache. The messages stay."""
        self._decoder.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
