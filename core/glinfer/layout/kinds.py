"""Which elements share a texel."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from glinfer.errors import PluginError
from glinfer.ir import Shape, Size, ceil_div


@dataclass(frozen=True)
class Kind:
    """A texel holds a `block` of the last axes, row-major. The texels themselves are numbered row-major too."""

    name: str
    block: tuple[int, ...] = ()
    #: Whether `prefer_logical` swaps width and height.
    reversed: bool = False
    #: Whether the shape given to `texture_layout` already counts texels. Its last axis is then the width, if it fits.
    counts_texels: bool = False

    def __post_init__(self) -> None:
        if min(self.block, default=1) < 1 or self.channels not in (1, 4):
            raise PluginError(f"the layout {self.name} has the block {self.block}: a texel holds 1 or 4 elements")

    @property
    def channels(self) -> int:
        return math.prod(self.block)

    def texel_shape(self, shape: Sequence[Size]) -> Shape:
        """How many texels a tensor has along each axis. Blocks at the ends are padded."""
        block = ((1,) * len(shape) + self.block)[len(self.block) :]
        return tuple(map(ceil_div, shape, block)) or (1,)


KINDS = (
    Kind("unpacked"),
    Kind("unpacked_reversed", reversed=True),
    Kind("packed", (2, 2), reversed=True),
    Kind("packed_last_dimension", (4,), counts_texels=True),
)
