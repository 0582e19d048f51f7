"""The values of a model that is being compiled ahead of time, and the instructions recorded so far."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from glinfer._executor.free_axes import LARGEST
from glinfer._executor.stage import holds_sizes
from glinfer._executor.symbols import Axis
from glinfer.backend import DeviceInfo, DeviceTensor
from glinfer.dtypes import Array, DType
from glinfer.errors import UnsupportedError
from glinfer.ir import Constant
from glinfer.ir.sizes import NeedsRunError
from glinfer.program import Blob, Block, Instruction, Plan

#: A size of which nothing is known.
ANY_SIZE = Axis(None, 0, LARGEST)


class Placeholder(DeviceTensor):
    """A tensor whose data only the runtime will have. `free` has the range of each size that may differ."""

    def __init__(self, recording: Recording, dtype: DType, shape: tuple[int, ...], free: Sequence[Axis | None]) -> None:
        self.number, self.dtype, self.shape, self.free = next(recording.numbers), dtype, shape, tuple(free)
        #: Its value for the example inputs, if there are any.
        self.example: Array | None = None
        self._recording, self.device = recording, recording.device

    def numpy(self) -> Array:
        if self._recording.failure is not None:  # the trace goes on only to find all the nodes that need the host
            return np.ones(self.shape, self.dtype) if self.example is None else self.example
        if self._recording.is_planning and self.example is not None and holds_sizes(self):
            return self.example
        raise NeedsRunError

    def defer_range_check(self, label: str, low: int, high: int) -> bool:
        return True


class Recording:
    """The plans, constants and instructions of a model, as far as it has been traced."""

    def __init__(self, device: DeviceInfo) -> None:
        self.device, self.numbers = device, itertools.count()
        self.instructions: list[Instruction] = []
        self.plans: list[Plan] = []
        self.constants: dict[int, Blob] = {}
        #: Why the model cannot be compiled, once that is known.
        self.failure: str | None = None
        #: Whether a size that is read from a placeholder would become a symbol, and so is safe to read.
        self.is_planning = False
        #: How many elements a node such as NonZero is taken to find, and whether the model has such a node.
        self.count, self.has_counts = 0, False
        self._plan_numbers: dict[int, int] = {}
        self._constant_numbers: dict[str, int] = {}

    def begin(self, count: int) -> None:
        """Begin another trace. Values are numbered afresh, so that traces which do the same are equal."""
        self.numbers, self.count = itertools.count(), count

    def number_of(self, value: Any) -> int:
        """The number of a tensor. One that is known now becomes a constant of the model."""
        if isinstance(value, Placeholder):
            return value.number
        if not isinstance(value, Constant | np.ndarray):
            raise UnsupportedError("only tensors can pass into or out of a compiled model, branch or loop")
        blob = value if isinstance(value, Constant) else Constant.of(value)
        if blob.key not in self._constant_numbers:
            self._constant_numbers[blob.key] = number = -1 - len(self.constants)
            self.constants[number] = blob
        return self._constant_numbers[blob.key]

    def plan_number(self, plan: Plan) -> int:
        if id(plan) not in self._plan_numbers:
            self._plan_numbers[id(plan)] = len(self.plans)
            self.plans.append(plan)
        return self._plan_numbers[id(plan)]

    def block(self, inputs: Sequence[Placeholder], run: Callable[..., list[Any]]) -> tuple[Block, list[Any]]:
        """Record what a function does with some inputs, apart from the instructions so far. Also gives its results."""
        outer, self.instructions = self.instructions, []
        try:
            results = run(*inputs)
            numbers = tuple(x.number for x in inputs)
            return Block(numbers, tuple(self.instructions), tuple(map(self.number_of, results))), results
        finally:
            self.instructions = outer

    @contextlib.contextmanager
    def planning(self) -> Iterator[None]:
        self.is_planning = True
        try:
            yield
        finally:
            self.is_planning = False


def free_axes(value: Any) -> tuple[Axis | None, ...]:
    return value.free if isinstance(value, Placeholder) else (None,) * len(value.shape)


def examples_of(value: Any) -> Any:
    """A value with examples in the place of placeholders. Raises a LookupError if one has none."""
    if isinstance(value, list):
        return [examples_of(item) for item in value]
    if isinstance(value, Placeholder) and value.example is None:
        raise LookupError
    return value.example if isinstance(value, Placeholder) else value
