"""A compiled plan as plain data, which the runtime here and the one in a browser both replay.

A runtime sets the viewport once, to a square no smaller than any texture, and turns the scissor test on. A draw is then
`drawArrays(TRIANGLE_STRIP, 0, 4)` over `CORNERS`, in attribute 0, which is named `corner`. Textures are NEAREST and
CLAMP_TO_EDGE. A size is a plain int unless the plan has symbols.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

from glinfer.backend import Step
from glinfer.dtypes import Array, DType
from glinfer.ir import Shape, Size

Format: TypeAlias = Literal["r32f", "rgba32f", "rgba16f", "rgba8", "r32ui", "rg32ui"]

#: The two triangles meet far from the origin, so that no block of a small target is shaded twice.
CORNERS = (-1.0, -1.0, 1.0, -1.0, -1.0, 1.0, 1.0, 1.0)
#: The value of `uniform vec4 opaque`, in any shader that has it: numbers that a compiler must not see.
OPAQUE = (0.0, 1.0, float("inf"), float("nan"))
#: The greatest magnitude of an integer that is held as a float32: no other integer rounds to it.
EXACT_IN_FLOAT = (1 << 24) - 1


@dataclass(frozen=True)
class Texture:
    """Weights if it has `data`, and else memory that tensors take turns in."""

    format: Format
    width: int
    height: Size
    #: Equal keys mean equal data.
    key: str | None = None
    #: Gives the texels as `texImage2D` takes them: [height, width, channels], in the format's own type.
    data: Callable[[], Array] | None = None


@dataclass(frozen=True)
class Draw:
    """Textures are given by their positions in `Description.textures`."""

    step: Step | None
    #: The fragment shader. Draws often share one.
    source: str
    #: Number n is `uniform sampler2D texture<n>`, and its (1 / width, 1 / height) is `uniform vec2 scale<n>`.
    samplers: tuple[int, ...]
    #: The colour attachments, which are of one size.
    targets: tuple[int, ...]
    #: The scissor box is (0, 0, width, rows). It may reach past the target.
    width: int
    rows: Size
    #: Number n is `uniform int size<n>`.
    sizes: tuple[Size, ...]
    #: About how many texels each fragment fetches, for cutting long work into pieces.
    cost: Size


@dataclass(frozen=True)
class Transfer:
    """An input or an output. Its elements fill, row-major, the first `width` texels of each row of `textures`.

    | format       | a texel holds                                                                    |
    |--------------|----------------------------------------------------------------------------------|
    | r32f rgba32f | `lanes` elements as float32, from red on. So do integers in GLSL ES 1.00         |
    | rgba8        | the four bytes of one such float32, the low one first                            |
    | r32ui        | an integer or a bool, sign-extended to 32 bits                                   |
    | rg32ui       | a 64-bit integer, the low word first                                             |

    An integer input that is held as floats must be refused beyond `EXACT_IN_FLOAT`.
    """

    #: An input's name. Outputs have none, and are in the order of the schedule's.
    name: str
    dtype: DType
    shape: Shape
    format: Format
    lanes: int
    width: int
    #: Each texture, and how many of its rows are used.
    textures: tuple[tuple[int, Size], ...]


@dataclass(frozen=True)
class Alarm:
    """An rgba8 texture, cleared before the draws. An integer left the exact range if any texel is then not 0.

    The texel's red, green and blue bytes, the low one first, are 1 more than the number of the draw.
    """

    texture: int
    width: int
    rows: Size


@dataclass(frozen=True)
class Description:
    """Upload the inputs, make the draws in order, look at the alarms, and read the outputs."""

    vertex_source: str
    textures: tuple[Texture, ...]
    inputs: tuple[Transfer, ...]
    draws: tuple[Draw, ...]
    outputs: tuple[Transfer, ...]
    alarms: tuple[Alarm, ...]
