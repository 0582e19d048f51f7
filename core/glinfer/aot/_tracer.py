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

from glinfer._executor.draws import COUNTERS, Draws, counters
from glinfer._executor.free_axes import AllAxes, ChangedAxes, FreeAxes, Place
from glinfer._executor.guards import Observer
from glinfer._executor.host import on_host
from glinfer._executor.loaded import LoadedStage
from glinfer._executor.runner import Context, Runner
from glinfer._executor.stage import Obstacle, Path, assembled, tensors_by_path
from glinfer._executor.symbols import Axis, Symbols
from glinfer._frontend.graph import Graph, Node
from glinfer._plan.lowering import blaming
from glinfer.aot._flow import record_branch, record_loop
from glinfer.aot._values import ANY_SIZE, Placeholder, Recording, examples_of, free_axes
from glinfer.errors import GlinferError
from glinfer.ir.sizes import NeedsRunError
from glinfer.program import Argument, Call, Computed, Draw, FromSizes, Prefix, Source, evaluator
from glinfer.tensor.views import replaced

_RECORDERS = {("", "If"): record_branch, ("", "Loop"): record_loop}


@dataclass(eq=False)
class Tracing(Context):
    recording: Recording = field(kw_only=True)

    def new_runner(self, graph: Graph) -> Runner:
        return _Tracer(graph, self)

    def first_stages(self, graph: Graph) -> list[LoadedStage]:
        tracer = self.runner(graph)
        assert isinstance(tracer, _Tracer)
        return [loaded for loaded, start in tracer.starts.items() if start == 0]


class _FreeInPlaceholders(FreeAxes):
    """Exactly the sizes that may differ at run time become symbols. Otherwise it is as a session on the device."""

    def __init__(self, placeholders: Mapping[Path, Placeholder], *, for_all_sizes: bool) -> None:
        self._placeholders, self._for_all_sizes = placeholders, for_all_sizes
        self._usual = AllAxes(lambda _: None) if for_all_sizes else ChangedAxes()

    def axis(self, place: Place, value: int) -> Axis | None:
        path, number = place
        if path not in self._placeholders:
            return None
        given = self._placeholders[path].free[number] if isinstance(number, int) else ANY_SIZE
        if given is ANY_SIZE:
            return (self._usual if self._for_all_sizes else ChangedAxes([place])).axis(place, value)
        if given is None or self._for_all_sizes:
            return given
        return given._replace(low=max(given.low, 2)) if value >= 2 else None

    def new_symbols(self) -> Symbols:
        return self._usual.new_symbols()

    def prepare(self, values: Mapping[str, Any]) -> list[Any]:
        return []


class _Tracer(Runner):
    def __init__(self, graph: Graph, context: Tracing) -> None:
        super().__init__(graph, context)
        self._recording = context.recording
        self._known: dict[Hashable, list[LoadedStage]] = {}
        self.starts: dict[LoadedStage, int] = {}

    def _counters(self, draws: Draws) -> Placeholder:
        like = counters()
        return Placeholder(self._recording, like.dtype, like.shape, [None])

    def _stage_at(self, position: int, values: dict[str, Any]) -> tuple[LoadedStage, tuple[int, ...]]:
        tensors = (pair for name, value in values.items() for pair in tensors_by_path(value, (name,)))
        unknown = {path: x for path, x in tensors if isinstance(x, Placeholder)}
        known = self._known.setdefault((position, *((path, x.free) for path, x in unknown.items())), [])
        with self._recording.planning():
            for loaded in known:
                if (symbols := loaded.match(dict(values))) is not None:
                    return loaded, symbols
            observer = Observer(values, _FreeInPlaceholders(unknown, for_all_sizes=self._context.frees_all_axes))
            known.append(self._context.plan(self.graph, position, values, observer))
        self.starts[known[-1]] = position
        self._context.plans_made += 1
        return known[-1], observer.symbols.values()

    def _run_planned(
        self, loaded: LoadedStage, symbols: tuple[int, ...], values: dict[str, Any], to_host: frozenset[str]
    ) -> None:
        recording, stage, plan = self._recording, loaded.stage, loaded.stage.plan
        tensors = stage.tensors_in(values) or []
        given = zip(plan.inputs, tensors, strict=True)
        ranges = {size: axis for pattern, x in given for size, axis in zip(pattern.shape, free_axes(x), strict=True)}

        def placeholder(source: Computed | FromSizes | Prefix, like: Any) -> Placeholder:
            free = [None if isinstance(size, int) else ranges.get(size) or ANY_SIZE for size in source.shape]
            return Placeholder(recording, like.dtype, evaluator(source.shape)(*symbols), free)

        def result_of(source: Source) -> Any:
            if isinstance(source, Argument):
                return tensors[source.position]
            if isinstance(source, Prefix):
                return _counted(placeholder(source, result_of(source.elements)), source, recording)
            if isinstance(source, Computed):
                return placeholder(source, source)
            if isinstance(source, FromSizes):
                elements = np.array(evaluator(source.elements)(*symbols), source.dtype)
                elements = elements.reshape(evaluator(source.shape)(*symbols))
                if all(isinstance(n, int) for n in source.shape + source.elements):
                    return elements
                varying = placeholder(source, source)
                varying.example = elements
                return varying
            return source

        loaded.check_inputs(tensors, symbols)
        if COUNTERS in stage.inputs:
            recording.instructions.append(Draw(len(counters()), (values[COUNTERS].number,)))
        made = list(map(result_of, plan.results))
        outputs = tuple(x.number if isinstance(x, Placeholder) else next(recording.numbers) for x in made)
        recording.instructions.append(
            Call(recording.plan_number(plan), tuple(map(recording.number_of, tensors)), outputs)
        )
        results = {name: assembled(result, made) for name, result in stage.results.items()}
        self._add_examples(self.graph.nodes[self.starts[loaded] : stage.end], values, results)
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
            self._recording.failure = (
                f"{node.label}: a shape, or the length of a loop, depends on the data or on a free size"
            )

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


def _counted(result: Placeholder, source: Prefix, recording: Recording) -> Placeholder:
    """Free the axis that the device counts. `result` has its greatest size there."""
    most, recording.has_counts = result.shape[source.axis], True
    is_bounded = isinstance(source.shape[source.axis], int)
    axis = Axis((id(source), source.axis), 0, most, (most + 1) // 2) if is_bounded else ANY_SIZE
    result.shape = replaced(result.shape, source.axis, min(recording.count, most))
    result.free = replaced(result.free, source.axis, axis)
    return result


def _has_free_axes(values: list[Any]) -> bool:
    return any(any(free_axes(x)) for _, x in tensors_by_path(values, ()))
