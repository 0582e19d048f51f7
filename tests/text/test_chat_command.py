"""`glinfer chat`."""

import io
import re
import subprocess
import sys

import pytest

import glinfer
from glinfer._cli import main
from glinfer_text._tokenizer import Tokenizer
from support.decoders import greedy_answer, write_folder


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def chat(folder, capsys, monkeypatch):
    def run(*arguments, lines="", model=folder):
        monkeypatch.setattr(sys, "stdin", io.StringIO(lines) if isinstance(lines, str) else lines)
        status = main(["chat", str(model), "--backend", "numpy", "--max-tokens", "4", *arguments])
        return status, *capsys.readouterr()

    return run


def turn(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def answer(text, before=(), count=4):
    return greedy_answer("optimum", before, text, count)


def test_a_prompt_prints_only_the_answer(chat):
    status, out, err = chat("--prompt", "hello", "--system", "be kind", "--option", "precision=float32")
    assert (status, out) == (0, answer("hello", [{"role": "system", "content": "be kind"}]) + "\n")
    assert re.fullmatch(r"prompt: 18 tokens, [\d.]+ tokens/s; answer: 4 tokens, [\d.]+ tokens/s\n", err)


def test_each_line_is_a_turn(chat):
    status, out, _ = chat(lines="\ufeffhello\r\n\nmore\n/undo\nless\n/clear\nagain\n/exit\nunread\n")
    first = turn("hello", answer("hello"))
    assert status == 0
    assert out.splitlines() == [answer("hello"), answer("more", first), answer("less", first), answer("again")]


@pytest.mark.parametrize("runs_before", [0, 1], ids=["in the prompt", "in the answer"])
def test_ctrl_c_ends_the_answer_and_not_the_chat(chat, monkeypatch, runs_before):
    calls, run = iter(range(99)), glinfer.InferenceSession.run

    def interrupted(*arguments, **keywords):
        results = run(*arguments, **keywords)
        if next(calls) == runs_before:
            raise KeyboardInterrupt
        return results

    monkeypatch.setattr(glinfer.InferenceSession, "run", interrupted)
    status, out, err = chat(lines=Terminal("hello\nmore\n"))
    cut = answer("hello", count=runs_before)
    assert status == 0 and "(interrupted)" in err
    assert out.splitlines() == [f"> {cut}", f"> {answer('more', turn('hello', cut) if cut else [])}", "> "]


def test_a_message_that_is_too_long_does_not_end_the_chat(chat):
    status, out, err = chat(lines=f"hello\n{'x' * 128}\nmore\n")
    assert status == 1 and "context length is 128. /undo" in err
    assert out.splitlines() == [answer("hello"), answer("more", turn("hello", answer("hello")))]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("--temperature=-1", "temperature must be"), ("--file=other.onnx", "one of model.onnx"), ("--option=a=1", " a")],
)
def test_an_error_is_one_line(chat, arguments, message):
    status, out, err = chat("--prompt", "hello", arguments)
    assert (status, out, err.count("\n")) == (1, "", 1) and message in err


def test_a_model_cannot_drive_the_terminal(folder, monkeypatch):
    monkeypatch.setattr(Tokenizer, "decode", lambda _, tokens: "\x1b[2J\t" * len(tokens))
    monkeypatch.setattr(sys, "stdout", screen := Terminal())
    assert main(["chat", str(folder), "--backend=numpy", "--max-tokens=1", "--prompt=hello"]) == 0
    assert screen.getvalue() == "\\x1b[2J\t\n"


def test_loading_reports_progress(chat, tmp_path, caplog):
    caplog.set_level("INFO", "glinfer")
    chat("--prompt", "hello", model=write_folder(tmp_path / "genai", "genai"))
    assert {"opening model.onnx", "reading a prompt of 9 tokens"} <= set(caplog.messages)


def test_help_imports_nothing_heavy():
    script = """
import contextlib, sys, glinfer._cli
with contextlib.suppress(SystemExit):
    glinfer._cli.main(["chat", "--help"])
assert not {"numpy", "onnx", "tokenizers", "jinja2", "huggingface_hub"} & sys.modules.keys()
"""
    assert (
        "--top-p" in subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    )
