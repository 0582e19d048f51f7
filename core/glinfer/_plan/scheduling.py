"""The stages of planning, in order."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

from glinfer import tensor as T
from glinfer._plan.fusion import fuse
from glinfer._plan.growth import GrowingOutputs
from glinfer._plan.in_place import join_in_place
from glinfer._plan.prologues import absorb_maps
from glinfer._plan.rounding import round_marked
from glinfer._plan.selection import select_kernels
from glinfer._plan.steps import build_schedule
from glinfer._registry import Registry
from glinfer.backend import Device, Kernel, Schedule, Step
from glinfer.ir import Guards, Tensor


def make_schedule(outputs: Sequence[Tensor], guards: Guards, registry: Registry, device: Device) -> Schedule:
    guards._narrows = False
    growing = GrowingOutputs(outputs, device)
    # Each output is a copy that lies row-major. Where its tensor already does, the copy costs no step.
    copies = [T.stored(x) for x in growing.computed]
    for copy, original in zip(copies, growing.computed, strict=True):
        copy.origin = original.origin
    for graph_pass in registry.passes:
        graph_pass.run(copies)
    copies = growing.with_flags_merged(copies)
    round_marked(copies)
    kernels = registry.kernels(device)
    schedule = growing.described(join_in_place(_steps_of(copies, guards, kernels, device, folds=True), device))
    return dataclasses.replace(schedule, rewritten=functools.partial(_rewritten, guards, kernels, device))


def _steps_of(
    outputs: Sequence[Tensor], guards: Guards, kernels: Sequence[Kernel], device: Device, *, folds: bool
) -> Schedule:
    chosen = select_kernels(outputs, kernels, device, folds=folds)
    return absorb_maps(build_schedule(chosen, fuse(list(chosen), outputs, device), outputs, guards), device)


def _rewritten(
    guards: Guards, kernels: Sequence[Kernel], device: Device, step: Step, rewrite: Callable[[Tensor], Tensor]
) -> Sequence[Step]:
    """Plan one step again, from the memory that it reads, with its fused loads and its epilogue."""
    views = {x: Tensor(x.shape, x.dtype, view) for x, view in step.operands.items()}
    fields = {field.name: getattr(step.primitive, field.name) for field in dataclasses.fields(step.primitive)}
    source = dataclasses.replace(step.primitive, **{k: views[x] for k, x in fields.items() if isinstance(x, Tensor)})
    value = rewrite(Tensor(step.output.shape, (step.output if step.value is None else step.value).dtype, source))
    result = T.stored(T.map(value.shape, lambda *index: step.result(index, value[index]), step.output.dtype))
    return _steps_of([result], guards, kernels, device, folds=False).steps
