"""Traces a model at enough sizes that its plans serve all those that were asked for."""

import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from glinfer._executor.draws import Draws
from glinfer._executor.free_axes import LARGEST
from glinfer._executor.loaded import LoadedStage
from glinfer._executor.symbols import Axis
from glinfer._session import InferenceSession
from glinfer._session.coverage import Coverage, Point, sample_of_grid
from glinfer.aot._tracer import Tracing
from glinfer.aot._values import Placeholder, Recording, free_axes
from glinfer.dtypes import Array
from glinfer.errors import GlinferError, UnsupportedError
from glinfer.program import Block, CompiledModel, TensorType

#: A runtime cannot plan for a size that was missed, so far more are tried than a session tries.
_MOST_POINTS = 4096
#: How many elements a node such as NonZero is taken to find: first a usual number, and then the extremes.
_COUNTS = 8, 0, 1, LARGEST


class NeedsExamplesError(Exception):
    """A size is read from data, and planning needs one value of it."""


class Compilation(Coverage[int]):
    """A case is one of `_COUNTS`."""

    def __init__(
        self,
        session: InferenceSession,
        inputs: Mapping[str, TensorType | Array],
        sizes: Mapping[str, tuple[int, int]],
        *,
        makes_up_examples: bool,
    ) -> None:
        own = session._context
        self._inputs, self._check, self._makes_up_examples = inputs, session._feeds.check, makes_up_examples
        self._recording = Recording(own.device.info)
        draws = own.draws and Draws(random.Random(0))  # for the examples, so that an export repeats
        self._context = Tracing(own.registry, own.device, own.options, False, draws=draws, recording=self._recording)
        self._context.frees_all_axes, self._context.wants_all_sizes = own.frees_all_axes, True
        axes = dict.fromkeys(size for given in inputs.values() for size in given.shape if isinstance(size, str))
        super().__init__(axes, sizes, self._context)
        _, overridden = self._check(self._feeds({axis: high for axis, (_, high) in self.ranges.items()}, 1))
        self._graph = session._graph.select(session._graph.outputs, overridden)
        self._mains: dict[Block, None] = {}
        self._outputs: dict[str, TensorType] = {}

    def compile(self) -> CompiledModel:
        try:
            self.cover(count for count in _COUNTS if count == _COUNTS[0] or self._recording.has_counts)
        finally:
            self._context.forget()
        recording, inputs = self._recording, {name: TensorType(x.dtype, x.shape) for name, x in self._inputs.items()}
        return CompiledModel(inputs, self._outputs, tuple(recording.plans), recording.constants, tuple(self._mains))

    def points(self) -> Iterator[Sequence[int]]:
        yield from super().points()
        if not self.runs_every_point:
            yield from sample_of_grid([range(low, high + 1) for low, high in self.ranges.values()], _MOST_POINTS)

    def first_stages(self) -> Sequence[LoadedStage]:
        return [] if self._makes_up_examples and not self._mains else self._context.first_stages(self._graph)

    def values(self, point: Point, case: int) -> dict[str, Any]:
        feeds = self._feeds(point, 1)
        return {**self._graph.constants, **{name: x if x.example is None else x.example for name, x in feeds.items()}}

    def run(self, point: Point, case: int, fill: int) -> None:
        recording, context = self._recording, self._context
        recording.begin(case)
        feeds = self._feeds(point, fill)
        self._check(feeds)
        try:
            main, results = recording.block(list(feeds.values()), lambda *_: context.runner(self._graph).run(feeds))
        except GlinferError:
            if recording.failure is None:  # otherwise, made-up data did not get to the end
                raise
        if recording.failure is not None:
            if listed := "; ".join(f"{node} ({reason})" for node, reason in context.host_nodes.items()):
                raise UnsupportedError(f"these nodes need the host: {listed}")
            if context.frees_all_axes and not self._makes_up_examples:
                raise NeedsExamplesError
            raise UnsupportedError(recording.failure)
        self._mains[main] = None
        # A trace costs next to nothing once its plans are made, unless it has examples to compute.
        self.runs_every_point = len(main.instructions) > 1 and all(x.example is None for x in feeds.values())
        for name, result in zip(self._graph.outputs, results, strict=True):
            self._outputs[name] = _widened(self._outputs.get(name), result, name)

    def _feeds(self, point: Point, fill: int) -> dict[str, Placeholder]:
        feeds = {}
        for name, given in self._inputs.items():
            shape: Any = tuple(point.get(size, size) for size in given.shape)
            feeds[name] = feed = Placeholder(self._recording, given.dtype, shape, list(map(self._axis, given.shape)))
            if not isinstance(given, TensorType):
                feed.example = given
            elif self._makes_up_examples:
                feed.example = np.full(shape, fill, given.dtype)
        return feeds

    def _axis(self, size: int | str | None) -> Axis | None:
        if not isinstance(size, str):
            return None
        low, high = self.ranges[size]
        return Axis(size, low, high, (low + high + 1) // 2)


def _widened(earlier: TensorType | None, result: Any, name: str) -> TensorType:
    """The type of an output, given one more of its values."""
    shape = [None if axis else size for size, axis in zip(result.shape, free_axes(result), strict=True)]
    others = shape if earlier is None else earlier.shape
    if len(others) != len(shape):
        raise UnsupportedError(f"the rank of the output {name!r} depends on a size that is free")
    return TensorType(result.dtype, tuple(n if n == m else None for n, m in zip(shape, others, strict=True)))
