"""Stands in for the onnxruntime module. After `install()`, `import onnxruntime` gives this one."""

from glinfer._session.interface import ModelMetadata, NodeArg
from glinfer.ort import capi
from glinfer.ort._devices import OrtEpDevice, OrtHardwareDevice, OrtHardwareDeviceType, get_ep_devices
from glinfer.ort._install import API_VERSION, install
from glinfer.ort._module import (
    disable_telemetry_events,
    enable_telemetry_events,
    get_all_providers,
    get_available_providers,
    get_build_info,
    get_device,
    get_version_string,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_global_thread_pool_sizes,
    set_seed,
)
from glinfer.ort._options import ExecutionMode, ExecutionOrder, GraphOptimizationLevel, RunOptions, SessionOptions
from glinfer.ort._session import InferenceSession
from glinfer.ort._values import IOBinding, OrtValue

__version__ = API_VERSION
__all__ = [
    "ExecutionMode", "ExecutionOrder", "GraphOptimizationLevel", "IOBinding", "InferenceSession", "ModelMetadata",
    "NodeArg", "OrtEpDevice", "OrtHardwareDevice", "OrtHardwareDeviceType", "OrtValue", "RunOptions", "SessionOptions",
    "capi", "disable_telemetry_events", "enable_telemetry_events", "get_all_providers", "get_available_providers",
    "get_build_info", "get_device", "get_ep_devices", "get_version_string", "install", "preload_dlls",
    "set_default_logger_severity", "set_default_logger_verbosity", "set_global_thread_pool_sizes", "set_seed",
]  # fmt: skip
