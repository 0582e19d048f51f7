"""What clients import from `onnxruntime.capi` and the modules in it, all of which are this one."""

import sys

from glinfer import errors
from glinfer._session.interface import ModelMetadata, NodeArg
from glinfer.ort._devices import OrtEpDevice, OrtHardwareDevice, OrtHardwareDeviceType, get_ep_devices
from glinfer.ort._module import (
    get_all_providers,
    get_available_providers,
    get_build_info,
    get_device,
    set_default_logger_severity,
)
from glinfer.ort._options import ExecutionMode, GraphOptimizationLevel, RunOptions, SessionOptions
from glinfer.ort._session import InferenceSession
from glinfer.ort._values import IOBinding, OrtValue

Fail = RuntimeException = errors.GlinferError
InvalidArgument = errors.InputError
InvalidGraph = InvalidProtobuf = NoModel = NoSuchFile = errors.ModelError
NotImplemented = errors.UnsupportedError
EngineError = EPFail = errors.BackendError

_pybind_state = onnxruntime_inference_collection = onnxruntime_pybind11_state = sys.modules[__name__]

__all__ = [
    "EPFail", "EngineError", "ExecutionMode", "Fail", "GraphOptimizationLevel", "IOBinding", "InferenceSession",
    "InvalidArgument", "InvalidGraph", "InvalidProtobuf", "ModelMetadata", "NoModel", "NoSuchFile", "NodeArg",
    "NotImplemented", "OrtEpDevice", "OrtHardwareDevice", "OrtHardwareDeviceType", "OrtValue", "RunOptions",
    "RuntimeException", "SessionOptions", "get_all_providers", "get_available_providers", "get_build_info",
    "get_device", "get_ep_devices", "set_default_logger_severity",
]  # fmt: skip
