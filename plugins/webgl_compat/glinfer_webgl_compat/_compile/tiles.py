"""The tuned kernel. Fetches are what costs, so a fragment uses each one for as many rows as it can.

A fragment computes four columns of several consecutive rows, and writes each row to a render target of its own: a
band. With 8 bands, 12 fetches feed 128 multiply-adds; with one, 5 feed 16. Where the rows are neighbours in an image,
their windows share fetches too. The next product reads the bands as they lie if it can, and else they are merged.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from glinfer import dtypes, ir
from glinfer.backend import Step
from glinfer.ir import Expr, Primitive, Size, Tensor
from glinfer_webgl_compat._compile.bands import count_bands, fetches_per_fragment, slides
from glinfer_webgl_compat._compile.builder import ProgramBuilder
from glinfer_webgl_compat._compile.generic import emit_elements, emit_epilogue, merge_bands
from glinfer_webgl_compat._compile.products import QuadProduct
from glinfer_webgl_compat._compile.shader import Shader
from glinfer_webgl_compat._compile.storage import Storage

#: An epilogue is printed for each of up to 32 results. A larger one than this is a draw of its own.
_MAX_EPILOGUE_NODES = 80


@dataclass(frozen=True)
class _Term:
    """Four channels of x, which count as zeros unless they are `inside` it, and the quads of weights for them."""

    band: int
    x: list[Expr]
    inside: Expr
    weights: list[list[Expr]]


def emit_product(step: Step, builder: ProgramBuilder) -> None:
    if step.epilogue is None or _can_fuse(step.epilogue.body, builder):
        _emit(step, builder, step.output)
        return
    sums = Tensor(step.output.shape, dtypes.FLOAT32, Primitive())
    _emit(step, builder, sums)
    emit_epilogue(builder, step, sums)


def _can_fuse(epilogue: Expr, builder: ProgramBuilder) -> bool:
    """Whether the epilogue is small, reads no split tensor, gives floats, and needs no watch on its integers."""
    if any(len(builder.memory[load.value].storage.parts) > 1 for load in ir.loads(epilogue)):
        return False
    trial = builder.shader()
    trial.value(epilogue)
    is_small = len(ir.walk(epilogue)) <= _MAX_EPILOGUE_NODES
    return is_small and epilogue.dtype == dtypes.FLOAT32 and not trial.may_be_inexact


def _emit(step: Step, builder: ProgramBuilder, output: Tensor) -> None:
    if output not in builder.halves and not builder.capabilities.float_targets:
        _emit_singly(step, builder, output)
        return
    product: QuadProduct = step.primitive
    bands = count_bands(step, builder)
    one_band = Tensor((ir.ceil_div(output.shape[0], bands), output.shape[1]), output.dtype, Primitive())
    storage = builder.policy.of_product(one_band, exact=output not in builder.halves)
    while True:
        shader = builder.shader()
        _print_main(shader, step, storage, bands, with_epilogue=output is step.output)
        awkward = [x for x in step.inputs if x in shader.bands_mixed]
        if not awkward and len(shader.samplers) > builder.capabilities.samplers:
            awkward = [x for x in step.inputs if builder.memory[x].bands > 1][:1]
        if not awkward:
            break
        merge_bands(builder, awkward, step)
    title = f"{'Depthwise product' if product.depthwise else 'Product'}: {bands} x 4 results for each fragment"
    targets = builder.place_bands(output, storage, bands).textures
    builder.draw(step, shader, title, targets, storage.height, fetches_per_fragment(product, bands))


def _emit_singly(step: Step, builder: ProgramBuilder, output: Tensor) -> None:
    """An exact result, where only halves can be written four at a time: a fragment keeps one lane of its quad."""

    def compute(shader: Shader, indices: Sequence[Sequence[Expr]]) -> list[Expr]:
        ((row, column),) = indices
        (sums,) = _print_sums(shader, step, [row], column // 4)
        value = ir.placeholder(f"{sums}.w", dtypes.FLOAT32)
        for n, lane in enumerate("xyz"):
            value = ir.apply("where", column % 4 == n, ir.placeholder(f"{sums}.{lane}", dtypes.FLOAT32), value)
        return [step.result((row, column), value) if output is step.output else value]

    merge_bands(builder, step.inputs, step)
    storage = builder.policy.of_single(output)
    emit_elements(builder, step, storage, compute, "Product", fetches_per_fragment(step.primitive, 1))


def _print_main(shader: Shader, step: Step, storage: Storage, bands: int, with_epilogue: bool) -> None:
    with shader.block("void main()"):
        shader.declare_position()
        group, quad = shader.texel_index(storage, ("rows", "quad"))
        rows = [group * bands + band for band in range(bands)]
        sums = _print_sums(shader, step, rows, quad)
        if with_epilogue and step.epilogue is not None:
            for band, (row, name) in enumerate(zip(rows, sums, strict=True)):
                lanes = [ir.placeholder(f"{name}.{lane}", dtypes.FLOAT32) for lane in "xyzw"]
                sums[band] = shader.quad([step.result((row, quad * 4 + n), lane) for n, lane in enumerate(lanes)])
        shader.write(sums)


def _print_sums(shader: Shader, step: Step, rows: Sequence[Expr], quad: Expr) -> list[str]:
    product: QuadProduct = step.primitive
    looped = product.window[:-1] if slides(product, len(rows)) else product.window
    counters: list[tuple[str, Size]] = [(f"tap{axis}", n) for axis, n in enumerate(looped)]
    taps = [[ir.variable(*counter) for counter in counters]]
    if len(looped) < len(product.window):
        taps = [[*taps[0], ir.as_index(last)] for last in range(product.window[-1])]
    counters.append(("turn", 1 if product.depthwise else product.weights.shape[-2] // 4))
    terms = [term for tap in taps for term in _terms(step, rows, quad, tap, ir.variable(*counters[-1]) * 4)]
    sums = [f"sum{band}" for band in range(len(rows))]
    for name in sums:
        shader.line(f"vec4 {name} = vec4(0.0);")
    needed = [part for term in terms for lanes in (term.x, [term.inside], *term.weights) for part in lanes]
    with shader.loops(counters, list(dict.fromkeys(needed))):
        for term in terms:
            x, weights = shader.quad(term.x), [shader.quad(lanes) for lanes in term.weights]
            if term.inside is not ir.as_expr(True):
                x = shader.let("vec4", shader.select(shader.value(term.inside), x, "vec4(0.0)"))
            factors = [x] if product.depthwise else [f"{x}.{lane}" for lane in "xyzw"]
            products = [f"{a} * {b}" for a, b in zip(weights, factors, strict=True)]
            shader.line(f"{sums[term.band]} = {' + '.join([sums[term.band], *products])};")
    return sums


def _terms(step: Step, rows: Sequence[Expr], quad: Expr, tap: Sequence[Expr], depth: Expr) -> list[_Term]:
    """What one tap of the window, at four channels from `depth` on, adds to each row."""
    product: QuadProduct = step.primitive
    if product.multiplier is not None:
        columns = [quad * 4 + lane for lane in range(4)]
        channels = [ir.divide(column, product.multiplier)[0] for column in columns]
        if step.output.shape[1] == product.multiplier:
            channels = [ir.as_index(0)] * 4
        weights = [[step.read(product.weights, (*tap, column)) for column in columns]]
    else:
        group, own_quad = ir.divide(quad, product.weights.shape[1])
        channels = [group * product.weights.shape[-2] + depth + lane for lane in range(4)]
        weights = [
            [step.read(product.weights, (group, own_quad, *tap, depth + n, lane)) for lane in range(4)]
            for n in range(4)
        ]
    terms = []
    for band, row in enumerate(rows):
        image, *position = ir.unflatten(row, (product.x.shape[0], *product.space))
        parts = zip(position, product.strides, tap, product.dilations, product.pads, strict=True)
        place = [p * stride + t * dilation - pad for p, stride, t, dilation, pad in parts]
        inside = ir.as_expr(True)
        for i, extent in zip(place, product.x.shape[1:-1], strict=True):
            inside = inside & (i >= 0) & (i < extent)
        x = [step.read(product.x, (image, *place, channel)) for channel in channels]
        terms.append(_Term(band, x, inside, weights))
    return terms
