"""Map and Reduce, in any layout: a fragment computes each lane of its texel."""

import functools
from collections.abc import Callable, Sequence

from glinfer import ir
from glinfer import tensor as T
from glinfer.backend import Step
from glinfer.codegen import loop_iterations
from glinfer.ir import Expr, Map, Primitive, Reduce, Size, Tensor
from glinfer_webgl_compat._compile.builder import ProgramBuilder
from glinfer_webgl_compat._compile.pages import PagedStep, needs_pages
from glinfer_webgl_compat._compile.shader import LONGEST_LOOP, Placed, Shader
from glinfer_webgl_compat._compile.storage import Storage, StoragePolicy

#: Prints the code for some elements of a tensor, and gives their values.
Compute = Callable[[Shader, Sequence[Sequence[Expr]]], list[Expr]]

#: The operations on integers whose stand-ins in GLSL ES 1.00 loop, and how often.
_BIT_BY_BIT = frozenset({"pow", "and", "or", "xor", "shl", "shr"})
_BITS = 25
_MAX_UNROLLED_NODES = 40


def emit_map(step: Step, builder: ProgramBuilder) -> None:
    source: Map = step.primitive
    merge_bands(builder, step.inputs, step)
    storage = builder.policy.of_result(step.output, exact=step.output not in builder.halves)
    emit_body(builder, step, storage, source.axes, step.result(source.axes, source.body), "Map")


