"""Nodes that run in NumPy: by their host contract, or else by ONNX's reference implementation."""

from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np
from onnx import ValueInfoProto, helper

from glinfer._frontend.graph import Node
from glinfer._plan.lowering import bind_node, planning_value
from glinfer._registry import Registry
from glinfer.backend import DeviceTensor
from glinfer.dtypes import Array
from glinfer.errors import UnsupportedError
from glinfer.ir import Constant


def on_host(value: Any) -> Any:
    """A run's value, with arrays in the place of device tensors and constants."""
    if isinstance(value, list):
        return [on_host(item) for item in value]
    if isinstance(value, Constant):
        return np.array(value.read(), order="C")
    return value.numpy() if isinstance(value, DeviceTensor) else value


def run_on_host(node: Node, inputs: list[Any], registry: Registry, options: Mapping[str, Any]) -> list[Any]:
    contract = registry.operator(node.domain, node.op_type, node.opset, "host")
    with np.errstate(all="ignore"):
        if contract is not None:
            unread = {n for n, (_, role) in enumerate(contract._parameters) if role == "outline"}
            arrays = [_blank(value) if n in unread else on_host(value) for n, value in enumerate(inputs)]
            results = contract._invoke(arrays, *bind_node(node, _no_device, _no_device, options), planning_value)
        else:
            results = _reference(node, on_host(inputs))
    return [_owned(result) for result in results]


def _blank(value: Any) -> Array:
    """An array with the shape and the type of a value, which is not read back."""
    return np.broadcast_to(np.zeros((), value.dtype), value.shape)


def _no_device(*arguments: Any, **settings: Any) -> NoReturn:
    raise UnsupportedError("a host operator cannot run a subgraph or compute on the device")


def _reference(node: Node, inputs: list[Any]) -> list[Any]:
    from onnx.reference import ReferenceEvaluator  # slow to import, and most models never need it

    feeds = {name: value for name, value in zip(node.inputs, inputs, strict=True) if name}
    try:
        if "reference" not in node.memo:
            given, wanted = ([ValueInfoProto(name=n) for n in names if n] for names in (feeds, node.outputs))
            graph = helper.make_graph([node.proto], node.op_type, given, wanted)
            node.memo["reference"] = ReferenceEvaluator(graph, opsets=dict(node.imports.opsets))
        results = iter(node.memo["reference"].run(None, feeds))
    except (ImportError, RuntimeError) as error:
        raise UnsupportedError(f"it has no implementation for these inputs: {str(error).splitlines()[0]}") from error
    return [next(results) if name else None for name in node.outputs]


def _owned(value: Any) -> Any:
    """A result that shares no memory with an input."""
    if isinstance(value, list):
        return [_owned(item) for item in value]
    if value is None or isinstance(value, dict):
        return value
    array = np.array(value, order="C")
    return array.astype(object) if array.dtype.kind == "U" else array
