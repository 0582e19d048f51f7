"""Visits a sample of the sizes in some ranges, so that there are plans for all of them."""

import itertools
import logging
import math
import random
from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from glinfer._executor.draws import COUNTERS, counters
from glinfer._executor.loaded import LoadedStage
from glinfer._executor.planner import Planner
from glinfer._session.feeds import listed
from glinfer.errors import GlinferError, InputError, ModelError

_log = logging.getLogger("glinfer")
#: A value for each free axis. The key of an axis that has no name is its input and its position.
Point = dict[Hashable, int]
_Case = TypeVar("_Case")
#: What an axis that is given no range is tried at.
_UNNAMED = 1, 64
_MOST_POINTS, _STEPS_ALONG_AN_AXIS, _MOST_REPAIRS = 400, 128, 4


def checked_ranges(sizes: Mapping[str, Any], axes: Collection[Hashable]) -> dict[str, tuple[int, int]]:
    """The least and the greatest size that a user gave for some of a model's axes."""
    if not isinstance(sizes, Mapping):
        raise InputError(f'sizes must be a dict such as {{"batch": (1, 32)}}, not {sizes!r}')
    if unknown := [name for name in sizes if name not in axes]:
        names = listed(name for name in axes if isinstance(name, str))
        raise InputError(f"the model has no axis {listed(unknown)}: its named axes are {names}")
    return {name: _range(name, given) for name, given in sizes.items()}


class Coverage(ABC, Generic[_Case]):
    """A case is whatever tells runs apart besides their sizes. `fill` is the number that made-up inputs hold."""

    #: Whether a point is run although a first stage serves it. Only a run shows what the later stages need.
    runs_every_point = False

    def __init__(self, axes: Collection[Hashable], sizes: Mapping[str, Any], planner: Planner) -> None:
        self._given, self._planner = checked_ranges(sizes, axes), planner
        given: Mapping[Any, tuple[int, int]] = self._given
        self.ranges = {axis: given.get(axis, _UNNAMED) for axis in axes}
        self._failure: GlinferError | None = None
        self._refused: set[Hashable] = set()

    @abstractmethod
    def first_stages(self) -> Sequence[LoadedStage]: ...

    @abstractmethod
    def values(self, point: Point, case: _Case) -> dict[str, Any]:
        """What a first stage is matched against."""

    @abstractmethod
    def run(self, point: Point, case: _Case, fill: int) -> None: ...

    def cover(self, cases: Iterable[_Case]) -> None:
        """Make plans until they serve all the points. Raises if the model takes none of those."""
        served = False
        for case in cases:
            for position, values in enumerate(dict.fromkeys(map(tuple, self.points()))):
                point = dict(zip(self.ranges, values, strict=True))
                served |= self._serve(point, case, must_run=position < 3 or not served)
        if not served and (failure := self._failure) is not None:
            if not self.ranges:
                raise failure
            raise type(failure)(f"the model runs at none of the sizes that were tried: {failure}")

    def points(self) -> Iterator[Sequence[int]]:
        """The middle, the two ends, a sample of the grid of powers of two, and each axis alone from the upper end."""
        ladders = [_ladder(*ends) for ends in self.ranges.values()]
        middle, low, high = ([pick(x) for x in ladders] for pick in (lambda x: x[len(x) // 2], min, max))
        yield from (middle, low, high)
        yield from sample_of_grid(ladders, _MOST_POINTS)
        for axis, (start, end) in enumerate(self.ranges.values()):
            for value in range(start, end, (end - start) // _STEPS_ALONG_AN_AXIS + 1):
                yield [*high[:axis], value, *high[axis + 1 :]]

    def _serve(self, point: Point, case: _Case, *, must_run: bool) -> bool:
        """Whether there is now a plan for a point, or for the nearest one at which the model's sizes agree."""
        for _ in range(_MOST_REPAIRS):
            values, stages = self.values(point, case) | {COUNTERS: counters()}, self.first_stages()
            is_served = any(stage.match(dict(values)) is not None for stage in stages)
            if is_served and not (must_run or self.runs_every_point):
                return True
            # Sizes that miss the same guards fail for the same reason, unless one of them broadcasts.
            missed = frozenset(guard for stage in stages for guard in stage.matcher.failed_guards(dict(values)))
            kind = case, missed or tuple(point.values()), tuple(size == 1 for size in point.values())
            if kind in self._refused:
                return False
            if self._try(point, case):
                return True
            self._refused.add(kind)
            symbols = self._planner.latest_symbols
            repairs = [repair for repair in symbols.last_mismatch() if self._allows(*repair)] if symbols else []
            if not repairs:
                break
            point = point | dict(repairs[-1:])
        return False

    def _allows(self, axis: Hashable, size: int) -> bool:
        low, high = self._given.get(axis, (0, size)) if isinstance(axis, str) else (0, size)
        return axis in self.ranges and low <= size <= high

    def _try(self, point: Point, case: _Case) -> bool:
        planner, before = self._planner, self._planner.plans_made
        for fill in (1, 0):  # ones suit a mask, and zeros any index
            planner.latest_symbols = None
            try:
                self.run(point, case, fill)
            except (InputError, ModelError) as error:
                self._failure = self._failure or error
                if planner.plans_made == before and planner.latest_symbols is not None:
                    break  # planning refused the sizes, so other data would not help
            else:
                if planner.plans_made > before:
                    _log.info("prepared %s", ", ".join(f"{axis}={size}" for axis, size in point.items()) or "the model")
                return True
        return False


def sample_of_grid(axes: Sequence[Sequence[int]], most: int) -> Iterable[Sequence[int]]:
    """All the points of a grid, or if they are too many, the same random ones each time."""
    if math.prod(map(len, axes)) <= most:
        return itertools.product(*axes)
    generator = random.Random(0)
    return (list(map(generator.choice, axes)) for _ in range(most))


def _range(name: str, given: Any) -> tuple[int, int]:
    ends = tuple(given) if isinstance(given, tuple | list) else (given, given)
    if len(ends) != 2 or not all(isinstance(n, int | np.integer) for n in ends) or not 0 <= ends[0] <= ends[1]:
        raise InputError(f"the range of {name!r} must be a least and a greatest size, such as (1, 32), not {given!r}")
    return int(ends[0]), int(ends[1])


def _ladder(low: int, high: int) -> list[int]:
    return sorted({low, high, *(1 << n for n in range(high.bit_length()) if 1 << n >= low)})
