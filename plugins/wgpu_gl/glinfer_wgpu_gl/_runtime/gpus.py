"""The figures that no API reports, looked up by a GPU's identity. They affect only speed."""

import re

from glinfer.backend import DeviceInfo
from glinfer_wgpu_gl._target import CPU_CORES

#: Under a second on a slow GPU of each kind, so that a desktop's watchdog stays quiet.
_SUBMISSION_FLOPS = {"discrete": 1 << 38, "integrated": 1 << 36, "software": 1 << 36}
_TYPICAL_CORES = {"discrete": 112, "integrated": 16, "software": CPU_CORES}
#: Register budgets, by a word in a GPU's identity. Others have none, and get the kernels that were tuned on NVIDIA's.
_REGISTERS = {
    "intel": 64,  # a hardware thread's 128 registers of 32 bytes, shared by 16 invocations
    "amd|ati|radeon": 256,
}


def typical_limits(vendor: str, info: DeviceInfo) -> dict[str, int]:
    """Some fields of a GPU's `Limits`, from its vendor's name and its description."""
    limits = {"cores": _TYPICAL_CORES[info.kind], "submission_flops": _SUBMISSION_FLOPS[info.kind]}
    # Under a layer such as Zink or Direct3D 12, the vendor is the layer's or empty, and only the name tells.
    identity = "" if info.kind == "software" else f"{vendor} {info.name}".lower()
    for words, registers in _REGISTERS.items():
        if re.search(rf"\b({words})\b", identity):
            return limits | {"registers": registers}
    return limits
