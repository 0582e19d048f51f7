"""For plugins' tests: checks an operator on every backend against a NumPy function."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, ValueInfoProto, defs, helper, numpy_helper

from glinfer import dtypes
from glinfer._registry import Registry
from glinfer._session import InferenceSession
from glinfer.contracts import Operator
from glinfer.dtypes import Array
from glinfer.errors import BackendError, GlinferError

__all__ = ["check_operator"]


def check_operator(
    operator: Operator,
    reference: Callable[..., Any],
    *inputs: Any,
    attributes: Mapping[str, Any] | None = None,
    backends: Iterable[str] | None = None,
    plugins: Sequence[object] = (),
    rtol: float = 1e-4,
    atol: float = 1e-6,
    **options: Any,
) -> list[str]:
    """Raise AssertionError unless the operator gives `reference(*inputs, **attributes)` on every backend.

    Shapes and types must be equal, and so must integers. Several outputs are a tuple, and an absent input is None.
    A backend that does not open here is left out, unless `backends` names it. The operator need not be installed;
    `plugins` adds the module that has its kernels or passes. `options` are the session's, where `host_fallback` is
    False for a lowering. Returns the backends that were checked.
    """
    __tracebackhide__ = True
    attributes = attributes or {}
    arrays = [None if value is None else np.asarray(value) for value in inputs]
    wanted = reference(*(None if array is None else array.copy() for array in arrays), **attributes)
    expected = [np.asarray(value) for value in (wanted if isinstance(wanted, tuple) else (wanted,))]
    names = ["" if array is None else f"x{position}" for position, array in enumerate(arrays)]
    feeds = {name: array for name, array in zip(names, arrays, strict=True) if array is not None}
    model = _model(operator, names, feeds, attributes, len(expected))

    blocked = options.get("block_plugins", ())
    registry = Registry(plugins, blocked)
    if operator not in registry.operators.get((operator.domain, operator.name), ()):
        plugins = [*plugins, operator]
        registry = Registry(plugins, blocked)
    added = {plugin.name for plugin in registry.plugins if plugin.origin == "added"}
    failures = [f"the plugin {name} is broken: {why}" for name, why in registry.failures.items() if name in added]
    options = {"host_fallback": operator.kind == "host", "plugins": plugins, **options}
    checked = []
    for backend in registry.backends if backends is None else backends:
        try:
            session = InferenceSession(model, backend, **options)
        except BackendError:
            if backends is not None:
                raise
            continue
        checked.append(backend)
        try:
            with session:
                for got, want in zip(session.run(None, feeds), expected, strict=True):
                    _compare(got, want, rtol, atol)
        except (AssertionError, GlinferError) as error:
            failures.append(f"on {backend}: {str(error).strip()}")
    if failures or not checked:
        raise AssertionError(f"{operator.name} fails\n" + "\n".join(failures or ["no backend was checked"]))
    return checked


def _model(
    operator: Operator, names: list[str], feeds: Mapping[str, Array], attributes: Mapping[str, Any], count: int
) -> ModelProto:
    outputs = [f"y{position}" for position in range(count)]
    node = helper.make_node(operator.name, names, outputs, domain=operator.domain)
    for name, value in attributes.items():
        is_tensor = isinstance(value, np.ndarray)
        node.attribute.append(helper.make_attribute(name, numpy_helper.from_array(value) if is_tensor else value))
    inputs = [helper.make_tensor_value_info(name, dtypes.to_onnx(x.dtype), x.shape) for name, x in feeds.items()]
    graph = helper.make_graph([node], operator.name, inputs, [ValueInfoProto(name=name) for name in outputs])
    opsets = {"": defs.onnx_opset_version(), operator.domain: operator.since}
    return helper.make_model(graph, opset_imports=[helper.make_opsetid(*opset) for opset in opsets.items()])


def _compare(got: Array, want: Array, rtol: float, atol: float) -> None:
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        raise AssertionError(f"it gives {got.dtype} {list(got.shape)}, not {want.dtype} {list(want.shape)}")
    if dtypes.is_float(want.dtype):
        np.testing.assert_allclose(got.astype(np.float64), want.astype(np.float64), rtol, atol)
    else:
        np.testing.assert_array_equal(got, want)
