"""A device whose kernel set compiles to plain data. Its plans can be made with no driver open, cached and exported."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from glinfer.backend.device import Device, DeviceTensor, Executable
from glinfer.backend.schedule import Schedule, Step
from glinfer.dtypes import Array
from glinfer.errors import BackendError


class ProgramExecutable(Executable):
    """A Program, loaded. It knows the steps of its schedule only by their positions."""

    #: The steps that the Program was compiled from. A Program that was read from a file has none.
    steps: Sequence[Step] = ()

    def step_seconds(self, symbols: tuple[int, ...], inputs: Sequence[Array | DeviceTensor]) -> Mapping[int, float]:
        """Run once, and give each step's seconds on the device."""
        return {}

    def step_sources(self) -> Sequence[tuple[int, str, str]]:
        """Each shader: its step, a file extension, and the text."""
        return []

    def profile(self, symbols: tuple[int, ...], inputs: Sequence[Array | DeviceTensor]) -> list[tuple[Step, float]]:
        return [(self.steps[step], seconds) for step, seconds in self.step_seconds(symbols, inputs).items()]

    def sources(self) -> list[tuple[Step, str, str]]:
        return [(self.steps[step], extension, text) for step, extension, text in self.step_sources()]


class ProgramDevice(Device):
    """A device in two halves: `compile` needs no driver, and `load_program` needs no planner."""

    #: Whether a Program can be fast and right at any size, 0 included. Each free axis is then a symbol from the start.
    has_variants = False
    #: Whether planning may happen outside `call`. So does `load_program` then, which must use `call` for its own work.
    plans_off_thread = False

    @abstractmethod
    def compile(self, schedule: Schedule) -> Any:
        """The Program of a schedule. Its classes are marked with `glinfer.program.plain_data`."""

    def load_program(self, program: Any) -> ProgramExecutable:
        """Make a Program ready to run. A device that only compiles, as for an export, leaves this out."""
        raise BackendError(f"{self.info.name} is only a target to compile for, and cannot run a model")

    def cache_key(self) -> str | None:
        """Text that tells this device's Programs from those of any other setting. With None they are not cached."""
        return None

    def load(self, schedule: Schedule) -> Executable:
        executable = self.load_program(self.compile(schedule))
        executable.steps = schedule.steps
        return executable
