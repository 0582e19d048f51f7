"""Moves a cheap map that would be a step of its own into the loads of the one kernel that reads it."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from glinfer import ir
from glinfer._plan.fusion import can_bind
from glinfer.backend import Device, Schedule, Step
from glinfer.ir import Expr, Map, Tensor

_CHEAP = frozenset({"add", "sub", "mul", "min", "max", "neg", "abs"})
_MAX_OPERATIONS = 5


def absorb_maps(schedule: Schedule, device: Device) -> Schedule:
    """Fusion leaves these, since only now is it known that they are the epilogue of no kernel."""
    readers = Counter(x for step in schedule.steps for x in step.inputs)
    readers.update(output.tensor for output in schedule.outputs)
    steps: dict[Tensor, Step] = {}
    for step in schedule.steps:
        steps[step.output] = step
        for operand in filter(step.primitive.fuses_prologue, step.operands):
            stored, *others = [load.value for load in ir.loads(step.operands[operand].body)] or [None]
            if others or readers[stored] != 1 or stored not in steps:
                continue
            merged = _with_map(steps[step.output], operand, steps[stored])
            if merged is not None and can_bind(merged.inputs, merged.output, device):
                steps[step.output] = merged
                del steps[stored]
    return replace(schedule, steps=tuple(steps.values()))


def _with_map(step: Step, operand: Tensor, before: Step) -> Step | None:
    source, stored = before.primitive, before.output
    is_pointwise = ir.hint(operand.size) <= 1.25 * ir.hint(stored.size)
    if not (isinstance(source, Map) and before.epilogue is None and is_pointwise and _is_cheap(source, stored)):
        return None

    def inline(node: Expr, index: tuple[Expr, ...]) -> Expr | None:
        return ir.substitute(source.body, source.axes, index) if node.value is stored else None

    view = step.operands[operand]
    operands = {**step.operands, operand: Map(view.axes, ir.transform(view.body, inline))}
    merged = replace(step, operands=operands, origin=tuple(dict.fromkeys(before.origin + step.origin)))
    return None if stored in set(merged.inputs) else merged


def _is_cheap(source: Map, stored: Tensor) -> bool:
    """Whether it is a little arithmetic on one tensor, read in its own order, and on small ones such as scales."""
    large = [load for load in ir.loads(source.body) if 4 * ir.hint(load.value.size) > ir.hint(stored.size)]
    nodes = ir.post_order([source.body], lambda node: () if node.op == "load" else node.args)
    operations = [node.op for node in nodes if node.op not in ("load", "const")]
    return (
        len(large) == 1
        and ir.flatten(large[0].args, large[0].value.shape) is ir.flatten(source.axes, stored.shape)
        and len(operations) <= _MAX_OPERATIONS
        and _CHEAP.issuperset(operations)
    )
