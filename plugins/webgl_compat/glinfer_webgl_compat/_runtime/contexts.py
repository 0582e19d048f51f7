"""The process's contexts: one for each backend and device, owned by a thread, and made again after a loss."""

import atexit
import importlib
import os
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Literal, TypeVar

from glinfer.backend import DeviceInfo, Worker
from glinfer.errors import BackendError, DeviceLostError
from glinfer_webgl_compat._runtime.driver import Driver
from glinfer_webgl_compat._runtime.probe import probe

_Result = TypeVar("_Result")
_GLSL = {"webgl1": 1, "webgl2": 2, "gl33": 330}
_SOFTWARE = ("llvmpipe", "softpipe", "swiftshader", "software", "basic render")
_DISCRETE = ("nvidia", "geforce", "quadro", "radeon rx", "radeon pro", "arc(tm) a", "arc(tm) b")

_lock = threading.RLock()
_contexts: dict[tuple[str, int], "Context"] = {}
_inherited: list["Context"] = []
_listed: dict[str, list[DeviceInfo]] = {}


class Context:
    """Sessions share it, and with it their compiled programs."""

    def __init__(self, backend: str, index: int) -> None:
        self.worker = Worker(f"glinfer {backend}")
        try:
            self.worker.call(lambda: self._open(backend, index))
        except BaseException:
            self.worker.stop()
            raise

    def _open(self, backend: str, index: int) -> None:
        native = _platform().create_context(backend, index)
        try:
            self.driver = Driver(native, _GLSL[backend])
            self.capabilities = probe(self.driver)
        except BaseException:
            native.destroy()
            raise
        self.info = DeviceInfo(
            backend, index, self.driver.renderer, _kind_of(self.driver.renderer), self.driver.version
        )

    def call(self, function: Callable[[], _Result]) -> _Result:
        if self.driver.lost:
            raise DeviceLostError("the GL context was lost: this session is dead, but a new one will work")
        return self.worker.call(function)

    def close(self) -> None:
        self.driver.lost = True
        self.worker.post(self.driver.native.destroy)
        self.worker.stop()


def shared_context(backend: str, index: int) -> Context:
    with _lock:
        if _inherited:
            _inherited[0].worker.call(lambda: None)  # raises: the driver's threads did not survive the fork
        key = backend, index
        if key in _contexts and _contexts[key].driver.lost:
            _contexts.pop(key).close()
        if key not in _contexts:
            _contexts[key] = Context(backend, index)
        return _contexts[key]


def list_devices(backend: str) -> list[DeviceInfo]:
    """The devices on which a backend's context can be made."""
    with _lock:
        if backend not in _listed:
            found, reasons = [], []
            for index in range(_platform().count_devices()):
                try:
                    found.append(shared_context(backend, index).info)
                except BackendError as error:
                    reasons.append(str(error))
            if not found:
                raise BackendError(f"{backend} cannot be opened: {'; '.join(dict.fromkeys(reasons))}")
            if len(found) > 1:  # a context holds memory on its GPU, and most of these will not be used
                for info in found:
                    _contexts.pop((backend, info.index)).close()
            _listed[backend] = found
        return _listed[backend]


def _platform() -> ModuleType:
    name = {"darwin": "cgl", "win32": "wgl"}.get(sys.platform, "egl")
    try:
        return importlib.import_module(f"{__package__}.{name}")
    except ImportError as error:
        raise BackendError(f"PyOpenGL cannot be loaded ({error}): pip install glinfer-webgl-compat") from error


def _kind_of(renderer: str) -> Literal["discrete", "integrated", "software"]:
    name = renderer.casefold()
    if any(word in name for word in _SOFTWARE):
        return "software"
    return "discrete" if any(word in name for word in _DISCRETE) else "integrated"


@atexit.register
def _close_all() -> None:
    """A driver's own exit handlers must not find a thread still drawing."""
    while _contexts:
        _contexts.popitem()[1].close()


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()  # another thread may have held it
    _inherited.extend(_contexts.values())
    _contexts.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
