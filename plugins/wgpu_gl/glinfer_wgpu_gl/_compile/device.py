"""The half of a compute device that needs no driver: what it refuses, and how it compiles a schedule."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from glinfer import dtypes, ir
from glinfer import tensor as T
from glinfer.backend import DeviceInfo, ProgramDevice, Schedule, Step
from glinfer.ir import Constant, Expr, Map, Reduce, Tensor
from glinfer_wgpu_gl._compile.compiler import compile_schedule
from glinfer_wgpu_gl._compile.kernels import recurrences, suppression
from glinfer_wgpu_gl._compile.kernels.catalogue import FAMILY
from glinfer_wgpu_gl._compile.linking import pieces
from glinfer_wgpu_gl._format import Format
from glinfer_wgpu_gl._program import Program
from glinfer_wgpu_gl._target import Limits, Target


class TargetDevice(ProgramDevice):
    """Compiles for a Target, which need not be any real device's."""

    families: tuple[str, ...] = (FAMILY,)
    has_variants = reads_counts = True

    def __init__(self, info: DeviceInfo, target: Target) -> None:
        self.info, self.target = info, target
        self.max_step_inputs, self.grows_caches = target.limits.bindings - 1, target.has_device_tensors

    def target_for(self, subject: Tensor | Step) -> Target:
        """The Target of a kernel that is about to be chosen or built."""
        return self.target

    @property
    def limits(self) -> Limits:
        return self.target.limits

    def inputs_taken(self, tensor: Tensor) -> int:
        source = tensor.source
        if isinstance(source, Map) and source.body.op in ("load", "where") and not tensor.pinned:
            return 1  # a view, which may be far larger than the memory behind it
        form = Format.narrow(source.dtype) if isinstance(source, Constant) else Format.wide(tensor.dtype)
        return math.ceil(ir.current(tensor.size) * form.bits / 8 / self.target.piece_bytes) or 1

    def refusal(self, tensor: Tensor) -> str | None:
        source = tensor.source
        nodes: Sequence[Expr] = ir.walk(source.body) if isinstance(source, Map | Reduce) else ()
        types = {tensor.dtype, *(x.dtype for x in source.operands), *(node.dtype for node in nodes)}
        if isinstance(source, T.Suppression) and not suppression.fits(tensor, self.limits):
            return "one workgroup would take too long over so many boxes"
        if dtypes.FLOAT64 in types:
            return "shaders have no float64"
        return next((f"shaders have no {t}" for t in types if dtypes.compute_type(t).kind not in "biuf"), None)

    def longest_recurrence(self, weights: int, sequences: int) -> int:
        return recurrences.most_steps(weights, sequences, self.limits)

    def can_alias(self, whole: Tensor) -> bool:
        return pieces(whole.size, Format.wide(whole.dtype), self.target) == 1

    def compile(self, schedule: Schedule) -> Program:
        return compile_schedule(schedule, self.target, self)

    def cache_key(self) -> str | None:
        return repr(self.target) if self.target.tuning.trial is None else None

    def describe(self) -> dict[str, Any]:
        return dataclasses.asdict(self.limits)
