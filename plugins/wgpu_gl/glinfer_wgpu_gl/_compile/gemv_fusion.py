"""For the runs with one row, moves into a GEMV the norm before it and the gate after it, as in a decoder's MLP.

A token then waits for fewer dispatches. With more rows, each step has its own.
"""

import dataclasses
import functools
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from glinfer import ir
from glinfer import tensor as T
from glinfer.backend import Device, Schedule, Step
from glinfer.ir import Map, Size, Tensor
from glinfer_wgpu_gl._compile.kernels import gemv
from glinfer_wgpu_gl._compile.kernels.catalogue import KERNELS
from glinfer_wgpu_gl._compile.kernels.tilings import AnySizeGemm
from glinfer_wgpu_gl._compile.variants import Ladder, Switch, Work
from glinfer_wgpu_gl._target import Target


@dataclass(frozen=True, eq=False)
class Fused(Step):
    """One of the steps of such a chain. The last has `parts`: the product, and the norm and the gate or else None."""

    rows: Size = field(kw_only=True)
    parts: tuple[Step, Step | None, Step | None] | None = field(kw_only=True)

    @functools.cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        earlier = (x for part in self.parts or () if part is not None for x in part.inputs)
        return tuple(dict.fromkeys((*super().inputs, *earlier)))

    def build(self, device: Any) -> Work:
        def work(has_many: bool) -> Work:
            if has_many:
                return Step.build(self, device)  # type: ignore[no-any-return]
            return None if self.parts is None else gemv.launch_fused(*self.parts, device.limits)

        return Switch([Ladder(self.rows, [1])], lambda rows: rows > 1, work)


def with_fused_gemvs(schedule: Schedule, target: Target, device: Device) -> Schedule:
    readers = Counter([*(x for step in schedule.steps for x in step.inputs), *schedule.results])
    private = {x for x, count in readers.items() if count == 1 and x not in schedule.aliases}
    ours = [step for step in schedule.steps if step.kernel in KERNELS]
    writer_of = {step.output: step for step in ours if step.output in private}
    reader_of = {x: step for step in ours for x in step.inputs if x in private}
    fused: dict[Step, Step] = {}
    for product in filter(_may_be_a_gemv, ours):
        norm, gate = writer_of.get(_rows_in_memory(product)), reader_of.get(product.output)  # type: ignore[arg-type]
        if not (norm and isinstance(norm.primitive, T.Norm) and gemv.has_room_for_a_norm(product, target.limits)):
            norm = None
        if not (gate and gate not in fused and _is_a_gate(gate, product) and gemv.can_gate(product, target.limits)):
            gate = None
        chain = [step for step in (norm, product, gate) if step is not None]
        bound = {x for step in chain for x in (*step.inputs, step.output)} - {step.output for step in chain[:-1]}
        if len(chain) > 1 and sum(map(device.inputs_taken, bound)) <= target.limits.bindings:
            for step in chain:
                own = {field.name: getattr(step, field.name) for field in dataclasses.fields(step)}
                parts = (product, norm, gate) if step is chain[-1] else None
                fused[step] = Fused(**own, rows=product.output.shape[0], parts=parts)
    return dataclasses.replace(schedule, steps=tuple(fused.get(step, step) for step in schedule.steps))


def _may_be_a_gemv(step: Step) -> bool:
    source = step.primitive
    if not isinstance(source, AnySizeGemm | gemv.QuantizedGemv) or ir.lower_bound(source.a.shape[0]) > 1:
        return False
    return gemv.can_read(step) and gemv.suits(source.b)


def _rows_in_memory(product: Step) -> Tensor | None:
    """The tensor that a product's rows are, if it reads that for nothing else."""
    a, epilogue = product.primitive.a, product.epilogue
    element = product.read(a, index := ir.variables(a.shape))
    if element.op != "load" or (epilogue and any(x.value is element.value for x in ir.loads(epilogue.body))):
        return None
    stored: Tensor = element.value
    has_its_rows = ir.same_size(stored.size, a.size) and ir.same_size(stored.shape[-1], a.shape[-1])
    return stored if has_its_rows and ir.flatten(element.args, stored.shape) is ir.flatten(index, a.shape) else None


def _is_a_gate(step: Step, product: Step) -> bool:
    """Whether a step is a Map of each element in the first half of a product's row, and its partner in the second."""
    source, shape, whole = step.primitive, step.output.shape, product.output
    if not (isinstance(source, Map) and shape and ir.same_size(2 * step.output.size, whole.size)):
        return False
    first = ir.flatten(source.axes, (*shape[:-1], whole.shape[1]))
    offsets = {ir.flatten(load.args, whole.shape) for load in ir.loads(source.body) if load.value is whole}
    return ir.same_size(2 * shape[-1], whole.shape[1]) and offsets == {first, first + shape[-1]}
