"""Runs a graph as a series of stages. A stage ends where planning needs a computed value, or the host."""

from __future__ import annotations

import functools
import logging
import weakref
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import onnx

from glinfer._executor.draws import COUNTERS, Draws
from glinfer._executor.host import on_host, run_on_host
from glinfer._executor.loaded import LoadedStage
from glinfer._executor.plan_cache import PlanCache
from glinfer._executor.planner import Planner
from glinfer._executor.stage import Obstacle
from glinfer._executor.stages import Stages
from glinfer._frontend.graph import Graph, Node
from glinfer._plan.lowering import bind_node, blaming, body_of, call_body, part_of, planning_value
from glinfer._registry import Registry
from glinfer.backend.worker import stop_if_interrupted
from glinfer.dtypes import FLOAT32, compute_type
from glinfer.errors import UnsupportedError
from glinfer.tensor import stored

_log = logging.getLogger("glinfer")
_Result = TypeVar("_Result")
_NOTHING: frozenset[str] = frozenset()
_HEAVY_BYTES = 1 << 16


class MustPlanError(Exception):
    """A run on the device's thread needs a new plan. It begins again on the caller's, and holds up no other session."""


@dataclass(eq=False)
class Context(Planner):
    """What all the graphs of one session share."""

    #: The nodes that have run on the host, and why.
    host_nodes: dict[str, str] = field(default_factory=dict)
    #: If set, it is told of each planned stage before it runs, with its symbols and the run's values.
    watcher: Callable[[LoadedStage, tuple[int, ...], Mapping[str, Any]], None] | None = None
    #: Whether the run in progress should be given up for a new plan. It may not be once it has drawn random numbers.
    may_begin_again: bool = False
    #: Whether the run in progress is outside the device's `call`.
    is_off_thread: bool = False
    #: What random operators count from, if the model has any.
    draws: Draws | None = None
    _runners: dict[Hashable, Runner] = field(default_factory=dict)
    _all_stages: weakref.WeakSet[Stages] = field(default_factory=weakref.WeakSet)

    def before_planning(self, *, size_has_changed: bool) -> None:
        if self.may_begin_again:
            raise MustPlanError(size_has_changed)
        if size_has_changed:
            self.widen()

    def widen(self) -> None:
        """From now on compile for all sizes, and do so for the stages so far, so that no later run has to wait."""
        if self.frees_all_axes and not self.wants_all_sizes:
            self.wants_all_sizes = True
            for stages in list(self._all_stages):
                stages.widen()

    def on_device(self, function: Callable[[], _Result]) -> _Result:
        return self.device.call(function) if self.is_off_thread else function()

    def runner(self, graph: Graph) -> Runner:
        """The runner of a subgraph or a function body."""
        if graph not in self._runners:
            self._runners[graph] = self.new_runner(graph)
        return self._runners[graph]

    def new_runner(self, graph: Graph) -> Runner:
        return Runner(graph, self)

    @functools.cached_property
    def on_numpy(self) -> Context:
        """Where the nodes that the device refuses are run, by their own lowering."""
        device = self.registry.backends["numpy"].open({})
        options = {**self.options, "longest_recurrence": device.longest_recurrence}
        return Context(self.registry, device, options, host_fallback=True, draws=self.draws)

    def compute_on_host(self, node: Node, inputs: list[Any], *, lowered: bool = True) -> list[Any]:
        if not lowered or self.device.info.kind == "host":
            return run_on_host(node, inputs, self.registry, {**self.options, "longest_recurrence": None})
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


