"""Contexts on Windows, which need a window even though it is never shown."""

import ctypes
import struct
from typing import Any

from OpenGL.platform import PLATFORM

from glinfer.errors import BackendError
from glinfer_webgl_compat._runtime.gl import address_in, bind
from glinfer_webgl_compat._runtime.native import VERSIONS, NativeContext

_MAJOR_VERSION, _MINOR_VERSION, _PROFILE_MASK, _CORE_PROFILE_BIT, _ES_PROFILE_BIT = 0x2091, 0x2092, 0x9126, 0x1, 0x4
#: A PIXELFORMATDESCRIPTOR: its size, its version, PFD_DRAW_TO_WINDOW | PFD_SUPPORT_OPENGL, RGBA, and 32 bits.
_PIXEL_FORMAT = struct.pack("<HHIBB30x", 40, 1, 0x24, 0, 32)


def _call(library: Any, name: str, signature: str, *arguments: Any) -> Any:
    return bind(address_in(library, name) or 0, signature)(*arguments)


def _address_of(name: str) -> int | None:
    """opengl32.dll has the functions of OpenGL 1.1, and the driver the rest."""
    return address_in(PLATFORM.GL, name) or _call(PLATFORM.GL, "wglGetProcAddress", "ps", name.encode())


def count_devices() -> int:
    return 1


def create_context(backend: str, device: int) -> NativeContext:
    is_es, major, minor = VERSIONS[backend]
    user, gdi, opengl = ctypes.CDLL("user32"), ctypes.CDLL("gdi32"), PLATFORM.GL
    window = _call(user, "CreateWindowExA", "pussuiiiipppp", 0, b"STATIC", b"", 0, 0, 0, 1, 1, None, None, None, None)
    surface = _call(user, "GetDC", "pp", window)
    chosen = _call(gdi, "ChoosePixelFormat", "ips", surface, _PIXEL_FORMAT)
    _call(gdi, "SetPixelFormat", "ipis", surface, chosen, _PIXEL_FORMAT)
    # The function that makes a modern context can be found only while an old one is current.
    contexts = [_call(opengl, "wglCreateContext", "pp", surface)]
    _call(opengl, "wglMakeCurrent", "ipp", surface, contexts[0])

    def destroy() -> None:
        _call(opengl, "wglMakeCurrent", "ipp", None, None)
        for context in contexts:
            _call(opengl, "wglDeleteContext", "ip", context)
        _call(user, "DestroyWindow", "ip", window)

    profile = _ES_PROFILE_BIT if is_es else _CORE_PROFILE_BIT
    wanted = (ctypes.c_int * 7)(_MAJOR_VERSION, major, _MINOR_VERSION, minor, _PROFILE_MASK, profile, 0)
    create = _address_of("wglCreateContextAttribsARB")
    contexts.append(create and bind(create, "pppp")(surface, None, wanted))
    if not contexts[-1] or not _call(opengl, "wglMakeCurrent", "ipp", surface, contexts[-1]):
        destroy()
        raise BackendError(f"the driver has no OpenGL {'ES ' * is_es}{major}.{minor}: install the GPU's own driver")
    return NativeContext(_address_of, destroy)
