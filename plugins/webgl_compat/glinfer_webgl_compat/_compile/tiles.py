"""The tuned kernel. Fetches are what costs, so a fragment uses each quad of weights for as many rows as it can.

The result's texture is cut into horizontal bands, one for each render target, and a fragment computes the same texel
of each. With 8 targets, 12 fetches feed 128 multiply-adds; with one, 5 feed 16. The bands are then copied into place.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from glinfer import dtypes, ir
from glinfer.backend import Step
from glinfer.ir import Expr, Primitive, Size, Tensor
from glinfer_webgl_compat._compile.assembly import Assembly
from glinfer_webgl_compat._compile.copies import shifted_copy
from glinfer_webgl_compat._compile.description import Draw
from glinfer_webgl_compat._compile.generic import emit_elements
from glinfer_webgl_compat._compile.products import QuadProduct
from glinfer_webgl_compat._compile.shader import Shader, float_lanes
from glinfer_webgl_compat._compile.storage import Storage

#: What copying a texel costs, and what any draw does, in fetches.
_COPY_COST = 5
_DRAW_COST = 10_000
#: Rasterisers shade rows in groups of up to this many.
_ROW_GROUP = 4
_MAX_BANDS = 8


@dataclass(frozen=True)
class _Read:
    """Four channels of x, which count as zeros where the window is not `inside` it."""

    lanes: list[Expr]
    inside: Expr


def emit_product(step: Step, assembly: Assembly) -> None:
    if _can_fuse(step, assembly):
        _emit(step, assembly, step.output, fused=True)
        return
    sums = Tensor(step.output.shape, dtypes.FLOAT32, Primitive())
    _emit(step, assembly, sums, fused=False)
    storage = assembly.policy.of_result(step.output, exact=True)
    emit_elements(assembly, step, storage, lambda _, at: [step.result(i, sums[i]) for i in at], len(step.inputs))


def _can_fuse(step: Step, assembly: Assembly) -> bool:
    """Whether the epilogue gives floats, and needs no watch on its integers."""
    if step.epilogue is None:
        return True
    trial = assembly.shader()
    trial.value(step.epilogue.body)
    return step.output.dtype == dtypes.FLOAT32 and not trial.may_be_inexact


def _emit(step: Step, assembly: Assembly, output: Tensor, fused: bool) -> None:
    product: QuadProduct = step.primitive
    storage = assembly.policy.of_product(output, exact=output in assembly.outputs)
    (target,) = assembly.place(storage).textures
    turns = ir.product(product.window) * (1 if product.depthwise else product.weights.shape[-2] // 4)
    bands = _count_bands(product, storage, ir.hint(turns), min(assembly.capabilities.render_targets, _MAX_BANDS))
    rows = ir.ceil_div(storage.height, bands)
    shader = assembly.shader()
    has_epilogue = fused and step.epilogue is not None
    if has_epilogue:
        _print_epilogue(shader, step, storage)
    with shader.block("void main()"):
        shader.declare_position()
        x, y = ir.variable("x", storage.width), ir.variable("y", rows)
        row_count, quads = storage.texel_shape
        places = [ir.divide((y + band * rows) * storage.width + x, quads) for band in range(bands)]
        quad = shader.named("quad", places[0][1], quads)
        positions = [shader.named(f"row{band}", row, row_count) for band, (row, _) in enumerate(places)]
        sums = _print_sums(shader, step, positions, quad)
        if has_epilogue:
            column = shader.value(quad)
            sums = [f"finish({shader.value(row)}, {column}, {name})" for row, name in zip(positions, sums, strict=True)]
        shader.write(sums)
    title = f"{'Depthwise product' if product.depthwise else 'Product'}: {bands} x 4 results for each fragment"
    cost = turns * (bands + _weight_fetches(product))
    if bands == 1:
        assembly.draw(step, shader, title, [target], rows, cost)
        return
    scratch = [assembly.scratch(storage.format, storage.width, rows, (bands, band)) for band in range(bands)]
    assembly.draw(step, shader, title, scratch, rows, cost)
    copy = shifted_copy(assembly.capabilities.glsl, storage.format)
    for band, source in enumerate(scratch):
        assembly.draws.append(
            Draw(step, copy, (source,), (target,), storage.width, band * rows, rows, (band * rows,), 1)
        )


def _weight_fetches(product: QuadProduct) -> int:
    return 1 if product.depthwise else 4


def _count_bands(product: QuadProduct, storage: Storage, turns: int, most: int) -> int:
    quads = storage.texel_shape[-1]
    if not isinstance(quads, int) or storage.width % quads:
        return 1  # the same texel of two bands would need different weights

    def cost(bands: int) -> int:
        fragments = -(-ir.hint(storage.height) // (bands * _ROW_GROUP)) * _ROW_GROUP * storage.width
        copies = bands * (fragments * _COPY_COST + _DRAW_COST) if bands > 1 else 0
        return fragments * turns * (bands + _weight_fetches(product)) + copies

    return min(range(1, most + 1), key=cost)


def _print_epilogue(shader: Shader, step: Step, storage: Storage) -> None:
    with shader.block("vec4 finish(int row, int quad, vec4 sum)"):
        texel = [ir.variable(name, n) for name, n in zip(("row", "quad"), storage.texel_shape, strict=True)]
        results = map(step.result, storage.elements(texel), float_lanes("sum"))
        shader.line(f"return {shader.quad(list(results))};")
    shader.line("")


def _print_sums(shader: Shader, step: Step, rows: Sequence[Expr], quad: Expr) -> list[str]:
    product: QuadProduct = step.primitive
    counters: list[tuple[str, Size]] = [(f"tap{axis}", n) for axis, n in enumerate(product.window)]
    tap = [ir.variable(*counter) for counter in counters]
    if product.depthwise:
        first_channel = quad * 4
        weights = [[step.read(product.weights, (*tap, first_channel + lane)) for lane in range(4)]]
    else:
        quads, depth = product.weights.shape[1], product.weights.shape[-2]
        counters.append(("turn", depth // 4))
        group, own_quad = ir.divide(quad, quads)
        k = ir.variable(*counters[-1]) * 4
        first_channel = group * depth + k
        weights = [
            [step.read(product.weights, (group, own_quad, *tap, k + n, lane)) for lane in range(4)] for n in range(4)
        ]
    reads = [_read(step, row, tap, first_channel) for row in rows]
    sums = [f"sum{band}" for band in range(len(rows))]
    for name in sums:
        shader.line(f"vec4 {name} = vec4(0.0);")
    needed = [lane for lanes in weights for lane in lanes] + [lane for read in reads for lane in read.lanes]
    with shader.loops(counters, [*needed, *(read.inside for read in reads)]):
        factors = [shader.quad(lanes) for lanes in weights]
        for name, read in zip(sums, reads, strict=True):
            x = shader.quad(read.lanes)
            if read.inside.op != "const" or not read.inside.value:
                x = shader.let("vec4", shader.select(shader.value(read.inside), x, "vec4(0.0)"))
            if product.depthwise:
                shader.line(f"{name} += {x} * {factors[0]};")
            else:
                terms = [f"{factor} * {x}.{lane}" for factor, lane in zip(factors, "xyzw", strict=True)]
                shader.line(f"{name} = {' + '.join([name, *terms])};")
    return sums


def _read(step: Step, row: Expr, tap: Sequence[Expr], first_channel: Expr) -> _Read:
    product: QuadProduct = step.primitive
    image, *position = ir.unflatten(row, (product.x.shape[0], *product.space))
    parts = zip(position, product.strides, tap, product.dilations, product.pads, strict=True)
    place = [p * stride + t * dilation - pad for p, stride, t, dilation, pad in parts]
    inside = ir.as_expr(True)
    for i, extent in zip(place, product.x.shape[1:-1], strict=True):
        inside = inside & (i >= 0) & (i < extent)
    return _Read([step.read(product.x, (image, *place, first_channel + lane)) for lane in range(4)], inside)
