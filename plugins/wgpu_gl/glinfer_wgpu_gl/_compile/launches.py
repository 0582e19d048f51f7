"""Builds the launches of each step, for all its variants. Networks repeat their layers, and equal steps share them."""

import dataclasses
from collections.abc import Container, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from glinfer import ir
from glinfer.backend import Device, Schedule, Step
from glinfer.errors import UnsupportedError
from glinfer.ir import Expr, Primitive, Size, Tensor
from glinfer_wgpu_gl._compile.gemv_fusion import Fused
from glinfer_wgpu_gl._compile.shader import Launch
from glinfer_wgpu_gl._compile.variants import HeadAndTail, Rewritten, Span, Switch, Work


@dataclass(frozen=True)
class Pass:
    """One launch of a step. It writes the step's output, or a workspace that only later passes of the step read."""

    launch: Launch
    output: Tensor
    #: 1 in the runs whose variant has this pass, and otherwise 0.
    when: Size = 1
    is_head: bool = False  # of an Append


def build_passes(schedule: Schedule, device: Device, halves: Container[Tensor] = ()) -> Iterator[list[Pass]]:
    """The passes of each step. A schedule that is not for all sizes gets the variants for its current ones.

    The steps that write `halves` also get those for the sizes' hints, which decide their formats.
    """
    built: dict[Hashable, tuple[list[Pass], list[Tensor]]] = {}
    for step in schedule.steps:
        builder, (structure, tensors) = _Builder(schedule, device, step.output in halves), _structure(step)
        key = structure, builder.typical_too
        if key in built:
            shared, originals = built[key]
            yield [_renamed(one, dict(zip(originals, tensors, strict=True))) for one in shared]
            continue
        literals = sum(x.literal_reads for x in tensors)
        passes = list(builder.passes(step, step.build(device), step.output, 1, ()))
        # Unrolling turns small weights into literals, and a stranger's kernel may print anything of its own step.
        if sum(x.literal_reads for x in tensors) == literals and _is_ours(step):
            built[key] = passes, tensors
        yield passes


@dataclass(frozen=True)
class _Builder:
    schedule: Schedule
    device: Device
    typical_too: bool

    def passes(self, step: Step, work: Work, output: Tensor, when: Size, known: Sequence[Span]) -> Iterator[Pass]:
        if isinstance(work, Switch):
            for case in work.cases(known):
                yield from self._case(step, work, case.key, output, when * case.when, (*known, *case.spans))
        elif isinstance(work, Rewritten):
            assert self.schedule.rewritten is not None
            parts = self.schedule.rewritten(step, work.rewrite)
            for part in parts:
                target = output if part is parts[-1] else part.output
                yield from self.passes(part, part.build(self.device), target, when, known)
        elif isinstance(work, HeadAndTail):
            yield from (Pass(work.head, output, when, is_head=True), Pass(work.tail, output, when))
        elif work is not None:
            yield Pass(work, output, when)

    def _case(
        self, step: Step, switch: Switch, key: Any, output: Tensor, when: Size, known: Sequence[Span]
    ) -> list[Pass]:
        is_current = ir.current(when)
        if not self.schedule.for_all_sizes:
            if is_current:
                int(when)  # a guard
            elif not (self.typical_too and is_typical(when)):
                return []
        try:
            return list(self.passes(step, switch.work(key), output, when, known))
        except UnsupportedError:
            if is_current:
                raise
            int(when)  # the Program then serves only the runs that do not take this case
            return []


def is_typical(when: Size) -> bool:
    """Whether a variant is the one for the sizes' hints."""
    return ir.hint(when) == 1


def _renamed(one: Pass, own: dict[Tensor, Tensor]) -> Pass:
    launch = dataclasses.replace(one.launch, reads={own.get(x, x): access for x, access in one.launch.reads.items()})
    return dataclasses.replace(one, launch=launch, output=own.get(one.output, one.output))


def _is_ours(step: Step) -> bool:
    return str(getattr(step.kernel.build, "__module__", "")).startswith(f"{__package__}.")


def _structure(step: Step) -> tuple[Hashable, list[Tensor]]:
    """All of a step but which tensors it has, and those tensors in order."""
    tensors: dict[Tensor, int] = {}
    return _describe(step, tensors), list(tensors)


def _describe(value: Any, tensors: dict[Tensor, int]) -> Hashable:
    if isinstance(value, Step):
        parts = value.primitive, tuple(value.operands.items()), value.epilogue, value.output
        fusion = (value.rows, value.parts) if isinstance(value, Fused) else None
        return id(value.kernel), _describe((*parts, fusion), tensors)
    if isinstance(value, Tensor):
        return tensors.setdefault(value, len(tensors)), repr(value.shape), value.dtype, repr(value.bounds)
    if isinstance(value, Expr):
        order = ir.post_order([value], lambda node: node.args if node.reads else ())
        numbers = {node: n for n, node in enumerate(order)}
        return tuple(
            (n.op, n.dtype, _describe(n.value, tensors), *map(numbers.get, n.args)) if n.reads else n.serial
            for n in order
        )
    if isinstance(value, Primitive):
        return type(value), *(_describe(getattr(value, field.name), tensors) for field in dataclasses.fields(value))
    if isinstance(value, tuple):
        return tuple(_describe(item, tensors) for item in value)
    if isinstance(value, ir.Sym):
        return value.key
    return (type(value), value) if isinstance(value, Hashable) else id(value)
