"""What the command writes: lines, tables, JSON, and progress."""

import contextlib
import dataclasses
import io
import json
import logging
import shutil
import sys
import threading
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from glinfer.errors import GlinferError

_TICK_SECONDS = 0.5
_CLEAR_LINE = "\r\x1b[K"
_PIPE_COLUMNS = 200


def escape_unencodable() -> None:
    """Make standard output escape what its encoding lacks, as standard error does. A pipe on Windows is not Unicode."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def printable(text: object) -> str:
    """One line, in which a model's names cannot move the cursor."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def one_line(text: object) -> str:
    return printable(" ".join(str(text).split()))


def say(text: object) -> None:
    print(printable(text))


def show_json(report: Any) -> None:
    print(json.dumps(report, indent=2, default=_plain))


def _plain(value: Any) -> Any:
    return vars(value) if dataclasses.is_dataclass(value) else str(value)


def show_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A column whose title starts with > is set to the right."""
    try:
        from rich import box, console, table, text
    except ImportError:
        raise GlinferError("tables need the rich library: pip install rich, or use --json") from None
    grid = table.Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for title in columns:
        grid.add_column(title.lstrip(">"), justify="right" if title.startswith(">") else "left", overflow="fold")
    screen = console.Console(width=None if sys.stdout.isatty() else _PIPE_COLUMNS)
    for row in rows:
        # Escaped before the columns are measured, so that they stay aligned.
        cells = (printable(cell).encode(screen.encoding, "backslashreplace").decode(screen.encoding) for cell in row)
        grid.add_row(*map(text.Text, cells))
    with screen.capture() as drawn:
        screen.print(grid)
    print(*(line.rstrip() for line in drawn.get().splitlines()), sep="\n")


def megabytes(count: int) -> str:
    return f"{count / 1e6:.1f} MB"


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3f}"


class _Listener(logging.Handler):
    """Keeps the warnings, and the latest record for the progress line."""

    def __init__(self) -> None:
        super().__init__()
        self.latest = "working"
        self.warnings: dict[str, None] = {}

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            self.warnings[one_line(record.getMessage())] = None
        else:
            self.latest = record.getMessage()


class _Yielding:
    """Standard output, which ends the progress line when the first result is written."""

    def __init__(self, stream: Any, stop: Any) -> None:
        self._stream, self._stop = stream, stop

    def write(self, text: str) -> Any:
        self._stop()
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def _progress(listener: _Listener) -> Iterator[None]:
    start, done = time.monotonic(), threading.Event()

    def tick() -> None:
        while not done.wait(_TICK_SECONDS):
            line = f"{time.monotonic() - start:.0f} s  {one_line(listener.latest)}"
            print(_CLEAR_LINE + line[: shutil.get_terminal_size().columns - 1], end="", file=sys.stderr, flush=True)
        print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)

    def stop() -> None:
        done.set()
        ticker.join()

    ticker = threading.Thread(target=tick, daemon=True)
    ticker.start()
    try:
        with contextlib.redirect_stdout(_Yielding(sys.stdout, stop)):
            yield
    finally:
        stop()


@contextlib.contextmanager
def reporting() -> Iterator[None]:
    """Show progress on a terminal, and then the library's warnings. A failure drops them, to stay one line."""
    log, listener = logging.getLogger("glinfer"), _Listener()
    with contextlib.ExitStack() as stack:
        log.addHandler(listener)
        stack.callback(log.removeHandler, listener)
        stack.enter_context(warnings.catch_warnings())
        warnings.showwarning = lambda message, *_, **__: log.warning("%s", message)
        if sys.stderr.isatty():
            stack.callback(log.setLevel, log.level)
            log.setLevel(logging.DEBUG)
            stack.enter_context(_progress(listener))
        yield
    for warning in listener.warnings:
        print(f"glinfer: warning: {warning}", file=sys.stderr)
