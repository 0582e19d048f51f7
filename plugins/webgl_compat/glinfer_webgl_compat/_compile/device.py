"""The part of a device that needs no context: what it refuses, and how it compiles a schedule."""

from dataclasses import asdict, fields
from itertools import chain
from typing import Any

from glinfer import dtypes, ir
from glinfer.backend import Device, DeviceInfo, Output, Schedule
from glinfer.dtypes import DType
from glinfer.ir import Constant, Expr, Primitive, Tensor
from glinfer_webgl_compat._compile import es100
from glinfer_webgl_compat._compile.assembly import Assembly
from glinfer_webgl_compat._compile.description import Description, Transfer
from glinfer_webgl_compat._compile.generic import emit_copy, merge_bands
from glinfer_webgl_compat._compile.settings import Capabilities, Options
from glinfer_webgl_compat._compile.storage import StoragePolicy

_FLOATS = (dtypes.FLOAT32, dtypes.FLOAT16, dtypes.BFLOAT16)


class FragmentDevice(Device):
    """A subclass adds `load`, which does something with what `compile` gives."""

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

    def compile(self, schedule: Schedule) -> Description:
        assembly = Assembly(schedule, self.capabilities, self.policy)
        for step in schedule.steps:
            step.build(self)(assembly)
        return assembly.finish([self._readable(output, assembly) for output in schedule.outputs])

    def _readable(self, output: Output, assembly: Assembly) -> Transfer:
        """The output's own texture if the host can read that, and else a copy."""
        tensor = output.tensor
        merge_bands(assembly, [tensor], None)
        storage = assembly.memory[tensor].storage
        if isinstance(tensor.source, Constant) or storage.encoding == "float16" or not storage.is_dense:
            copy = self.policy.of_transfer(Tensor(tensor.shape, tensor.dtype, Primitive()))
            emit_copy(assembly, None, tensor, copy, "Output")
            tensor = copy.tensor
        return assembly.transfer("", tensor, output.shape, output.dtype)


def _is_held(dtype: DType) -> bool:
    return dtype in _FLOATS or dtype == dtypes.BOOL or dtypes.is_integer(dtype)
