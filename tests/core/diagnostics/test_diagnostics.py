import dataclasses
import itertools
import json
from unittest import mock

import numpy as np
import onnx
import pytest

import glinfer
from glinfer import diagnostics
from glinfer import tensor as T
from glinfer.backend import DeviceInfo, Kernel
from glinfer.diagnostics import _trial
from support.models import make_model, noise

LAYER = "w2 = Add(w, w) product = MatMul(x, w2) shifted = Add(product, b) y = Relu(shifted)"


def layer():
    return make_model(LAYER, {"x": ("float32", ["batch", 16])}, {"w": noise(16, 8), "b": noise(8)})


@glinfer.op("Tanh", overrides=True)
def wrong_tanh(x: T.Tensor) -> T.Tensor:
    return T.tanh(x) * 1.01


def test_inspect_traces_launches_to_nodes(backend):
    report = diagnostics.inspect(layer(), shapes={"x": (4, 16)}, backend=backend)
    places = {placement.node: placement for placement in report.nodes}
    assert {node: placement.where for node, placement in places.items()} == {
        "Add 'w2'": "folded",
        "MatMul 'product'": "device",
        "Add 'shifted'": "device",
        "Relu 'y'": "device",
    }
    assert set(places["Add 'shifted'"].launches) & set(places["Relu 'y'"].launches)
    if backend != "numpy":
        assert all("main" in launch.shaders[0].text for launch in report.launches)
        assert report.peak_bytes >= report.held_bytes >= 16 * 8 * 4


def test_inspect_gives_the_reason_for_a_host_node_and_sees_into_branches():
    body = """
        y_text = StringConcat(s, s)
        y = If(c) <then_branch = a () => (float[2] p) { p = Exp(x) }, else_branch = b () => (float[2] q) { q = Neg(x) }>
    """
    inputs = {"s": ("object", [2]), "c": ("bool", []), "x": ("float32", [2])}
    report = diagnostics.inspect(make_model(body, inputs, opset=20), backend="numpy")
    places = {placement.node: placement for placement in report.nodes}
    assert places["StringConcat 'y_text'"].where == "host"
    assert places["StringConcat 'y_text'"].reason
    assert places["If 'y'"].launches


def test_generated_inputs_share_named_sizes_and_guesses_are_reported(caplog):
    inputs = {"a": ("float32", ["batch", "length"]), "b": ("int64", ["batch", "length"]), "c": ("float16", ["n", 2])}
    model = make_model("y0 = Neg(a) y1 = Neg(b) y2 = Neg(c)", inputs)
    report = diagnostics.bench(model, {"a": noise(2, 7)}, backend="numpy", runs=3)
    assert report.inputs == {"a": (2, 7), "b": (2, 7), "c": (1, 2)}
    assert "'c' as [1, 2]" in caplog.text
    assert 0 < report.fastest <= report.median <= report.p90


@pytest.mark.parametrize(
    ("dims", "shapes", "shape"),
    [
        (["n", 3, "h", "w"], {}, (1, 3, 224, 224)),
        (["n", "h", "w", 1], {}, (1, 224, 224, 1)),
        (["n", 4, "past", 8], {}, (1, 4, 1, 8)),
        (["n", 3], {"": (5, 3)}, (5, 3)),
    ],
)
def test_free_sizes_are_guessed(dims, shapes, shape):
    model = make_model("y = Neg(x)", {"x": ("float32", dims)})
    assert diagnostics.inspect(model, shapes=shapes, backend="numpy").inputs == {"x": shape}


@pytest.mark.parametrize(
    ("keywords", "culprit"),
    [
        ({"shapes": {"z": (1,)}}, "'z'"),
        ({"shapes": {"x": (4, 15)}}, "15"),
        ({"shapes": {"x": (2**40, 2**40)}}, "cannot generate 'x'"),
        ({"shapes": {"x": (4, 16)}, "inputs": {"x": noise(4, 16)}}, "both"),
        ({"runs": 0}, "runs"),
    ],
)
def test_bad_requests_name_the_culprit(keywords, culprit):
    with pytest.raises(glinfer.GlinferError, match=culprit):
        diagnostics.bench(layer(), backend="numpy", **keywords)


