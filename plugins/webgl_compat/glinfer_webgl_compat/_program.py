"""A compiled schedule as plain data, which the runtime here and the one in a browser both replay.

A runtime sets the viewport once, to a square no smaller than any texture, and turns the scissor test on. A draw is then
`drawArrays(TRIANGLE_STRIP, 0, 4)` over `CORNERS`, in attribute 0, which is named `corner`. Textures are NEAREST and
CLAMP_TO_EDGE.
"""

from typing import Literal, TypeAlias

from glinfer.dtypes import DType
from glinfer.program import Blob, Formula, plain_data

VERSION = 1

Format: TypeAlias = Literal["r32f", "rgba32f", "rgba16f", "rgba8", "r32ui", "rg32ui"]

#: The two triangles meet far from the origin, so that no block of a small target is shaded twice.
CORNERS = (-1.0, -1.0, 1.0, -1.0, -1.0, 1.0, 1.0, 1.0)
#: The value of `uniform vec4 opaque`, in any shader that has it: numbers that a compiler must not see.
OPAQUE = (0.0, 1.0, float("inf"), float("nan"))
#: The greatest magnitude of an integer that is held as a float32: no other integer rounds to it.
EXACT_IN_FLOAT = (1 << 24) - 1


@plain_data
class Weights:
    """A constant, and how it is packed: reshaped, cut into blocks of one texel each, and laid out in rows."""

    data: Blob
    shape: tuple[int, ...]
    block: tuple[int, ...]
    #: What is added to each element, to make a signed byte unsigned.
    bias: int
    #: Of a constant that fills several textures, the first of the rows that this one has.
    first_row: int


@plain_data
class Texture:
    """A texture that holds `weights`, or else scratch memory that tensors take turns in."""

    format: Format
    width: int
    height: Formula
    weights: Weights | None = None

    @property
    def key(self) -> str:
        """For weights, text that is equal only where the texels are."""
        assert self.weights is not None
        layout = self.weights.shape, self.weights.block, self.weights.bias, self.weights.first_row
        return f"{self.weights.data.key} {self.format} {self.width} {self.height} {layout}"


@plain_data
class Draw:
    """One run of a fragment shader. Textures are given by their positions in `Program.textures`."""

    #: The position of its step in the schedule. A copy of an output has none.
    step: int | None
    #: The position of its fragment shader in `Program.shaders`.
    shader: int
    #: Number n is `uniform sampler2D texture<n>`, and its (1 / width, 1 / height) is `uniform vec2 scale<n>`.
    samplers: tuple[int, ...]
    #: The colour attachments, which are of one size.
    targets: tuple[int, ...]
    #: The scissor box is (0, 0, width, rows). It may reach past the target.
    width: int
    rows: Formula
    #: Number n is `uniform int size<n>`.
    sizes: tuple[Formula, ...]
    #: About how many texels each fragment fetches, for cutting long work into pieces.
    cost: Formula


@plain_data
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
    shape: tuple[Formula, ...]
    format: Format
    lanes: int
    width: int
    #: Each texture, and how many of its rows are used.
    textures: tuple[tuple[int, Formula], ...]


@plain_data
class OverflowFlag:
    """An rgba8 texture, cleared before the draws. An integer left the exact range if any texel is then not 0.

    The texel's red, green and blue bytes, the low one first, are 1 more than the number of the draw.
    """

    texture: int
    width: int
    rows: Formula


@plain_data
class Program:
    """Upload the inputs, make the draws in order, look at the overflow flags, and read the outputs."""

    version: int
    vertex_source: str
    shaders: tuple[str, ...]
    textures: tuple[Texture, ...]
    inputs: tuple[Transfer, ...]
    draws: tuple[Draw, ...]
    outputs: tuple[Transfer, ...]
    overflow_flags: tuple[OverflowFlag, ...]
    #: For each step, the nodes that it came from.
    origins: tuple[tuple[str, ...], ...]

    def label(self, draw: Draw) -> str:
        """How an error names a draw."""
        return "an output" if draw.step is None else ", ".join(self.origins[draw.step])
