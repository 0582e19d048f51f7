"""What a plan saw of its inputs, and whether the values of another run look the same."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from glinfer import dtypes
from glinfer._plan.lowering import NeedsHostError
from glinfer.backend import DeviceTensor
from glinfer.ir import Constant, Guards, Input, Size, Sym, Tensor
from glinfer.ir.graph import constant

#: A value's name, and its position in any sequences.
Path = tuple[Any, ...]
#: For each place where a size was seen, that size, or None once it has changed.
History = dict[Hashable, int | None]
#: A plan with a symbol serves sizes up to this many times larger or smaller, where its kernels are still apt.
_REACH = 8
_MAX_SYMBOL = 1 << 27
_SYMBOLIC_VALUES = 16
_REMEMBERED_SHAPES = 256


def value_at(values: Mapping[str, Any], path: Path) -> Any:
    value = values[path[0]]
    for position in path[1:]:
        value = value[position]
    return value


def _outline(value: Any, sizes: list[int]) -> Hashable:
    """What must be equal for a plan to serve. The sizes, which may differ, are appended."""
    if isinstance(value, np.ndarray | DeviceTensor):
        sizes += value.shape
        return value.dtype, len(value.shape)
    if isinstance(value, list):
        return tuple([_outline(item, sizes) for item in value])
    return value.key if isinstance(value, Constant) else type(value).__name__


def _contents(value: Any, sizes: list[int]) -> Hashable:
    array = np.asarray(value)
    if array.dtype in (dtypes.INT32, dtypes.INT64) and array.size <= _SYMBOLIC_VALUES:
        sizes += array.ravel().tolist()
        return array.shape
    return array.shape, tuple(array.flat) if array.dtype == dtypes.STRING else array.tobytes()


def _sizes_by_place(value: Any, path: Path) -> Iterator[tuple[Hashable, int]]:
    if isinstance(value, list):
        for position, item in enumerate(value):
            yield from _sizes_by_place(item, (*path, position))
    elif isinstance(value, np.ndarray | DeviceTensor):
        yield from (((path, "shape", axis), n) for axis, n in enumerate(value.shape))


def situation(values: Mapping[str, Any], history: History) -> list[Any]:
    """What tells apart the plans that some values could get. Of a size that has changed, it has only the magnitude."""
    described: list[Any] = [bool(history)]
    for name, value in values.items():
        sizes = [n if history.get(at, n) == n else -n.bit_length() for at, n in _sizes_by_place(value, (name,))]
        described.append((name, _outline(value, []), sizes))
    return described


def _has_changed(history: History, place: Hashable, size: int) -> bool:
    if history.setdefault(place, size) != size:
        history[place] = None
    return history[place] is None


@dataclass(frozen=True, eq=False)
class Conditions:
    """What a run's values must look like for a plan to serve them."""

    guards: Guards = field(default_factory=Guards)
    outlines: dict[str, Hashable] = field(default_factory=dict)
    peeked: dict[Path, Hashable] = field(default_factory=dict)
    #: The sizes in shapes, and those among peeked values, each with its place.
    shape_sizes: list[tuple[Hashable, Size]] = field(default_factory=list)
    value_sizes: list[tuple[Hashable, Size]] = field(default_factory=list)


class Observations:
    """Turns a run's values into input tensors. A size that differed in an earlier plan becomes a symbol."""

    def __init__(self, values: Mapping[str, Any], history: History) -> None:
        self.conditions = Conditions()
        self.guards = self.conditions.guards
        self.paths: dict[Tensor, Path] = {}
        self._values, self._history = values, history
        self._symbols: dict[int, Sym] = {}

    def lookup(self, name: str) -> Any:
        self.conditions.outlines[name] = _outline(self._values[name], [])
        return self._traced(self._values[name], (name,))

    def _traced(self, value: Any, path: Path) -> Any:
        if isinstance(value, list):
            return [self._traced(item, (*path, n)) for n, item in enumerate(value)]
        if value is None or isinstance(value, Constant):
            return value and constant(value)
        if not isinstance(value, np.ndarray | DeviceTensor):
            raise NeedsHostError("a map is not a tensor")
        shape = [self._size(place, n, self.conditions.shape_sizes) for place, n in _sizes_by_place(value, path)]
        tensor = Tensor(shape, value.dtype, Input(path[0], functools.partial(self._peek, path)))
        self.paths[tensor] = path
        return tensor

    def _peek(self, path: Path) -> dtypes.Array:
        array = np.asarray(value_at(self._values, path))
        numbers: list[int] = []
        self.conditions.peeked[path] = _contents(array, numbers)
        known = array.astype(dtypes.compute_type(array.dtype)).astype(object, order="C")
        for position, number in enumerate(numbers):
            known.flat[position] = self._size((path, "value", position), number, self.conditions.value_sizes)
        return known

    def _size(self, place: Hashable, value: int, record: list[tuple[Hashable, Size]]) -> Size:
        size: Size = value
        # Sizes of 0 and 1 change what broadcasting means, so they are never symbols.
        if _has_changed(self._history, place, value) and 2 <= value <= _MAX_SYMBOL:
            if value not in self._symbols:
                self._symbols[value] = self.guards.symbol(value, max(2, value // _REACH), value * _REACH)
            size = self._symbols[value]
        record.append((place, size))
        return size

    def finish(self) -> tuple[int, ...]:
        """Let go of the run's values. Gives those of the symbols."""
        self._values = {}
        return tuple(self._symbols)


class Matcher:
    """Tests runs against conditions, which must have all their guards by now."""

    def __init__(self, conditions: Conditions) -> None:
        self._conditions = conditions
        self._sizes = conditions.shape_sizes + conditions.value_sizes
        self._holds: Callable[..., bool] = conditions.guards.checker()
        self._seen: dict[tuple[int, ...], tuple[int, ...] | None] = {}

    def match(self, values: dict[str, Any]) -> tuple[int, ...] | None:
        """The symbols' values in a run, if the plan serves it."""
        key = self._sizes_in(values)
        if key is None:
            return None
        if key not in self._seen:
            if len(self._seen) >= _REMEMBERED_SHAPES:
                self._seen.clear()
            self._seen[key] = self._solve(key)
        return self._seen[key]

    def add_to(self, history: History, values: dict[str, Any]) -> None:
        """Note the sizes of a run that matches, as planning for it would have."""
        for (place, _), size in zip(self._sizes, self._sizes_in(values) or (), strict=True):
            _has_changed(history, place, size)

    def _sizes_in(self, values: dict[str, Any]) -> tuple[int, ...] | None:
        sizes: list[int] = []
        for name, outline in self._conditions.outlines.items():
            if _outline(values[name], sizes) != outline:
                return None
        for path, contents in self._conditions.peeked.items():
            if isinstance(values[path[0]], DeviceTensor):
                values[path[0]] = values[path[0]].numpy()  # once, however many plans are tried
            if _contents(value_at(values, path), sizes) != contents:
                return None
        return tuple(sizes)

    def _solve(self, sizes: tuple[int, ...]) -> tuple[int, ...] | None:
        found: dict[Hashable, int] = {}
        for actual, (_, seen) in zip(sizes, self._sizes, strict=True):
            if actual != (found.setdefault(seen.key, actual) if isinstance(seen, Sym) else seen):
                return None
        symbols = tuple(found[symbol.key] for symbol in self._conditions.guards.symbols)
        return symbols if self._holds(*symbols) else None
