"""Decides whether a run can write a decoder's new positions after its cache, in the cache's own buffers."""

import math
from collections.abc import Sequence

import numpy as np

from glinfer.dtypes import Array
from glinfer.program import evaluator
from glinfer_wgpu_gl._program import Program
from glinfer_wgpu_gl._runtime.driver import Driver
from glinfer_wgpu_gl._runtime.memory import BufferTensor, lies_as


class InPlaceGrowth:
    def __init__(self, program: Program, driver: Driver) -> None:
        self._driver = driver
        self._growths = [(growth.past, growth.present, program.inputs[growth.past]) for growth in program.growths]
        #: The positions of the outputs that may grow.
        self.outputs = {growth.present for growth in program.growths}
        #: The tensors of those outputs and of their pasts.
        self.tensors = {program.outputs[n].tensor for n in self.outputs} | {x.tensor for *_, x in self._growths}
        flags = dict(growth.flags for growth in program.growths if growth.flags)
        self._flags, self._sizes_at = list(flags), evaluator(flags.values())

    def in_place(
        self, inputs: Sequence[object], shapes: Sequence[tuple[int, ...]], keep: Sequence[bool]
    ) -> dict[int, BufferTensor]:
        """Each growing output in the buffer of its past, whose room it then claims. It is all of them, or none."""
        grown: dict[int, BufferTensor] = {}
        for position, present, wanted in self._growths:
            past, shape = inputs[position], shapes[present]
            if not (keep[present] and lies_as(past, wanted, self._driver)):
                return {}
            axis, room = past.leading_axis, past.room
            if room is None or room.used != past.shape[axis] or math.prod(shape) > room.elements:
                return {}
            grown[present] = BufferTensor(self._driver, past.buffer, shape, past.dtype, past.format, axis, room)
            room.used = shape[axis]
        return grown

    def flags(self, symbols: tuple[int, ...]) -> dict[int, Array]:
        """An array to read each tensor of flags into."""
        sizes = zip(self._flags, self._sizes_at(*symbols), strict=True)
        return {tensor: np.empty(size, np.uint32) for tensor, size in sizes if size}
