"""An OpenGL or OpenGL ES context: what it is, which extensions it has, and whether it has failed or been reset."""

import importlib
import re
import sys
from collections.abc import Callable, Collection
from types import ModuleType

from glinfer.backend import DeviceInfo
from glinfer.errors import BackendError, DeviceLostError
from glinfer_opengl._functions import Functions
from glinfer_opengl._gpus import gpu_kind
from glinfer_opengl._native import Version

_VENDOR, _RENDERER, _VERSION, _EXTENSIONS, _NUM_EXTENSIONS = 0x1F00, 0x1F01, 0x1F02, 0x1F03, 0x821D
_OUT_OF_MEMORY, _CONTEXT_LOST = 0x0505, 0x0507
_RESET_NOTIFICATION_STRATEGY, _LOSE_CONTEXT_ON_RESET = 0x8256, 0x8252


class Context:
    """Wraps the context that is current on this thread, and is used only there. `address_of` finds its functions."""

    def __init__(
        self,
        address_of: Callable[[str], int | None],
        destroy: Callable[[], object] = lambda: None,
        *,
        holds_gil: bool = False,
    ) -> None:
        self.gl = gl = Functions(address_of, holds_gil=holds_gil)
        self.lost = False
        self._address_of, self._destroy = address_of, destroy
        self.vendor, self.renderer, self._version_text = map(gl.string, (_VENDOR, _RENDERER, _VERSION))
        numbers = re.match(r"(OpenGL ES )?(\d+)\.(\d+)", self._version_text)
        if numbers is None:
            raise BackendError(f"no OpenGL context is current: the driver gives its version as {self._version_text!r}")
        self.version = Version(bool(numbers[1]), int(numbers[2]), int(numbers[3]))
        if self.version.major < 3:
            self.extensions = frozenset(gl.string(_EXTENSIONS).split())
        else:
            self.extensions = frozenset(gl.string(_EXTENSIONS, n) for n in range(gl.integer(_NUM_EXTENSIONS)))
        #: Whether the driver tells this context of a GPU reset.
        self.reports_resets = (
            self._has_reset_status() and gl.integer(_RESET_NOTIFICATION_STRATEGY) == _LOSE_CONTEXT_ON_RESET
        )

    def _has_reset_status(self) -> bool:
        is_es, *number = self.version
        return number >= ([3, 2] if is_es else [4, 5]) or self.provides(
            ["GetGraphicsResetStatus"],
            GL_KHR_robustness="KHR" if is_es else "",
            GL_ARB_robustness="ARB",
            GL_EXT_robustness="EXT",
        )

    def provides(self, functions: Collection[str], **suffixes: str) -> bool:
        """Whether the context has one of some extensions. If so, the functions are loaded with that one's suffix."""
        for extension, suffix in suffixes.items():
            # Wine passes on the names of extensions whose functions it does not have.
            if extension in self.extensions and all(self._address_of(f"gl{name}{suffix}") for name in functions):
                self.gl.suffixes.update(dict.fromkeys(functions, suffix))
                return True
        return False

    def describe(self, backend: str, index: int) -> DeviceInfo:
        """The context's GPU, as a device of a backend."""
        driver = self._version_text if self.version.is_es else f"OpenGL {self._version_text}"
        return DeviceInfo(backend, index, self.renderer, gpu_kind(self.vendor, self.renderer), driver)

    def check(self, doing: str) -> None:
        """Raise if the GPU was reset, or a GL call has failed, since the last check."""
        errors: set[int] = set()
        while not self.lost and (error := self.gl.GetError()) and error not in errors:
            errors.add(error)
        # The status is cleared once the reset is over, so it is remembered here.
        if self.lost or _CONTEXT_LOST in errors or (self.reports_resets and self.gl.GetGraphicsResetStatus()):
            self.lost = True
            raise DeviceLostError(
                f"{self.renderer} was lost while {doing}, and this session with it: open a new session"
            )
        if errors:
            cause = "ran out of memory" if _OUT_OF_MEMORY in errors else f"gave the OpenGL error {min(errors):#06x}"
            raise BackendError(f"{self.renderer} {cause} while {doing}")

    def close(self) -> None:
        """Destroy the context, and with it all its objects."""
        self.lost = True
        self._destroy()


def count_devices() -> int:
    """How many devices the platform has. Only EGL can tell several apart."""
    count: int = _platform().count_devices()
    return count


def open_context(version: Version, device: int, *, holds_gil: bool = False) -> Context:
    """Make a context of at least some version current on this thread, with reset notification if it can be had."""
    address_of, destroy = _platform().create_context(version, device)
    try:
        context = Context(address_of, destroy, holds_gil=holds_gil)
        if context.version.is_es != version.is_es or context.version < version:
            raise BackendError(f"device {device} has no {version}, but only {context.version}")
    except BaseException:
        destroy()
        raise
    return context


def _platform() -> ModuleType:
    name = {"darwin": "_cgl", "win32": "_wgl"}.get(sys.platform, "_egl")
    try:
        return importlib.import_module(f"{__package__}.{name}")
    except ImportError as error:
        raise BackendError(f"PyOpenGL cannot be loaded ({error}): pip install PyOpenGL") from error
