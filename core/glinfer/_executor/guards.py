"""Guards: records what planning assumed of a stage's inputs, and tests the inputs of later runs against that."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from glinfer import dtypes, ir
from glinfer._executor.stage import Outline, Stage, outline_of
from glinfer._plan.lowering import NeedsHostError
from glinfer.backend import DeviceTensor
from glinfer.dtypes import Array
from glinfer.ir import Constant, Guards, Input, Size, Sym, Tensor
from glinfer.ir.graph import constant
from glinfer.program import Pattern, evaluator

#: A value's name, and its position in any sequences.
Path = tuple[Any, ...]
#: For each place where a size was seen, that size, or None once it has changed.
History = dict[Hashable, int | None]
#: A plan with a symbol serves sizes up to this many times larger or smaller, where its kernels are still apt.
_REACH = 8
_MAX_SYMBOL = 1 << 27
_SYMBOLIC_VALUES = 16


def tensors_by_path(value: Any, path: Path) -> Iterator[tuple[Path, Array | DeviceTensor]]:
    if isinstance(value, list):
        for position, item in enumerate(value):
            yield from tensors_by_path(item, (*path, position))
    elif isinstance(value, np.ndarray | DeviceTensor):
        yield path, value


def holds_sizes(tensor: Array | DeviceTensor) -> bool:
    """Whether a tensor is like a shape, so that its elements may be symbols."""
    return tensor.dtype in (dtypes.INT32, dtypes.INT64) and math.prod(tensor.shape) <= _SYMBOLIC_VALUES


def _contents(array: Array) -> bytes:
    return repr(array.tolist()).encode() if array.dtype == dtypes.STRING else array.tobytes()


def size_class(values: Mapping[str, Any], history: History) -> list[Any]:
    """What tells apart the plans that some values could get. Of a size that has changed, it has only the magnitude."""
    described: list[Any] = [bool(history)]
    for name, value in values.items():
        described.append((name, outline_of(value, [])))
        for path, tensor in tensors_by_path(value, (name,)):
            sizes = enumerate(tensor.shape)
            described += [
                tensor.dtype,
                [n if history.get((path, axis), n) == n else -n.bit_length() for axis, n in sizes],
            ]
    return described


def _has_changed(history: History, place: Hashable, size: int) -> bool:
    if history.setdefault(place, size) != size:
        history[place] = None
    return history[place] is None


def add_to_history(stage: Stage, values: Mapping[str, Any], history: History) -> None:
    """Note the sizes of a run that a stage serves, as planning for that run would have."""
    tensors = (pair for name in stage.inputs for pair in tensors_by_path(values[name], (name,)))
    for (path, tensor), pattern in zip(tensors, stage.plan.inputs, strict=True):
        for axis, size in enumerate(tensor.shape):
            _has_changed(history, (path, axis), size)
        for position, number in enumerate(np.asarray(tensor).ravel().tolist() if pattern.elements else ()):
            _has_changed(history, (path, "element", position), number)


class Observer:
    """Turns a run's values into a plan's inputs. A size that differed in an earlier plan becomes a symbol."""

    def __init__(self, values: Mapping[str, Any], history: History) -> None:
        self.guards = Guards()
        self.outlines: dict[str, Outline] = {}
        self.patterns: list[Pattern] = []
        #: The position of each input among the patterns.
        self.positions: dict[Tensor, int] = {}
        self._values, self._history = values, history
        self._tensors: list[Array | DeviceTensor] = []
        self._symbols: dict[int, Sym] = {}

    def lookup(self, name: str) -> Any:
        """A value as operators take it. Each name must be looked up only once."""
        self.outlines[name] = outline_of(self._values[name], self._tensors)
        return self._traced(self._values[name], (name,))

    def finish(self) -> tuple[int, ...]:
        """Let go of the run's values, and give those of the symbols."""
        self._values, self._tensors = {}, []
        return tuple(self._symbols)

    def _traced(self, value: Any, path: Path) -> Any:
        if isinstance(value, list):
            return [self._traced(item, (*path, n)) for n, item in enumerate(value)]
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
        if holds_sizes(array):
            for n, number in enumerate(array.ravel().tolist()):
                known.flat[n] = self._size((path, "element", n), number)
            self.patterns[position] = replace(self.patterns[position], elements=ir.formulas(known.flat))
        else:
            self.patterns[position] = replace(self.patterns[position], contents=_contents(array))
        return known

    def _size(self, place: Hashable, value: int) -> Size:
        # Sizes of 0 and 1 change what broadcasting means, so they are never symbols.
        if not (_has_changed(self._history, place, value) and 2 <= value <= _MAX_SYMBOL):
            return value
        if value not in self._symbols:
            self._symbols[value] = self.guards.symbol(value, max(2, value // _REACH), value * _REACH)
        return self._symbols[value]


class Matcher:
    """Tests a run's values against a stage's patterns and guards."""

    def __init__(self, stage: Stage) -> None:
        self._stage, patterns = stage, stage.plan.inputs
        self._types = [(pattern.dtype, len(pattern.shape)) for pattern in patterns]
        self._read = [(n, p) for n, p in enumerate(patterns) if p.elements is not None or p.contents is not None]
        sizes: list[Any] = [size for pattern in patterns for size in pattern.shape]
        sizes += [size for _, pattern in self._read for size in pattern.elements or ()]
        places = {size[1]: n for n, size in reversed(list(enumerate(sizes))) if _is_symbol(size)}
        self._symbols = [operator.itemgetter(places[symbol]) for symbol in sorted(places)]
        self._sizes_at, self._guards_at = evaluator(sizes), evaluator(stage.plan.guards)

    def match(self, values: dict[str, Any]) -> tuple[int, ...] | None:
        """The values of the symbols in a run, or None if the stage does not serve it."""
        tensors = self._stage.tensors_in(values)
        if tensors is None or [(tensor.dtype, len(tensor.shape)) for tensor in tensors] != self._types:
            return None
        sizes = [size for tensor in tensors for size in tensor.shape]
        for position, pattern in self._read:
            array = self._read_back(tensors[position], values)
            if pattern.elements is not None and array.size == len(pattern.elements):
                sizes += array.ravel().tolist()
            elif pattern.elements is not None or _contents(array) != pattern.contents:
                return None
        symbols = tuple([take(sizes) for take in self._symbols])
        return symbols if self._sizes_at(*symbols) == tuple(sizes) and all(self._guards_at(*symbols)) else None

    def _read_back(self, tensor: Array | DeviceTensor, values: dict[str, Any]) -> Array:
        """A tensor as an array, which takes its place, so that it is read once however many stages are tried."""
        array = np.asarray(tensor)
        if array is not tensor:
            values.update({name: array for name in self._stage.inputs if values[name] is tensor})
        return array


def _is_symbol(size: Any) -> bool:
    return isinstance(size, tuple) and size[0] == "symbol"
