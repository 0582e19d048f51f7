"""Nodes that run in NumPy: by their host contract, or else by their lowering, evaluated on the run's values."""

import functools
import uuid
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import numpy as np

from glinfer._executor import reference
from glinfer._executor.opaque import move_opaque, moves_opaque
from glinfer._frontend.graph import Node
from glinfer._frontend.schemas import output_types
from glinfer._plan.lowering import bind_node, planning_value, signature_of
from glinfer._registry import Registry
from glinfer.backend import DeviceTensor
from glinfer.contracts import Operator
from glinfer.dtypes import DType
from glinfer.errors import UnsupportedError
from glinfer.ir import Constant
from glinfer.ir.graph import constant
from glinfer.ir.known import known_array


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
            results = contract._invoke(
                on_host(inputs), *bind_node(node, _no_device, _no_device, options), planning_value
            )
        else:
            lowering = registry.operator(node.domain, node.op_type, node.opset, "lowering")
            results = _without_host_contract(node, on_host(inputs), lowering, options)
    return [_owned(result) for result in results]


def _no_device(*arguments: Any, **settings: Any) -> NoReturn:
    raise UnsupportedError("a host operator cannot run a subgraph or compute on the device")


def _without_host_contract(node: Node, inputs: list[Any], lowering: Operator | None, options: Mapping[str, Any]) -> Any:
    """Evaluate the node's lowering. If that refuses, and the reference may not step in, its reason is the error."""
    try:
        if lowering is None:
            raise UnsupportedError(f"it is not implemented at opset {node.opset} of {node.domain or 'ai.onnx'}")
        evaluate = functools.partial(_evaluate, node, lowering, options)
        return move_opaque(inputs, evaluate) if moves_opaque(node, inputs) else evaluate(inputs)
    except UnsupportedError:
        if not reference.is_allowed(node, inputs):
            raise
    return reference.run_reference(node, inputs)


def _evaluate(node: Node, lowering: Operator, options: Mapping[str, Any], inputs: list[Any]) -> list[Any]:
    types = output_types(node, signature_of(inputs))
    bound = bind_node(node, _no_device, _apply, options)
    results = lowering._invoke(_as_tensors(inputs), *bound, planning_value)
    if any(node.outputs[len(results) :]):
        raise UnsupportedError(f"it has {len(node.outputs)} outputs, and only the first {len(results)} are implemented")
    return [_as_arrays(result, types.get(name)) for name, result in zip(node.outputs, results, strict=False)]


def _apply(function: Callable[..., Any], *values: Any, **settings: Any) -> Any:
    return function(*map(_as_tensors, values), **settings)


def _as_tensors(value: Any) -> Any:
    if isinstance(value, list):
        return [_as_tensors(item) for item in value]
    if isinstance(value, dict):
        raise UnsupportedError("it takes tensors, not a map")
    if not isinstance(value, np.ndarray):
        return value
    return constant(Constant(uuid.uuid4().hex, value.shape, value.dtype, lambda: value))  # not worth hashing


def _as_arrays(value: Any, dtype: DType | None) -> Any:
    if isinstance(value, list):
        return [_as_arrays(item, None) for item in value]
    return None if value is None else known_array(value).astype(dtype or value.dtype, copy=False)


def _owned(value: Any) -> Any:
    """A result that shares no memory with an input."""
    if isinstance(value, list):
        return [_owned(item) for item in value]
    if value is None or isinstance(value, dict):
        return value
    array = np.array(value, order="C")
    return array.astype(object) if array.dtype.kind == "U" else array
