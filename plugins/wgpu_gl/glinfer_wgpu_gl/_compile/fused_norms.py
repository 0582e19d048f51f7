"""Moves a norm into the GEMV that reads it, for the runs with one row. A token then waits for fewer dispatches."""

import dataclasses
from collections import Counter
from typing import Any

from glinfer import ir
from glinfer import tensor as T
from glinfer.backend import Device, Kernel, Schedule, Step
from glinfer_wgpu_gl._compile.kernels import gemv, rows
from glinfer_wgpu_gl._compile.kernels.catalogue import KERNELS
from glinfer_wgpu_gl._compile.kernels.tilings import AnySizeGemm
from glinfer_wgpu_gl._compile.variants import Ladder, Switch, Work
from glinfer_wgpu_gl._target import Target


def with_fused_norms(schedule: Schedule, target: Target, device: Device) -> Schedule:
    readers = Counter([*(x for step in schedule.steps for x in step.inputs), *schedule.results])
    steps = {step.output: step for step in schedule.steps}
    for step in schedule.steps:
        stored = _rows_of(step)
        if stored is None or readers[stored] != 1 or stored not in steps or stored in schedule.aliases:
            continue
        norm = steps[stored]
        if not (isinstance(norm.primitive, T.Norm) and norm.kernel in KERNELS):
            continue
        fields = {field.name: getattr(step, field.name) for field in dataclasses.fields(step)}
        fused = gemv.AfterNorm(**fields, norm=norm)
        bindings = sum(device.inputs_taken(x) for x in (*fused.inputs, step.output) if x is not stored)
        if bindings <= target.limits.bindings and gemv.has_room_for_a_norm(step, target.limits):
            steps[stored], steps[step.output] = dataclasses.replace(norm, kernel=_NORM_OF_MANY_ROWS), fused
    return dataclasses.replace(schedule, steps=tuple(steps.values()))


def _rows_of(step: Step) -> ir.Tensor | None:
    """For a product that may be a GEMV, the tensor in memory that its rows are, if nothing else in it reads that."""
    source = step.primitive
    if not (isinstance(source, AnySizeGemm | gemv.QuantizedGemv) and step.kernel in KERNELS):
        return None
    if ir.lower_bound(source.a.shape[0]) > 1 or not (gemv.can_read(step) and gemv.suits(source.b)):
        return None
    index = ir.variables(source.a.shape)
    element = step.read(source.a, index)
    if element.op != "load" or (step.epilogue and any(x.value is element.value for x in ir.loads(step.epilogue.body))):
        return None
    stored: ir.Tensor = element.value
    has_its_rows = ir.same_size(stored.size, source.a.size) and ir.same_size(stored.shape[-1], source.a.shape[-1])
    return (
        stored if has_its_rows and ir.flatten(element.args, stored.shape) is ir.flatten(index, source.a.shape) else None
    )


def _build_norm(step: Step, device: Any) -> Work:
    def work(has_many: bool) -> Work:
        return rows.build_norm(step, device.target_for(step)) if has_many else None

    return Switch([Ladder(ir.product(step.output.shape[:-1]), [1])], lambda count: count > 1, work)


_NORM_OF_MANY_ROWS = Kernel("norm", T.Norm, (), build=_build_norm)