def emit_reduce(step: Step, builder: ProgramBuilder) -> None:
    source: Reduce = step.primitive
    merge_bands(builder, step.inputs, step)
    dtype = source.body.dtype
    if needs_pages(builder, step.inputs):
        totals = step.output if step.epilogue is None else Tensor(step.output.shape, dtype, Primitive())
        PagedStep(builder, step, totals, source.axes, source.body, source).emit()
        if step.epilogue is not None:
            emit_epilogue(builder, step, totals)
        return
    unrolled = _unrolled_axis(source, builder)
    counters = [(f"r{axis}", n // 4 if axis == unrolled else n) for axis, n in enumerate(source.extents)]
    inner = [ir.variable(*counter) for counter in counters]
    taps = [inner] if unrolled is None else [T.replaced(inner, unrolled, inner[unrolled] * 4 + n) for n in range(4)]

    def compute(shader: Shader, indices: Sequence[Sequence[Expr]]) -> list[Expr]:
        totals = [ir.placeholder(f"total{lane}", dtype) for lane in range(len(indices))]
        terms = [
            functools.reduce(
                functools.partial(ir.apply, source.op),
                [ir.substitute(source.body, source.axes + source.inner, (*index, *tap)) for tap in taps],
            )
            for index in indices
        ]
        for total in totals:
            shader.line(f"{shader.type_name(dtype)} {total.value} = {shader.value(ir.identity_of(source.op, dtype))};")
        with shader.loops(counters, terms):
            for total, term in zip(totals, terms, strict=True):
                shader.line(f"{total.value} = {shader.value(ir.apply(source.op, total, term))};")
        return [step.result(index, total) for index, total in zip(indices, totals, strict=True)]

    storage = builder.policy.of_result(step.output, exact=True)
    emit_elements(builder, step, storage, compute, "Reduce", ir.product(source.extents) * len(step.inputs))


def merge_bands(builder: ProgramBuilder, tensors: Sequence[Tensor], step: Step | None) -> None:
    """Gather each tensor that lies in bands into one texture, for a step that needs it so."""
    for tensor in tensors:
        if builder.memory[tensor].bands > 1:
            whole = Tensor(tensor.shape, tensor.dtype, Primitive())
            storage = builder.policy.of_product(whole, exact=tensor not in builder.halves)
            emit_copy(builder, step, tensor, storage, "Merge")
            builder.memory[tensor] = builder.memory[whole]


def emit_copy(builder: ProgramBuilder, step: Step | None, tensor: Tensor, storage: Storage, name: str) -> None:
    axes = ir.variables(tensor.shape)
    emit_body(builder, step, storage, axes, tensor[axes], name)


def emit_epilogue(builder: ProgramBuilder, step: Step, values: Tensor) -> None:
    """A step's epilogue in a draw of its own, on the values of its primitive."""
    axes = ir.variables(values.shape)
    body = step.result(axes, values[axes])
    merge_bands(builder, [load.value for load in ir.loads(body)], step)
    emit_body(builder, step, builder.policy.of_result(step.output, exact=True), axes, body, "Epilogue")


def emit_body(
    builder: ProgramBuilder, step: Step | None, storage: Storage, axes: Sequence[Expr], body: Expr, name: str
) -> None:
    """The draws that fill a tensor with an expression of its axes."""
    inputs = {load.value for load in ir.loads(body)}
    if needs_pages(builder, inputs):
        PagedStep(builder, step, storage.tensor, axes, body).emit()
        return

    def compute(shader: Shader, indices: Sequence[Sequence[Expr]]) -> list[Expr]:
        return [ir.substitute(body, axes, index) for index in indices]

    emit_elements(builder, step, storage, compute, name, sum(len(builder.memory[x].textures) for x in inputs))


def emit_elements(
    builder: ProgramBuilder, step: Step | None, storage: Storage, compute: Compute, name: str, cost: Size
) -> None:
    """The draws that fill a tensor, and if its integers may be inexact, those that set the overflow flag."""
    title = f"{name} to {storage.kind.name} {storage.encoding}"

    def fill(placed: Placed, sets_flag: bool) -> bool:
        at_risk = False
        for part, target in enumerate(placed.textures):
            shader = builder.shader(len(builder.draws) + 1 if sets_flag else None)
            _print_part(shader, placed.storage, part, compute)
            builder.draw(step, shader, title, [target], placed.storage.parts[part], (cost + 1) * placed.storage.lanes)
            at_risk |= shader.may_be_inexact
        return at_risk

    if fill(builder.place(storage), sets_flag=False):
        fill(builder.overflow_flag(builder.policy.of_overflow_flag(storage.tensor)), sets_flag=True)


def _print_part(shader: Shader, storage: Storage, part: int, compute: Compute) -> None:
    with shader.block("void main()"):
        shader.declare_position()
        if len(storage.parts) > 1:
            shader.line(f"y += {shader.uniform(part * storage.width)};")
        shader.store(storage, compute(shader, storage.elements(shader.texel_index(storage))))


def _unrolled_axis(source: Reduce, builder: ProgramBuilder) -> int | None:
    """An inner axis that runs along the lanes of some texture, so that four turns of it share a fetch."""
    if len(ir.walk(source.body)) > _MAX_UNROLLED_NODES:
        return None
    for load in ir.loads(source.body):
        lane = builder.memory[load.value].storage.locate(load.args)[1]
        for axis, (counter, extent) in enumerate(zip(source.inner, source.extents, strict=True)):
            if ir.known_factor(extent) % 4 == 0 and counter.args[0] in set(ir.walk(lane)):
                return axis
    return None


def _longest_loop(source: Reduce) -> int:
    """How long a loop may be, given that the functions in it loop too, for each of four lanes."""
    stand_ins = sum(node.dtype.kind in "iu" and node.op in _BIT_BY_BIT for node in ir.walk(source.body))
    return max(LONGEST_LOOP // 2 // (1 + loop_iterations(source.body) + _BITS * stand_ins), 2)


def is_too_long(tensor: Tensor, policy: StoragePolicy) -> bool:
    assert isinstance(tensor.source, Reduce)
    return bool(ir.product(tensor.source.extents) > _longest_loop(tensor.source))


def split_reduction(tensor: Tensor, policy: StoragePolicy) -> Tensor:
    """Reduce runs of the longest inner axis first, and then their results."""
    source = tensor.source
    assert isinstance(source, Reduce)
    hints = [ir.hint(n) for n in source.extents]
    axis = hints.index(max(hints))
    others = ir.hint(ir.product(source.extents)) // hints[axis]
    run = 1 << max((_longest_loop(source) // 4 // others).bit_length() - 1, 0)
    if others == 1:
        run = max(run, 2)
    extent = source.extents[axis]

    def term(index: Sequence[Expr], inner: Sequence[Expr]) -> Expr:
        position = index[-1] * run + inner[axis]
        inside = T.replaced(inner, axis, position)
        value = ir.substitute(source.body, source.axes + source.inner, (*index[:-1], *inside))
        return ir.apply("where", position < extent, value, ir.identity_of(source.op, value.dtype))

    shape = (*tensor.shape, ir.ceil_div(extent, run))
    return T.reduce_axes(source.op, T.reduce(source.op, shape, T.replaced(source.extents, axis, run), term), [-1])
