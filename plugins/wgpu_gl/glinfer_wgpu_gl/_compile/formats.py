"""Chooses the format in which each of a schedule's tensors lies in memory."""

from collections.abc import Sequence

from glinfer import dtypes
from glinfer.backend import Schedule, fits_in_halves, half_precision_tensors
from glinfer.ir import Constant, Tensor
from glinfer_wgpu_gl._compile.kernels import maps
from glinfer_wgpu_gl._compile.kernels.gemm_writer import BYTES
from glinfer_wgpu_gl._compile.launches import Pass, is_typical
from glinfer_wgpu_gl._compile.linking import writes_only_quads
from glinfer_wgpu_gl._format import HALF, Format
from glinfer_wgpu_gl._target import Target


def allowed_halves(schedule: Schedule, target: Target) -> set[Tensor]:
    """The weights and the activations that may take 16 bits. A float16 model's do where matrix units read them."""
    if not (target.stores_halves or target.features.matrix("float16")):
        return set()
    return half_precision_tensors(schedule, declared_only=not target.stores_halves)


def choose_formats(
    schedule: Schedule, passes: Sequence[Sequence[Pass]], narrow: set[Tensor], target: Target
) -> dict[Tensor, Format]:
    """A step's result takes 8 bits if it is bytes, or 16 if it is among `narrow`, where it is written in vectors."""
    formats = {
        x: HALF if x.dtype == dtypes.FLOAT16 and target.has_device_tensors else Format.wide(x.dtype)
        for x in schedule.inputs
    }
    read = [*schedule.constants, *(x for own in passes for one in own for x in one.launch.reads)]
    for tensor in dict.fromkeys(read):
        if isinstance(tensor.source, Constant):
            formats[tensor] = Format.narrow(tensor.source.dtype)
            if tensor in narrow and formats[tensor].dtype == dtypes.FLOAT32 and fits_in_halves(tensor.source):
                formats[tensor] = HALF
    for step, own in zip(schedule.steps, passes, strict=True):
        formats |= {one.output: Format.wide(one.output.dtype) for one in own if one.output is not step.output}
        # The typical variant decides, so that a Program for some sizes rounds as the one for all sizes does.
        last = [one for one in own if one.output is step.output]
        typical = [one for one in last if is_typical(one.when)] or last * (step.output.dtype in BYTES)
        in_quads = bool(typical) and writes_only_quads(typical[0].launch.writes)
        wanted = HALF if step.output in narrow and step.output.dtype == dtypes.FLOAT32 else None
        wanted = Format(step.output.dtype) if step.output.dtype in BYTES else wanted
        home = schedule.home_of(step.output)
        formats[home] = formats.get(home, wanted) if wanted and in_quads else Format.wide(home.dtype)
    only_halves = {y.tensor for y in schedule.outputs} - {
        y.tensor for y in schedule.outputs if y.dtype != dtypes.FLOAT16
    }
    # The parts of a whole are written one by one, and might share a word.
    only_halves -= {alias.whole for alias in schedule.aliases.values()}
    for tensor in {y.tensor for y in schedule.outputs}.difference(schedule.inputs):
        formats[tensor] = HALF if tensor in only_halves and target.has_device_tensors else Format.wide(tensor.dtype)
    return formats | {part: formats[alias.whole] for part, alias in schedule.aliases.items()}


def with_narrowing_copies(passes: Sequence[Pass], output: Tensor, formats: dict[Tensor, Format]) -> list[Pass]:
    """A half or a byte cannot be written alone, so such a variant writes a workspace, which is then copied."""
    result = []
    for one in passes:
        if one.output is output and formats[output].bits < 32 and not writes_only_quads(one.launch.writes):
            wide = Tensor(output.shape, output.dtype, output.source)
            formats[wide] = Format.wide(wide.dtype)
            result += [Pass(one.launch, wide, one.when), Pass(maps.copy_in_quads(wide, output), output, one.when)]
        else:
            result.append(one)
    return result
