"""How wide and how high a texture is."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from glinfer.ir import Shape, Size, ceil_div, hint, product, same_size
from glinfer.layout.kinds import Kind

#: Rasterisers shade blocks of up to 4 x 4 fragments, and deal a draw out to their cores in tiles of up to 64 x 64.
#: So even a small draw should be several tiles wide, and whole blocks high.
_BLOCK = 4
_GOOD_WIDTH = 512


@dataclass(frozen=True)
class Strategy:
    """`extent(texel_shape, kind, max_size)` gives a width and a height with room for all the texels."""

    name: str
    extent: Callable[[Shape, Kind, int], tuple[int, Size]]
    #: Whether it takes symbolic sizes. Its width must still be a plain number.
    symbolic: bool = False


def _prefer_logical(texel_shape: Shape, kind: Kind, max_size: int) -> tuple[int, int]:
    """The tensor's own axes as the sides, if they fit, and else nearly a square."""
    texels = [int(n) for n in texel_shape]
    if kind.counts_texels and max(texels[-1], math.prod(texels[:-1])) <= max_size:
        return texels[-1], math.prod(texels[:-1])
    scale = 2 if kind.block == (2, 2) else 1
    sizes = texels
    if scale == 2:
        *batch, rows, columns = texels if len(texels) > 1 else [1, *texels]
        sizes = [*batch, 2 * rows, 2 * columns]
    if len(sizes) != 2:
        sizes = [n for n in sizes if n != 1]
    cuts = {0: [0], 1: [0], 2: [1], 3: [2, 1], 4: [3, 1]}.get(len(sizes), [])
    choices = [(-(-math.prod(sizes[:cut]) // scale), -(-math.prod(sizes[cut:]) // scale)) for cut in cuts]
    count = math.prod(texels)
    side = math.isqrt(count - 1) + 1
    width, height = next((sides for sides in choices if max(sides) <= max_size), (side, -(-count // side)))
    return (height, width) if kind.reversed else (width, height)


def _keep_original_size(texel_shape: Shape, kind: Kind, max_size: int) -> tuple[int, int]:
    """No padding: the width is the first divisor from the square root on."""
    count = int(product(texel_shape))
    width = next((n for n in range(math.isqrt(count), min(count, max_size) + 1) if count % n == 0), count)
    return width, count // width


def _whole_rows(texel_shape: Shape, kind: Kind, max_size: int) -> tuple[int, Size]:
    """Some whole rows of the tensor in each row of the texture, so that a loop along a row only moves x."""
    count = product(texel_shape)
    row = next((n for n in reversed(texel_shape) if not same_size(n, 1)), 1)
    if not isinstance(row, int) or row > max_size or (same_size(count, row) and row > _GOOD_WIDTH // _BLOCK):
        row = 1
    texels = hint(count)
    widest = min(max(_GOOD_WIDTH, math.isqrt(texels) + row), max_size) // row

    def blocks_shaded(width: int) -> int:
        return -(-width // _BLOCK) * -(-texels // (width * _BLOCK))

    most = min(widest, -(-texels // (row * _BLOCK)))
    widths = [row * n for n in range(most, most // 4, -1) if texels <= row * n * max_size]
    if not isinstance(count, int):
        widths = widths[:1]  # the widest has most room to grow
    width = min(widths, key=blocks_shaded, default=max_size // row * row)
    return width, ceil_div(count, width)


STRATEGIES = (
    Strategy("prefer_logical", _prefer_logical),
    Strategy("keep_original_size", _keep_original_size),
    Strategy("whole_rows", _whole_rows, symbolic=True),
)
