"""`glinfer chat`: reads turns, streams answers to standard output, and reports on standard error."""

import contextlib
import importlib
import re
import sys
from argparse import Namespace
from collections.abc import Iterator

from glinfer.errors import GlinferError, InputError
from glinfer_text._chat import Chat, ContextLengthError, Usage

_KEYWORDS = (
    "file", "system", "raw", "max_tokens", "temperature", "top_k", "top_p", "repetition_penalty", "seed",
    "backend", "device",
)  # fmt: skip
_HELP = "Ctrl-C ends an answer, /undo forgets the last turn, /clear forgets them all, and /exit or Ctrl-D leaves."
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def run(arguments: Namespace) -> int:
    keywords = {name: getattr(arguments, name) for name in _KEYWORDS}
    keywords |= {"host_fallback": not arguments.no_host_fallback, **dict(arguments.option)}
    with Chat(arguments.model, **keywords) as chat:
        if arguments.prompt is None:
            return _converse(chat)
        _answer(chat, arguments.prompt)
    return 0


def _converse(chat: Chat) -> int:
    """Answer each line of standard input. A script's status tells of a failed turn, which a person has seen."""
    interactive, failed, opening = sys.stdin.isatty(), False, list(chat.messages)
    if interactive:
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # gives `input` editing and a history
        _report(f"On {chat.device.name} ({chat.device.backend}). {_HELP}")
    for line in _typed_lines() if interactive else sys.stdin:
        text = line.removeprefix("\ufeff").rstrip("\r\n")
        match text.strip():
            case "":
                pass
            case "/exit":
                break
            case "/clear":
                chat.messages = list(opening)
            case "/undo":
                del chat.messages[max(len(opening), len(chat.messages) - 2) :]
            case _:
                failed |= not _take_turn(chat, text)
    return int(failed and not interactive)


def _typed_lines() -> Iterator[str]:
    while True:
        try:
            yield input("> ")
        except KeyboardInterrupt:
            _report("\n/exit or Ctrl-D leaves.")
        except EOFError:
            print()
            return


def _take_turn(chat: Chat, text: str) -> bool:
    """Whether the turn went without an error. The conversation outlives those that another turn may not have."""
    try:
        _answer(chat, text)
    except KeyboardInterrupt:
        _report("(interrupted)")
    except InputError as error:
        _report(_described(error))
        return False
    return True


def _described(error: GlinferError) -> str:
    cure = ". /undo forgets the last turn, and /clear all of them" if isinstance(error, ContextLengthError) else ""
    return f"glinfer: error: {error}{cure}"


def _answer(chat: Chat, text: str) -> None:
    on_terminal = sys.stdout.isatty()
    with contextlib.closing(chat.send(text)) as pieces:
        try:
            for piece in pieces:
                print(_escaped(piece) if on_terminal else piece, end="", flush=True)
        finally:
            print(flush=True)
    _report(_rates(chat.usage))


def _rates(usage: Usage) -> str:
    parts = [f"prompt: {usage.prompt_tokens} tokens, {usage.prompt_tokens / usage.prompt_seconds:.1f} tokens/s"]
    if usage.cached_tokens:
        parts.append(f"cached: {usage.cached_tokens} tokens")
    # The prompt's last step gives the first token.
    rate = f", {(usage.answer_tokens - 1) / usage.answer_seconds:.1f} tokens/s" if usage.answer_tokens > 1 else ""
    return "; ".join([*parts, f"answer: {usage.answer_tokens} tokens{rate}"])


def _report(text: str) -> None:
    sys.stdout.write("")  # the command's progress line ends at the first output
    print(_escaped(text), file=sys.stderr, flush=True)


def _escaped(text: str) -> str:
    """The text with its control characters spelled out, so that a model cannot drive the terminal."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)
