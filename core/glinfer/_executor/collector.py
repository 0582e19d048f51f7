"""Pauses Python's cycle collector. Planning makes many objects that all stay alive, and it would only scan them."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Whoever finds the collector on turns it on again, so planners on several threads leave it as it was."""
    was_enabled = gc.isenabled()
    try:
        if was_enabled:
            gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()
