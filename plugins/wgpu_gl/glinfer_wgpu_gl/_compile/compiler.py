"""Turns a Schedule into a Program: builds and links the shaders, shares memory, and places barriers."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from glinfer import dtypes, ir
from glinfer.backend import Device, Schedule, Step, full_precision_layers
from glinfer.errors import UnsupportedError
from glinfer.ir import Constant, Size, Tensor
from glinfer.program import Formula
from glinfer_wgpu_gl._compile.dialects import PRINTERS
from glinfer_wgpu_gl._compile.formats import Formats, allowed_halves, with_narrowing_copies
from glinfer_wgpu_gl._compile.gemv_fusion import with_fused_gemvs
from glinfer_wgpu_gl._compile.kernels.tilings import AnySizeGemm, Gemm, MatrixTiling, problem_key
from glinfer_wgpu_gl._compile.launches import Pass, build_passes
from glinfer_wgpu_gl._compile.linking import Linker, Module
from glinfer_wgpu_gl._format import Format
from glinfer_wgpu_gl._program import (
    COPIES,
    VERSION,
    Dispatch,
    Growth,
    Program,
    ShaderCode,
    Transfer,
    TunedChoice,
    Weight,
    name_of,
)
from glinfer_wgpu_gl._target import Target


def compile_schedule(
    schedule: Schedule, target: Target, device: Device, foresee: Callable[[ShaderCode], None] | None = None
) -> Program:
    """`device` is only passed on to the kernels, as other projects' kernels expect one.

    `foresee` is given each shader as soon as it is written. The Program will most likely have it.
    """
    schedule = _with_exact_layers(schedule, target)
    halves = allowed_halves(schedule, target)
    schedule = with_fused_gemvs(schedule, target, device)
    steps, formats = schedule.steps, Formats(schedule, halves, target)
    passes, foreseen = list[list[Pass]](), set[str]()
    for step, own in zip(steps, build_passes(schedule, device, halves), strict=True):
        formats.add(step, own)
        passes.append([one for one in own if schedule.for_all_sizes or ir.current(one.when)])
        if foresee and not foreseen.issuperset(codes := [one.launch.code for one in passes[-1]]):
            foreseen.update(codes)
            for likely in _likely_shaders(step, passes[-1], schedule, formats, halves, target):
                foresee(likely)
    passes = [with_narrowing_copies(own, step.output, formats) for step, own in zip(steps, passes, strict=True)]
    growing = _growing(schedule, passes, formats)
    caches = dict.fromkeys(
        [*growing, *(y.growth.past for y in schedule.outputs if y.growth and y.tensor in growing)], 0
    )
    groups = schedule.share_memory(lambda x: formats[x].nbytes(ir.hint(x.size)), lambda x: x if x in caches else None)
    workspaces, sizes = _workspaces(steps, passes)
    reserved: dict[Tensor, Size] = {**sizes, **caches}
    slots = {tensor: slot for slot, group in enumerate([*groups, *workspaces]) for tensor in group}
    weights = {x: Weight(x.source, form) for x, form in formats.items() if isinstance(x.source, Constant)}
    homes: dict[Tensor, int | Weight] = {**slots, **weights}
    numbers = {tensor: number for number, tensor in enumerate(homes)}
    linker = Linker(schedule.aliases, formats, sizes, halves, target)
    modules = [[linker.link(one.launch, one.output) for one in own] for own in passes]
    shaders: dict[ShaderCode, int] = {}
    dispatches = []
    for n, barrier in enumerate(_barriers(modules, slots)):
        for one, module in zip(passes[n], modules[n], strict=True):
            _check_limits(steps[n], sizes.get(one.output, one.output.size), module, target)
            bindings = tuple((numbers[binding.tensor], binding.piece) for binding in module.bindings)
            count, flops = (_if_needed(one, amount) for amount in (one.launch.groups, one.launch.flops))
            count = ("*", COPIES, count) if one.is_head and one.output in growing else count
            shader = shaders.setdefault(_printed(module, target), len(shaders))
            dispatches.append(Dispatch(n, shader, bindings, ir.formulas(module.uniforms), count, flops, barrier))
    largest = max(steps, key=lambda step: sum(ir.current(x.size) for x in (step.output, *step.inputs)), default=None)
    return Program(
        VERSION,
        target.dialect,
        target.piece_bytes,
        tuple(shaders),
        tuple(_scratch_bytes((reserved.get(x, x.size), formats[x]) for x in xs) for xs in [*groups, *workspaces]),
        tuple(homes.values()),
        tuple(dispatches),
        *_transfers(schedule, numbers, formats),
        tuple(_growths(schedule, growing, numbers)),
        tuple(step.origin for step in steps),
        name_of(largest.origin) if largest else "",
        tuple(_tuned_choices(steps)),
    )


def _likely_shaders(
    step: Step, passes: Sequence[Pass], schedule: Schedule, formats: Formats, halves: set[Tensor], target: Target
) -> list[ShaderCode]:
    """A step's shaders, unless a later step changes a format. Those that the device would refuse are left out."""
    passes = with_narrowing_copies(passes, step.output, formats)
    linker = Linker(schedule.aliases, formats, _workspaces([step], [passes])[1], halves, target)
    modules = (linker.link(one.launch, one.output) for one in passes)
    return [_printed(module, target) for module in modules if len(module.bindings) <= target.limits.bindings]


