"""Compiles a whole model ahead of time, for a runtime that has no planner. Its submodules are private."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from glinfer._frontend.files import ModelSource
from glinfer._session import InferenceSession
from glinfer.aot._tracer import trace
from glinfer.aot._values import Recording
from glinfer.backend import Backend, ProgramDevice
from glinfer.dtypes import Array
from glinfer.hooks import hookimpl
from glinfer.program import CompiledModel, TensorType

__all__ = ["compile_model"]

_BACKEND = "ahead of time"


def compile_model(
    model: ModelSource, device: ProgramDevice, inputs: Mapping[str, TensorType | Array], **options: Any
) -> CompiledModel:
    """Plan every node of a model for a device, which is only asked to compile.

    Each input is given as its type, or as an example. A model in which a size depends on data needs examples, and is
    run on them in NumPy. `options` are those of a session. A node that needs the host is an UnsupportedError.
    """
    backend = Backend(_BACKEND, lambda: [device.info], lambda _: device, priority=None)
    plugins = [*options.pop("plugins", ()), SimpleNamespace(glinfer_backends=hookimpl(lambda: [backend]))]
    with InferenceSession(model, _BACKEND, host_fallback=False, plugins=plugins, **options) as session:
        recording = Recording(device.info)
        feeds, overridden = session._feeds.check({name: recording.input(given) for name, given in inputs.items()})
        graph = session._graph.select(session._graph.outputs, overridden)
        return trace(graph, session._context, recording, feeds)
