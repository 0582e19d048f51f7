"""Compares a model's results with an oracle's, and finds where they part."""

import contextlib
import importlib.util
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from glinfer import dtypes
from glinfer._frontend.files import ModelSource
from glinfer._frontend.graph import Node
from glinfer._frontend.standalone import read_standalone
from glinfer._session import InferenceSession
from glinfer.backend import DeviceInfo
from glinfer.diagnostics._trial import Inputs, Shapes, open_trial, with_shaders
from glinfer.errors import InputError, UnsupportedError

_DEFAULT_TOLERANCE, _HALF_TOLERANCE = 1e-4, 1e-2


@dataclass(frozen=True)
class Difference:
    """How far a value is from the oracle's: the relative L2 error of floats, or the share of other elements that
    differ. It is None where the shapes, the types, or the places of NaN and infinity differ."""

    name: str
    error: float | None
    passed: bool


@dataclass(frozen=True)
class Comparison:
    """If an output differs, `first_node` is the first node that does, and `first_value` is its output."""

    device: DeviceInfo
    inputs: dict[str, tuple[int, ...]]
    oracle: str
    tolerance: float
    passed: bool
    outputs: tuple[Difference, ...]
    first_node: str | None
    first_value: Difference | None


def check(
    model: ModelSource,
    inputs: Inputs = None,
    *,
    shapes: Shapes = None,
    oracle: str | None = None,
    tolerance: float | None = None,
    **options: Any,
) -> Comparison:
    """Compare with `oracle`: "onnxruntime" (the default where it is installed), ONNX's "reference", or "numpy".

    The default tolerance is 1e-4, or 1e-2 where the weights or the session's precision are half floats.
    """
    oracle = oracle or ("onnxruntime" if _has_onnxruntime() else "reference")
    if oracle not in _ORACLES:
        raise InputError(f"there is no oracle {oracle!r}: choose one of {', '.join(_ORACLES)}")
    options = with_shaders(options)
    with open_trial(model, inputs, shapes, options) as trial:
        session, feeds, results = trial.session, trial.feeds, trial.run()
        proto, nodes = read_standalone(model), session._graph.nodes
        limit = _default_tolerance(proto, options) if tolerance is None else tolerance

        def expected() -> dict[str, Any]:
            with _blaming(oracle):
                values = _ORACLES[oracle](proto, feeds, options)
            return dict(zip((output.name for output in proto.graph.output), values, strict=True))

        wanted = expected()
        outputs = tuple(_compare(name, got, wanted[name], limit) for name, got in zip(wanted, results, strict=True))
        passed = all(output.passed for output in outputs)
        node, value = None, None
        if not passed:
            inner = [name for node in nodes for name in node.outputs if name and name not in wanted]
            proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner)
            wanted = expected()
            with InferenceSession(proto, **options) as exposed:

                def differing(names: Sequence[str]) -> Difference | None:
                    pairs = zip(names, exposed.run(names, feeds), strict=True)
                    compared = (_compare(name, got, wanted[name], limit) for name, got in pairs)
                    return next((difference for difference in compared if not difference.passed), None)

                node, value = _first_difference(nodes, next(x for x in outputs if not x.passed), differing)
        return Comparison(session.device, trial.shapes, oracle, limit, passed, outputs, node, value)


def _first_difference(
    nodes: Sequence[Node], output: Difference, differing: Callable[[Sequence[str]], Difference | None]
) -> tuple[str | None, Difference]:
    producers = {name: node for node in nodes for name in node.outputs if name}
    if output.name not in producers:
        return None, output
    found = differing(list(producers))
    if found is None:
        # Reading every value undid the fusion that is at fault, so walk back from the output, one value at a time.
        earlier: Difference | None = output
        while earlier is not None:
            found = earlier
            reads = [name for name in producers[found.name].reads if name in producers]
            earlier = next(filter(None, (differing([name]) for name in reads)), None)
    assert found is not None
    return producers[found.name].label, found


def _compare(name: str, got: Any, wanted: Any, tolerance: float) -> Difference:
    error, inexact = _distance(got, wanted)
    return Difference(name, error if math.isfinite(error) else None, error <= (tolerance if inexact else 0))


def _distance(got: Any, wanted: Any) -> tuple[float, bool]:
    """The error, and whether it is of floats."""
    if isinstance(got, dict) and isinstance(wanted, dict) and got.keys() == wanted.keys():
        return _distance(np.array([got[key] for key in wanted], float), np.array(list(wanted.values()), float))
    if isinstance(got, list) and isinstance(wanted, list):
        if len(got) != len(wanted):
            return math.inf, False
        return max(map(_distance, got, wanted), default=(0.0, False))
    got, wanted = (x.astype(object) if x.dtype.kind == "U" else x for x in map(np.asarray, (got, wanted)))
    if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
        return math.inf, False
    if not dtypes.is_float(wanted.dtype):
        return np.count_nonzero(got != wanted) / max(wanted.size, 1), False
    got, wanted = got.astype(np.float64), wanted.astype(np.float64)
    finite = np.isfinite(got) & np.isfinite(wanted)
    if not np.array_equal(got[~finite], wanted[~finite], equal_nan=True):
        return math.inf, True
    return float(np.linalg.norm(got[finite] - wanted[finite]) / (np.linalg.norm(wanted[finite]) or 1)), True


def _default_tolerance(model: onnx.ModelProto, options: Mapping[str, Any]) -> float:
    types = {x.data_type for x in model.graph.initializer} | {x.type.tensor_type.elem_type for x in model.graph.input}
    half = options.get("precision") == "float16" or types & {onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16}
    return _HALF_TOLERANCE if half else _DEFAULT_TOLERANCE


@contextlib.contextmanager
def _blaming(oracle: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        others = " or ".join(name for name in _ORACLES if name != oracle)
        raise UnsupportedError(f"the oracle {oracle} cannot run the model, so try {others}: {error}") from error


def _has_onnxruntime() -> bool:
    """Whether the real one is there: after `glinfer.ort.install()` the name gives glinfer itself."""
    if loaded := sys.modules.get("onnxruntime"):
        return loaded.__name__ == "onnxruntime"
    return importlib.util.find_spec("onnxruntime") is not None


def _onnxruntime(model: onnx.ModelProto, feeds: dict[str, Any], options: Mapping[str, Any]) -> Any:
    if not _has_onnxruntime():
        raise ImportError("it is not installed, or glinfer.ort stands in for it")
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = 4
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), settings, ["CPUExecutionProvider"]).run(None, feeds)


def _reference(model: onnx.ModelProto, feeds: dict[str, Any], options: Mapping[str, Any]) -> Any:
    from onnx.reference import ReferenceEvaluator

    with np.errstate(all="ignore"):
        return ReferenceEvaluator(model).run(None, feeds)


def _numpy(model: onnx.ModelProto, feeds: dict[str, Any], options: Mapping[str, Any]) -> Any:
    plugins = {key: options[key] for key in ("plugins", "block_plugins") if key in options}
    with InferenceSession(model, backend="numpy", **plugins) as session:
        return session.run(None, feeds)


_ORACLES = {"onnxruntime": _onnxruntime, "reference": _reference, "numpy": _numpy}
