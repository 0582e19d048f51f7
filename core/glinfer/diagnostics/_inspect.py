"""Where each node goes, and what is launched for it."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from glinfer._executor.loaded import LoadedStage
from glinfer._frontend.files import ModelSource
from glinfer._frontend.graph import Graph, Node
from glinfer.backend import DeviceInfo
from glinfer.diagnostics._trial import Inputs, Shapes, open_trial, with_shaders

_INSIDE = " > "  # between the label of a node and that of a node in its function body


@dataclass(frozen=True)
class Shader:
    extension: str
    text: str


@dataclass(frozen=True)
class Launch:
    """One kernel, the nodes that were fused into it, and the shape that it writes."""

    kernel: str
    nodes: tuple[str, ...]
    shape: tuple[int, ...]
    shaders: tuple[Shader, ...]


@dataclass(frozen=True)
class Placement:
    """Where a node is computed, and why. `launches` are positions in `Inspection.launches`."""

    node: str
    where: Literal["device", "host", "folded"]
    reason: str
    launches: tuple[int, ...]


@dataclass(frozen=True)
class Inspection:
    """`held_bytes` is the device memory that the session holds between runs, weights included."""

    device: DeviceInfo
    inputs: dict[str, tuple[int, ...]]
    nodes: tuple[Placement, ...]
    launches: tuple[Launch, ...]
    plans: int
    held_bytes: int
    peak_bytes: int
    #: Which of the device's matrix units are in use, or why not.
    matrix_units: str = "none"


def inspect(model: ModelSource, inputs: Inputs = None, *, shapes: Shapes = None, **options: Any) -> Inspection:
    """Run a model once and report how it ran. One that cannot run here raises the session's error."""
    plans: dict[LoadedStage, list[Launch]] = {}

    def watch(stage: LoadedStage, symbols: tuple[int, ...], values: Mapping[str, Any]) -> None:
        if stage not in plans:
            plans[stage] = list(_launches(stage, symbols))

    with open_trial(model, inputs, shapes, with_shaders(options)) as trial:
        session = trial.session
        session._context.watcher = watch
        trial.run()
        launches = tuple(itertools.chain.from_iterable(plans.values()))
        nodes = tuple(_placements(session._graph, launches, session.host_nodes))
        device = session._context.device
        units = device.call(device.describe).get("matrix_units", "none")
        return Inspection(device.info, trial.shapes, nodes, launches, len(plans), *device.call(device.memory), units)


def _launches(stage: LoadedStage, symbols: tuple[int, ...]) -> Iterator[Launch]:
    if stage.schedule is None or stage.executable is None:
        return
    shaders: dict[object, list[Shader]] = {}
    for step, extension, text in stage.executable.sources():
        shaders.setdefault(step, []).append(Shader(extension.lstrip("."), text))
    for step in stage.schedule.steps:
        shape = stage.schedule.guards.evaluator(step.output.shape)(*symbols)
        yield Launch(step.kernel.name, step.origin, shape, tuple(shaders.get(step, ())))


def _enclosing(label: str) -> Iterator[str]:
    """The labels of the nodes in whose function bodies a node is, and its own."""
    return itertools.accumulate(label.split(_INSIDE), lambda outer, inner: outer + _INSIDE + inner)


def _labels_within(node: Node) -> Iterator[str]:
    """A node's label, and those of the nodes in its subgraphs."""
    yield node.label
    for graph in node.subgraphs:
        yield from itertools.chain.from_iterable(map(_labels_within, graph.nodes))


def _placements(graph: Graph, launches: Sequence[Launch], host_nodes: Mapping[str, str]) -> Iterator[Placement]:
    used: dict[str, set[int]] = {}
    for position, launch in enumerate(launches):
        for label in itertools.chain.from_iterable(map(_enclosing, launch.nodes)):
            used.setdefault(label, set()).add(position)
    hosted = {outer: label for label in host_nodes for outer in _enclosing(label)}
    data = set(graph.inputs)
    for node in graph.nodes:
        label, within = node.label, list(_labels_within(node))
        positions = tuple(sorted({position for inner in within for position in used.get(inner, ())}))
        reads_data = node.op_type not in ("Shape", "Size") and not data.isdisjoint(node.reads)
        if reads_data:
            data.update(node.outputs)
        if on_host := next((hosted[inner] for inner in within if inner in hosted), None):
            reason = host_nodes[on_host]
            yield Placement(label, "host", reason if on_host == label else f"{on_host}: {reason}", positions)
        elif positions:
            kernels = ", ".join(dict.fromkeys(launches[position].kernel for position in positions))
            shared = any(len(launches[position].nodes) > 1 for position in positions)
            yield Placement(label, "device", f"fused into {kernels}" if shared else f"runs as {kernels}", positions)
        elif reads_data:
            yield Placement(label, "device", "needs no launch: a view, or part of a fused pattern", ())
        else:
            yield Placement(label, "folded", "depends only on constants and shapes", ())
