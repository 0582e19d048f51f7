"""A blueprint, loaded on its device: runs it, and turns its results into named values."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from glinfer._executor.blueprint import Blueprint, FromSizes, Source
from glinfer._executor.observations import value_at
from glinfer.backend import Device, DeviceTensor
from glinfer.errors import InputError
from glinfer.ir import Constant, Guards
from glinfer.tensor.views import check_range

#: Makes a value from the run's values, the symbols' values and the device's results.
_Maker = Callable[[Mapping[str, Any], tuple[int, ...], Sequence[Any]], Any]
_Check = tuple[str, _Maker, Callable[..., tuple[int, ...]]]


class Plan:
    def __init__(self, blueprint: Blueprint, guards: Guards, device: Device) -> None:
        self.schedule = blueprint.schedule
        self.executable = None if self.schedule is None else device.load(self.schedule)
        self._paths, self._owners, self._wanted_next = blueprint.paths, blueprint.owners, blueprint.wanted_next
        self._keep: dict[frozenset[str], tuple[bool, ...]] = {}
        self._makers = {name: _maker(source, guards) for name, source in blueprint.results.items()}
        self._early_checks: list[_Check] = []
        self._late_checks: list[_Check] = []
        for label, source, low, high in blueprint.checks:
            checks = self._late_checks if isinstance(source, int) else self._early_checks
            checks.append((label, _maker(source, guards), guards.evaluator([low, high])))

    def inputs(self, values: Mapping[str, Any]) -> list[Any]:
        return [value_at(values, path) for path in self._paths]

    def run(self, values: dict[str, Any], symbols: tuple[int, ...], to_host: frozenset[str]) -> None:
        """Add the results to `values`. Those not named in `to_host` may stay on the device."""
        outputs: list[Any] = []
        _check(self._early_checks, values, symbols, outputs)  # first, since a device may refuse a huge index
        if self.executable is not None:
            if to_host not in self._keep:
                self._keep[to_host] = tuple(
                    not (names & to_host or names <= self._wanted_next) for names in self._owners
                )
            outputs = self.executable.run(symbols, self.inputs(values), self._keep[to_host])
        _check(self._late_checks, values, symbols, outputs)
        values.update({name: maker(values, symbols, outputs) for name, maker in self._makers.items()})

    def close(self) -> None:
        if self.executable is not None:
            self.executable.close()


def _check(checks: list[_Check], values: Mapping[str, Any], symbols: tuple[int, ...], outputs: Sequence[Any]) -> None:
    for label, maker, limits in checks:
        made = maker(values, symbols, outputs)
        if isinstance(made, DeviceTensor) and made.defer_range_check(label, *limits(*symbols)):
            continue
        indices = made.read() if isinstance(made, Constant) else np.asarray(made)
        try:
            check_range(int(indices.min()), int(indices.max()), *limits(*symbols))
        except InputError as error:
            raise InputError(f"{label}: {error}") from None


def _maker(source: Source, guards: Guards) -> _Maker:
    if isinstance(source, int):
        return lambda _, __, outputs: outputs[source]
    if isinstance(source, tuple):
        return lambda values, *_: value_at(values, source)
    if isinstance(source, list):
        items = [_maker(item, guards) for item in source]
        return lambda *run: [item(*run) for item in items]
    if isinstance(source, FromSizes):
        elements, shape, dtype = guards.evaluator(source.elements), guards.evaluator(source.shape), source.dtype
        return lambda _, symbols, __: np.array(elements(*symbols), dtype).reshape(shape(*symbols))
    return lambda *_: source
