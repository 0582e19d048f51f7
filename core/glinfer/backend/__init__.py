"""The interface between core and a backend. Its submodules are private."""

from glinfer.backend.cache import DiskCache, cache_folder
from glinfer.backend.device import Backend, Device, DeviceInfo, DeviceTensor, Executable, choose_device
from glinfer.backend.precision import fits_in_halves, full_precision_layers, half_precision_tensors
from glinfer.backend.programs import ProgramDevice, ProgramExecutable
from glinfer.backend.schedule import Append, BufferAlias, Growth, Kernel, Output, Schedule, Step
from glinfer.backend.worker import Worker

__all__ = [
    "Append", "Backend", "BufferAlias", "Device", "DeviceInfo", "DeviceTensor", "DiskCache", "Executable", "Growth",
    "Kernel", "Output", "ProgramDevice", "ProgramExecutable", "Schedule", "Step", "Worker", "cache_folder",
    "choose_device", "fits_in_halves", "full_precision_layers", "half_precision_tensors",
]  # fmt: skip
