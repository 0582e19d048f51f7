"""What a device is given to run: a flat list of steps over tensors that lie in memory, row-major."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from glinfer.dtypes import DType
from glinfer.ir import Constant, Expr, Guards, Map, Primitive, Reduce, Shape, Tensor, as_index, loads, substitute


@dataclass(frozen=True)
class Kernel:
    """How some backends compute a primitive. The kernel of the highest priority that applies is taken.

    `backends` names backends, or families of them: "compute" and "fragment" are those of glinfer's own plugins.
    It has `rewrite` or `build`. `rewrite` returns the same tensor in other primitives, which is how a kernel
    asks for a layout, packs weights or splits work. `build` returns what the device launches for a step.
    """

    name: str
    primitive: type[Primitive]
    backends: tuple[str, ...]
    build: Callable[[Step, Any], Any] | None = None
    rewrite: Callable[[Tensor, Any], Tensor] | None = None
    applies: Callable[[Tensor, Any], bool] = lambda tensor, device: True
    priority: int = 0


@dataclass(frozen=True, eq=False)
class Step:
    """One launch: a primitive with its fused loads and its fused epilogue.

    For each index of `output`, a kernel computes the primitive's value and stores `result(index, value)`.
    The body of a Map or a Reduce is already fused. Other primitives get their operands through `read`.
    """

    primitive: Any
    kernel: Kernel
    output: Tensor
    origin: tuple[str, ...]
    operands: Mapping[Tensor, Map] = field(default_factory=dict)
    epilogue: Map | None = None
    value: Expr | None = None  # what stands for the primitive's value in the epilogue

    def read(self, operand: Tensor, index: Sequence[Any]) -> Expr:
        """An element of an operand, in terms of loads from memory."""
        fused = self.operands[operand]
        return substitute(fused.body, fused.axes, [as_index(i) for i in index])

    def result(self, index: Sequence[Any], value: Expr) -> Expr:
        """What to store at an index, given the primitive's value there."""
        if self.epilogue is None or self.value is None:
            return value
        return substitute(self.epilogue.body, (*self.epilogue.axes, self.value), (*map(as_index, index), value))

    def build(self, device: Any) -> Any:
        """What the step's kernel builds for a `Device`."""
        assert self.kernel.build is not None
        return self.kernel.build(self, device)

    @functools.cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        """The tensors in memory that it reads."""
        parts = [self.primitive, *self.operands.values(), self.epilogue]
        return tuple({load.value: None for x in parts if isinstance(x, Map | Reduce) for load in loads(x.body)})


@dataclass(frozen=True, eq=False)
class Append(Primitive):
    """`head` and then `tail`, along the first axis. Only a device that `grows_caches` is given it."""

    reads_once = True
    head: Tensor
    tail: Tensor


@dataclass(frozen=True, eq=False)
class Growth:
    """An output is an `Append` to the input `past`, so the two may share memory. Both lie with `axis` outermost."""

    past: Tensor
    axis: int
    #: Booleans in memory. Unless all of them hold, the output's head differs from `past`.
    is_intact: Tensor | None


@dataclass(frozen=True)
class Output:
    """A result: the elements of `tensor`, in another shape of the same size."""

    tensor: Tensor
    shape: Shape
    dtype: DType
    growth: Growth | None = field(default=None, kw_only=True)


@dataclass(frozen=True, eq=False)
class BufferAlias:
    """Where a tensor lies within another: its element `i` is at `i // run * pitch + offset + i % run`."""

    whole: Tensor
    run: int
    pitch: int
    offset: int


@dataclass(frozen=True, eq=False)
class Schedule:
    """Steps in the order in which they run. Each tensor is an input, a constant, or the output of one step."""

    inputs: tuple[Tensor, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Output, ...]
    guards: Guards
    #: Tensors that lie in another's memory, on a device that `can_alias`. No step writes a whole, but only its parts.
    aliases: Mapping[Tensor, BufferAlias] = field(default_factory=dict, kw_only=True)
    #: If False, a device that `has_variants` may compile only the kernels for the current sizes, and guard on those.
    for_all_sizes: bool = field(default=True, kw_only=True)
    #: Gives the steps that compute a step's output after a rewrite of its primitive, for a kernel that has variants.
    #: The last of them writes the result. No weights are repacked for them.
    rewritten: Callable[[Step, Callable[[Tensor], Tensor]], Sequence[Step]] | None = field(default=None, kw_only=True)

    def home_of(self, tensor: Tensor) -> Tensor:
        """The tensor in whose memory a tensor lies: itself, unless it is an alias."""
        return self.aliases[tensor].whole if tensor in self.aliases else tensor

    @property
    def results(self) -> list[Tensor]:
        """The tensors that are read after the last step."""
        flags = (y.growth.is_intact for y in self.outputs if y.growth)
        return [*(y.tensor for y in self.outputs), *(flag for flag in flags if flag is not None)]

    @functools.cached_property
    def constants(self) -> tuple[Tensor, ...]:
        read = [*(x for step in self.steps for x in step.inputs), *self.results]
        return tuple({x: None for x in read if isinstance(x.source, Constant)})

    def lifetimes(self) -> dict[Tensor, tuple[int, int]]:
        """The first and the last step at which each input or step output holds its data."""
        spans = dict.fromkeys(self.inputs, (-1, -1))
        for position, step in enumerate(self.steps):
            spans.setdefault(self.home_of(step.output), (position, position))
            used = map(self.home_of, (*step.inputs, step.output))
            spans.update({x: (spans[x][0], position) for x in used if x in spans})
        spans.update({x: (spans[x][0], len(self.steps)) for x in self.results if x in spans})
        return spans

    def share_memory(
        self, size: Callable[[Tensor], int], kind: Callable[[Tensor], Hashable] = lambda _: None
    ) -> list[list[Tensor]]:
        """Group tensors of one kind that are never alive together, so that a group can share one allocation."""
        # Largest first: a small tensor then never makes an allocation grow. Among equals, neither the earliest first
        # nor the latest first is always better.
        spans, sizes = self.lifetimes().items(), functools.cache(size)
        orders = (sorted(order, key=lambda item: -sizes(item[0])) for order in (spans, reversed(spans)))
        groupings = (self._first_fit(order, kind) for order in orders)
        return min(groupings, key=lambda groups: sum(sizes(group[0]) for group in groups))

    def _first_fit(
        self, spans: list[tuple[Tensor, tuple[int, int]]], kind: Callable[[Tensor], Hashable]
    ) -> list[list[Tensor]]:
        groups: dict[Hashable, list[tuple[list[Tensor], bytearray]]] = {}
        for tensor, (first, last) in spans:
            candidates = groups.setdefault(kind(tensor), [])
            free = next((group for group in candidates if group[1].find(1, first + 1, last + 2) < 0), None)
            if free is None:
                free = [], bytearray(len(self.steps) + 2)
                candidates.append(free)
            free[0].append(tensor)
            free[1][first + 1 : last + 2] = b"\1" * (last - first + 1)
        return [members for candidates in groups.values() for members, _ in candidates]