def test_profile_counts_the_work_of_a_product(backend):
    model = make_model("y = MatMul(x, w)", {"x": ("float32", [32, 16])}, {"w": noise(16, 8)})
    report = diagnostics.profile(model, backend=backend, runs=2)
    product = max(report.kernels, key=lambda timing: timing.flops)
    assert product.nodes == ("MatMul 'y'",)
    assert product.flops == 2 * 32 * 16 * 8
    assert product.bytes >= 4 * (32 * 16 + 16 * 8 + 32 * 8)
    assert product.flops_per_second == pytest.approx(product.flops / product.seconds)
    spans = [event for event in json.loads(json.dumps(report.trace()))["traceEvents"] if event["ph"] == "X"]
    assert spans[-1]["ts"] + spans[-1]["dur"] == pytest.approx(report.seconds * 1e6)


def test_profile_counts_only_the_rows_that_are_gathered(backend):
    model = make_model("y = Gather(table, ids)", {"ids": ("int32", [3])}, {"table": noise(100, 16)})
    assert 2 * 3 * 16 * 4 <= max(x.bytes for x in diagnostics.profile(model, backend=backend, runs=1).kernels) < 1000


@pytest.mark.parametrize("oracle", ["onnxruntime", "reference"])
def test_check_names_the_first_node_that_differs(oracle):
    model = make_model("a = Exp(x) b = Tanh(a) c = Neg(b) y = Add(c, x) y_right = Neg(a)", {"x": ("float32", [9])})
    assert diagnostics.check(model, backend="numpy", oracle=oracle).passed
    report = diagnostics.check(model, backend="numpy", oracle=oracle, plugins=[wrong_tanh])
    assert [output.passed for output in report.outputs] == [False, True]
    assert (report.passed, report.first_node) == (False, "Tanh 'b'")
    assert report.first_value.error == pytest.approx(0.01, rel=1e-3)


def test_check_finds_a_fault_that_only_fusion_shows():
    def build(step, device):
        return lambda values: np.zeros(step.output.shape, np.float32) if "Exp 'e'" in step.origin else x @ w

    class FaultyEpilogue:
        @glinfer.hookimpl
        def glinfer_kernels(self):
            return [Kernel("faulty", T.MatMul, ("numpy",), build=build, priority=9)]

    x, w = noise(3, 4), noise(4, 5)
    model = make_model("p = MatMul(x, w) e = Exp(p) y = Softmax(e)", {"x": x}, {"w": w})
    report = diagnostics.check(model, {"x": x}, backend="numpy", plugins=[FaultyEpilogue()])
    assert report.first_node == "Exp 'e'"


@pytest.mark.parametrize(("wrong", "error"), [(lambda x: x / 0.0, None), (lambda x: x * 0.0, 1.0)])
def test_check_is_not_fooled_by_infinities_or_zeros(wrong, error):
    operator = glinfer.op("Neg", overrides=True)(lambda x: wrong(x))
    report = diagnostics.check(make_model("y = Neg(x)", {"x": ("float32", [5])}), backend="numpy", plugins=[operator])
    assert dataclasses.asdict(report)["outputs"] == ({"name": "y", "error": error, "passed": False},)


def test_check_reads_external_weights(tmp_path):
    onnx.save(layer(), tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    assert diagnostics.check(tmp_path / "model.onnx", shapes={"x": (2, 16)}, backend="numpy").passed


@pytest.mark.parametrize("measure", [diagnostics.bench, diagnostics.profile])
def test_only_a_discrete_gpu_is_warmed_up(measure):
    counts = {}
    for kind in ("integrated", "discrete"):
        with (
            mock.patch.object(glinfer.InferenceSession, "device", DeviceInfo("numpy", 0, "a card", kind)),
            mock.patch.object(_trial, "time", perf_counter=itertools.count(step=0.1).__next__),
            mock.patch.object(_trial.Trial, "run", autospec=True, side_effect=_trial.Trial.run) as run,
        ):
            measure(layer(), backend="numpy", runs=2)
        counts[kind] = run.call_count
    assert counts["integrated"] == 3 and counts["discrete"] > 10
