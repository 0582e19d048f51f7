"""Makes the plans for ranges of sizes ahead of any run, by running on made-up inputs."""

import itertools
import logging
import math
import random
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ValueInfoProto

from glinfer import dtypes
from glinfer._executor.runner import Context, Runner
from glinfer._session.feeds import listed
from glinfer._session.interface import declared_shape
from glinfer.errors import GlinferError, InputError, ModelError

_log = logging.getLogger("glinfer")
#: A value for each free axis. The key of an axis that has no name is its input and its position.
_Point = dict[Hashable, int]
#: What an axis that is given no range is tried at.
_UNNAMED = 1, 64
_MOST_POINTS, _STEPS_ALONG_AN_AXIS, _MOST_REPAIRS = 400, 128, 4


class Preparation:
    """`attempt` calls a function that makes a run, on the thread that suits it."""

    def __init__(
        self,
        inputs: Sequence[ValueInfoProto],
        sizes: Mapping[str, Any],
        runner: Runner,
        context: Context,
        attempt: Callable[[Callable[[], Any]], Any],
    ) -> None:
        self._runner, self._context, self._attempt = runner, context, attempt
        self._inputs = {value.name: _described(value) for value in inputs}
        axes = dict.fromkeys(n for _, shape in self._inputs.values() for n in shape if not isinstance(n, int))
        if not isinstance(sizes, Mapping):
            raise InputError(f'sizes must be a dict such as {{"batch": (1, 32)}}, not {sizes!r}')
        if unknown := [name for name in sizes if name not in axes]:
            names = listed(name for name in axes if isinstance(name, str))
            raise InputError(f"the model has no axis {listed(unknown)}: its named axes are {names}")
        self._given = {name: _range(name, given) for name, given in sizes.items()}
        self._ranges: dict[Hashable, tuple[int, int]] = {axis: self._given.get(axis, _UNNAMED) for axis in axes}
        self._failure: GlinferError | None = None
        self._refused: set[Hashable] = set()

    def cover(self) -> None:
        """Make plans until they serve all of a sample of the sizes. Raises if the model takes none of those."""
        context = self._context
        self._attempt(lambda: context.before_planning(size_has_changed=True))
        # A flag among the inputs, as in a merged decoder, usually chooses a branch.
        flags = [True, False][
            : 1 + any(dtype == dtypes.BOOL and self._is_flag(x) for dtype, x in self._inputs.values())
        ]
        served, context.only_prepares = False, True
        try:
            for flag, (position, point) in itertools.product(flags, enumerate(self._points())):
                # Later stages are seen only by running the earlier ones, so that is kept to the first few points.
                served |= self._serve(point, flag, must_run=position < 3 or not served)
        finally:
            context.only_prepares = False
        if not served and self._failure is not None:
            raise type(self._failure)(f"the model runs at none of the sizes that were tried: {self._failure}")

    def _is_flag(self, shape: Sequence[Hashable]) -> bool:
        return all(size == 1 for size in shape)

    def _points(self) -> Iterator[_Point]:
        """The middle, the two ends, a sample of the grid of powers of two, and each axis alone from the upper end."""
        ladders = [_ladder(*ends) for ends in self._ranges.values()]
        middle, low, high = ([pick(x) for x in ladders] for pick in (lambda x: x[len(x) // 2], min, max))
        grid: Any = itertools.product(*ladders)
        if math.prod(map(len, ladders)) > _MOST_POINTS:
            generator = random.Random(0)
            grid = (list(map(generator.choice, ladders)) for _ in range(_MOST_POINTS))
        lines = (
            [*high[:axis], value, *high[axis + 1 :]]
            for axis, (start, end) in enumerate(self._ranges.values())
            for value in range(start, end, (end - start) // _STEPS_ALONG_AN_AXIS + 1)
        )
        for values in dict.fromkeys(map(tuple, itertools.chain([middle, low, high], grid, lines))):
            yield dict(zip(self._ranges, values, strict=True))

    def _serve(self, point: _Point, flag: bool, *, must_run: bool) -> bool:
        """Whether there is now a plan for a point, or for the nearest one at which the model's sizes agree."""
        for _ in range(_MOST_REPAIRS):
            values = {**self._runner.graph.constants, **self._feeds(point, flag, 1)}
            stages = [x for x in self._runner.stages.known_at(0) if not x.stage.is_narrow]
            if not must_run and any(stage.match(dict(values)) is not None for stage in stages):
                return True
            # Sizes that miss the same guards fail for the same reason, unless one of them broadcasts.
            missed = frozenset(guard for stage in stages for guard in stage.matcher.failed_guards(dict(values)))
            kind = flag, missed or tuple(point.values()), tuple(size == 1 for size in point.values())
            if kind in self._refused:
                return False
            if self._run(point, flag):
                return True
            self._refused.add(kind)
            symbols = self._context.latest_symbols
            repairs = (
                [(axis, size) for axis, size in symbols.last_mismatch() if self._allows(axis, size)] if symbols else []
            )
            if not repairs:
                break
            point = point | dict(repairs[-1:])
        return False

    def _allows(self, axis: Hashable, size: int) -> bool:
        low, high = self._given.get(axis, (0, size)) if isinstance(axis, str) else (0, size)
        return axis in self._ranges and low <= size <= high

    def _run(self, point: _Point, flag: bool) -> bool:
        context, before = self._context, self._context.plans_made
        for fill in (1, 0):  # ones suit a mask, and zeros any index
            context.latest_symbols = None
            try:
                self._attempt(lambda: self._runner.run(self._feeds(point, flag, fill)))  # noqa: B023
            except (InputError, ModelError) as error:
                self._failure = self._failure or error
                if context.plans_made == before and context.latest_symbols is not None:
                    break  # planning refused the sizes, so other data would not help
            else:
                if context.plans_made > before:
                    _log.info("prepared %s", ", ".join(f"{axis}={size}" for axis, size in point.items()) or "the model")
                return True
        return False

    def _feeds(self, point: _Point, flag: bool, fill: int) -> dict[str, Any]:
        feeds = {}
        for name, (dtype, shape) in self._inputs.items():
            value = "" if dtype == dtypes.STRING else flag if dtype == dtypes.BOOL and self._is_flag(shape) else fill
            feeds[name] = np.broadcast_to(np.array(value, dtype), [point.get(size, size) for size in shape])
        return feeds


def _described(value: ValueInfoProto) -> tuple[dtypes.DType, list[Any]]:
    shape, element = declared_shape(value.type), value.type.tensor_type.elem_type
    if shape is None or not element:
        raise InputError(f"the input {value.name!r} is no tensor of a known type and rank, so run the model instead")
    return dtypes.from_onnx(element), [((value.name,), n) if size is None else size for n, size in enumerate(shape)]


def _range(name: str, given: Any) -> tuple[int, int]:
    ends = tuple(given) if isinstance(given, tuple | list) else (given, given)
    if len(ends) != 2 or not all(isinstance(n, int | np.integer) for n in ends) or not 0 <= ends[0] <= ends[1]:
        raise InputError(f"the range of {name!r} must be a least and a greatest size, such as (1, 32), not {given!r}")
    return int(ends[0]), int(ends[1])


def _ladder(low: int, high: int) -> list[int]:
    return sorted({low, high, *(1 << n for n in range(high.bit_length()) if 1 << n >= low)})