@dataclass
class _Nested:
    """A subgraph as a control operator calls it, with the values that it captures from the graph around it."""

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

    def __init__(
        self, graph: Graph, context: Context, cache: PlanCache | None = None, *, is_main: bool = False
    ) -> None:
        self.graph, self._context, self._is_main = graph, context, is_main
        self.stages = Stages(graph, context, cache, is_main=is_main)
        context._all_stages.add(self.stages)

    def run(self, feeds: Mapping[str, Any], to_host: frozenset[str] = _NOTHING) -> list[Any]:
        """The graph's outputs. Those in `to_host` are read back with their plan, which is the cheapest time."""
        values = {**self.graph.constants, **feeds}
        if self._context.draws is not None:
            values[COUNTERS] = self._counters(self._context.draws)
        position = 0
        while position < len(self.graph.nodes):
            loaded, symbols = self._stage_at(position, values)
            stage = loaded.stage
            if (
                self._context.only_prepares
                and self._is_main
                and stage.end == len(self.graph.nodes)
                and not stage.obstacle
            ):
                _ = loaded.executable
                return []
            if stage.obstacle is None:
                self._run_planned(loaded, symbols, values, to_host)
            else:
                self._run_alone(self.graph.nodes[position], values, stage.obstacle)
            for name in stage.dead:
                del values[name]
            position = stage.end
        return [values[name] for name in self.graph.outputs]

    def close(self) -> None:
        self.stages.close()

    def _counters(self, draws: Draws) -> Any:
        return draws.take()

    def _stage_at(self, position: int, values: dict[str, Any]) -> tuple[LoadedStage, tuple[int, ...]]:
        return self.stages.at(position, values)

    def _run_planned(
        self, loaded: LoadedStage, symbols: tuple[int, ...], values: dict[str, Any], to_host: frozenset[str]
    ) -> None:
        context = self._context
        if context.is_off_thread:
            _ = loaded.executable  # which goes to the device's thread only for short steps
        if (watcher := context.watcher) is not None:
            context.on_device(lambda: watcher(loaded, symbols, values))
        context.on_device(lambda: loaded.run(values, symbols, to_host))

    def _run_alone(self, node: Node, values: dict[str, Any], obstacle: Obstacle) -> None:
        """Run a node that has no plan: by its control contract, as its function's body, or on the host."""
        context = self._context
        inputs = [values[name] if name else None for name in node.inputs]
        context.may_begin_again = context.may_begin_again and not _is_random(node, context.registry)
        # Not closures, which would refer to each other and keep the run's values until the next collection.
        nested, compute = functools.partial(self._nested, node, values), functools.partial(self._compute, node, values)
        with blaming(node):
            if control := context.control(node):
                results = control._invoke(inputs, *bind_node(node, nested, compute, context.options), _host_value)
            elif obstacle.kind == "needs run" and (body := body_of(node, inputs)) is not None:
                results = call_body(node, body, inputs, nested(body))
            else:
                self._report(node, obstacle)
                results = context.compute_on_host(node, inputs, lowered=obstacle.kind == "refused")
            values.update({name: results[position] for position, name in enumerate(node.outputs) if name})

    def _nested(self, node: Node, values: dict[str, Any], graph: Graph) -> _Nested:
        return _Nested(self._context.runner(graph), values, functools.partial(self._compute, node, values))

    def _compute(
        self, node: Node, values: dict[str, Any], function: Callable[..., Any], /, *operands: Any, **settings: Any
    ) -> Any:
        return self._nested(node, values, part_of(node, function, len(operands), settings))(*operands)[0]

    def _report(self, node: Node, obstacle: Obstacle) -> None:
        reason = obstacle.reason
        if not self._context.host_fallback:
            raise UnsupportedError(f"it would run on the host, and host_fallback is False: {reason}")
        if node.label not in self._context.host_nodes:
            self._context.host_nodes[node.label] = reason
            if self._context.device.info.kind != "host":
                _log.warning("%s runs on the host: %s", node.label, reason)


def _is_random(node: Node, registry: Registry) -> bool:
    if "is random" not in node.memo:
        node.memo["is random"] = any(
            x.random and x.kind != "lowering" for x in registry.operators.get((node.domain, node.op_type), ())
        )
    return bool(node.memo["is random"])


def _host_value(role: str, value: Any) -> Any:
    return planning_value(role, on_host(value))


def _is_heavy_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and compute_type(value.dtype) == FLOAT32 and value.nbytes >= _HEAVY_BYTES
