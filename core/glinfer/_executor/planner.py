"""Makes a stage: lowers nodes until one cannot join, schedules their results, and compiles the schedule."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from glinfer import ir
from glinfer._executor.guards import Observer
from glinfer._executor.loaded import LoadedStage
from glinfer._executor.stage import Obstacle, Result, Stage
from glinfer._frontend.graph import Graph, Node
from glinfer._frontend.schemas import local_function
from glinfer._frontend.tensors import SMALL_ELEMENTS
from glinfer._plan.folding import fold
from glinfer._plan.lowering import Lowering, NeedsHostError, Part, RefusedError
from glinfer._plan.scheduling import make_schedule
from glinfer._registry import Registry
from glinfer.backend import Device, ProgramDevice
from glinfer.contracts import Operator
from glinfer.dtypes import is_float
from glinfer.ir import Constant, Depends, Sym, Tensor
from glinfer.ir.graph import constant
from glinfer.ir.known import NeedsRunError, known_values
from glinfer.ir.recipes import Converted
from glinfer.program import Argument, Computed, FromSizes, Plan, RangeCheck, Source
from glinfer.tensor import views
from glinfer.tensor.planning import collected_warnings

_SHAPE_ELEMENTS = 16
_READ_BACK_ELEMENTS = 64


@dataclass(eq=False)
class Planner(ABC):
    """Plans a session's graphs for its device."""

    registry: Registry
    device: Device
    options: Mapping[str, Any]
    host_fallback: bool
    #: How many plans the session has made or read from the plan cache.
    plans_made: int = 0

    @abstractmethod
    def compute_on_host(self, node: Node, inputs: list[Any], *, lowered: bool = True) -> list[Any]:
        """Run a node in NumPy: by its own lowering, or else by its host contract."""

    def control(self, node: Node) -> Operator | None:
        """The contract that drives a node at run time, if it has one."""
        if isinstance(node, Part) or local_function(node):
            return None
        return self.registry.operator(node.domain, node.op_type, node.opset, "control")

    def plan(self, graph: Graph, start: int, values: Mapping[str, Any], observer: Observer) -> LoadedStage:
        """The stage that begins at a node, for values like those that `observer` has."""
        with collected_warnings() as warnings:
            end, made, ranges, obstacle = self._lower(graph, start, values, observer)
        sources = _Sources(observer.positions)
        results = {name: sources.result(value) for name, value in made.items()}
        checks = [
            RangeCheck(check.label, sources.source(check.values), *ir.formulas([check.low, check.high]))
            for check in ranges
        ]
        schedule = program = executable = None
        if sources.computed:
            schedule = make_schedule(list(sources.computed), observer.guards, self.registry, self.device)
            if isinstance(self.device, ProgramDevice):
                program = self.device.compile(schedule)
            else:
                executable = self.device.load(schedule)
        # Only now are all the guards known, since compiling adds some.
        arguments = tuple(observer.positions[x] for x in schedule.inputs) if schedule else ()
        guards = observer.guards.conditions
        plan = Plan(tuple(observer.patterns), guards, program, arguments, tuple(sources.results), tuple(checks))
        read_next = tuple(
            name for node in graph.nodes[end : end + 1] for name in node.reads if _is_small(made.get(name))
        )
        read = {name for node in graph.nodes[start:end] for name in node.reads if name in values}
        dead = tuple(sorted(name for name in read if graph.last_use[name] < end and name not in graph.constants))
        stage = Stage(observer.outlines, plan, results, end, dead, read_next, obstacle, tuple(warnings))
        return LoadedStage(stage, self.device, schedule, executable)

    def _lower(
        self, graph: Graph, start: int, values: Mapping[str, Any], observer: Observer
    ) -> tuple[int, dict[str, Any], list[views.RangeCheck], Obstacle | None]:
        """Where the stage ends, the values that later nodes need, its checks, and its obstacle if it has no plan."""
        # A step on the host costs far less than a plan for each size, if it is allowed.
        foldable = Depends.NOTHING if self.host_fallback else Depends.SIZES
        lowering = Lowering(self.registry, self.device, self.options, self.compute_on_host, foldable)
        traced: dict[str, Any] = {}

        def lookup(name: str) -> Any:
            if name not in traced:
                traced[name] = constant(graph.constants[name]) if name in graph.constants else observer.lookup(name)
            return traced[name]

        end = start
        try:
            for node in graph.nodes[start:]:
                # A plan is tied to the length of each sequence that it sees, and a loop may change that every time.
                reads_sequence = any(isinstance(values.get(name), list) for name in node.reads)
                if reads_sequence and (self.control(node) or local_function(node)):
                    raise NeedsRunError
                traced.update(lowering.lower(node, lookup))
                end += 1
        except (NeedsRunError, NeedsHostError) as error:
            if end == start:
                return start + 1, {}, [], _obstacle(error)
        names = [name for node in graph.nodes[start:end] for name in node.outputs]
        made = {name: traced[name] for name in names if graph.last_use.get(name, -1) >= end}
        return end, made, lowering.finish(list(made.values())), None


def _obstacle(error: Exception) -> Obstacle:
    reason = " ".join(str(error).split()) or "its shapes depend on its data"
    if isinstance(error, NeedsRunError):
        return Obstacle("needs run", reason)
    return Obstacle("refused" if isinstance(error, RefusedError) else "needs host", reason)


class _Sources:
    """Finds where each result of a plan comes from, and gathers the tensors that only the device can give."""

    def __init__(self, inputs: Mapping[Tensor, int]) -> None:
        self._inputs = inputs
        self.computed: dict[Tensor, int] = {}
        self.results: list[Source] = []

    def result(self, value: Any) -> Result:
        if value is None or isinstance(value, list):
            return None if value is None else tuple(map(self.result, value))
        self.results.append(self.source(value))
        return len(self.results) - 1

    def source(self, tensor: Tensor) -> Source:
        if tensor.depends == Depends.NOTHING:
            return _constant_of(tensor)
        if tensor in self._inputs:
            return Argument(self._inputs[tensor])
        if tensor.size == 0:
            return FromSizes(tensor.dtype, ir.formulas(tensor.shape), ())
        if tensor.depends == Depends.SIZES and _is_like_a_shape(tensor):
            known = known_values(tensor)
            elements = ir.formulas(n if isinstance(n, Sym) else int(n) for n in known.flat)
            return FromSizes(tensor.dtype, known.shape, elements)
        position = self.computed.setdefault(tensor, len(self.computed))
        return Computed(position, tensor.dtype, ir.formulas(tensor.shape))


def _is_like_a_shape(tensor: Tensor) -> bool:
    return tensor.dtype.kind in "iub" and isinstance(tensor.size, int) and tensor.size <= _SHAPE_ELEMENTS


def _constant_of(tensor: Tensor) -> Constant:
    folded = tensor.source if isinstance(tensor.source, Constant) else fold(tensor)
    typed = folded if folded.dtype == tensor.dtype else Converted(folded, tensor.dtype).constant()
    return typed if math.prod(typed.shape) > SMALL_ELEMENTS else Constant.of(typed.read())


def _is_small(value: Any) -> bool:
    """Whether a value may be a shape, a scale or a condition, which the next stage reads on the host."""
    if not isinstance(value, Tensor):
        return False
    return ir.hint(value.size) <= _READ_BACK_ELEMENTS and (value.ndim <= 1 or not is_float(value.dtype))
