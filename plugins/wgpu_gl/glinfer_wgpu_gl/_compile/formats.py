"""Chooses the format in which each of a schedule's tensors lies in memory."""

from collections.abc import Iterable, Sequence

from glinfer import dtypes
from glinfer.backend import Schedule, Step, fits_in_halves, half_precision_tensors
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


class Formats(dict[Tensor, Format]):
    """The formats of a schedule's tensors, as far as its steps have been added.

    A step's result takes 8 bits if it is bytes, or 16 if it is among `narrow`, where it is written in vectors. Only the
    format of a whole can still change, with a later step that writes another part of it.
    """

    def __init__(self, schedule: Schedule, narrow: set[Tensor], target: Target) -> None:
        self._schedule, self._narrow = schedule, narrow
        self._outputs = {y.tensor for y in schedule.outputs}
        # The parts of a whole are written one by one, and might share a word.
        wide = {y.tensor for y in schedule.outputs if y.dtype != dtypes.FLOAT16}
        wide |= {alias.whole for alias in schedule.aliases.values()}
        halves = {x: x not in wide for x in self._outputs if x not in schedule.aliases}
        halves |= {x: x.dtype == dtypes.FLOAT16 for x in schedule.inputs}
        self._add_constants(schedule.constants)
        self.update({x: HALF if halves[x] and target.has_device_tensors else Format.wide(x.dtype) for x in halves})

    def __missing__(self, part: Tensor) -> Format:
        return self[self._schedule.aliases[part].whole]

    def add(self, step: Step, passes: Sequence[Pass]) -> None:
        self._add_constants(x for one in passes for x in one.launch.reads)
        self.update({one.output: Format.wide(one.output.dtype) for one in passes if one.output is not step.output})
        # The typical variant decides, so that a Program for some sizes rounds as the one for all sizes does.
        last = [one for one in passes if one.output is step.output]
        typical = [one for one in last if is_typical(one.when)] or last * (step.output.dtype in BYTES)
        in_quads = bool(typical) and writes_only_quads(typical[0].launch.writes)
        wanted = HALF if step.output in self._narrow and step.output.dtype == dtypes.FLOAT32 else None
        wanted = Format(step.output.dtype) if step.output.dtype in BYTES else wanted
        if (home := self._schedule.home_of(step.output)) not in self._outputs:
            self[home] = self.get(home, wanted) if wanted and in_quads else Format.wide(home.dtype)

    def _add_constants(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if isinstance(source := tensor.source, Constant) and tensor not in self:
                form = Format.narrow(source.dtype)
                is_halved = tensor in self._narrow and form.dtype == dtypes.FLOAT32 and fits_in_halves(source)
                self[tensor] = HALF if is_halved else form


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
