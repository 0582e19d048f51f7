"""The interface between core and a backend. Its submodules are private."""

from glinfer.backend.cache import DiskCache, cache_folder
from glinfer.backend.device import Backend, Device, DeviceInfo, DeviceTensor, Executable, choose_device
from glinfer.backend.precision import half_precision_tensors
from glinfer.backend.programs import ProgramDevice, ProgramExecutable
from glinfer.backend.schedule import BufferAlias, Kernel, Output, Schedule, Step
from glinfer.backend.worker import Worker

__all__ = [
    "Backend", "BufferAlias", "Device", "DeviceInfo", "DeviceTensor", "DiskCache", "Executable", "Kernel", "Output",
    "ProgramDevice", "ProgramExecutable", "Schedule", "Step", "Worker", "cache_folder", "choose_device",
    "half_precision_tensors",
]  # fmt: skip
