"""A compiled schedule as plain data. The compute kernel set writes it, and any compute runtime can replay it.

Each shader has a block of int32 uniforms at binding 0. The first is always 0, and the second is the number of the
dispatch's first workgroup, so that a runtime can split a long dispatch. The dispatch's own uniforms follow.
Workgroups are numbered along x and then y, and a grid may have more of them than were asked for.
"""

from glinfer.dtypes import Array, DType
from glinfer.program import Blob, Formula, packed_fields, plain_data
from glinfer_wgpu_gl._format import Format
from glinfer_wgpu_gl._target import Dialect

VERSION = 3
#: How many uniforms come before a dispatch's own.
COMMON_UNIFORMS = 2
#: A runtime adds a last symbol: 0 in a run in which every `Growth` shares memory, and otherwise 1.
COPIES = "symbol", -1


@plain_data
class ShaderCode:
    """A shader's text, and for each of its storage bindings whether it is written."""

    source: str
    writable: tuple[bool, ...]


@plain_data
class Weight:
    """A constant, and the format that it is packed in."""

    data: Blob
    format: Format

    def packed(self) -> Array:
        """The bytes of its buffer."""
        fields = packed_fields(self.data) if self.format.dtype == self.data.dtype else None
        return self.format.pack(self.data.read()) if fields is None else Format(fields.dtype).pack(fields)


@plain_data
class Dispatch:
    #: The position of its step in the schedule, and of its shader in the Program.
    step: int
    shader: int
    #: For each storage binding, a tensor and which piece of it.
    bindings: tuple[tuple[int, int], ...]
    uniforms: tuple[Formula, ...]
    #: A run leaves out the dispatches that have no workgroups in it, such as the variants for other sizes.
    groups: Formula
    flops: Formula
    #: Whether its step must wait for the steps before it. The dispatches of one step always wait for each other.
    after_barrier: bool


@plain_data
class Transfer:
    """An input or an output: the elements of a tensor, row-major. On the device they are in `format`."""

    tensor: int
    dtype: DType
    shape: tuple[Formula, ...]
    format: Format
    #: The axis that lies outermost on the device. The others keep their order.
    leading_axis: int = 0


@plain_data
class Growth:
    """An output that is one of the inputs with more after it, by their positions. The two may share a buffer.

    Their scratch buffers have no room for them: a run gives them buffers of their own.
    """

    past: int
    present: int
    #: A tensor of booleans and its size. If any is false after a run that shared, the run must be made again.
    flags: tuple[int, Formula] | None


@plain_data
class TunedChoice:
    """The parameters that a kernel took for a problem, and the steps whose time depends on them."""

    problem: str
    parameters: tuple[int, ...]
    steps: tuple[int, ...]


@plain_data
class Program:
    """Upload the inputs, make the dispatches in order, and read the outputs."""

    version: int
    dialect: Dialect
    #: The bytes of one piece of a tensor. Only a tensor that is too large for a binding has more than one.
    piece_bytes: int
    shaders: tuple[ShaderCode, ...]
    #: The bytes of each scratch buffer. Tensors that are never alive together share one.
    scratch: tuple[Formula, ...]
    #: Where each tensor lies: at the start of a scratch buffer, or in a buffer of its own.
    tensors: tuple[int | Weight, ...]
    dispatches: tuple[Dispatch, ...]
    inputs: tuple[Transfer, ...]
    outputs: tuple[Transfer, ...]
    growths: tuple[Growth, ...]
    #: For each step, the nodes that it came from.
    origins: tuple[tuple[str, ...], ...]
    #: The nodes of the step that needs the most memory, which an error can name.
    largest: str
    choices: tuple[TunedChoice, ...]


def name_of(origin: tuple[str, ...]) -> str:
    """How an error names a step, given the nodes that it came from."""
    return ", ".join(origin[-3:]) or "a kernel"
