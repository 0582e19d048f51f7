"""Contexts on Linux, with no display server."""

import functools
from ctypes import byref, c_int, c_void_p
from typing import Any

from OpenGL.platform.linux import LinuxPlatform

from glinfer.errors import BackendError
from glinfer_webgl_compat._runtime.gl import address_in, bind
from glinfer_webgl_compat._runtime.native import VERSIONS, NativeContext

_ADVICE = "install the GPU's driver, or for software rendering Mesa (on Debian: libegl1 libgles2 libgl1-mesa-dri)"
_NONE, _PLATFORM_DEVICE, _OPENGL_ES_API, _OPENGL_API = 0x3038, 0x313F, 0x30A0, 0x30A2
_SURFACE_TYPE, _PBUFFER_BIT, _RENDERABLE_TYPE, _OPENGL_ES2_BIT, _OPENGL_BIT = 0x3033, 0x1, 0x3040, 0x4, 0x8
_MAJOR_VERSION, _MINOR_VERSION, _PROFILE_MASK, _CORE_PROFILE_BIT = 0x3098, 0x30FB, 0x30FD, 0x1
_RESET_STRATEGY_ES, _RESET_STRATEGY, _LOSE_CONTEXT_ON_RESET = 0x3138, 0x31BD, 0x31BF
_MAX_DEVICES = 64


@functools.cache
def _library() -> Any:
    try:
        library = LinuxPlatform().EGL
    except (ImportError, OSError):
        library = None
    if library is None:
        raise BackendError(f"libEGL was not found: {_ADVICE}")
    return library


def _address_of(name: str) -> int | None:
    address: int | None = bind(address_in(_library(), "eglGetProcAddress") or 0, "ps")(name.encode())
    return address


def _call(name: str, signature: str, *arguments: Any) -> Any:
    address = address_in(_library(), name) or _address_of(name)
    if not address:
        raise BackendError(f"EGL has no {name}: {_ADVICE}")
    return bind(address, signature)(*arguments)


def _attributes(*values: int) -> Any:
    return (c_int * (len(values) + 1))(*values, _NONE)


def _devices() -> list[Any]:
    devices, count = (c_void_p * _MAX_DEVICES)(), c_int()
    _call("eglQueryDevicesEXT", "uipp", _MAX_DEVICES, devices, byref(count))
    if not count.value:
        raise BackendError(f"EGL lists no device: {_ADVICE}")
    return list(devices[: count.value])


def count_devices() -> int:
    return len(_devices())


def create_context(backend: str, device: int) -> NativeContext:
    is_es, major, minor = VERSIONS[backend]
    # The display is never terminated: every user of the device in this process gets the same one.
    display = _call("eglGetPlatformDisplayEXT", "pupp", _PLATFORM_DEVICE, _devices()[device], None)
    if not display or not _call("eglInitialize", "uppp", display, None, None):
        raise BackendError(f"EGL cannot open device {device}: {_ADVICE}")
    config, count = c_void_p(), c_int()
    wanted = _attributes(_SURFACE_TYPE, _PBUFFER_BIT, _RENDERABLE_TYPE, _OPENGL_ES2_BIT if is_es else _OPENGL_BIT)
    _call("eglChooseConfig", "upppip", display, wanted, byref(config), 1, byref(count))
    _call("eglBindAPI", "uu", _OPENGL_ES_API if is_es else _OPENGL_API)
    version = [_MAJOR_VERSION, major] + ([] if is_es else [_MINOR_VERSION, minor, _PROFILE_MASK, _CORE_PROFILE_BIT])
    for robustness in ([_RESET_STRATEGY_ES if is_es else _RESET_STRATEGY, _LOSE_CONTEXT_ON_RESET], []):
        if context := _call("eglCreateContext", "ppppp", display, config, None, _attributes(*version, *robustness)):
            break

    def destroy() -> None:
        _call("eglMakeCurrent", "upppp", display, None, None, None)
        _call("eglDestroyContext", "upp", display, context)
        _call("eglReleaseThread", "u")

    if not context or not _call("eglMakeCurrent", "upppp", display, None, None, context):
        destroy()
        raise BackendError(f"device {device} has no OpenGL {'ES ' * is_es}{major}.{minor}")
    return NativeContext(_address_of, destroy, reports_resets=bool(robustness))
