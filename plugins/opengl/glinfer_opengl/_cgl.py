"""Contexts on macOS, through CGL, which has neither OpenGL ES, compute shaders nor reset notification."""

import functools
from ctypes import byref, c_int, c_void_p
from typing import Any

from OpenGL.platform import PLATFORM

from glinfer.errors import BackendError
from glinfer_opengl._functions import address_in, bind
from glinfer_opengl._native import NativeContext, Version

_ALLOW_OFFLINE_RENDERERS, _OPENGL_PROFILE, _CORE_PROFILE = 96, 99, 0x3200


def _call(name: str, signature: str, *arguments: Any) -> Any:
    return bind(address_in(PLATFORM.GL, name) or 0, signature)(*arguments)


def count_devices() -> int:
    return 1


def create_context(version: Version, device: int) -> NativeContext:
    if version.is_es or (version.major, version.minor) > (4, 1):
        raise BackendError(f"macOS has no {version}: use the backend wgpu or gl33")
    wanted = (c_int * 4)(_OPENGL_PROFILE, _CORE_PROFILE, _ALLOW_OFFLINE_RENDERERS, 0)
    pixel_format, context = c_void_p(), c_void_p()
    error = _call("CGLChoosePixelFormat", "ippp", wanted, byref(pixel_format), byref(c_int()))
    if not error:
        error = _call("CGLCreateContext", "ippp", pixel_format, None, byref(context))
        _call("CGLDestroyPixelFormat", "ip", pixel_format)
    if error or (error := _call("CGLSetCurrentContext", "ip", context)):
        raise BackendError(f"CGL cannot make a core-profile context: error {error}")

    def destroy() -> None:
        _call("CGLSetCurrentContext", "ip", None)
        _call("CGLDestroyContext", "ip", context)

    return NativeContext(functools.partial(address_in, PLATFORM.GL), destroy)
