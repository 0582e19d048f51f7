"""Contexts on Windows, through WGL, which needs a window even though it is never shown."""

import ctypes
import struct
from typing import Any

from OpenGL.platform import PLATFORM

from glinfer.errors import BackendError
from glinfer_opengl._functions import address_in, bind
from glinfer_opengl._native import NativeContext, Version

_MAJOR_VERSION, _MINOR_VERSION, _PROFILE_MASK, _CORE_PROFILE_BIT, _ES_PROFILE_BIT = 0x2091, 0x2092, 0x9126, 0x1, 0x4
_RESET_STRATEGY, _LOSE_CONTEXT_ON_RESET = 0x8256, 0x8252
#: A PIXELFORMATDESCRIPTOR: its size, its version, PFD_DRAW_TO_WINDOW | PFD_SUPPORT_OPENGL, RGBA, and 32 bits.
_PIXEL_FORMAT = struct.pack("<HHIBB30x", 40, 1, 0x24, 0, 32)


def _call(library: Any, name: str, signature: str, *arguments: Any) -> Any:
    return bind(address_in(library, name) or 0, signature)(*arguments)


def _address_of(name: str) -> int | None:
    """Find a function in opengl32.dll, which has those of OpenGL 1.1, or else in the driver."""
    return address_in(PLATFORM.GL, name) or _call(PLATFORM.GL, "wglGetProcAddress", "ps", name.encode())


def count_devices() -> int:
    return 1


def create_context(version: Version, device: int) -> NativeContext:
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

    profile = _ES_PROFILE_BIT if version.is_es else _CORE_PROFILE_BIT
    settings = [_MAJOR_VERSION, version.major, _MINOR_VERSION, version.minor, _PROFILE_MASK, profile]
    create = _address_of("wglCreateContextAttribsARB")
    for reset in ([_RESET_STRATEGY, _LOSE_CONTEXT_ON_RESET], []) if create else ():
        wanted = (ctypes.c_int * (len(settings) + len(reset) + 1))(*settings, *reset, 0)
        if context := bind(create or 0, "pppp")(surface, None, wanted):
            contexts.append(context)
            break
    if len(contexts) == 1 or not _call(opengl, "wglMakeCurrent", "ipp", surface, contexts[-1]):
        destroy()
        raise BackendError(f"the driver has no {version}: install your GPU's own driver")
    _call(opengl, "wglDeleteContext", "ip", contexts.pop(0))
    return NativeContext(_address_of, destroy)
