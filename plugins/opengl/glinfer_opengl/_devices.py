"""The process's open devices. Each has a thread of its own, is shared by sessions, and is opened again after a loss."""

import atexit
import os
import threading
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from glinfer.backend import DeviceInfo, Worker, choose_device
from glinfer.errors import BackendError


class _Device(Protocol):
    @property
    def info(self) -> DeviceInfo: ...

    @property
    def lost(self) -> bool: ...

    def close(self) -> None: ...


_SomeDevice = TypeVar("_SomeDevice", bound=_Device)
_lock = threading.RLock()
_open: dict[tuple[str, int], tuple[Any, Worker]] = {}
_listed: dict[str, list[DeviceInfo]] = {}


def shared_device(backend: str, index: int, create: Callable[[int, Worker], _SomeDevice]) -> _SomeDevice:
    """A backend's device. If it is not open yet, or was lost, `create(index, worker)` opens it on a new thread."""
    Worker.refuse_fork()
    key = backend, index
    with _lock:
        if key in _open and _open[key][0].lost:
            _close(key)
        if key not in _open:
            worker = Worker(f"glinfer {backend}")
            try:
                _open[key] = worker.call(lambda: create(index, worker)), worker
            except BaseException:
                worker.stop()
                raise
            # Last registered is first run, so the threads end before the exit handlers of the driver's libraries.
            atexit.unregister(_close_all)
            atexit.register(_close_all)
        device: _SomeDevice = _open[key][0]
        return device


def listed_devices(
    backend: str, count: Callable[[], int], create: Callable[[int, Worker], _Device]
) -> list[DeviceInfo]:
    """Those of a backend's `count()` devices that `create` can open. They are tried once in a process."""
    Worker.refuse_fork()
    with _lock:
        if backend not in _listed:
            found, reasons = [], []
            try:
                indices = range(count())
            except BackendError as error:
                indices, reasons = range(0), [str(error)]
            for index in indices:
                try:
                    found.append(shared_device(backend, index, create).info)
                except BackendError as error:
                    reasons.append(str(error))
            if not found:
                raise BackendError(f"the backend {backend} cannot open: {'; '.join(dict.fromkeys(reasons))}")
            # A context holds memory on its GPU, but making it twice is a tenth of a start. So one stays open
            # only if it is the obvious choice.
            is_alone = sum(info.kind != "software" for info in found) <= 1
            for info in found:
                if not (is_alone and info == choose_device(found, None)):
                    _close((backend, info.index))
            _listed[backend] = found
        return _listed[backend]


def _close(key: tuple[str, int]) -> None:
    device, worker = _open.pop(key)
    worker.post(device.close)
    worker.stop()


def _close_all() -> None:
    for key in list(_open):
        _close(key)


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()  # another thread may have held it


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
