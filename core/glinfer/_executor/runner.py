"""Runs a graph as a series of plans. A plan ends where a shape depends on data, or a node needs the host."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from glinfer._executor.archive import FEWEST_NODES, Archive
from glinfer._executor.blueprint import Blueprint, draw_up
from glinfer._executor.host import on_host, run_on_host
from glinfer._executor.observations import Conditions, History, Matcher, Observations, situation
from glinfer._executor.plan import Plan
from glinfer._frontend.graph import Graph, Node
from glinfer._frontend.schemas import local_function
from glinfer._plan.lowering import (
    Lowering,
    NeedsHostError,
    Part,
    RefusedError,
    bind_node,
    blaming,
    body_of,
    call_body,
    part_of,
    planning_value,
)
from glinfer._registry import Registry
from glinfer.backend import Device
from glinfer.backend.worker import stop_if_interrupted
from glinfer.contracts import Operator
from glinfer.dtypes import FLOAT32, compute_type, is_float
from glinfer.errors import UnsupportedError
from glinfer.ir import Depends, Tensor, hint
from glinfer.ir.graph import constant
from glinfer.ir.known import NeedsRunError
from glinfer.tensor import stored

_log = logging.getLogger("glinfer")
_PLANS_KEPT = 32
_NOTHING: frozenset[str] = frozenset()
_READ_BACK_ELEMENTS = 64
_HEAVY_BYTES = 1 << 16


@dataclass(eq=False)
class Context:
    """What all the graphs of one session share."""

    registry: Registry
    device: Device
    options: Mapping[str, Any]
    host_fallback: bool
    #: The nodes that have run on the host, and why.
    host_nodes: dict[str, str] = field(default_factory=dict)
    plans_made: int = 0
    #: If set, it is told of each plan before it runs, with its symbols and the run's values.
    watcher: Callable[[Plan, tuple[int, ...], Mapping[str, Any]], None] | None = None
    _runners: dict[Hashable, Runner] = field(default_factory=dict)

    def runner(self, graph: Graph) -> Runner:
        """The runner of a subgraph or a function body."""
        if graph not in self._runners:
            self._runners[graph] = Runner(graph, self)
        return self._runners[graph]

    @functools.cached_property
    def on_numpy(self) -> Context:
        """Where the nodes that the device refuses are run, by their own lowering."""
        return Context(self.registry, self.registry.backends["numpy"].open({}), self.options, host_fallback=True)

    def compute_on_host(self, node: Node, inputs: list[Any], *, lowered: bool = True) -> list[Any]:
        if not lowered or self.device.info.kind == "host":
            return run_on_host(node, inputs, self.registry, self.options)
        named = tuple(filter(None, node.outputs))
        if "alone" not in node.memo:
            node.memo["alone"] = Graph(onnx.GraphProto(), node.reads, named, {}, (node,))
        feeds = {name: on_host(value) for name, value in zip(node.inputs, inputs, strict=True) if name}
        results = iter(self.on_numpy.runner(node.memo["alone"]).run(feeds, frozenset(named)))
        return [on_host(next(results)) if name else None for name in node.outputs]

    def close(self) -> None:
        for runner in self._runners.values():
            runner.close()
        self.forget()

    def forget(self) -> None:
        """Drop the runners, which refer back to this context, without touching the device."""
        self._runners.clear()
        if "on_numpy" in vars(self):
            self.on_numpy.forget()


@dataclass(frozen=True)
class _Draft:
    """How to run the nodes from some position up to `end`, after which the values in `dead` are not needed."""

    conditions: Conditions
    end: int
    dead: tuple[str, ...]
    #: None where the first node runs by itself, for the reason in `obstacle`.
    blueprint: Blueprint | None
    obstacle: Exception | None


@dataclass(frozen=True)
class _Stage:
    draft: _Draft
    matcher: Matcher
    plan: Plan | None


@dataclass
class _Nested:
    runner: Runner
    outer: dict[str, Any]
    compute: Callable[..., Any]
    calls: int = 0

    @property
    def proto(self) -> onnx.GraphProto:
        return self.runner.graph.proto

    def __call__(self, *inputs: Any) -> list[Any]:
        stop_if_interrupted()
        graph = self.runner.graph
        self.calls += 1
        if self.calls == 2:  # it is a loop's body, and should not upload the same arrays each time
            heavy = [name for name in graph.captures if _is_heavy_array(self.outer[name])]
            self.outer = self.outer | {name: self.compute(stored, self.outer[name]) for name in heavy}
        captured = {name: self.outer[name] for name in graph.captures}
        return self.runner.run(captured | dict(zip(graph.inputs, inputs, strict=True)))


class Runner:
    """A value in a run is an array, a DeviceTensor, a Constant, a list of values, a dict, or None."""

    def __init__(self, graph: Graph, context: Context, archive: Archive | None = None) -> None:
        self.graph, self._context, self._archive = graph, context, archive
        self._stages: dict[int, list[_Stage]] = {}
        self._histories: dict[int, History] = {}

    def run(self, feeds: Mapping[str, Any], to_host: frozenset[str] = _NOTHING) -> list[Any]:
        """The graph's outputs. Those in `to_host` are read back with their plan, which is the cheapest time."""
        values = {**self.graph.constants, **feeds}
        position = 0
        while position < len(self.graph.nodes):
            stage, symbols = self._stage_at(position, values)
            if stage.plan is None:
                self._run_alone(self.graph.nodes[position], values, stage.draft.obstacle)
            else:
                if self._context.watcher is not None:
                    self._context.watcher(stage.plan, symbols, values)
                stage.plan.run(values, symbols, to_host)
            for name in stage.draft.dead:
                del values[name]
            position = stage.draft.end
        return [values[name] for name in self.graph.outputs]

    def close(self) -> None:
        for stages in self._stages.values():
            for stage in stages:
                if stage.plan is not None:
                    stage.plan.close()
        self._stages.clear()

    def _stage_at(self, position: int, values: dict[str, Any]) -> tuple[_Stage, tuple[int, ...]]:
        stages = self._stages.setdefault(position, [])
        for rank, stage in enumerate(stages):
            symbols = stage.matcher.match(values)
            if symbols is not None:
                if rank:
                    stages.insert(0, stages.pop(rank))
                return stage, symbols
        stage, symbols = self._new_stage(position, values)
        stages.insert(0, stage)
        if len(stages) > _PLANS_KEPT and (oldest := stages.pop().plan) is not None:
            oldest.close()
        return stage, symbols

    def _new_stage(self, start: int, values: dict[str, Any]) -> tuple[_Stage, tuple[int, ...]]:
        graph, history = self.graph, self._histories.setdefault(start, {})
        # A watcher wants whole steps, which a plan from disk does not have.
        archive = self._archive if len(graph.nodes) - start >= FEWEST_NODES and not self._context.watcher else None
        if archive is None:
            return self._planned(start, values, history)
        given = {name: values[name] for name in sorted(values.keys() - graph.constants.keys())}
        place = graph.inputs, graph.outputs, start, situation(given, history)
        if (draft := archive.read(place)) is not None:
            matcher = Matcher(draft.conditions)
            if (symbols := matcher.match(values)) is not None:
                matcher.add_to(history, values)
                _log.debug("read the plan of nodes %d to %d from disk", start, draft.end - 1)
                return self._loaded(draft), symbols
        with _warnings() as warnings:
            stage, symbols = self._planned(start, values, history)
        if stage.draft.end - start >= FEWEST_NODES and not warnings:  # a later start must be warned too
            archive.write(place, stage.draft)
        return stage, symbols

    def _planned(self, start: int, values: Mapping[str, Any], history: History) -> tuple[_Stage, tuple[int, ...]]:
        seen = Observations(values, history)
        return self._loaded(self._draft(start, values, seen)), seen.finish()

    def _loaded(self, draft: _Draft) -> _Stage:
        plan = None
        if draft.blueprint is not None:
            plan = Plan(draft.blueprint, draft.conditions.guards, self._context.device)
            self._context.plans_made += 1
        return _Stage(draft, Matcher(draft.conditions), plan)  # only now, since loading adds guards

    def _draft(self, start: int, values: Mapping[str, Any], seen: Observations) -> _Draft:
        graph, context = self.graph, self._context
        # A step on the host costs far less than a plan for each size, if it is allowed.
        foldable = Depends.NOTHING if context.host_fallback else Depends.SIZES
        lowering = Lowering(context.registry, context.device, context.options, context.compute_on_host, foldable)
        traced: dict[str, Any] = {}

        def lookup(name: str) -> Any:
            if name not in traced:
                traced[name] = constant(graph.constants[name]) if name in graph.constants else seen.lookup(name)
            return traced[name]

        end, obstacle = start, None
        while end < len(graph.nodes) and obstacle is None:
            node = graph.nodes[end]
            try:
                # A plan is tied to the length of each sequence that it sees, and a loop may change that every time.
                if any(isinstance(values.get(name), list) for name in node.reads) and self._control(node):
                    raise NeedsRunError
                traced.update(lowering.lower(node, lookup))
                end += 1
            except (NeedsRunError, NeedsHostError) as error:
                obstacle = type(error)(*error.args)  # a copy, without the frames that hold this run's values
        blueprint = None
        if end > start:
            made = [name for node in graph.nodes[start:end] for name in node.outputs]
            results = {name: traced[name] for name in made if graph.last_use.get(name, -1) >= end}
            wanted_next = [
                name for node in graph.nodes[end : end + 1] for name in node.reads if _is_small(results.get(name))
            ]
            lowering.finish(list(results.values()))
            blueprint = draw_up(results, wanted_next, seen, context.registry, context.device)
            _log.debug("planned nodes %d to %d with %d symbols", start, end - 1, len(seen.guards.symbols))
        end = max(end, start + 1)
        read = {name for node in graph.nodes[start:end] for name in node.reads if name in values}
        dead = tuple(name for name in read if graph.last_use[name] < end and name not in graph.constants)
        return _Draft(seen.conditions, end, dead, blueprint, obstacle)

    def _run_alone(self, node: Node, values: dict[str, Any], obstacle: Exception | None) -> None:
        context = self._context
        inputs = [values[name] if name else None for name in node.inputs]
        # Not closures, which would refer to each other and keep the run's values until the next collection.
        nested, compute = functools.partial(self._nested, node, values), functools.partial(self._compute, node, values)
        with blaming(node):
            if control := self._control(node):
                results = control._invoke(inputs, *bind_node(node, nested, compute, context.options), _host_value)
            elif isinstance(obstacle, NeedsRunError) and (body := body_of(node, inputs)) is not None:
                results = call_body(node, body, inputs, nested(body))
            else:
                self._report(node, " ".join(str(obstacle).split()) or "its shapes depend on its data")
                results = context.compute_on_host(node, inputs, lowered=isinstance(obstacle, RefusedError))
            values.update({name: results[position] for position, name in enumerate(node.outputs) if name})

    def _nested(self, node: Node, values: dict[str, Any], graph: Graph) -> _Nested:
        return _Nested(self._context.runner(graph), values, functools.partial(self._compute, node, values))

    def _compute(
        self, node: Node, values: dict[str, Any], function: Callable[..., Any], /, *operands: Any, **settings: Any
    ) -> Any:
        return self._nested(node, values, part_of(node, function, len(operands), settings))(*operands)[0]

    def _control(self, node: Node) -> Operator | None:
        if isinstance(node, Part) or local_function(node):
            return None
        return self._context.registry.operator(node.domain, node.op_type, node.opset, "control")

    def _report(self, node: Node, reason: str) -> None:
        if not self._context.host_fallback:
            raise UnsupportedError(f"it would run on the host, and host_fallback is False: {reason}")
        if node.label not in self._context.host_nodes:
            self._context.host_nodes[node.label] = reason
            if self._context.device.info.kind != "host":
                _log.warning("%s runs on the host: %s", node.label, reason)


@contextlib.contextmanager
def _warnings() -> Iterator[list[logging.LogRecord]]:
    records: list[logging.LogRecord] = []

    def note(record: logging.LogRecord) -> bool:
        records.extend([record] * (record.levelno >= logging.WARNING))
        return True

    _log.addFilter(note)
    try:
        yield records
    finally:
        _log.removeFilter(note)


def _host_value(role: str, value: Any) -> Any:
    return planning_value(role, on_host(value))


def _is_heavy_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and compute_type(value.dtype) == FLOAT32 and value.nbytes >= _HEAVY_BYTES


def _is_small(value: Any) -> bool:
    """Whether a value may be a shape, a scale or a condition, which the next stage reads on the host."""
    if not isinstance(value, Tensor):
        return False
    return hint(value.size) <= _READ_BACK_ELEMENTS and (value.ndim <= 1 or not is_float(value.dtype))
