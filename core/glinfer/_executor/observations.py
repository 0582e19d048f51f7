"""What a plan saw of its inputs, and whether the values of another run look the same."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from glinfer import dtypes
from glinfer._plan.lowering import NeedsHostError
from glinfer.backend import DeviceTensor
from glinfer.ir import Constant, Guards, Input, Size, Sym, Tensor
from glinfer.ir.graph import constant

#: A value's name, and its position in any sequences.
Path = tuple[Any, ...]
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


class Observations:
    """Turns a run's values into input tensors. A size that differed in an earlier plan becomes a symbol."""

    def __init__(self, values: Mapping[str, Any], history: dict[Hashable, int | None]) -> None:
        self.guards = Guards()
        self.paths: dict[Tensor, Path] = {}
        self._values, self._history = values, history
        self._symbols: dict[int, Sym] = {}
        self._outlines: dict[str, Hashable] = {}
        self._peeked: dict[Path, Hashable] = {}
        self._shape_sizes: list[Size] = []
        self._value_sizes: list[Size] = []
        self._seen: dict[tuple[int, ...], tuple[int, ...] | None] = {}

    def lookup(self, name: str) -> Any:
        self._outlines[name] = _outline(self._values[name], [])
        return self._traced(self._values[name], (name,))

    def _traced(self, value: Any, path: Path) -> Any:
        if isinstance(value, list):
            return [self._traced(item, (*path, n)) for n, item in enumerate(value)]
        if value is None or isinstance(value, Constant):
            return value and constant(value)
        if not isinstance(value, np.ndarray | DeviceTensor):
            raise NeedsHostError("a map is not a tensor")
        shape = [self._size((path, "shape", axis), n) for axis, n in enumerate(value.shape)]
        self._shape_sizes += shape
        tensor = Tensor(shape, value.dtype, Input(path[0], functools.partial(self._peek, path)))
        self.paths[tensor] = path
        return tensor

    def _peek(self, path: Path) -> dtypes.Array:
        array = np.asarray(value_at(self._values, path))
        numbers: list[int] = []
        self._peeked[path] = _contents(array, numbers)
        known = array.astype(dtypes.compute_type(array.dtype)).astype(object, order="C")
        for position, number in enumerate(numbers):
            known.flat[position] = size = self._size((path, "value", position), number)
            self._value_sizes.append(size)
        return known

    def _size(self, place: Hashable, value: int) -> Size:
        if self._history.setdefault(place, value) != value:
            self._history[place] = None
        # Sizes of 0 and 1 change what broadcasting means, so they are never symbols.
        if self._history[place] is not None or not 2 <= value <= _MAX_SYMBOL:
            return value
        if value not in self._symbols:
            self._symbols[value] = self.guards.symbol(value, max(2, value // _REACH), value * _REACH)
        return self._symbols[value]

    def finish(self) -> tuple[int, ...]:
        """Stop observing, once planning has recorded all its guards. Gives the symbols' values."""
        self._values = {}
        self._holds = self.guards.checker()
        return tuple(self._symbols)

    def match(self, values: dict[str, Any]) -> tuple[int, ...] | None:
        """The symbols' values in another run, if the plan serves it."""
        sizes: list[int] = []
        for name, outline in self._outlines.items():
            if _outline(values[name], sizes) != outline:
                return None
        for path, contents in self._peeked.items():
            if isinstance(values[path[0]], DeviceTensor):
                values[path[0]] = values[path[0]].numpy()  # once, however many plans are tried
            if _contents(value_at(values, path), sizes) != contents:
                return None
        key = tuple(sizes)
        if key not in self._seen:
            if len(self._seen) >= _REMEMBERED_SHAPES:
                self._seen.clear()
            self._seen[key] = self._solve(sizes)
        return self._seen[key]

    def _solve(self, sizes: list[int]) -> tuple[int, ...] | None:
        found: dict[Hashable, int] = {}
        for actual, seen in zip(sizes, self._shape_sizes + self._value_sizes, strict=True):
            if actual != (found.setdefault(seen.key, actual) if isinstance(seen, Sym) else seen):
                return None
        symbols = tuple(found[symbol.key] for symbol in self.guards.symbols)
        return symbols if self._holds(*symbols) else None
