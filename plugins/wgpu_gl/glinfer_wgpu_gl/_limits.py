"""What a device allows. Kernels obey it, and the `limits` option lowers it."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

from glinfer.errors import InputError

#: Mesa silently ends a shader's loops after 65,535 iterations in all, so no thread is given more than this.
MAX_ITERATIONS = 8192


@dataclass(frozen=True)
class Limits:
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

    @property
    def is_a_cpu(self) -> bool:
        """Whether kernels should be short, as a software renderer takes seconds to compile unrolled ones."""
        return self.cores <= TYPICAL_CORES["software"]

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


_LEAST = {"invocations": 256, "shared_bytes": 16384, "bindings": 8, "binding_bytes": 256}

#: Under a second on a slow GPU of each kind, so that a desktop's watchdog stays quiet.
SUBMISSION_FLOPS = {"discrete": 1 << 38, "integrated": 1 << 36, "software": 1 << 36}
#: No API tells a GPU's size, so these stand in where the driver has no way of its own.
TYPICAL_CORES = {"discrete": 112, "integrated": 16, "software": 2}
