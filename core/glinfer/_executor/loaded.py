"""A stage on its device: runs the plan, checks its indices, and names its results."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from glinfer._executor.guards import Matcher
from glinfer._executor.host import on_host
from glinfer._executor.stage import Result, Stage, assembled
from glinfer.backend import Device, DeviceTensor, Executable, ProgramDevice, Schedule
from glinfer.errors import InputError
from glinfer.ir import Constant
from glinfer.program import Argument, Computed, FromSizes, Prefix, RangeCheck, Source, evaluator
from glinfer.tensor.views import check_range, replaced

#: Makes one result from the plan's inputs, the symbols' values and the device's outputs.
_Maker = Callable[[Sequence[Any], tuple[int, ...], Sequence[Any]], Any]

#: A selection of at most so many elements comes back whole with its count, which spares a second trip.
_FEW = 1 << 15


class LoadedStage:
    """`schedule` is None for a stage from the plan cache. A Program is loaded when it first runs."""

    def __init__(
        self, stage: Stage, device: Device, schedule: Schedule | None = None, executable: Executable | None = None
    ) -> None:
        self.stage, self.schedule, self.matcher = stage, schedule, Matcher(stage)
        self.match = self.matcher.match
        self.device, self._executable = device, executable
        self._makers = list(map(_maker, stage.plan.results))
        self._early_checks = [_checker(c) for c in stage.plan.checks if not isinstance(c.indices, Computed)]
        self._late_checks = [_checker(c) for c in stage.plan.checks if isinstance(c.indices, Computed)]
        self._keep: dict[frozenset[str], tuple[bool, ...]] = {}

    @property
    def executable(self) -> Executable | None:
        """What runs on the device, if the stage has any such work."""
        if self._executable is None and self.stage.plan.program is not None:
            assert isinstance(self.device, ProgramDevice)
            self._executable = loaded = self.device.load_program(self.stage.plan.program)
            loaded.steps = self.schedule.steps if self.schedule else ()
        return self._executable

    def inputs(self, values: Mapping[str, Any]) -> list[Any]:
        """The executable's inputs among a run's values."""
        tensors = self.stage.tensors_in(values) or ()
        return [tensors[position] for position in self.stage.plan.arguments]

    def run(self, values: dict[str, Any], symbols: tuple[int, ...], to_host: frozenset[str]) -> None:
        """Add the results to `values`. Those not named in `to_host` may stay on the device."""
        tensors, outputs = self.stage.tensors_in(values) or (), []
        self.check_inputs(tensors, symbols)  # first, since a device may refuse a huge index
        if (executable := self.executable) is not None:
            if to_host not in self._keep:
                self._keep[to_host] = self._kept_on_device(to_host)
            outputs = executable.run(symbols, [tensors[n] for n in self.stage.plan.arguments], self._keep[to_host])
        made = self.results(tensors, symbols, outputs)
        for name, result in self.stage.results.items():
            values[name] = made[result] if type(result) is int else assembled(result, made)

    def check_inputs(self, tensors: Sequence[Any], symbols: tuple[int, ...]) -> None:
        """Check the indices that the device does not compute."""
        for check in self._early_checks:
            check(tensors, symbols, ())

    def results(self, tensors: Sequence[Any], symbols: tuple[int, ...], outputs: Sequence[Any]) -> list[Any]:
        """The plan's results, given the device's outputs. The indices among those are checked first."""
        for check in self._late_checks:
            check(tensors, symbols, outputs)
        return [maker(tensors, symbols, outputs) for maker in self._makers]

    def close(self) -> None:
        if self._executable is not None:
            self.device.call(self._executable.close)

    def _kept_on_device(self, to_host: frozenset[str]) -> tuple[bool, ...]:
        """For each of the executable's outputs, whether it stays there. One that only a check reads does not."""
        plan, read_next = self.stage.plan, set(self.stage.read_next)
        holders: dict[int, set[str]] = {
            c.indices.position: set() for c in plan.checks if isinstance(c.indices, Computed)
        }
        for name, result in self.stage.results.items():
            for source in (plan.results[position] for position in _positions(result)):
                if isinstance(source, Computed):
                    holders.setdefault(source.position, set()).add(name)
                elif isinstance(source, Prefix):
                    if isinstance(source.size, Computed):
                        holders.setdefault(source.size.position, set())
                    if isinstance(source.elements, Computed):  # most of them may be padding, so only a few travel
                        bound = math.prod(n if isinstance(n, int) else math.inf for n in source.shape)
                        holders.setdefault(source.elements.position, set()).add(name if bound <= _FEW else "")
        return tuple(not (names & to_host or names <= read_next) for _, names in sorted(holders.items()))


def _positions(result: Result) -> Iterator[int]:
    if isinstance(result, tuple):
        for item in result:
            yield from _positions(item)
    elif result is not None:
        yield result


def _checker(check: RangeCheck) -> _Maker:
    maker, bounds_at = _maker(check.indices), evaluator([check.low, check.high])

    def run(tensors: Sequence[Any], symbols: tuple[int, ...], outputs: Sequence[Any]) -> None:
        made, bounds = maker(tensors, symbols, outputs), bounds_at(*symbols)
        if isinstance(made, DeviceTensor) and made.defer_range_check(check.node, *bounds):
            return
        indices = made.read() if isinstance(made, Constant) else np.asarray(made)
        try:
            if indices.size:
                check_range(int(indices.min()), int(indices.max()), *bounds)
        except InputError as error:
            raise InputError(f"{check.node}: {error}") from None

    return run


def _maker(source: Source) -> _Maker:
    if isinstance(source, Computed):
        return lambda _, __, outputs: outputs[source.position]
    if isinstance(source, Argument):
        return lambda tensors, *_: tensors[source.position]
    if isinstance(source, FromSizes):
        elements, shape = evaluator(source.elements), evaluator(source.shape)
        return lambda _, symbols, __: np.array(elements(*symbols), source.dtype).reshape(shape(*symbols))
    if isinstance(source, Prefix):
        return _prefix_maker(source)
    return lambda *_: source


def _prefix_maker(source: Prefix) -> _Maker:
    make_elements, make_size, shape_at = _maker(source.elements), _maker(source.size), evaluator(source.shape)

    def make(tensors: Sequence[Any], symbols: tuple[int, ...], outputs: Sequence[Any]) -> Any:
        elements, size = (one(tensors, symbols, outputs) for one in (make_elements, make_size))
        shape = replaced(shape_at(*symbols), source.axis, int(on_host(size)))
        if isinstance(elements, DeviceTensor):
            return elements.prefix(shape)
        return on_host(elements)[: math.prod(shape)].reshape(shape)

    return make