def _printed(module: Module, target: Target) -> ShaderCode:
    return ShaderCode(PRINTERS[target.dialect](module), tuple(x.writable for x in module.bindings))


def _transfers(
    schedule: Schedule, numbers: Mapping[Tensor, int], formats: Mapping[Tensor, Format]
) -> tuple[tuple[Transfer, ...], tuple[Transfer, ...]]:
    """Those of the inputs, and those of the outputs."""

    def transfer(x: Tensor, dtype: dtypes.DType, shape: ir.Shape, axis: int) -> Transfer:
        return Transfer(numbers[x], dtype, ir.formulas(shape), formats[x], axis)

    axes = {y.growth.past: y.growth.axis for y in schedule.outputs if y.growth}
    inputs = []
    for x in schedule.inputs:
        axis = axes.get(x, 0)
        inputs.append(transfer(x, x.dtype, (*x.shape[1 : axis + 1], *x.shape[:1], *x.shape[axis + 1 :]), axis))
    outputs = (transfer(y.tensor, y.dtype, y.shape, y.growth.axis if y.growth else 0) for y in schedule.outputs)
    return tuple(inputs), tuple(outputs)


def _growing(schedule: Schedule, passes: Sequence[Sequence[Pass]], formats: Mapping[Tensor, Format]) -> set[Tensor]:
    """The outputs that can share their past's memory: one pass writes only the tail, and does not read the past."""
    tails = {own[1].output: own[1].launch for own in passes if len(own) == 2 and own[0].is_head}
    return {
        y.tensor
        for y in schedule.outputs
        if y.growth and y.tensor in tails and y.growth.past not in tails[y.tensor].reads
        if formats[y.tensor] == formats.get(y.growth.past)
    }


def _growths(schedule: Schedule, growing: set[Tensor], numbers: Mapping[Tensor, int]) -> Iterator[Growth]:
    inputs = {x: position for position, x in enumerate(schedule.inputs)}
    for position, output in enumerate(schedule.outputs):
        if output.tensor in growing and (growth := output.growth):
            flags = None if (x := growth.is_intact) is None else (numbers[x], ir.formulas([x.size])[0])
            yield Growth(inputs[growth.past], position, flags)


def _with_exact_layers(schedule: Schedule, target: Target) -> Schedule:
    """Keep off the matrix units those products of float32 that may not be narrowed, or may carry coordinates."""
    exact = full_precision_layers(schedule) if target.stores_halves else set(schedule.steps)

    def settled(step: Step) -> Step:
        gemm = step.primitive
        if step not in exact or not isinstance(gemm, AnySizeGemm) or not gemm.on_matrix_units:
            return step
        if dtypes.FLOAT32 not in (gemm.a.dtype, gemm.b.dtype):
            return step
        return dataclasses.replace(step, primitive=dataclasses.replace(gemm, on_matrix_units=False))

    return dataclasses.replace(schedule, steps=tuple(map(settled, schedule.steps)))


