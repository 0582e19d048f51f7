"""The interface between core and a backend. Its submodules are private."""

from glinfer.backend.cache import DiskCache, cache_folder
from glinfer.backend.device import Backend, Device, DeviceInfo, DeviceTensor, Executable, choose_device
from glinfer.backend.precision import half_precision_tensors
from glinfer.backend.schedule import Kernel, Output, Schedule, Step
from glinfer.backend.worker import Worker

__all__ = [
    "Backend", "Device", "DeviceInfo", "DeviceTensor", "DiskCache", "Executable", "Kernel", "Output", "Schedule",
    "Step", "Worker", "cache_folder", "choose_device", "half_precision_tensors",
]  # fmt: skip
