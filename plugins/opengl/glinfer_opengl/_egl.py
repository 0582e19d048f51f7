"""Contexts on Linux, through EGL, with no display server."""

import functools
from ctypes import byref, c_int, c_void_p
from typing import Any

from OpenGL.platform.linux import LinuxPlatform

from glinfer.errors import BackendError
from glinfer_opengl._functions import address_in, bind
from glinfer_opengl._native import NativeContext, Version
from glinfer_opengl._nvidia import enable_nvidias_cache

_ADVICE = (
    "install your GPU's driver, or for software rendering Mesa "
    "(on Debian and Ubuntu: apt install libegl1 libgl1 libgles2 libgl1-mesa-dri)"
)
_NONE, _PLATFORM_DEVICE, _OPENGL_ES_API, _OPENGL_API = 0x3038, 0x313F, 0x30A0, 0x30A2
_SURFACE_TYPE, _PBUFFER_BIT, _RENDERABLE_TYPE, _ES2_BIT, _ES3_BIT, _OPENGL_BIT = 0x3033, 0x1, 0x3040, 0x4, 0x40, 0x8
_MAJOR_VERSION, _MINOR_VERSION, _PROFILE_MASK, _CORE_PROFILE_BIT = 0x3098, 0x30FB, 0x30FD, 0x1
_RESET_STRATEGY_EXT, _RESET_STRATEGY, _LOSE_CONTEXT_ON_RESET = 0x3138, 0x31BD, 0x31BF
_MAX_DEVICES = 64


@functools.cache
def _library() -> Any:
    enable_nvidias_cache()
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
    """EGL's devices. The vendors' drivers of many boards list none, and have only a default display."""
    devices, count = (c_void_p * _MAX_DEVICES)(), c_int()
    if _address_of("eglQueryDevicesEXT"):
        _call("eglQueryDevicesEXT", "uipp", _MAX_DEVICES, devices, byref(count))
    return list(devices[: count.value])


def count_devices() -> int:
    return len(_devices()) or 1


def _display(device: int) -> Any:
    # A display is never terminated: every user of the device in this process gets the same one.
    if devices := _devices():
        display = _call("eglGetPlatformDisplayEXT", "pupp", _PLATFORM_DEVICE, devices[device], None)
    else:
        display = _call("eglGetDisplay", "pp", None)
    if not display or not _call("eglInitialize", "uppp", display, None, None):
        raise BackendError(f"EGL {f'cannot open device {device}' if devices else 'lists no device'}: {_ADVICE}")
    return display


def create_context(version: Version, device: int) -> NativeContext:
    display, config, count = _display(device), c_void_p(), c_int()
    renderable = _OPENGL_BIT if not version.is_es else _ES2_BIT if version.major == 2 else _ES3_BIT
    wanted = _attributes(_SURFACE_TYPE, _PBUFFER_BIT, _RENDERABLE_TYPE, renderable)
    _call("eglChooseConfig", "upppip", display, wanted, byref(config), 1, byref(count))
    settings = [_MAJOR_VERSION, version.major]
    settings += [_MINOR_VERSION, version.minor] if version.minor else []  # plain EGL 1.4 does not know it
    settings += [] if version.is_es else [_PROFILE_MASK, _CORE_PROFILE_BIT]
    # For ES, reset notification is asked for through an extension, or else through EGL 1.5.
    strategies = (_RESET_STRATEGY_EXT, _RESET_STRATEGY) if version.is_es else (_RESET_STRATEGY,)
    context = None
    if _call("eglBindAPI", "uu", _OPENGL_ES_API if version.is_es else _OPENGL_API):
        for reset in (*([name, _LOSE_CONTEXT_ON_RESET] for name in strategies), []):
            if context := _call("eglCreateContext", "ppppp", display, config, None, _attributes(*settings, *reset)):
                break

    def destroy() -> None:
        _call("eglMakeCurrent", "upppp", display, None, None, None)
        _call("eglDestroyContext", "upp", display, context)
        _call("eglReleaseThread", "u")

    if not context or not _call("eglMakeCurrent", "upppp", display, None, None, context):
        destroy()
        raise BackendError(f"device {device} has no {version}")
    return NativeContext(_address_of, destroy)
