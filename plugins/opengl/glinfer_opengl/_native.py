"""What EGL, WGL and CGL each provide: a context with no visible window, current on the thread that made it.

PyOpenGL finds their libraries. Its wrappers of GL calls are not used, since they fix their function pointers and their
error checking for the whole process, in which the application may use PyOpenGL too.
"""

from collections.abc import Callable
from typing import NamedTuple


class Version(NamedTuple):
    """A version of OpenGL (core profile) or of OpenGL ES."""

    is_es: bool
    major: int
    minor: int

    def __str__(self) -> str:
        return f"OpenGL {'ES ' * self.is_es}{self.major}.{self.minor}"


class NativeContext(NamedTuple):
    """A platform's context. `address_of` finds a GL function by its name."""

    address_of: Callable[[str], int | None]
    destroy: Callable[[], object]