def _if_needed(one: Pass, amount: Size) -> Formula:
    """An amount of work, or 0 in a run that takes another variant or whose result is empty."""
    when, formula = ir.formulas([one.when * ir.at_most(1, one.output.size), amount])
    return formula if when == 1 else ("*", when, formula)


def _workspaces(
    steps: Sequence[Step], passes: Sequence[Sequence[Pass]]
) -> tuple[list[dict[Tensor, None]], dict[Tensor, Size]]:
    """The workspaces that share each buffer, and their sizes, which are 0 in the runs that do not use them."""
    groups: list[dict[Tensor, None]] = []
    sizes: dict[Tensor, Size] = {}
    for step, own in zip(steps, passes, strict=True):
        last_read = {x: n for n, one in enumerate(own) for x in one.launch.reads}
        busy_until: list[int] = []
        whens: dict[Tensor, Size] = {}
        for n, one in enumerate(own):
            if one.output is step.output:
                continue
            if one.output not in whens:
                slot = next((slot for slot, end in enumerate(busy_until) if end < n), len(busy_until))
                busy_until[slot : slot + 1] = [last_read.get(one.output, len(own))]
                groups += [{}] * (slot == len(groups))
                groups[slot][one.output] = None
            whens[one.output] = whens.get(one.output, 0) + one.when
        sizes |= {x: x.size * ir.condition(when) for x, when in whens.items()}
    return groups, sizes


def _check_limits(step: Step, elements: Size, module: Module, target: Target) -> None:
    name = name_of(step.origin)
    if elements >= 2**31:
        raise UnsupportedError(f"{name} has {ir.current(elements)} elements, and the limit is 2**31")
    if len(module.bindings) > target.limits.bindings:
        raise UnsupportedError(
            f"{name} needs {len(module.bindings)} bindings of {target.piece_bytes} bytes, "
            f"and the device has {target.limits.bindings}"
        )


def _scratch_bytes(tenants: Iterable[tuple[Size, Format]]) -> Formula:
    """The size of the buffer that some tensors share, given the elements and the format of each."""
    sizes = dict.fromkeys(ir.formulas(16 * ir.ceil_div(size * form.bits, 128) for size, form in tenants))
    fixed = max([16, *(size for size in sizes if isinstance(size, int))])
    varying = [size for size in sizes if not isinstance(size, int)]
    return ("max", fixed, *varying) if varying else fixed


def _barriers(steps: Sequence[Sequence[Module]], slots: Mapping[Tensor, int]) -> Iterator[bool]:
    """Whether each step waits: if it touches a buffer that is being written, or writes one that is being read."""
    reading: set[int] = set()
    writing: set[int] = set()
    for modules in steps:
        bindings = [binding for module in modules for binding in module.bindings if binding.tensor in slots]
        reads, writes = ({slots[b.tensor] for b in bindings if b.writable == way} for way in (False, True))
        waits = bool(reads & writing or writes & (reading | writing))
        if waits:
            reading, writing = set(), set()
        reading |= reads
        writing |= writes
        yield waits


def _tuned_choices(steps: Sequence[Step]) -> Iterator[TunedChoice]:
    """Each GEMM's tiling. Under split-K, the step that adds the partial sums counts towards its time."""
    readers = {x: position for position, step in enumerate(steps) for x in step.inputs}
    for position, step in enumerate(steps):
        if isinstance(gemm := step.primitive, Gemm):
            timed = (position, readers[step.output]) if gemm.tiling.split_k > 1 else (position,)
            key = problem_key(gemm.problem, isinstance(gemm.tiling, MatrixTiling))
            yield TunedChoice(key, dataclasses.astuple(gemm.tiling), timed)
