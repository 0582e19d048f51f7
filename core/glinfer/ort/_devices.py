"""Devices as onnxruntime lists and numbers them."""

import contextlib
import enum
import os
from dataclasses import dataclass, field

from glinfer._registry import installed
from glinfer.backend import DeviceInfo, choose_device
from glinfer.errors import BackendError
from glinfer.ort._install import API_VERSION
from glinfer.ort._module import CPU_PROVIDER, PROVIDER

_GPU_KINDS = ("discrete", "integrated")


class OrtHardwareDeviceType(enum.IntEnum):
    CPU = 0
    GPU = 1
    NPU = 2


@dataclass(frozen=True)
class OrtHardwareDevice:
    """`device_id` is the one that a provider's options take. The vendor is not known."""

    type: OrtHardwareDeviceType
    device_id: int = 0
    metadata: dict[str, str] = field(default_factory=dict)
    vendor: str = ""
    vendor_id: int = 0


@dataclass(frozen=True)
class OrtEpDevice:
    """A device, with the provider and the options that choose it."""

    ep_name: str
    device: OrtHardwareDevice
    ep_options: dict[str, str] = field(default_factory=dict)
    ep_metadata: dict[str, str] = field(default_factory=lambda: {"version": API_VERSION})
    ep_vendor: str = "glinfer"


def default_backend() -> str:
    return os.environ.get("GLINFER_BACKEND") or "auto"


def numbered_devices(backend: str) -> list[DeviceInfo]:
    """What `device_id` counts: the GPUs of the backend that has the best device, best first, or else that device."""
    backends = installed().backends.values()
    found: list[DeviceInfo] = []
    for candidate in sorted(backends, key=lambda candidate: -(candidate.priority or 0)):
        if candidate.name == backend or (backend == "auto" and candidate.priority is not None):
            with contextlib.suppress(BackendError):
                found += candidate.devices()
    if not found:
        return []
    best = choose_device(found, None)
    return [info for kind in _GPU_KINDS for info in found if (info.backend, info.kind) == (best.backend, kind)] or [
        best
    ]


def get_ep_devices() -> list[OrtEpDevice]:
    """glinfer's devices, and then the CPU."""
    own = []
    for number, info in enumerate(numbered_devices(default_backend())):
        kind = OrtHardwareDeviceType.GPU if info.kind in _GPU_KINDS else OrtHardwareDeviceType.CPU
        hardware = OrtHardwareDevice(kind, number, {"Description": info.name})
        own.append(OrtEpDevice(PROVIDER, hardware, {"backend": info.backend, "device": str(info.index)}))
    return [*own, OrtEpDevice(CPU_PROVIDER, OrtHardwareDevice(OrtHardwareDeviceType.CPU))]
