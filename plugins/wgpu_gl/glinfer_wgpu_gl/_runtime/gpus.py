"""The figures that no API reports, looked up by a GPU's identity. They affect only speed."""

from glinfer.backend import DeviceInfo
from glinfer_wgpu_gl._target import CPU_CORES

#: Under a second on a slow GPU of each kind, so that a desktop's watchdog stays quiet.
_SUBMISSION_FLOPS = {"discrete": 1 << 38, "integrated": 1 << 36, "software": 1 << 36}
_TYPICAL_CORES = {"discrete": 112, "integrated": 16, "software": CPU_CORES}


def typical_limits(vendor: str, info: DeviceInfo) -> dict[str, int]:
    """Some fields of a GPU's `Limits`, from its vendor's name and its description."""
    return {"cores": _TYPICAL_CORES[info.kind], "submission_flops": _SUBMISSION_FLOPS[info.kind]}
