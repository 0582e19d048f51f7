"""Chooses the format in which each of a schedule's tensors lies in memory."""

import math
from collections.abc import Sequence

import numpy as np

from glinfer import dtypes
from glinfer.backend import Schedule, half_precision_tensors
from glinfer.ir import Constant, Tensor
from glinfer_wgpu_gl._compile.linking import writes_only_quads
from glinfer_wgpu_gl._compile.shader import Launch
from glinfer_wgpu_gl._format import HALF, Format

#: Smaller constants are biases and scales, whose precision is worth more than their bytes.
_HALVED_ELEMENTS = 4096


def choose_formats(schedule: Schedule, launches: Sequence[Launch], halves: bool) -> dict[Tensor, Format]:
    """With `halves`, large weights and the activations between layers take 16 bits."""
    narrow = half_precision_tensors(schedule) if halves else set()
    formats = {x: Format.wide(x.dtype) for x in schedule.inputs}
    for tensor in schedule.constants:
        assert isinstance(tensor.source, Constant)
        formats[tensor] = Format.narrow(tensor.source.dtype)
        if tensor in narrow and formats[tensor].dtype == dtypes.FLOAT32 and _fits_in_halves(tensor.source):
            formats[tensor] = HALF
    for step, launch in zip(schedule.steps, launches, strict=True):
        halved = step.output in narrow and step.output.dtype == dtypes.FLOAT32 and writes_only_quads(launch.writes)
        home = schedule.home_of(step.output)
        formats[home] = formats.get(home, HALF) if halved else Format.wide(home.dtype)
    formats |= {output.tensor: Format.wide(output.tensor.dtype) for output in schedule.outputs}
    return formats | {part: formats[alias.whole] for part, alias in schedule.aliases.items()}


def _fits_in_halves(constant: Constant) -> bool:
    return math.prod(constant.shape) >= _HALVED_ELEMENTS and bool(np.abs(constant.read()).max() < 65504)
