"""One session's use of a context: the kernel set compiles for its capabilities, and the runtime replays that."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from glinfer.backend import DeviceInfo
from glinfer.errors import InputError
from glinfer_webgl_compat._compile.device import FragmentDevice
from glinfer_webgl_compat._program import Program
from glinfer_webgl_compat._runtime.contexts import shared_context
from glinfer_webgl_compat._runtime.executable import FragmentExecutable
from glinfer_webgl_compat._runtime.memory import Memory
from glinfer_webgl_compat._target import Options

_Result = TypeVar("_Result")


class GLDevice(FragmentDevice):
    plans_off_thread = True

    def __init__(self, info: DeviceInfo, given: Mapping[str, Any]) -> None:
        options, limits = Options.parse(given), given.get("limits") or {}
        if not isinstance(limits, Mapping):
            raise InputError(f"limits must be a dict, such as {{'samplers': 8}}, not {limits!r}")
        self._context = shared_context(info.backend, info.index)
        super().__init__(self._context.info, self._context.capabilities.lowered(limits), options)
        self._memory = Memory(self._context.driver)
        self._executables: list[FragmentExecutable] = []

    def load_program(self, program: Program) -> FragmentExecutable:
        executable = FragmentExecutable(program, self._context, self._memory, self.options.keep_textures)
        self._executables = [*(other for other in self._executables if not other.is_closed), executable]
        return executable

    def call(self, function: Callable[[], _Result]) -> _Result:
        return self._context.call(function)

    def describe(self) -> dict[str, Any]:
        driver = self._context.driver
        return {**super().describe(), **driver.live_objects(), "programs_compiled": driver.compiled}

    def memory(self) -> tuple[int, int]:
        return self._memory.held, self._memory.peak

    def close(self) -> None:
        self._context.worker.post(self._free)

    def _free(self) -> None:
        while self._executables:
            self._executables.pop().close()
        self._context.driver.gl.Flush()
