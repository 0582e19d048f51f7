"""The arguments of `glinfer chat`. Nothing heavy is imported until it runs."""

import argparse
import contextlib
import json
from typing import Any

from glinfer.hooks import Command


def _option(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, not {text!r}")
    with contextlib.suppress(ValueError):
        return name, json.loads({"True": "true", "False": "false"}.get(value, value))
    return name, value


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a folder, an ONNX file in one, or a Hugging Face repository")
    add("--file", help="which of the model's ONNX files to use, such as onnx/model_q4f16.onnx")
    add("--prompt", metavar="TEXT", help="print the answer to this, and exit")
    add("--system", metavar="TEXT", help="the system message")
    add("--raw", action="store_true", help="continue the text as it is, with no chat template")

    add = parser.add_argument_group("sampling", "The defaults come from the model's files.").add_argument
    add("--max-tokens", type=int, metavar="N", help="end an answer after this many tokens")
    add("--temperature", type=float, metavar="T", help="0 is greedy")
    add("--top-k", type=int, metavar="K", help="sample among the K likeliest tokens; 0 is all")
    add("--top-p", type=float, metavar="P", help="sample among the likeliest tokens whose probabilities reach P")
    add("--repetition-penalty", type=float, metavar="R", help="above 1, tokens that have appeared are less likely")
    add("--seed", type=int, metavar="N", help="make sampling repeatable")

    add = parser.add_argument_group("session").add_argument
    add("--backend", default="auto", help="one of those that `glinfer devices` lists (default: auto)")
    add("--device", help="a device's index, or part of its name")
    add("--option", type=_option, action="append", default=[], metavar="NAME=VALUE", help="such as precision=float16")
    add("--no-host-fallback", action="store_true", help="fail if a node would run on the host")


def _run(arguments: argparse.Namespace) -> int:
    from glinfer_text._terminal import run

    return run(arguments)


CHAT = Command("chat", "chat with a language model", _add_arguments, _run)
