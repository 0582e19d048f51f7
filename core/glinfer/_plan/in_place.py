"""Drops the step of a concatenation, where the steps before it can write their parts straight into it."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from glinfer import ir
from glinfer import tensor as T
from glinfer.backend import Device, Schedule, Step
from glinfer.backend.schedule import BufferAlias
from glinfer.ir import Map, Tensor

#: Parts start and end on whole vectors.
_LANES = 4


def join_in_place(schedule: Schedule, device: Device) -> Schedule:
    joins = {step: parts for step in schedule.steps if (parts := _parts_of(step, device))}
    if not joins:
        return schedule
    joiner = _Joiner(schedule)
    dropped = {step for step, parts in joins.items() if joiner.join(step, parts)}
    return replace(
        schedule, steps=tuple(step for step in schedule.steps if step not in dropped), aliases=joiner.aliases
    )


def _parts_of(step: Step, device: Device) -> dict[Tensor, BufferAlias] | None:
    """Where each input lies in the output, if the step only lays them side by side on a device that allows aliases."""
    source = step.primitive
    if not isinstance(source, Map) or step.epilogue is not None or source.body.op != "where":
        return None
    if not device.can_alias(step.output):
        return None
    return next(filter(None, (_parts_along(source, step.output, axis) for axis in range(step.output.ndim))), None)


def _parts_along(source: Map, whole: Tensor, axis: int) -> dict[Tensor, BufferAlias] | None:
    length, inner = whole.shape[axis], ir.product(whole.shape[axis + 1 :])
    if not (isinstance(length, int) and isinstance(inner, int)):
        return None
    parts: dict[Tensor, BufferAlias] = {}
    start, slice_size = 0, whole.size // length
    while start < length:
        first = ir.substitute(source.body, [source.axes[axis]], [ir.as_index(start)])
        if first.op != "load" or first.value in parts or first.value.dtype != whole.dtype:
            return None
        part, count = first.value, ir.hint(first.value.size) // ir.hint(slice_size)
        if not ir.same_size(part.size, count * slice_size) or start + count > length or count * inner % _LANES:
            return None
        shape = T.replaced(whole.shape, axis, count)
        axes = ir.variables(shape)
        load = ir.substitute(source.body, [source.axes[axis]], [axes[axis] + start])
        if (
            load.op != "load"
            or load.value is not part
            or ir.flatten(load.args, part.shape) is not ir.flatten(axes, shape)
        ):
            return None
        parts[part] = BufferAlias(whole, count * inner, length * inner, start * inner)
        start += count
    return parts if len(parts) > 1 else None


class _Joiner:
    def __init__(self, schedule: Schedule) -> None:
        self.aliases: dict[Tensor, BufferAlias] = {}
        self._writers = {step.output: step for step in schedule.steps}
        self._outputs = {output.tensor for output in schedule.outputs}
        self._members: dict[Tensor, list[Tensor]] = {}  # of each whole, with the members of its parts
        self._spans = schedule.lifetimes()
        self._alive = np.zeros(len(schedule.steps) + 2, np.int64)  # bytes, at each step
        for tensor, span in self._spans.items():
            self._alive[span[0] + 1 : span[1] + 2] += _nbytes(tensor)
        self._peak = self._alive.max()

    def join(self, step: Step, parts: dict[Tensor, BufferAlias]) -> bool:
        """Whether the parts could be moved into the step's output."""
        whole, moved = step.output, dict(parts)
        for part, place in parts.items():
            if part not in self._writers or part in self.aliases or part in self._outputs:
                return False
            for member in self._members.get(part, ()):
                if (inner := self.aliases[member]).pitch != place.run:
                    return False
                moved[member] = replace(place, run=inner.run, offset=place.offset + inner.offset)
        # WebGPU forbids reading and writing one buffer in a dispatch.
        written = [x for x in moved if x not in self._members]
        if any(x in moved for part in written for x in self._writers[part].inputs) or not self._fits(whole, parts):
            return False
        self.aliases |= moved
        self._members[whole] = list(moved)
        return True

    def _fits(self, whole: Tensor, parts: dict[Tensor, BufferAlias]) -> bool:
        """The whole then lives as long as any part does. Take that only if the peak of memory does not rise."""
        alive, spans = self._alive.copy(), {x: self._spans[x] for x in (whole, *parts)}
        for tensor, (first, last) in spans.items():
            alive[first + 1 : last + 2] -= _nbytes(tensor)
        first, last = min(span[0] for span in spans.values()), max(span[1] for span in spans.values())
        alive[first + 1 : last + 2] += _nbytes(whole)
        if alive.max() > self._peak:
            return False
        self._alive, self._spans[whole] = alive, (first, last)
        return True


def _nbytes(tensor: Tensor) -> int:
    return ir.hint(tensor.size) * tensor.dtype.itemsize
