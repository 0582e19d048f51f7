"""A compiled schedule as plain data. The compute kernel set writes it, and any compute runtime can replay it.

Each shader has a block of int32 uniforms at binding 0. The first is always 0, and the second is the number of the
dispatch's first workgroup, so that a runtime can split a long dispatch. The dispatch's own uniforms follow.
Workgroups are numbered along x and then y, and a grid may have more of them than were asked for.
"""

from glinfer.dtypes import DType
from glinfer.program import Blob, Formula, plain_data
from glinfer_wgpu_gl._format import Format
from glinfer_wgpu_gl._target import Dialect

VERSION = 2
#: How many uniforms come before a dispatch's own.
COMMON_UNIFORMS = 2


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
    #: For each step, the nodes that it came from.
    origins: tuple[tuple[str, ...], ...]
    #: The nodes of the step that needs the most memory, which an error can name.
    largest: str
    choices: tuple[TunedChoice, ...]


def name_of(origin: tuple[str, ...]) -> str:
    """How an error names a step, given the nodes that it came from."""
    return ", ".join(origin[-3:]) or "a kernel"
