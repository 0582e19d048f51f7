"""The backends' descriptors. PyOpenGL is imported only when one is listed or opened."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from glinfer.backend import Backend, Device, DeviceInfo, choose_device
from glinfer.errors import BackendError

_Result = TypeVar("_Result")
_OPTIONS = ("pack", "texture_cache_mode", "matmul_max_batch_size", "layout", "layout_strategy", "limits")


def _devices(backend: str) -> Sequence[DeviceInfo]:
    from glinfer_webgl_compat._runtime.contexts import list_devices

    return list_devices(backend)


def _open(backend: str, options: Mapping[str, Any]) -> Device:
    from glinfer_webgl_compat._device import GLDevice

    return GLDevice(choose_device(_devices(backend), options.get("device")), options)


def _newest(action: Callable[..., _Result], *arguments: Any) -> _Result:
    """Call `action` for the backend webgl2, or for webgl1 if that cannot open."""
    try:
        return action("webgl2", *arguments)
    except BackendError:
        return action("webgl1", *arguments)


BACKENDS = (
    *(
        Backend(name, functools.partial(_devices, name), functools.partial(_open, name), _OPTIONS, priority)
        for name, priority in (("gl33", -10), ("webgl2", -20), ("webgl1", -30))
    ),
    Backend("webgl", functools.partial(_newest, _devices), functools.partial(_newest, _open), _OPTIONS, None),
)
