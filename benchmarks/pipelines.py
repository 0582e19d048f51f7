"""The operators at the ends of pipelines, and two whole pipelines, against onnxruntime's providers."""

from pathlib import Path

import engines
import numpy as np
import onnx
from measurements import median_ms, relative_error
from networks import Case
from onnx import helper, numpy_helper, parser

#: What a transfer is allowed, in bytes a millisecond.
BUS = 1e7


def _model(body: str, feeds: dict, constants: dict, outputs: str = "y") -> onnx.ModelProto:
    graph = parser.parse_graph(f"g () => ({outputs}) {{ {body} }}")
    for name, x in feeds.items():
        graph.input.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape))
    graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items())
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)


def _noise(*shape: int, scale: float = 1.0) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32) * np.float32(scale)


def _suppression(_: Path):
    random = np.random.default_rng(0)
    boxes = np.float32(np.concatenate([random.uniform(0, 640, (1, 8400, 2)), random.uniform(20, 200, (1, 8400, 2))], 2))
    feeds = {"boxes": boxes, "scores": 1 / (1 + np.exp(5 - _noise(1, 80, 8400, scale=1.5)))}
    limits = {"most": [100], "overlap": np.float32([0.45]), "least": np.float32([0.25])}
    return _model(
        "y = NonMaxSuppression<center_point_box=1>(boxes, scores, most, overlap, least)", feeds, limits
    ), feeds


def _recurrence(operator: str, directions: int, gates: int, steps: int, hidden: int):
    feeds, shape = {"x": _noise(steps, 1, hidden)}, (directions, gates * hidden, hidden)
    weights = {"w": _noise(*shape, scale=hidden**-0.5), "r": _noise(*shape, scale=hidden**-0.5)[:, ::-1]}
    return _model(f"y = {operator}hidden_size={hidden}>(x, w, r)", feeds, weights), feeds


def _top_k(_: Path):
    feeds = {"x": _noise(1, 128256)}
    return _model("y, at = TopK(x, k)", feeds, {"k": [50]}, "y, at"), feeds


def _scatter(_: Path):
    rows = np.random.default_rng(0).integers(0, 10_000, (100_000, 1))
    feeds = {"x": _noise(10_000, 64), "rows": np.repeat(rows, 64, 1), "updates": _noise(100_000, 64)}
    return _model('y = ScatterElements<reduction="add">(x, rows, updates)', feeds, {}), feeds


def _detector(folder: Path):
    """The detector, with suppression and a gather of the chosen boxes in its graph."""
    case = Case("detector", 1, 640)
    model, feeds = onnx.load(case.path(folder)), case.feeds()
    scores = engines.onnxruntime_run(case, folder)()[:, 4:]
    body = """raw, scores = Split<axis=1>(output, parts) boxes = Transpose<perm=[0, 2, 1]>(raw)
        kept = NonMaxSuppression<center_point_box=1>(boxes, scores, most, overlap, least)
        at = Gather<axis=1>(kept, two) y = Gather<axis=1>(boxes, at)"""
    limits = {
        "most": [100],
        "overlap": np.float32([0.45]),
        "least": np.float32([np.sort(scores, None)[-1000:-998].mean()]),
    }
    tail = _model(body, {}, limits | {"parts": [4, 80], "two": np.array(2)}).graph
    model.graph.node.extend(tail.node)
    model.graph.initializer.extend(tail.initializer)
    model.graph.output[0].CopyFrom(tail.output[0])
    return model, feeds


def _piper(folder: Path):
    """A sentence of 120 phonemes, with no noise so that engines can be compared."""
    ids = np.random.default_rng(0).integers(1, 100, (1, 120))
    feeds = {"input": ids, "input_lengths": np.int64([120]), "scales": np.float32([0, 1, 0])}
    return onnx.load(folder / "piper.onnx"), feeds


CASES = {
    "NonMaxSuppression, 8,400 boxes and 80 classes": _suppression,
    "GRU, 1,000 steps of 128": lambda _: _recurrence("GRU<linear_before_reset=1, ", 1, 3, 1000, 128),
    "bidirectional LSTM, 400 steps of 256": lambda _: _recurrence('LSTM<direction="bidirectional", ', 2, 4, 400, 256),
    "TopK, 50 of 128,256": _top_k,
    "ScatterElements with add, 100,000 rows of 64": _scatter,
    "the detector with suppression": _detector,
    "Piper": _piper,
}


_prepared: list[tuple] = []


def prepare(engine: str, name: str, folder: Path) -> dict:
    """Open a case and check it, for `warm_run` to time later in this process."""
    model, feeds = CASES[name](folder)
    data = model.SerializeToString()
    want = engines.onnxruntime_session(data, {}, None).run(None, feeds)
    if engine in ("cpu", "webgpu"):
        session = engines.onnxruntime_session(data, {}, {} if engine == "webgpu" else None)
    else:
        import glinfer

        session = glinfer.InferenceSession(data, engine, host_fallback=False)
    got = session.run(None, feeds)
    if got[0].shape != want[0].shape:
        return {"failed": f"its result has the shape {got[0].shape}, and not {want[0].shape}"}
    transfers = sum(x.nbytes for x in (*feeds.values(), *got)) / BUS
    _prepared.append((session, feeds, {"error": relative_error(got[0], want[0]), "transfers": transfers}))
    return {}


def warm_run(engine: str, name: str, folder: Path, warming: float) -> dict:
    session, feeds, figures = _prepared[-1]
    median_ms(lambda: session.run(None, feeds), warming)
    return figures | {"ms": median_ms(lambda: session.run(None, feeds))}
