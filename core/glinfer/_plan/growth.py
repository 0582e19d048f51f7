"""Lays out a decoder's cache with its positions outermost, so that new ones are written after it, in place."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from glinfer import tensor as T
from glinfer.backend import Append, Device, Growth, Schedule
from glinfer.ir import Input, Tensor, known_factor, product
from glinfer.tensor.views import Extension


class GrowingOutputs:
    """`computed` has the tensors to schedule: the outputs, the growing ones in their new layout, and then flags."""

    def __init__(self, outputs: Sequence[Tensor], device: Device) -> None:
        self._outputs, self.computed = outputs, list(outputs)
        #: By an output's position: its input, its axis, and the position of its flags.
        self._growing: dict[int, tuple[Tensor, int, int | None]] = {}
        for position, output in enumerate(outputs if device.grows_caches else ()):
            if (extension := output._extends) is not None and isinstance(extension.past.source, Input):
                self._grow(position, extension)

    def _grow(self, position: int, extension: Extension) -> None:
        output, (past, axis, head, tail, is_intact) = self._outputs[position], extension
        row = (*output.shape[:axis], *output.shape[axis + 1 :])
        if known_factor(product(row)) % 4:
            return
        stored_past = Tensor((past.shape[axis], *row), past.dtype, past.source)
        whole = Tensor(
            (output.shape[axis], *row), output.dtype, Append(*(T.move_axis(x, axis, 0) for x in (head, tail)))
        )
        past.source = T.move_axis(stored_past, 0, axis).source
        output.become(T.move_axis(whole, 0, axis))
        self.computed[position] = whole
        self._growing[position] = stored_past, axis, None if is_intact is None else len(self.computed)
        self.computed += [] if is_intact is None else [is_intact]

    def with_flags_merged(self, copies: Sequence[Tensor]) -> list[Tensor]:
        """Takes a copy of each of `computed` after the passes, and keeps the layers' equal flags only once."""
        merged, positions = list(copies[: len(self._outputs)]), dict[object, int]()
        for position, (past, axis, flags) in self._growing.items():
            if flags is not None:
                original = tuple(map(id, copies[flags].source.operands)) or flags
                if original not in positions:
                    positions[original] = len(merged)
                    merged.append(copies[flags])
                self._growing[position] = past, axis, positions[original]
        return merged

    def described(self, schedule: Schedule) -> Schedule:
        """The schedule of `computed`, with the outputs that were asked for."""
        outputs = list(schedule.outputs[: len(self._outputs)])
        for position, (past, axis, flags) in self._growing.items():
            growth = Growth(past, axis, None if flags is None else schedule.outputs[flags].tensor)
            outputs[position] = replace(outputs[position], shape=self._outputs[position].shape, growth=growth)
        return replace(schedule, outputs=tuple(outputs))
