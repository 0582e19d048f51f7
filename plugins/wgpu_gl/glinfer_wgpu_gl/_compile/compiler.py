"""Turns a Schedule into a Program: builds and links the shaders, shares memory, and places barriers."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from glinfer import ir
from glinfer.backend import Device, Schedule, Step
from glinfer.errors import UnsupportedError
from glinfer.ir import Constant, Tensor
from glinfer.program import Formula
from glinfer_wgpu_gl._compile.dialects import PRINTERS
from glinfer_wgpu_gl._compile.formats import choose_formats
from glinfer_wgpu_gl._compile.kernels.tilings import Gemm
from glinfer_wgpu_gl._compile.launches import build_launches
from glinfer_wgpu_gl._compile.linking import Module, link
from glinfer_wgpu_gl._format import Format
from glinfer_wgpu_gl._program import VERSION, Dispatch, Program, ShaderCode, Transfer, TunedChoice, Weight, name_of
from glinfer_wgpu_gl._target import Target


def compile_schedule(schedule: Schedule, target: Target, device: Device) -> Program:
    """`device` is only passed on to the kernels, as other projects' kernels expect one."""
    steps = schedule.steps
    launches = build_launches(steps, device)
    formats = choose_formats(schedule, launches, target.stores_halves)
    modules = [
        link(launch, step.output, schedule, formats, target) for step, launch in zip(steps, launches, strict=True)
    ]
    for step, module in zip(steps, modules, strict=True):
        _check_limits(step, module, target)
    groups = schedule.share_memory(lambda x: formats[x].nbytes(ir.hint(x.size)))
    slots = {tensor: slot for slot, group in enumerate(groups) for tensor in group}
    weights = {x: Weight(x.source, formats[x]) for x in schedule.constants if isinstance(x.source, Constant)}
    homes: dict[Tensor, int | Weight] = {**slots, **weights}
    numbers = {tensor: number for number, tensor in enumerate(homes)}
    shaders: dict[ShaderCode, int] = {}
    dispatches = []
    for n, (launch, module, barrier) in enumerate(zip(launches, modules, _barriers(modules, slots), strict=True)):
        code = ShaderCode(PRINTERS[target.dialect](module), tuple(binding.writable for binding in module.bindings))
        bindings = tuple((numbers[binding.tensor], binding.piece) for binding in module.bindings)
        shader, (count, flops) = shaders.setdefault(code, len(shaders)), ir.formulas([launch.groups, launch.flops])
        dispatches.append(Dispatch(n, shader, bindings, ir.formulas(module.uniforms), count, flops, barrier))
    largest = max(steps, key=lambda step: sum(ir.hint(x.size) for x in (step.output, *step.inputs)), default=None)
    return Program(
        VERSION,
        target.dialect,
        target.piece_bytes,
        tuple(shaders),
        tuple(_scratch_bytes(group, formats) for group in groups),
        tuple(homes.values()),
        tuple(dispatches),
        tuple(Transfer(numbers[x], x.dtype, ir.formulas(x.shape), formats[x]) for x in schedule.inputs),
        tuple(Transfer(numbers[y.tensor], y.dtype, ir.formulas(y.shape), formats[y.tensor]) for y in schedule.outputs),
        tuple(step.origin for step in steps),
        name_of(largest.origin) if largest else "",
        tuple(_tuned_choices(steps)),
    )


def _check_limits(step: Step, module: Module, target: Target) -> None:
    name, elements = name_of(step.origin), step.output.size
    if elements >= 2**31:
        raise UnsupportedError(f"{name} has {ir.hint(elements)} elements, and the limit is 2**31")
    if len(module.bindings) > target.limits.bindings:
        raise UnsupportedError(
            f"{name} needs {len(module.bindings)} bindings of {target.piece_bytes} bytes, "
            f"and the device has {target.limits.bindings}"
        )


def _scratch_bytes(group: Sequence[Tensor], formats: Mapping[Tensor, Format]) -> Formula:
    """The size of the buffer that some tensors share."""
    sizes = dict.fromkeys(ir.formulas(16 * ir.ceil_div(x.size * formats[x].bits, 128) for x in group))
    fixed = max((size for size in sizes if isinstance(size, int)), default=0)
    varying = [size for size in sizes if not isinstance(size, int)]
    return ("max", fixed, *varying) if varying else fixed


def _barriers(modules: Sequence[Module], slots: Mapping[Tensor, int]) -> Iterator[bool]:
    """Whether each step waits: if it touches a buffer that is being written, or writes one that is being read."""
    reading: set[int] = set()
    writing: set[int] = set()
    for module in modules:
        reads = {slots[b.tensor] for b in module.bindings if b.tensor in slots and not b.writable}
        target = next(slots[b.tensor] for b in module.bindings if b.writable)
        waits = bool(reads & writing) or target in reading or target in writing
        if waits:
            reading, writing = set(), set()
        reading |= reads
        writing.add(target)
        yield waits


def _tuned_choices(steps: Sequence[Step]) -> Iterator[TunedChoice]:
    """Each GEMM's tiling. Under split-K, the step that adds the partial sums counts towards its time."""
    readers = {x: position for position, step in enumerate(steps) for x in step.inputs}
    for position, step in enumerate(steps):
        if isinstance(gemm := step.primitive, Gemm):
            timed = (position, readers[step.output]) if gemm.tiling.split_k > 1 else (position,)
            yield TunedChoice(gemm.problem.key, dataclasses.astuple(gemm.tiling), timed)
