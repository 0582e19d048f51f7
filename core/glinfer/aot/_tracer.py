"""Runs a graph on placeholders, and records the plans that it calls.

A control operator whose course is fixed, such as an LSTM, is recorded as the calls that it makes.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from glinfer._executor.free_axes import FIXED, AllAxes, ChangedAxes, Place
from glinfer._executor.guards import Observer
from glinfer._executor.host import on_host
from glinfer._executor.loaded import LoadedStage
from glinfer._executor.runner import Context, Runner
from glinfer._executor.stage import Obstacle, assembled, tensors_by_path
from glinfer._frontend.graph import Graph, Node
from glinfer._plan.lowering import blaming
from glinfer.aot._flow import record_branch, record_loop
from glinfer.aot._values import Placeholder, Recording, examples_of, free_axes
from glinfer.errors import GlinferError, UnsupportedError
from glinfer.ir.known import NeedsRunError
from glinfer.program import Call, CompiledModel, Computed, FromSizes, TensorType, evaluator

_RECORDERS = {("", "If"): record_branch, ("", "Loop"): record_loop}


def trace(graph: Graph, session: Context, recording: Recording, feeds: Mapping[str, Placeholder]) -> CompiledModel:
    context = _Tracing(session.registry, session.device, session.options, False, recording=recording)
    context.frees_all_axes, context.wants_all_sizes = session.frees_all_axes, True
    try:
        main, results = recording.block(list(feeds.values()), lambda *_: context.runner(graph).run(feeds))
    except GlinferError:
        if recording.failure is None:  # otherwise, made-up data did not get to the end
            raise
    finally:
        context.forget()
    if recording.failure is not None:
        listed = "; ".join(f"{node} ({reason})" for node, reason in context.host_nodes.items())
        raise UnsupportedError(f"these nodes need the host: {listed}" if listed else recording.failure)
    inputs, outputs = _types(feeds), _types(dict(zip(graph.outputs, results, strict=True)))
    return CompiledModel(inputs, outputs, tuple(recording.plans), recording.constants, main)


def _types(tensors: Mapping[str, Any]) -> dict[str, TensorType]:
    return {name: TensorType(x.dtype, tuple(x.shape)) for name, x in tensors.items()}


@dataclass(eq=False)
class _Tracing(Context):
    recording: Recording = field(kw_only=True)

    def new_runner(self, graph: Graph) -> Runner:
        return _Tracer(graph, self)


class _Tracer(Runner):
    def __init__(self, graph: Graph, context: _Tracing) -> None:
        super().__init__(graph, context)
        self._recording = context.recording
        self._known: dict[Hashable, list[LoadedStage]] = {}
        self._starts: dict[LoadedStage, int] = {}

    def _stage_at(self, position: int, values: dict[str, Any]) -> tuple[LoadedStage, tuple[int, ...]]:
        """Exactly the sizes that may differ at run time become symbols."""
        tensors = (pair for name, value in values.items() for pair in tensors_by_path(value, (name,)))
        unknown = {path: x for path, x in tensors if isinstance(x, Placeholder)}
        known = self._known.setdefault((position, *((path, x.free) for path, x in unknown.items())), [])
        with self._recording.planning():
            for loaded in known:
                if (symbols := loaded.match(dict(values))) is not None:
                    return loaded, symbols
            free: set[Place] = {(path, n) for path, x in unknown.items() for n, is_free in enumerate(x.free) if is_free}
            free |= {(path, ("element", n)) for path in unknown for n in range(16)}
            if self._context.frees_all_axes:
                observer = Observer(values, AllAxes(lambda place: None if place in free else FIXED))
            else:
                observer = Observer(values, ChangedAxes(free))
            known.append(self._context.plan(self.graph, position, values, observer))
        self._starts[known[-1]] = position
        return known[-1], observer.symbols.values()

    def _run_planned(
        self, loaded: LoadedStage, symbols: tuple[int, ...], values: dict[str, Any], to_host: frozenset[str]
    ) -> None:
        recording, stage, plan = self._recording, loaded.stage, loaded.stage.plan

        def placeholder(source: Computed | FromSizes) -> Placeholder:
            free = [not isinstance(size, int) for size in source.shape]
            return Placeholder(recording, source.dtype, evaluator(source.shape)(*symbols), free)

        sources = [*plan.results, *(check.indices for check in plan.checks)]
        computed = {source.position: placeholder(source) for source in sources if isinstance(source, Computed)}
        tensors = stage.tensors_in(values) or []
        loaded.check_inputs(tensors, symbols)
        made = loaded.results(tensors, symbols, [computed[position] for position in sorted(computed)])
        for position, source in enumerate(plan.results):
            if isinstance(source, FromSizes) and not all(isinstance(n, int) for n in source.shape + source.elements):
                made[position] = placeholder(source)
        outputs = tuple(x.number if isinstance(x, Placeholder) else next(recording.numbers) for x in made)
        recording.instructions.append(
            Call(recording.plan_number(plan), tuple(map(recording.number_of, tensors)), outputs)
        )
        results = {name: assembled(result, made) for name, result in stage.results.items()}
        self._add_examples(self.graph.nodes[self._starts[loaded] : stage.end], values, results)
        values.update(results)

    def _run_alone(self, node: Node, values: dict[str, Any], obstacle: Obstacle) -> None:
        recording, is_control = self._recording, self._context.control(node) is not None
        # A control operator's course may follow the shapes of its inputs, so those must be fixed.
        if not is_control or recording.failure or not _has_free_axes([values[name] for name in node.inputs if name]):
            recorded = len(recording.instructions)
            with contextlib.suppress(NeedsRunError):
                return super()._run_alone(node, values, obstacle)
            del recording.instructions[recorded:]
        if (record := _RECORDERS.get((node.domain, node.op_type))) is None:
            self._fail(node)
            return super()._run_alone(node, values, obstacle)
        with blaming(node):
            inputs = [values[name] if name else None for name in node.inputs]
            made = record(node, inputs, recording, functools.partial(self._nested, node, values))
        results = {name: value for name, value in zip(node.outputs, made, strict=False) if name}
        for result in made:
            result.example = None
        self._add_examples([node], values, results)
        values.update(results)

    def _report(self, node: Node, obstacle: Obstacle) -> None:
        self._fail(node)
        if obstacle.kind != "needs run":
            self._context.host_nodes[node.label] = obstacle.reason

    def _fail(self, node: Node) -> None:
        if self._recording.failure is None:
            self._recording.failure = f"{node.label}: a shape, or the length of a loop, depends on the data"

    def _add_examples(self, nodes: Sequence[Node], values: Mapping[str, Any], results: Mapping[str, Any]) -> None:
        """Give the results of some nodes their values for the example inputs. A branch not taken may have none."""
        read = {name for node in nodes for name in node.reads if name in values and name not in self.graph.constants}
        part = replace(self.graph, inputs=tuple(read), outputs=tuple(results), nodes=tuple(nodes))
        with contextlib.suppress(LookupError, GlinferError):
            feeds = {name: examples_of(values[name]) for name in read}
            for result, example in zip(results.values(), self._context.on_numpy.runner(part).run(feeds), strict=True):
                if isinstance(result, Placeholder):
                    result.example = np.asarray(on_host(example))
                    result.shape = result.example.shape


def _has_free_axes(values: list[Any]) -> bool:
    return any(any(free_axes(x)) for _, x in tensors_by_path(values, ()))
