"""Decides which of a stage's sizes become symbols."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from glinfer._executor.stage import Path, Stage, outline_of, tensors_by_path
from glinfer._executor.symbols import Axis, Symbols

#: The elements of a float tensor in the largest binding. Sums of a few such sizes still fit an index.
LARGEST = 1 << 29
#: A value's path, and one of its axes or ("element", position).
Place = tuple[Path, Any]
#: What is known of a size before it is seen: that it is FIXED, or a name that it shares with others, or None.
Declared = Callable[[Place], Hashable]
FIXED = object()
_TYPICAL_BATCH, _TYPICAL_LENGTH = 3, 224
_REACH = 8


class FreeAxes(ABC):
    """The choice for the stages that begin at one node. It remembers the sizes that it has been asked about."""

    def __init__(self, changed: Iterable[Place] = ()) -> None:
        self._history: dict[Place, int | None] = dict.fromkeys(changed)

    @abstractmethod
    def axis(self, place: Place, value: int) -> Axis | None:
        """The symbol for a size, or None to fix the plan to it."""

    @abstractmethod
    def new_symbols(self) -> Symbols: ...

    @abstractmethod
    def prepare(self, values: Mapping[str, Any]) -> list[Any]:
        """Look at a run that no stage serves. Gives what tells apart the plans that it could get, for a cache key."""

    def note(self, stage: Stage, values: Mapping[str, Any]) -> None:  # noqa: B027
        """Remember a run that a cached stage serves, as planning for it would have."""

    def _has_changed(self, place: Place, size: int) -> bool:
        if self._history.setdefault(place, size) != size:
            self._history[place] = None
        return self._history[place] is None


class ChangedAxes(FreeAxes):
    """A size becomes a symbol once it has changed, for up to eight times more or less, where its kernels are apt."""

    def axis(self, place: Place, value: int) -> Axis | None:
        if self._has_changed(place, value) and 2 <= value <= LARGEST // _REACH:
            return Axis(None, max(2, value // _REACH), value * _REACH)
        return None

    def new_symbols(self) -> Symbols:
        return Symbols(for_all_sizes=False)

    def prepare(self, values: Mapping[str, Any]) -> list[Any]:
        sizes = [n if self._history.get(place, n) == n else -n.bit_length() for place, n in _sizes_in(values)]
        return [bool(self._history), _structure(values), sizes]

    def note(self, stage: Stage, values: Mapping[str, Any]) -> None:
        tensors = (pair for name in stage.inputs for pair in tensors_by_path(values[name], (name,)))
        for (path, tensor), pattern in zip(tensors, stage.plan.inputs, strict=True):
            for axis, size in enumerate(tensor.shape):
                self._has_changed((path, axis), size)
            for position, number in enumerate(np.asarray(tensor).ravel().tolist() if pattern.elements else ()):
                self._has_changed((path, ("element", position)), number)


class AllAxes(FreeAxes):
    """Every size not known to be fixed is a symbol, for any value. The plan is the same whichever came first."""

    def __init__(self, declared: Declared) -> None:
        super().__init__()
        self._declared = declared
        #: Exporters reuse names. Once two axes of one name have differed, no names are trusted.
        self._trusts_names = True

    def axis(self, place: Place, value: int) -> Axis | None:
        is_element, name = isinstance(place[1], tuple), self._declared(place)
        if abs(value) > LARGEST or (name is FIXED and not self._has_changed(place, value)):
            return None
        key = name if name is not None and name is not FIXED and self._trusts_names else place
        return Axis(key, -LARGEST * is_element, LARGEST, _TYPICAL_BATCH if place[1] == 0 else _TYPICAL_LENGTH)

    def new_symbols(self) -> Symbols:
        return Symbols(for_all_sizes=True, exact_indices=1 << 31)

    def prepare(self, values: Mapping[str, Any]) -> list[Any]:
        named: dict[Hashable, int] = {}
        for place, size in _sizes_in(values):
            if (name := self._declared(place)) is not FIXED and name is not None:
                self._trusts_names &= named.setdefault(name, size) == size
        fixed = [None if self.axis(place, size) else size for place, size in _sizes_in(values)]
        return [self._trusts_names, _structure(values), fixed]


def _sizes_in(values: Mapping[str, Any]) -> Iterator[tuple[Place, int]]:
    for name, value in values.items():
        for path, tensor in tensors_by_path(value, (name,)):
            yield from (((path, axis), size) for axis, size in enumerate(tensor.shape))


def _structure(values: Mapping[str, Any]) -> list[Any]:
    tensors: list[Any] = []
    outlines = [(name, outline_of(value, tensors)) for name, value in values.items()]
    return [outlines, [(x.dtype, len(x.shape)) for x in tensors]]
