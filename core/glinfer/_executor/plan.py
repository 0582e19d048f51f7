"""A stretch of nodes, planned: what to give the device, and how its results become named values."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from glinfer._executor.observations import Observations, value_at
from glinfer._plan.checks import range_checks
from glinfer._plan.folding import fold
from glinfer._plan.scheduling import make_schedule
from glinfer._registry import Registry
from glinfer.backend import Device, DeviceTensor, Executable, Schedule
from glinfer.errors import InputError
from glinfer.ir import Constant, Depends, Sym, Tensor
from glinfer.ir.known import known_values
from glinfer.tensor.views import check_range

#: Makes a value from the run's values, the symbols' values and the device's results.
_Maker = Callable[[Mapping[str, Any], tuple[int, ...], Sequence[Any]], Any]
_SHAPE_ELEMENTS = 16


class Plan:
    """Computes `results` from what `seen` observed. `wanted_next` are read on the host right after it."""

    def __init__(
        self,
        results: Mapping[str, Any],
        wanted_next: Collection[str],
        seen: Observations,
        registry: Registry,
        device: Device,
    ) -> None:
        self._seen = seen
        self._computed: dict[Tensor, int] = {}
        self._owners: list[set[str | None]] = []
        self._wanted_next = {None, *wanted_next}
        self._keep: dict[frozenset[str], tuple[bool, ...]] = {}
        self._makers = {name: self._maker(name, value) for name, value in results.items()}
        self._checks = [
            (check.label, self._maker(None, check.values), seen.guards.evaluator([check.low, check.high]))
            for check in range_checks(list(self._computed))
        ]
        self.schedule: Schedule | None = None
        self.executable: Executable | None = None
        if self._computed:
            self.schedule = make_schedule(list(self._computed), seen.guards, registry, device)
            self.executable = device.load(self.schedule)
        self._paths = [seen.paths[x] for x in self.schedule.inputs] if self.schedule else []

    def _maker(self, name: str | None, value: Any) -> _Maker:
        if isinstance(value, list):
            items = [self._maker(name, item) for item in value]
            return lambda *run: [item(*run) for item in items]
        if value is None or value.depends == Depends.NOTHING:
            fixed = None if value is None else _constant_of(value)
            return lambda *_: fixed
        if value in self._seen.paths:
            path = self._seen.paths[value]
            return lambda values, *_: value_at(values, path)
        dtype = value.dtype
        if value.size == 0:
            empty = self._seen.guards.evaluator(value.shape)
            return lambda _, symbols, __: np.zeros(empty(*symbols), dtype)
        if value.depends == Depends.SIZES and _is_like_a_shape(value):
            known = known_values(value)
            numbers = self._seen.guards.evaluator(n if isinstance(n, Sym) else int(n) for n in known.flat)
            return lambda _, symbols, __: np.array(numbers(*symbols), dtype).reshape(known.shape)
        position = self._computed.setdefault(value, len(self._computed))
        if position == len(self._owners):
            self._owners.append(set())
        self._owners[position].add(name)
        return lambda _, __, outputs: outputs[position]

    def inputs(self, values: Mapping[str, Any]) -> list[Any]:
        return [value_at(values, path) for path in self._paths]

    def run(self, values: dict[str, Any], symbols: tuple[int, ...], to_host: frozenset[str]) -> None:
        """Add the results to `values`. Those not named in `to_host` may stay on the device."""
        outputs: list[Any] = []
        if self.executable is not None:
            if to_host not in self._keep:
                self._keep[to_host] = tuple(
                    not (names & to_host or names <= self._wanted_next) for names in self._owners
                )
            outputs = self.executable.run(symbols, self.inputs(values), self._keep[to_host])
        for label, maker, limits in self._checks:
            made = maker(values, symbols, outputs)
            if isinstance(made, DeviceTensor) and made.defer_range_check(label, *limits(*symbols)):
                continue
            indices = made.read() if isinstance(made, Constant) else np.asarray(made)
            try:
                check_range(int(indices.min()), int(indices.max()), *limits(*symbols))
            except InputError as error:
                raise InputError(f"{label}: {error}") from None
        values.update({name: maker(values, symbols, outputs) for name, maker in self._makers.items()})

    def close(self) -> None:
        if self.executable is not None:
            self.executable.close()


def _is_like_a_shape(tensor: Tensor) -> bool:
    return tensor.dtype.kind in "iub" and isinstance(tensor.size, int) and tensor.size <= _SHAPE_ELEMENTS


def _constant_of(tensor: Tensor) -> Constant:
    folded = tensor.source if isinstance(tensor.source, Constant) else fold(tensor)
    if folded.dtype == tensor.dtype:
        return folded
    dtype = tensor.dtype
    return Constant(f"{folded.key} as {dtype}", folded.shape, dtype, lambda: folded.read().astype(dtype))
