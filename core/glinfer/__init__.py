"""Run ONNX models on whatever GPU is there."""

import importlib
import logging
from typing import TYPE_CHECKING, Any

from glinfer.errors import GlinferError

if TYPE_CHECKING:
    from glinfer import layout, tensor
    from glinfer._session import InferenceSession
    from glinfer.backend import DeviceTensor
    from glinfer.contracts import op
    from glinfer.hooks import hookimpl

__version__ = "0.1.0"
__all__ = ["DeviceTensor", "GlinferError", "InferenceSession", "hookimpl", "layout", "op", "tensor"]

_HOMES = {"InferenceSession": "_session", "DeviceTensor": "backend", "op": "contracts", "hookimpl": "hooks"}
_MODULES = ("diagnostics", "layout", "onnx_backend", "ort", "tensor", "testing")

logging.getLogger("glinfer").addHandler(logging.NullHandler())


def __getattr__(name: str) -> Any:
    # Importing on first use keeps the command line quick to start.
    if name in _MODULES:
        return importlib.import_module(f"glinfer.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"glinfer.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'glinfer' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, *_MODULES, "__version__", "errors"})
