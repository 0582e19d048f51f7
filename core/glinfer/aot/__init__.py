"""Compiles a whole model ahead of time, for a runtime that has no planner. Its submodules are private."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from glinfer._frontend.files import ModelSource
from glinfer._session import InferenceSession
from glinfer.aot._compilation import Compilation, NeedsExamplesError
from glinfer.backend import Backend, ProgramDevice
from glinfer.dtypes import Array
from glinfer.hooks import hookimpl
from glinfer.program import CompiledModel, TensorType

__all__ = ["compile_model"]

_BACKEND = "ahead of time"


def compile_model(
    model: ModelSource,
    device: ProgramDevice,
    inputs: Mapping[str, TensorType | Array],
    sizes: Mapping[str, tuple[int, int]] | None = None,
    **options: Any,
) -> CompiledModel:
    """Plan every node of a model for a device, which is only asked to compile.

    Each input is given as its type, or as an example. `sizes` has the range of each axis that a type names. Where a
    size is read from data, the model is run in NumPy on the examples, or on made-up inputs. `options` are those of a
    session. A node that needs the host is an UnsupportedError.
    """
    backend = Backend(_BACKEND, lambda: [device.info], lambda _: device, priority=None)
    plugins = [*options.pop("plugins", ()), SimpleNamespace(glinfer_backends=hookimpl(lambda: [backend]))]
    with InferenceSession(model, _BACKEND, host_fallback=False, plugins=plugins, **options) as session:
        try:
            return Compilation(session, inputs, sizes or {}, makes_up_examples=False).compile()
        except NeedsExamplesError:
            return Compilation(session, inputs, sizes or {}, makes_up_examples=True).compile()
