"""Opens the contexts of the fragment backends: one for each backend and device, which its sessions share."""

import functools
from collections.abc import Callable
from typing import TypeVar

from glinfer.backend import DeviceInfo, Worker
from glinfer.errors import DeviceLostError
from glinfer_opengl import Version, count_devices, listed_devices, open_context, shared_device
from glinfer_webgl_compat._runtime.driver import Driver
from glinfer_webgl_compat._runtime.probe import probe

_Result = TypeVar("_Result")
#: For each backend, the least version of its context, and its GLSL as `get_glsl` takes it.
VERSIONS = {"webgl1": (Version(True, 2, 0), 1), "webgl2": (Version(True, 3, 0), 2), "gl33": (Version(False, 3, 3), 330)}


class Context:
    """A GL context with its thread, its driver and the capabilities that were found in it."""

    def __init__(self, backend: str, index: int, worker: Worker) -> None:
        version, glsl = VERSIONS[backend]
        self.worker, self._context = worker, open_context(version, index)
        self.info = self._context.describe(backend, index)
        try:
            self.driver = Driver(self._context, glsl)
            self.capabilities = probe(self.driver)
        except BaseException:
            self.close()
            raise

    @property
    def lost(self) -> bool:
        return self._context.lost

    def call(self, function: Callable[[], _Result]) -> _Result:
        """Run a function on the context's thread, and wait for it."""
        if self.lost:
            raise DeviceLostError("the GL context was lost: this session is dead, but a new one will work")
        return self.worker.call(function)

    def close(self) -> None:
        self._context.close()


def shared_context(backend: str, index: int) -> Context:
    """The backend's context on a device. It is made if there is none yet, or the last one was lost."""
    return shared_device(backend, index, functools.partial(Context, backend))


def list_devices(backend: str) -> list[DeviceInfo]:
    """The devices on which a backend's context can be made."""
    return listed_devices(backend, count_devices, functools.partial(Context, backend))
