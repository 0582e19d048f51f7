"""Exported models on WebGPU, in Chromium, whose compiler is stricter than wgpu's."""

import numpy as np
import pytest

from support.browser_models import SAMPLES
from support.exact_math import EVERYWHERE, WIDE, table
from support.hard_cases import CASES
from support.models import assert_close, make_model, noise, onnxruntime_run
from support.visits import Visit, decoded, require_browser, targets_among

LOOKUP = {"x": noise(3, 2), "i": np.int64([2, -3])}
#: With bindings of 4 KiB, its weights, its input and its outputs each lie in several buffers.
PIECES = (
    make_model("y = MatMul(x, w) y1 = Identity(y)", {"x": noise(50, 40)}, {"w": noise(40, 60)}),
    {"x": noise(50, 40)},
)
LAYER = make_model("y = MatMul(x, w)", {"x": noise(70, 64)}, {"w": noise(64, 96)}), {"x": noise(70, 64)}
#: An export cannot make up a valid shape to feed to Reshape.
FIXED = [name for name in CASES if name != "cache_shape_from_input"]


@pytest.fixture(scope="module", params=targets_among("webgpu"))
def visit(request, tmp_path_factory):
    from glinfer_wgpu_gl._export.target import WebGpu

    run_module, visit = require_browser("chromium"), Visit(tmp_path_factory.mktemp("site"), request.param)
    for name, (model, feeds) in SAMPLES.items():
        visit.export(name, model, feeds)
    for name in [*EVERYWHERE, *WIDE]:
        visit.export(name, table(name).model(), table(name).feeds)
    for name in FIXED:
        model, (feeds, *_), *_ = CASES[name]
        shapes = [f"--shape={key}={','.join(map(str, x.shape))}" for key, x in feeds.items()]
        visit.export(name, model, feeds, options=shapes)
    indices = [LOOKUP | {"i": np.int64(i)} for i in ([0, 3], [2**32, 0], [2, -3])]
    visit.export("lookup", make_model("j = Neg(i) k = Neg(j) y = Gather(x, k)", LOOKUP), *indices)
    for kind in ("lostDevice", "failedCommand", "worker", "page"):
        visit.job(kind, kind, "lookup", LOOKUP)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(WebGpu, "file_bytes", 2992)
        visit.export("pieces", PIECES[0], limits=["binding_bytes=4096"])
    visit.job("pieces", "weights", "pieces", PIECES[1])
    visit.export("auto", LAYER[0], options=["--target", "auto"])
    visit.job("auto", "weights", "auto", LAYER[1])
    visit.job("chosen", "weights", "auto", LAYER[1], options={"target": "webgl2"})
    visit.job("fallen_back", "withoutAdapter", "auto", LAYER[1])
    visit.job("no_adapter", "withoutAdapter", "lookup", LOOKUP)
    visit.job("limits", "defaultLimits", "auto", LAYER[1])
    return visit.opened_in(run_module)


@pytest.mark.parametrize("name", SAMPLES)
def test_operators_match_onnxruntime(visit, name):
    assert_close(visit.outputs(name), onnxruntime_run(*SAMPLES[name]))


@pytest.mark.parametrize("name", [*EVERYWHERE, *WIDE])
def test_math_is_numpys(visit, name):
    table(name).check(visit.outputs(name))


@pytest.mark.parametrize("name", FIXED)
def test_hard_case(visit, name):
    case = CASES[name]
    for feeds, result in zip(case.runs, visit[name], strict=False):
        (got,) = decoded(result)
        case.check(feeds, got.astype(np.float16) if name.startswith("half") else got)


def test_an_index_that_the_device_computes_is_checked(visit):
    above, huge, _ = visit["lookup"]
    assert "Gather" in above and "index 3 is out of range" in above
    assert "4294967296" in huge
    assert_close(visit.outputs("lookup", 2), [LOOKUP["x"][[2, 0]]])


def test_a_lost_device_rejects_until_the_model_is_loaded_again(visit):
    again, messages = visit["lostDevice"]
    assert ["device was lost" in message for message in messages] == [True] * 3
    assert_close(decoded(again), [LOOKUP["x"][[2, 0]]])


def test_a_command_that_fails_never_passes_for_a_result(visit):
    assert [message.startswith("WebGPU failed") for message in visit["failedCommand"]] == [True, True]


def test_it_runs_in_a_worker_and_in_its_page(visit):
    assert visit["worker"] == LOOKUP["x"][[2, 0]].ravel().tolist()
    assert "load on webgpu" in visit["page"]["text"] and "median of 10 runs" in visit["page"]["text"]


def test_weights_over_one_buffer_load_in_pieces(visit):
    result, facts = visit["pieces"]
    assert_close(decoded(result), onnxruntime_run(*PIECES))
    assert facts["files"] == ["weights.bin", "weights.1.bin", "weights.2.bin", "weights.3.bin"]
    loaded, totals = zip(*facts["progress"], strict=True)
    assert list(loaded) == sorted(set(loaded)) and len(loaded) >= 4 and set(totals) == {loaded[-1]}
    assert all("damaged" in message and "weights.3.bin" in message for message in facts["damaged"])


@pytest.mark.parametrize(
    ("name", "target", "file"),
    [
        ("auto", "webgpu", "weights.webgpu.bin"),
        ("chosen", "webgl2", "weights.bin"),
        ("fallen_back", "webgl2", "weights.bin"),
    ],
)
def test_auto_fetches_only_the_weights_of_the_target_that_it_takes(visit, name, target, file):
    result, facts = visit[name]
    assert_close(decoded(result), onnxruntime_run(*LAYER))
    assert (facts["target"], facts["files"]) == (target, [file])


def test_a_browser_without_webgpu_is_told_so(visit):
    assert visit["no_adapter"] == "this browser gives no WebGPU adapter"


def test_larger_limits_are_used_only_where_the_adapter_has_them(visit):
    for (result, asked), shared_bytes in zip(visit["limits"], (32768, 16384), strict=True):
        assert_close(decoded(result), onnxruntime_run(*LAYER))
        assert asked["maxComputeWorkgroupStorageSize"] == shared_bytes
