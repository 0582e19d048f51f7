"""Makes a stage: lowers nodes until one cannot join, schedules their results, and compiles the schedule."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from glinfer import ir
from glinfer._executor.collector import collector_paused
from glinfer._executor.draws import COUNTERS
from glinfer._executor.guards import Observer
from glinfer._executor.loaded import LoadedStage
from glinfer._executor.stage import Obstacle, Result, Stage
from glinfer._executor.symbols import Symbols
from glinfer._frontend.graph import Graph, Node
from glinfer._frontend.schemas import local_function
from glinfer._frontend.tensors import SMALL_ELEMENTS
from glinfer._plan.folding import fold
from glinfer._plan.lowering import Lowering, NeedsHostError, Part, RefusedError
from glinfer._plan.padding import Counted, Padding
from glinfer._plan.scheduling import make_schedule
from glinfer._registry import Registry
from glinfer.backend import Device, ProgramDevice, Schedule
from glinfer.contracts import Operator
from glinfer.dtypes import is_float
from glinfer.ir import Constant, Depends, Sym, Tensor
from glinfer.ir.graph import constant
from glinfer.ir.known import known_values
from glinfer.ir.node import forget_remembered
from glinfer.ir.recipes import Converted
from glinfer.ir.sizes import NeedsRunError, is_counted
from glinfer.program import Argument, Computed, FromSizes, Plan, Prefix, RangeCheck, Source
from glinfer.tensor import views
from glinfer.tensor.planning import collected_warnings

_SHAPE_ELEMENTS = 16
_READ_BACK_ELEMENTS = 64
_MOST_STARTS, _FEWEST_SPARE_NODES = 24, 64


class _Lowered(NamedTuple):
    end: int
    #: The values that later nodes need.
    made: dict[str, Any]
    checks: list[views.RangeCheck]
    obstacle: Obstacle | None
    warnings: list[str]
    padding: Padding
    #: Whether lowering stopped early, to start again with simpler sizes.
    has_learnt: bool = False


@dataclass(eq=False)
class Planner(ABC):
    """Plans a session's graphs for its device."""

    registry: Registry
    device: Device
    options: Mapping[str, Any]
    host_fallback: bool
    #: How many plans the session has made or read from the plan cache.
    plans_made: int = 0
    #: Whether each axis that may change is a symbol from the first plan on. Otherwise one is once it has changed.
    frees_all_axes: bool = False
    #: Whether Programs get their kernels' variants for all sizes. That begins when a size is first not served.
    wants_all_sizes: bool = False
    #: Whether the run in progress is only for its plans. The last stage of the main graph is then loaded and not run.
    only_prepares: bool = False
    #: Whether any plan so far has had a symbol.
    has_symbols: bool = False
    #: The symbols of the last attempt at a plan, which may have failed.
    latest_symbols: Symbols | None = None

    @abstractmethod
    def before_planning(self, *, size_has_changed: bool) -> None:
        """Called when no stage serves a run, before one is made."""

    @abstractmethod
    def compute_on_host(self, node: Node, inputs: list[Any], *, lowered: bool = True) -> list[Any]:
        """Run a node in NumPy: by its own lowering, or else by its host contract."""

    def control(self, node: Node) -> Operator | None:
        """The contract that drives a node at run time, if it has one."""
        if isinstance(node, Part) or local_function(node):
            return None
        return self.registry.operator(node.domain, node.op_type, node.opset, "control")

    @collector_paused()
    def plan(self, graph: Graph, start: int, values: Mapping[str, Any], observer: Observer) -> LoadedStage:
        """The stage that begins at a node, for values like those that `observer` has."""
        self.latest_symbols = observer.symbols
        end, made, ranges, obstacle, warnings, padding, _ = self._lower_until_settled(graph, start, values, observer)
        guards = observer.symbols.guards
        self.has_symbols |= bool(guards.symbols)
        sources = _Sources(observer.positions, padding)
        results = {name: sources.result(value) for name, value in made.items()}
        checks = [RangeCheck(x.label, sources.source(x.values), *ir.formulas([x.low, x.high])) for x in ranges]
        positions = {tensor.source: position for tensor, position in observer.positions.items()}
        schedule = (
            make_schedule(list(sources.computed), guards, self.registry, self.device) if sources.computed else None
        )
        arguments = tuple(positions[x.source] for x in schedule.inputs) if schedule else ()
        plan = Plan(tuple(observer.patterns), guards.conditions, None, arguments, tuple(sources.results), tuple(checks))
        following = [name for node in graph.nodes[end : end + 1] for name in node.reads]
        following += [name for name, x in made.items() if _is_small(x) and x.depends == Depends.SIZES]  # of counts
        read_next = tuple(name for name in following if _is_small(made.get(name)))
        read = {name for node in graph.nodes[start:end] for name in node.reads if name in values}
        dead = tuple(sorted(name for name in read if graph.last_use[name] < end and name not in graph.constants))
        stage = Stage(observer.outlines, plan, results, end, dead, read_next, obstacle, tuple(warnings))
        observer.finish()
        return LoadedStage(stage, self.device) if schedule is None else self.compile(stage, schedule)

    @collector_paused()
    def compile(self, stage: Stage, schedule: Schedule) -> LoadedStage:
        """A stage with its schedule compiled: for the current sizes alone, until the session wants all."""
        guards, program, executable = schedule.guards, None, None
        schedule = replace(schedule, for_all_sizes=self.wants_all_sizes or guards._decided is None)
        with guards._temporarily():  # compiling adds guards, and those of a narrow Program are not a later one's
            if isinstance(self.device, ProgramDevice):
                program = self.device.compile(schedule)
            else:
                executable = self.device.load(schedule)
            plan = replace(stage.plan, guards=guards.conditions, program=program)
        if guards.symbols or guards._facts:
            forget_remembered()
        is_narrow = bool(guards.symbols) and not schedule.for_all_sizes
        return LoadedStage(replace(stage, plan=plan, is_narrow=is_narrow), self.device, schedule, executable)

    def _lower_until_settled(self, graph: Graph, start: int, values: Mapping[str, Any], observer: Observer) -> _Lowered:
        """Lower again while that would simplify sizes: at once while little has been spent, and then once more."""
        spare = max(len(graph.nodes) - start, _FEWEST_SPARE_NODES)
        for _ in range(_MOST_STARTS):
            lowered = self._lower(graph, start, values, observer, may_stop=spare > 0)
            if not (lowered.has_learnt or observer.symbols.learn()):
                return lowered
            observer.start_again()
            if spare <= 0:
                break
            spare -= lowered.end - start + 1
        return self._lower(graph, start, values, observer, may_stop=False)

    def _lower(
        self, graph: Graph, start: int, values: Mapping[str, Any], observer: Observer, may_stop: bool
    ) -> _Lowered:
        # A step on the host costs far less than a plan for each size, if it is allowed.
        foldable = Depends.NOTHING if self.host_fallback else Depends.SIZES
        counters = functools.partial(observer.lookup, COUNTERS) if COUNTERS in values else None
        padding = Padding(observer.symbols.guards)
        lowering = Lowering(self.registry, self.device, self.options, self.compute_on_host, foldable, padding, counters)
        traced: dict[str, Any] = {}

        def lookup(name: str) -> Any:
            if name not in traced:
                traced[name] = constant(graph.constants[name]) if name in graph.constants else observer.lookup(name)
            return traced[name]

        end = start
        with collected_warnings() as warnings:
            try:
                for node in graph.nodes[start:]:
                    # A plan is tied to the length of each sequence that it sees, and a loop may change that every time.
                    reads_sequence = any(isinstance(values.get(name), list) for name in node.reads)
                    if reads_sequence and (self.control(node) or local_function(node)):
                        raise NeedsRunError
                    traced.update(lowering.lower(node, lookup))
                    end += 1
                    if may_stop and observer.symbols.learn():
                        return _Lowered(end, {}, [], None, warnings, padding, has_learnt=True)
            except (NeedsRunError, NeedsHostError) as error:
                if end == start:
                    return _Lowered(start + 1, {}, [], _obstacle(error), warnings, padding)
        names = [name for node in graph.nodes[start:end] for name in node.outputs]
        made = {name: traced[name] for name in names if graph.last_use.get(name, -1) >= end}
        return _Lowered(end, made, lowering.finish(list(made.values())), None, warnings, padding)


