"""glinfer behind the interface of `onnx.backend`. The module itself serves as the backend, as does `Backend`.

Keywords go to `InferenceSession`. Where `backend` is not among them, it is GLINFER_BACKEND, or else "auto".
"""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from glinfer._session import InferenceSession
from glinfer.errors import GlinferError, InputError

__all__ = ["Backend", "BackendRep", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

#: ONNX's test runner hands its own tolerances to `prepare`.
_RUNNER_KEYWORDS = ("rtol", "atol")


class BackendRep(base.BackendRep):
    """A prepared model."""

    def __init__(self, session: InferenceSession) -> None:
        self.session = session
        self._inputs = [value.name for value in session.get_inputs()]
        self._outputs = base.namedtupledict("Outputs", [value.name for value in session.get_outputs()])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is a mapping by name, a list in the model's order, or one array. Outputs index by name too."""
        return self._outputs(*self.session.run(None, _by_name(self._inputs, inputs), **kwargs))


class Backend(base.Backend):
    """The one device is "CPU", which says where the arrays are: `backend` chooses what computes."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        """Whether a session opens for the model."""
        try:
            cls.prepare(model, device, **kwargs).session.close()
        except GlinferError:
            return False
        return True

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        if not cls.supports_device(device):
            raise InputError(f'the device must be "CPU", not {device!r}: choose a GPU with the keyword backend')
        options = {name: value for name, value in kwargs.items() if name not in _RUNNER_KEYWORDS}
        options.setdefault("backend", os.environ.get("GLINFER_BACKEND") or "auto")
        return BackendRep(InferenceSession(model, **options))

    @classmethod
    def run_model(cls, model: onnx.ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any) -> tuple[Any, ...]:
        prepared = cls.prepare(model, device, **kwargs)
        with prepared.session:
            return prepared.run(inputs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Run one node, at `opset_version` or the newest. Its outputs' types follow from it, not `outputs_info`."""
        feeds = _by_name([name for name in node.input if name], inputs)
        given, wanted = ([onnx.ValueInfoProto(name=name) for name in names if name] for names in (feeds, node.output))
        newest = {domain: last for domain, (_, last) in onnx.defs.C.schema_version_map().items()}
        opsets = {"": newest[""], node.domain: kwargs.pop("opset_version", newest.get(node.domain, 1))}
        graph = helper.make_graph([node], node.op_type, given, wanted)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid(*opset) for opset in opsets.items()])
        return cls.run_model(model, feeds, device, **kwargs)


def _by_name(names: Sequence[str], inputs: Any) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    values = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(values) != len(names):
        raise InputError(f"expected {len(names)} inputs ({', '.join(names)}), not {len(values)}")
    return dict(zip(names, values, strict=True))


supports_device = Backend.supports_device
is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
