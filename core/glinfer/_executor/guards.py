"""Guards: records what planning assumed of a stage's inputs, and tests the inputs of later runs against that."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from glinfer import dtypes, ir
from glinfer._executor.free_axes import FreeAxes, Place
from glinfer._executor.stage import Outline, Path, Stage, holds_sizes, outline_of
from glinfer._plan.lowering import NeedsHostError
from glinfer.backend import DeviceTensor
from glinfer.dtypes import Array
from glinfer.ir import Constant, Input, Size, Tensor
from glinfer.ir.graph import constant
from glinfer.ir.known import known_values
from glinfer.program import Formula, Pattern, evaluator


def _contents(array: Array) -> bytes:
    return repr(array.tolist()).encode() if array.dtype == dtypes.STRING else array.tobytes()


class Observer:
    """Turns a run's values into a plan's inputs, with symbols for the sizes that `axes` leaves free."""

    def __init__(self, values: Mapping[str, Any], axes: FreeAxes) -> None:
        self.symbols, self._axes = axes.new_symbols(), axes
        self.outlines: dict[str, Outline] = {}
        self.patterns: list[Pattern] = []
        #: The position of each input among the patterns.
        self.positions: dict[Tensor, int] = {}
        self._values = values
        self._tensors: list[Array | DeviceTensor] = []
        self._traced: dict[str, Any] = {}

    def lookup(self, name: str) -> Any:
        """A value as operators take it."""
        if name not in self._traced:
            self.outlines[name] = outline_of(self._values[name], self._tensors)
            self._traced[name] = self._trace(self._values[name], (name,))
        return self._traced[name]

    def start_again(self) -> None:
        """Make new inputs from what has been learnt. All that was read is read again, so each symbol has a place."""
        names, read = list(self._traced), [pattern.elements is not None for pattern in self.patterns]
        self.symbols.start_again()
        self.outlines, self.patterns, self.positions, self._tensors, self._traced = {}, [], {}, [], {}
        for name in names:
            self.lookup(name)
        for tensor, was_read in zip(self.positions, read, strict=True):
            if was_read:
                known_values(tensor)

    def finish(self) -> None:
        """Let go of the run's values."""
        self._values, self._tensors = {}, []

    def _trace(self, value: Any, path: Path) -> Any:
        if isinstance(value, list):
            return [self._trace(item, (*path, n)) for n, item in enumerate(value)]
        if value is None or isinstance(value, Constant):
            return value and constant(value)
        if not isinstance(value, np.ndarray | DeviceTensor):
            raise NeedsHostError("a map is not a tensor")
        shape = [self._size((path, axis), size) for axis, size in enumerate(value.shape)]
        tensor = Tensor(shape, value.dtype, Input(path[0], functools.partial(self._peek, path, len(self.patterns))))
        self.positions[tensor] = len(self.patterns)
        self.patterns.append(Pattern(value.dtype, ir.formulas(shape)))
        return tensor

    def _peek(self, path: Path, position: int) -> Array:
        array = np.asarray(self._tensors[position])
        known = array.astype(dtypes.compute_type(array.dtype)).astype(object, order="C")
        pattern = replace(self.patterns[position], contents=_contents(array))
        if holds_sizes(array):
            for n, number in enumerate(array.ravel().tolist()):
                known.flat[n] = self._size((path, ("element", n)), number)
            pattern = replace(self.patterns[position], elements=ir.formulas(known.flat))
        self.patterns[position] = pattern
        for size in list(self.positions)[position].shape:
            int(size)  # the values have this shape
        return known

    def _size(self, place: Place, value: int) -> Size:
        axis = self._axes.axis(place, value)
        return value if axis is None else self.symbols.size(axis, value)


class Matcher:
    """Tests a run's values against a stage's patterns and guards."""

    def __init__(self, stage: Stage) -> None:
        self._stage, patterns = stage, stage.plan.inputs
        self._types = [(pattern.dtype, len(pattern.shape)) for pattern in patterns]
        self._read = [(n, p) for n, p in enumerate(patterns) if p.elements is not None or p.contents is not None]
        sizes: list[Any] = [size for pattern in patterns for size in pattern.shape]
        sizes += [size for _, pattern in self._read for size in pattern.elements or ()]
        places = {size[1]: n for n, size in reversed(list(enumerate(sizes))) if _is_symbol(size)}
        self._sizes, self._places = sizes, [places[symbol] for symbol in sorted(places)]
        self._sizes_at, self._guards_at = evaluator(sizes), evaluator(stage.plan.guards)

    def match(self, values: dict[str, Any]) -> tuple[int, ...] | None:
        """The values of the symbols in a run, or None if the stage does not serve it."""
        symbols, sizes = self._read_sizes(values)
        return (
            symbols
            if sizes is not None and self._sizes_at(*symbols) == sizes and all(self._guards_at(*symbols))
            else None
        )

    def failed_guards(self, values: dict[str, Any]) -> set[Formula]:
        """The guards and the sizes of patterns that a run does not meet."""
        symbols, sizes = self._read_sizes(values)
        if sizes is None:
            return set()
        unequal = zip(self._sizes, self._sizes_at(*symbols), sizes, strict=True)
        outcomes = zip(self._stage.plan.guards, self._guards_at(*symbols), strict=True)
        return {size for size, a, b in unequal if a != b} | {guard for guard, holds in outcomes if not holds}

    def _read_sizes(self, values: dict[str, Any]) -> tuple[tuple[int, ...], tuple[int, ...] | None]:
        """The symbols' values and all the sizes in a run. The sizes are None if it has other types or contents."""
        tensors = self._stage.tensors_in(values)
        if tensors is None or [(tensor.dtype, len(tensor.shape)) for tensor in tensors] != self._types:
            return (), None
        sizes = [size for tensor in tensors for size in tensor.shape]
        for position, pattern in self._read:
            array = self._read_back(tensors[position], values)
            if pattern.elements is not None and array.size == len(pattern.elements):
                sizes += array.ravel().tolist()
            elif pattern.elements is not None or _contents(array) != pattern.contents:
                return (), None
        return tuple([sizes[place] for place in self._places]), tuple(sizes)

    def _read_back(self, tensor: Array | DeviceTensor, values: dict[str, Any]) -> Array:
        """A tensor as an array, which takes its place, so that it is read once however many stages are tried."""
        array = np.asarray(tensor)
        if array is not tensor:
            values.update({name: array for name in self._stage.inputs if values[name] is tensor})
        return array


def _is_symbol(size: Any) -> bool:
    return isinstance(size, tuple) and size[0] == "symbol"
