"""What each platform provides: a context with no window, current on the thread that made it."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class NativeContext:
    """`address_of` finds a GL function by its name."""

    address_of: Callable[[str], int | None]
    destroy: Callable[[], object]
    #: Whether glGetGraphicsResetStatus tells of a reset.
    reports_resets: bool = False


#: For each backend, whether it is OpenGL ES, and the least version.
VERSIONS = {"webgl1": (True, 2, 0), "webgl2": (True, 3, 0), "gl33": (False, 3, 3)}
