"""Chooses the format in which each of a schedule's tensors lies in memory."""

import math
from collections.abc import Sequence

import numpy as np

from glinfer import dtypes
from glinfer.backend import Schedule, half_precision_tensors
from glinfer.ir import Constant, Tensor
from glinfer_wgpu_gl._compile.kernels import maps
from glinfer_wgpu_gl._compile.launches import Pass, is_typical
from glinfer_wgpu_gl._compile.linking import writes_only_quads
from glinfer_wgpu_gl._format import HALF, Format

#: Smaller constants are biases and scales, whose precision is worth more than their bytes.
_HALVED_ELEMENTS = 4096


def choose_formats(schedule: Schedule, passes: Sequence[Sequence[Pass]], halves: bool) -> dict[Tensor, Format]:
    """With `halves`, large weights and the activations between layers take 16 bits."""
    narrow = half_precision_tensors(schedule) if halves else set()
    formats = {x: Format.wide(x.dtype) for x in schedule.inputs}
    read = [*schedule.constants, *(x for own in passes for one in own for x in one.launch.reads)]
    for tensor in dict.fromkeys(read):
        if isinstance(tensor.source, Constant):
            formats[tensor] = Format.narrow(tensor.source.dtype)
            if tensor in narrow and formats[tensor].dtype == dtypes.FLOAT32 and _fits_in_halves(tensor.source):
                formats[tensor] = HALF
    for step, own in zip(schedule.steps, passes, strict=True):
        formats |= {one.output: Format.wide(one.output.dtype) for one in own if one.output is not step.output}
        # The typical variant decides, so that a Program for some sizes rounds as the one for all sizes does.
        typical = [one for one in own if one.output is step.output and is_typical(one.when)]
        in_quads = bool(typical) and writes_only_quads(typical[0].launch.writes)
        halved = step.output in narrow and step.output.dtype == dtypes.FLOAT32 and in_quads
        home = schedule.home_of(step.output)
        formats[home] = formats.get(home, HALF) if halved else Format.wide(home.dtype)
    formats |= {output.tensor: Format.wide(output.tensor.dtype) for output in schedule.outputs}
    return formats | {part: formats[alias.whole] for part, alias in schedule.aliases.items()}


def with_narrowing_copies(passes: Sequence[Pass], output: Tensor, formats: dict[Tensor, Format]) -> list[Pass]:
    """A half cannot be written alone, so a variant that would do so writes a workspace, which is then copied."""
    result = []
    for one in passes:
        if one.output is output and formats[output] == HALF and not writes_only_quads(one.launch.writes):
            wide = Tensor(output.shape, output.dtype, output.source)
            formats[wide] = Format.wide(wide.dtype)
            result += [Pass(one.launch, wide, one.when), Pass(maps.copy_in_quads(wide, output), output, one.when)]
        else:
            result.append(one)
    return result


def _fits_in_halves(constant: Constant) -> bool:
    return math.prod(constant.shape) >= _HALVED_ELEMENTS and bool(np.abs(constant.read()).max() < 65504)
