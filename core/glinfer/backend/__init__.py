"""The interface between core and a backend. Its submodules are private."""

from glinfer.backend.device import Backend, Device, DeviceInfo, DeviceTensor, Executable, choose_device
from glinfer.backend.schedule import Kernel, Output, Schedule, Step
from glinfer.backend.worker import Worker

__all__ = [
    "Backend", "Device", "DeviceInfo", "DeviceTensor", "Executable", "Kernel", "Output", "Schedule", "Step", "Worker",
    "choose_device",
]  # fmt: skip
