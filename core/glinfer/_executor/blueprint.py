"""A stretch of nodes, planned, as data: what to give the device, and where each of its results comes from."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from glinfer._executor.observations import Observations, Path
from glinfer._frontend.tensors import SMALL_ELEMENTS
from glinfer._plan.folding import fold
from glinfer._plan.scheduling import make_schedule
from glinfer._registry import Registry
from glinfer.backend import Device, Schedule
from glinfer.dtypes import Array, DType
from glinfer.ir import Constant, Depends, Shape, Size, Sym, Tensor
from glinfer.ir.graph import Recipe
from glinfer.ir.known import known_values
from glinfer.tensor.views import RangeCheck

_SHAPE_ELEMENTS = 16


@dataclass(frozen=True, eq=False)
class FromSizes:
    """An array that the host makes from the symbols. An empty one has no elements."""

    elements: tuple[Size, ...]
    shape: Shape
    dtype: DType


#: A sequence, a fixed value, the path of one of the run's values, an array of sizes, or an output of the device.
Source: TypeAlias = "list[Source] | Constant | Path | FromSizes | int | None"


@dataclass(frozen=True, eq=False)
class Blueprint:
    results: dict[str, Source]
    #: A node's label, its indices, and the range in which they must lie.
    checks: list[tuple[str, Source, Size, Size]]
    schedule: Schedule | None
    #: Where each of the schedule's inputs lies among the run's values.
    paths: list[Path]
    #: The results that hold each of the schedule's outputs. None stands for a check.
    owners: list[set[str | None]]
    #: The results that are read on the host right after it.
    wanted_next: set[str | None]


def draw_up(
    results: Mapping[str, Any],
    ranges: Sequence[RangeCheck],
    wanted_next: Collection[str],
    seen: Observations,
    registry: Registry,
    device: Device,
) -> Blueprint:
    """How to compute `results` from what `seen` observed."""
    outputs = _Outputs(seen.paths)
    sources = {name: outputs.source(name, value) for name, value in results.items()}
    checks = [(c.label, outputs.source(None, c.values), c.low, c.high) for c in ranges]
    schedule = make_schedule(list(outputs.computed), seen.guards, registry, device) if outputs.computed else None
    paths = [seen.paths[x] for x in schedule.inputs] if schedule else []
    return Blueprint(sources, checks, schedule, paths, outputs.owners, {None, *wanted_next})


class _Outputs:
    """Gathers the tensors that only the device can give."""

    def __init__(self, paths: Mapping[Tensor, Path]) -> None:
        self._paths = paths
        self.computed: dict[Tensor, int] = {}
        self.owners: list[set[str | None]] = []

    def source(self, name: str | None, value: Any) -> Source:
        if isinstance(value, list):
            return [self.source(name, item) for item in value]
        if value is None or value.depends == Depends.NOTHING:
            return None if value is None else _constant_of(value)
        if value in self._paths:
            return self._paths[value]
        if value.size == 0:
            return FromSizes((), value.shape, value.dtype)
        if value.depends == Depends.SIZES and _is_like_a_shape(value):
            known = known_values(value)
            return FromSizes(tuple(n if isinstance(n, Sym) else int(n) for n in known.flat), known.shape, value.dtype)
        position = self.computed.setdefault(value, len(self.computed))
        if position == len(self.owners):
            self.owners.append(set())
        self.owners[position].add(name)
        return position


def _is_like_a_shape(tensor: Tensor) -> bool:
    return tensor.dtype.kind in "iub" and isinstance(tensor.size, int) and tensor.size <= _SHAPE_ELEMENTS


def _constant_of(tensor: Tensor) -> Constant:
    folded = tensor.source if isinstance(tensor.source, Constant) else fold(tensor)
    typed = folded if folded.dtype == tensor.dtype else _Converted(folded, tensor.dtype).constant()
    return typed if is_keyed_by_session(typed) else Constant.of(typed.read())


def is_keyed_by_session(value: Any) -> bool:
    """Whether a value holds a constant too large to be keyed by its contents. No other session has that key."""
    if isinstance(value, list):
        return any(map(is_keyed_by_session, value))
    return isinstance(value, Constant) and math.prod(value.shape) > SMALL_ELEMENTS


@dataclass(frozen=True, eq=False)
class _Converted(Recipe):
    original: Constant
    dtype: DType

    def __call__(self) -> Array:
        return self.original.read().astype(self.dtype)

    def constant(self) -> Constant:
        return Constant(f"{self.original.key} as {self.dtype}", self.original.shape, self.dtype, self)