def _obstacle(error: Exception) -> Obstacle:
    reason = " ".join(str(error).split()) or "its shapes depend on its data"
    if isinstance(error, NeedsRunError):
        return Obstacle("needs run", reason)
    return Obstacle("refused" if isinstance(error, RefusedError) else "needs host", reason)


class _Sources:
    """Finds where each result of a plan comes from, and gathers the tensors that only the device can give."""

    def __init__(self, inputs: Mapping[Tensor, int], padding: Padding) -> None:
        self._inputs, self._padding = inputs, padding
        self.computed: dict[Tensor, int] = {}
        self.results: list[Source] = []

    def result(self, value: Any) -> Result:
        if value is None or isinstance(value, list):
            return None if value is None else tuple(map(self.result, value))
        if not self._padding.involves_count(value):
            self.results.append(self.source(value))
        elif isinstance(padded := self._padding.result(value), Counted):
            elements, size = (self.source(x, has_count=True) for x in (padded.elements, padded.size))
            self.results.append(Prefix(elements, ir.formulas(padded.shape), padded.axis, size))
        else:
            self.results.append(self.source(padded, has_count=True))
        return len(self.results) - 1

    def source(self, tensor: Tensor, *, has_count: bool = False) -> Source:
        """The host makes a small result from sizes, unless it has a count, which no formula gives."""
        if tensor.depends == Depends.NOTHING:
            return _constant_of(tensor)
        if tensor in self._inputs:
            return Argument(self._inputs[tensor])
        if ir.is_empty(tensor.size):
            return FromSizes(tensor.dtype, ir.formulas(tensor.shape), ())
        if tensor.depends == Depends.SIZES and _is_like_a_shape(tensor) and not has_count:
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
    if not isinstance(value, Tensor) or any(map(is_counted, value.shape)):
        return False
    return ir.hint(value.size) <= _READ_BACK_ELEMENTS and (value.ndim <= 1 or not is_float(value.dtype))
