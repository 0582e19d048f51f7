"""What kernels are compiled for, as plain data. A driver reports a Target, and a test can make one up."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from glinfer import dtypes
from glinfer.dtypes import DType
from glinfer.errors import InputError

#: Mesa silently ends a shader's loops after 65,535 iterations in all, so no thread is given more than this.
MAX_ITERATIONS = 8192
#: The `cores` of a software renderer.
CPU_CORES = 2
#: Every device accepts offsets into a buffer that are multiples of this.
ALIGNMENT = 256
_NO_BUDGET = 1 << 30

#: GLSL 4.30, GLSL ES 3.10, WGSL, or GLSL 4.50 for Vulkan.
Dialect = Literal["glsl", "essl", "wgsl", "vulkan"]


@dataclass(frozen=True)
class Limits:
    """What a device allows. Kernels obey it, and the `limits` option lowers it."""

    invocations: int  # in a workgroup
    shared_bytes: int
    bindings: int  # of storage buffers, in one shader
    binding_bytes: int
    buffer_bytes: int
    #: How many workgroups run side by side. Only speed depends on it, so it alone may also be raised.
    cores: int
    submission_flops: int
    groups: int = 65535  # along one axis of a dispatch
    memory_bytes: int = 1 << 60
    #: The register budget: how many 32-bit values an invocation can hold before it spills. Only speed depends on it.
    registers: int = _NO_BUDGET

    @property
    def has_a_register_budget(self) -> bool:
        return self.registers < _NO_BUDGET

    @property
    def is_a_cpu(self) -> bool:
        """Whether kernels should be short, as a software renderer takes seconds to compile unrolled ones."""
        return self.cores <= CPU_CORES

    def lowered(self, wanted: Mapping[str, int]) -> "Limits":
        if not isinstance(wanted, Mapping):
            raise InputError(f"limits must be a dict, such as {{'memory_bytes': 2**30}}, not {wanted!r}")
        own = dataclasses.asdict(self)
        for name, value in wanted.items():
            if name not in own:
                raise InputError(f"there is no limit {name!r}: choose from {', '.join(own)}")
            least = _LEAST.get(name, 1)
            if not isinstance(value, int) or value < least:
                raise InputError(f"the limit {name} must be a whole number of at least {least}, not {value!r}")
        return Limits(**own | {name: n if name == "cores" else min(n, own[name]) for name, n in wanted.items()})


#: What kernels can work within. The first three are the least that OpenGL ES 3.1 promises.
_LEAST = {"invocations": 128, "shared_bytes": 16384, "bindings": 4, "binding_bytes": 256, "registers": 64}


class MatrixShape(NamedTuple):
    """A matrix unit's product of [rows, depth] by [depth, columns]. Halves sum in float32, and int8 in int32."""

    operands: Literal["float16", "int8"]
    rows: int
    columns: int
    depth: int


@dataclass(frozen=True)
class Features:
    """What a device can do beyond the kernels' common language."""

    #: If not 0, a shader may use GLSL's basic, vote, arithmetic and shuffle operations on subgroups. It then runs in
    #: full subgroups of this size, so its threads must be a multiple of that, and at most 256.
    subgroup_size: int = 0
    #: Whether `dotPacked4x8EXT` multiplies four pairs of signed bytes in one instruction.
    integer_dot_products: bool = False
    matrices: tuple[MatrixShape, ...] = ()

    def matrix(self, operands: str) -> MatrixShape | None:
        return next((shape for shape in self.matrices if shape.operands == operands), None)


@dataclass(frozen=True)
class Tuning:
    """What autotuning has to say about the kernels' parameters."""

    #: The fastest parameters that were measured, by the key of their problem.
    choices: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    #: During autotuning, the rank of the candidate to take for each problem.
    trial: int | None = None


@dataclass(frozen=True)
class Target:
    """All that decides which shaders a schedule becomes."""

    dialect: Dialect
    limits: Limits
    #: Whether large weights and the floats between steps may be stored in 16 bits.
    stores_halves: bool = False
    tuning: Tuning = Tuning()
    features: Features = Features()
    #: Whether the runtime holds float16 inputs and outputs as halves, and can grow a cache in place.
    has_device_tensors: bool = False

    def narrows(self, *operands: DType) -> bool:
        """Whether operands of these types may be multiplied as halves, on matrix units."""
        allowed = (dtypes.FLOAT16, dtypes.FLOAT32) if self.stores_halves else (dtypes.FLOAT16,)
        return self.features.matrix("float16") is not None and all(dtype in allowed for dtype in operands)

    @property
    def piece_bytes(self) -> int:
        """The most bytes in one binding. A larger tensor is bound in pieces."""
        return self.limits.binding_bytes // ALIGNMENT * ALIGNMENT


def aligned(nbytes: int) -> int:
    """The least multiple of ALIGNMENT that holds so many bytes."""
    return -(-nbytes // ALIGNMENT) * ALIGNMENT
