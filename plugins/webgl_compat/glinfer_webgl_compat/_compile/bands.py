"""Chooses how many rows of a product one fragment computes, each into a render target of its own."""

import math
from collections.abc import Sequence

from glinfer import ir
from glinfer.backend import Step
from glinfer.ir import Size
from glinfer_webgl_compat._compile.builder import ProgramBuilder
from glinfer_webgl_compat._compile.products import QuadProduct

_MAX_BANDS = 8
_MAX_UNROLLED_TAPS = 7
#: Costs are in fetches. These are what a fragment costs beyond its fetches, and what a draw does.
_FRAGMENT_COST = 4
_DRAW_COST = 20_000


def count_bands(step: Step, builder: ProgramBuilder) -> int:
    """The count that costs least, with the merges that it is likely to cause."""
    product: QuadProduct = step.primitive
    most = min(builder.capabilities.render_targets, builder.capabilities.samplers, _MAX_BANDS)
    rows, quads = ir.hint(step.output.shape[0]), ir.hint(ir.ceil_div(step.output.shape[1], 4))
    common = _common_count(builder.image_widths, most)
    banded = [x for x in step.inputs if builder.memory[x].bands > 1]

    def cost(bands: int) -> int:
        work = -(-rows // bands) * quads * (ir.hint(fetches_per_fragment(product, bands)) + _FRAGMENT_COST)
        if bands not in (1, common):
            work += _merge_cost(rows * quads, bands)
        for x in banded:
            if builder.memory[x].bands != bands:
                work += _merge_cost(ir.hint(x.size) // 4, builder.memory[x].bands)
        return work

    return min(range(1, most + 1), key=cost)


def slides(product: QuadProduct, bands: int) -> bool:
    """Whether a fragment's rows are neighbours in a line of the image, so that their windows overlap in known ways."""
    if not product.space or not isinstance(product.window[-1], int) or product.window[-1] > _MAX_UNROLLED_TAPS:
        return False
    return ir.known_factor(product.space[-1]) % bands == 0


def fetches_per_fragment(product: QuadProduct, bands: int) -> Size:
    weights, turns = (1, 1) if product.depthwise else (4, product.weights.shape[-2] // 4)
    if not slides(product, bands):
        return ir.product(product.window) * turns * (bands + weights)
    taps, stride, dilation = int(product.window[-1]), product.strides[-1], product.dilations[-1]
    columns = {band * stride + tap * dilation for band in range(bands) for tap in range(taps)}
    return ir.product(product.window[:-1]) * turns * (len(columns) + taps * weights)


def _common_count(widths: Sequence[Size], most: int) -> int:
    """The greatest count that divides the width of every image, so that each layer reads the last one's bands."""
    divisor = math.gcd(*(ir.known_factor(width) for width in widths if not ir.same_size(width, 1)))
    return max(count for count in range(1, most + 1) if divisor % count == 0) if divisor else 1


def _merge_cost(texels: int, bands: int) -> int:
    return texels * (bands + _FRAGMENT_COST) + _DRAW_COST
