"""Text generation on glinfer: `Chat`, and the command `glinfer chat`. This module is the entry point."""

from __future__ import annotations

import importlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from glinfer.hooks import Command, hookimpl

if TYPE_CHECKING:
    from glinfer_text._chat import Chat, ContextLengthError, Usage

__all__ = ["Chat", "ContextLengthError", "Usage"]


def __getattr__(name: str) -> Any:
    # Every session and every command imports this module, so the rest waits until it is used.
    if name in __all__:
        return getattr(importlib.import_module("glinfer_text._chat"), name)
    raise AttributeError(f"module 'glinfer_text' has no attribute {name!r}")


@hookimpl
def glinfer_commands() -> Iterable[Command]:
    from glinfer_text._command import CHAT

    return [CHAT]
