"""The part of a device that needs no context: what it refuses, and how it compiles a schedule."""

from dataclasses import asdict, fields
from itertools import chain
from typing import Any

from glinfer import dtypes, ir
from glinfer.backend import DeviceInfo, Output, ProgramDevice, Schedule
from glinfer.dtypes import DType
from glinfer.ir import Constant, Expr, Primitive, Tensor
from glinfer_webgl_compat._compile import es100
from glinfer_webgl_compat._compile.builder import ProgramBuilder
from glinfer_webgl_compat._compile.generic import emit_copy, merge_bands
from glinfer_webgl_compat._compile.kernels import FAMILY
from glinfer_webgl_compat._compile.storage import StoragePolicy
from glinfer_webgl_compat._program import Program, Transfer
from glinfer_webgl_compat._target import Capabilities, Options

_FLOATS = (dtypes.FLOAT32, dtypes.FLOAT16, dtypes.BFLOAT16)


class FragmentDevice(ProgramDevice):
    """Compiles for some capabilities, which need not be any real context's."""

    families = (FAMILY,)

    def __init__(self, info: DeviceInfo, capabilities: Capabilities, options: Options) -> None:
        self.info, self.capabilities, self.options = info, capabilities, options
        self.max_step_inputs = capabilities.samplers
        self.policy = StoragePolicy(capabilities, options)

    def inputs_taken(self, tensor: Tensor) -> int:
        """Its textures, or as many of them as a pass is likely to bind."""
        return min(self.policy.textures_needed(tensor), max(self.max_step_inputs // 4, 1))

    def refusal(self, tensor: Tensor) -> str | None:
        source = tensor.source
        bodies = [value for field in fields(source) if isinstance(value := getattr(source, field.name), Expr)]
        nodes = ir.walk(*bodies)
        types = [tensor.dtype, *(node.dtype for node in nodes)]
        types += [x.dtype if x.depends else dtypes.compute_type(x.dtype) for x in source.operands]
        for dtype in types:
            if not _is_held(dtype):
                return f"fragment shaders have no {'strings' if dtype == dtypes.STRING else dtype}"
        if self.capabilities.glsl != 1:
            return None
        # What is computed from constants alone may be folded later. Only its readers need to hold its values.
        held = [x for x in source.operands if isinstance(x.source, Constant) or (tensor.depends and not x.depends)]
        return next(filter(None, chain(map(es100.constant_refusal, held), map(es100.refusal, nodes))), None)

    def describe(self) -> dict[str, Any]:
        return asdict(self.capabilities)

    def cache_key(self) -> str | None:
        options = self.options
        # A layout may be another project's, whose code no key covers.
        return None if options.layout or options.layout_strategy else repr((self.capabilities, options))

    def compile(self, schedule: Schedule) -> Program:
        builder = ProgramBuilder(schedule, self.capabilities, self.policy)
        for step in schedule.steps:
            step.build(self)(builder)
        return builder.finish([self._readable(output, builder) for output in schedule.outputs])

    def _readable(self, output: Output, builder: ProgramBuilder) -> Transfer:
        """The output's own texture if the host can read that, and else a copy."""
        tensor = output.tensor
        merge_bands(builder, [tensor], None)
        storage = builder.memory[tensor].storage
        if isinstance(tensor.source, Constant) or storage.encoding == "float16" or not storage.is_dense:
            copy = self.policy.of_transfer(Tensor(tensor.shape, tensor.dtype, Primitive()))
            emit_copy(builder, None, tensor, copy, "Output")
            tensor = copy.tensor
        return builder.transfer("", tensor, output.shape, output.dtype)


def _is_held(dtype: DType) -> bool:
    return dtype in _FLOATS or dtype == dtypes.BOOL or dtypes.is_integer(dtype)
