"""A session's use of a context."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from glinfer.backend import DeviceInfo, Executable, Schedule
from glinfer.errors import InputError
from glinfer_webgl_compat._compile.device import FragmentDevice
from glinfer_webgl_compat._compile.settings import Options
from glinfer_webgl_compat._runtime.contexts import shared_context
from glinfer_webgl_compat._runtime.executable import Replay
from glinfer_webgl_compat._runtime.memory import Memory

_Result = TypeVar("_Result")


class GLDevice(FragmentDevice):
    def __init__(self, info: DeviceInfo, given: Mapping[str, Any]) -> None:
        options, limits = Options.parse(given), given.get("limits") or {}
        if not isinstance(limits, Mapping):
            raise InputError(f"limits must be a dict, such as {{'samplers': 8}}, not {limits!r}")
        self._context = shared_context(info.backend, info.index)
        super().__init__(self._context.info, self._context.capabilities.lowered(limits), options)
        self._memory = Memory(self._context.driver)
        self._replays: list[Replay] = []

    def load(self, schedule: Schedule) -> Executable:
        plan = self.compile(schedule)
        replay = Replay(plan, schedule.guards, self._context, self._memory, self.options.keep_textures)
        self._replays = [*(other for other in self._replays if not other.is_closed), replay]
        return replay

    def call(self, function: Callable[[], _Result]) -> _Result:
        return self._context.call(function)

    def describe(self) -> dict[str, Any]:
        return super().describe() | self._context.driver.live_objects()

    def memory(self) -> tuple[int, int]:
        return self._memory.held, self._memory.peak

    def close(self) -> None:
        self._context.worker.post(self._free)

    def _free(self) -> None:
        while self._replays:
            self._replays.pop().close()
        self._context.driver.gl.Flush()
