"""Compiles a model for WebGPU, and describes its Programs for executor.mjs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from glinfer.backend import DeviceInfo
from glinfer.errors import UnsupportedError
from glinfer.export import Compile, ExportTarget, Store, Variant, linked, type_name
from glinfer_wgpu_gl._compile.device import TargetDevice
from glinfer_wgpu_gl._program import Program, Transfer, Weight, name_of
from glinfer_wgpu_gl._target import Limits, Target

#: What every adapter has. Only speed depends on the last three, which suit an integrated GPU with few registers.
_DEFAULT = Limits(
    invocations=256,
    shared_bytes=16384,
    bindings=8,
    binding_bytes=1 << 27,
    buffer_bytes=1 << 28,
    cores=16,
    submission_flops=1 << 36,
    registers=64,
)
_LARGER = replace(
    _DEFAULT, shared_bytes=32768, binding_bytes=1 << 30, buffer_bytes=1 << 30, cores=112, registers=Limits.registers
)
#: Their compilers spill the tiles of the larger variant.
_FEW_REGISTERS = ["intel"]


class WebGpu(ExportTarget):
    name, priority, file_bytes = "webgpu", 20, 1 << 26
    limits = ("invocations", "shared_bytes", "bindings", "binding_bytes", "cores", "registers")

    def variants(self, compile: Compile, limits: Mapping[str, int], precision: str) -> list[Variant]:
        """One for the default limits, after one for larger limits if those make a difference."""

        def variant(own: Limits, slow_on: list[str]) -> Variant:
            target = Target("wgsl", own, precision == "float16")
            model = compile(TargetDevice(DeviceInfo(self.name, 0, "a browser", "integrated"), target))
            required = {
                "maxComputeWorkgroupStorageSize": own.shared_bytes,
                "maxStorageBufferBindingSize": own.binding_bytes,
                "maxBufferSize": own.binding_bytes,  # each piece of a tensor is a buffer of its own
            }
            sizes = {"pieceBytes": target.piece_bytes, "submissionFlops": own.submission_flops}
            return Variant(model, {"limits": required, "slowOn": slow_on, **sizes})

        larger = variant(_LARGER.lowered(limits), _FEW_REGISTERS)
        try:
            default = variant(_DEFAULT.lowered(limits), [])
        except UnsupportedError:  # a tensor needs more of the default bindings than a shader has
            return [larger]
        return [default] if _work(larger) == _work(default) else [larger, default]

    def describe(self, programs: Sequence[Program], store: Store) -> dict[str, Any]:
        return {"programs": [_program(program, store) for program in programs]}

    def executor(self) -> str:
        return linked(__package__, "pool.mjs", "pictures.mjs", "executor.mjs")


def _work(variant: Variant) -> list[object]:
    programs = [plan.program for plan in variant.model.plans if plan.program]
    return [(program.shaders, program.dispatches) for program in programs]


def _program(program: Program, store: Store) -> dict[str, Any]:
    def home(tensor: int | Weight) -> int | tuple[int, int]:
        if isinstance(tensor, int):
            return tensor
        return store.weights(f"{tensor.data.key} {tensor.format}", tensor.packed)

    def transfer(x: Transfer) -> dict[str, Any]:
        return {"tensor": x.tensor, "type": type_name(x.dtype), "dims": store.formulas(x.shape)}

    return {
        "shaders": [{"code": store.shader(x.source), "writable": list(map(int, x.writable))} for x in program.shaders],
        "scratch": store.formulas(program.scratch),
        "tensors": list(map(home, program.tensors)),
        "dispatches": [
            {
                "label": name_of(program.origins[x.step]),
                "shader": x.shader,
                "bindings": x.bindings,
                "uniforms": store.formulas(x.uniforms),
                "groups": store.formula(x.groups),
                "flops": store.formula(x.flops),
            }
            for x in program.dispatches
        ],
        "inputs": [x.tensor for x in program.inputs],
        "outputs": list(map(transfer, program.outputs)),
    }
