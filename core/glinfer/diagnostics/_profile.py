"""The device's time for each kernel."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from glinfer._executor.loaded import LoadedStage
from glinfer._frontend.files import ModelSource
from glinfer.backend import DeviceInfo, Step
from glinfer.diagnostics._trial import Inputs, Shapes, Trial, open_trial, with_shaders
from glinfer.errors import InputError
from glinfer.ir import Expr, Map, Reduce, Size, Tensor, loads, product, walk
from glinfer.tensor import Attention, Conv, MatMul, Norm, Softmax

_ROW_OPERATIONS = 5  # for each element of a softmax or a normalisation


@dataclass(frozen=True)
class Timing:
    """One kernel's totals over the `calls` of one run. `bytes` counts each element that it can read or write once."""

    kernel: str
    nodes: tuple[str, ...]
    calls: int
    seconds: float
    flops: int
    bytes: int
    flops_per_second: float
    bytes_per_second: float


@dataclass(frozen=True)
class Profile:
    """The kernels in the order in which they first ran. Nodes that ran on the host are named, and not timed."""

    device: DeviceInfo
    inputs: dict[str, tuple[int, ...]]
    seconds: float
    kernels: tuple[Timing, ...]
    host_nodes: dict[str, str]

    def trace(self) -> dict[str, Any]:
        """The kernels end to end, as trace events. Perfetto opens this when it is saved as JSON."""
        events: list[dict[str, Any]] = [
            {"ph": "M", "pid": 1, "name": "process_name", "args": {"name": self.device.name}}
        ]
        start = 0.0
        for timing in self.kernels:
            details = {"nodes": timing.nodes, "calls": timing.calls, "flops": timing.flops, "bytes": timing.bytes}
            span = {"ts": start, "dur": timing.seconds * 1e6}
            events.append({"ph": "X", "pid": 1, "tid": 1, "name": timing.kernel, **span, "args": details})
            start += span["dur"]
        return {"traceEvents": events}


@dataclass
class _Tally:
    seconds: list[float] = field(default_factory=list)
    flops: int = 0
    bytes: int = 0


def profile(
    model: ModelSource, inputs: Inputs = None, *, shapes: Shapes = None, runs: int = 5, **options: Any
) -> Profile:
    """Time each kernel on the device: the median of `runs` warm runs."""
    if runs < 1:
        raise InputError(f"runs must be at least 1, not {runs}")
    with open_trial(model, inputs, shapes, with_shaders(options)) as trial:
        return profile_of(trial, runs)


def profile_of(trial: Trial, runs: int) -> Profile:
    tallies: list[dict[Step, _Tally]] = []

    def watch(stage: LoadedStage, symbols: tuple[int, ...], values: Mapping[str, Any]) -> None:
        if stage.schedule is None or stage.executable is None:
            return
        for step, seconds in stage.executable.profile(symbols, stage.inputs(values)):
            evaluate = stage.schedule.guards.evaluator
            (flops,) = evaluate([_flops(step)])(*symbols)
            moved = sum(min(evaluate(bounds)(*symbols)) for bounds in _bytes(step))
            tally = tallies[-1].setdefault(step, _Tally())
            tally.seconds.append(seconds)
            tally.flops += flops
            tally.bytes += moved

    trial.run()
    trial.warm_up()
    trial.session._context.watcher = watch
    for _ in range(runs):
        tallies.append({})
        trial.run()
    kernels = tuple(_timing(step, [run[step] for run in tallies if step in run]) for step in tallies[-1])
    total = sum(timing.seconds for timing in kernels)
    return Profile(trial.session.device, trial.shapes, total, kernels, trial.session.host_nodes)


def _timing(step: Step, runs: list[_Tally]) -> Timing:
    seconds, last = statistics.median(sum(tally.seconds) for tally in runs), runs[-1]
    rates = [amount / seconds if seconds else 0.0 for amount in (last.flops, last.bytes)]
    return Timing(step.kernel.name, step.origin, len(last.seconds), seconds, last.flops, last.bytes, *rates)


def _bytes(step: Step) -> list[tuple[Size, Size]]:
    """Two bounds on the bytes moved of each tensor: all of it, and what its loads can reach, as in a large table."""
    parts: list[tuple[Any, Size]] = [(step.primitive, step.output.size), (step.epilogue, step.output.size)]
    parts += [(fused, operand.size) for operand, fused in step.operands.items()]
    reach: dict[Tensor, Size] = {step.output: step.output.size}
    for part, count in parts:
        for load in loads(part.body) if isinstance(part, Map | Reduce) else ():
            each = product(part.extents) if isinstance(part, Reduce) else 1
            reach[load.value] = reach.get(load.value, 0) + count * each
    return [(x.size * x.dtype.itemsize, count * x.dtype.itemsize) for x, count in reach.items()]


def _flops(step: Step) -> Size:
    """The arithmetic that the primitive and its epilogue call for, however the kernel goes about it."""
    each: Size = step.primitive.flops_each()
    match step.primitive:
        case MatMul(a=a):
            each = 2 * a.shape[-1]
        case Conv(weights=weights):
            each = 2 * product(weights.shape[1:])
        case Attention(q=q, k=k, v=v):
            return product(q.shape[:-1]) * k.shape[-2] * (2 * q.shape[-1] + 2 * v.shape[-1] + _ROW_OPERATIONS)
        case Softmax() | Norm():
            each = _ROW_OPERATIONS
        case Reduce(body=body, extents=extents):
            each = (_operations(body) + 1) * product(extents)
        case Map(body=body):
            each = _operations(body)
    return step.output.size * (each + (_operations(step.epilogue.body) if step.epilogue else 0))


def _operations(body: Expr) -> int:
    return sum(node.dtype.kind == "f" and node.op != "load" and bool(node.args) for node in walk(body))
