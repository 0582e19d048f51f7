"""Exported models under real WebGL 1 and WebGL 2, in Chromium and Firefox, which refuse shaders that Mesa takes."""

import functools
import shutil

import numpy as np
import onnx
import pytest

from support.browser_models import SAMPLES
from support.environment import ROOT
from support.exact_math import EVERYWHERE, WIDE, table
from support.models import assert_close, make_model, noise, onnxruntime_run
from support.visits import BROWSERS, Visit, require_browser, targets_among

SMALL_DEVICES = {
    "small_textures": ["max_texture_size=32", "samplers=8"],
    "more_textures_than_samplers": ["max_texture_size=16", "samplers=8"],
    "no_float_targets": ["float_targets=0"],
}
#: For each number of float targets that a device accepts, how many the export should draw to.
ACCEPTED_TARGETS = {8: 8, 4: 4, 2: 1}
AWKWARD_NAMES = ["</script><img src=x>", "a\"b'`${c}\\ */ é\u2028", "__proto__"]
LOOKUP_FEEDS = {"x": noise(3, 2), "i": np.int64([2, -3])}
LOOKED_UP = LOOKUP_FEEDS["x"][[2, 0]].ravel().tolist()


def awkwardly_named():
    model = make_model("y = Sub(a, b)", {"a": noise(2), "b": noise(2)})
    graph, (a, b, y) = model.graph, AWKWARD_NAMES
    graph.input[0].name, graph.input[1].name, graph.output[0].name = a, b, y
    graph.node[0].CopyFrom(onnx.helper.make_node("Sub", [a, b], [y], name=f"{a}\n{b}"))
    return model


@pytest.fixture(scope="module", params=BROWSERS)
def browser(request):
    return require_browser(request.param)


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """Gives the exports for a target, which the browsers share."""
    return functools.cache(lambda target: prepare(Visit(tmp_path_factory.mktemp("site"), target)))


@pytest.fixture(scope="module", params=targets_among("webgl1", "webgl2"))
def visit(request, browser, exports):
    return exports(request.param).opened_in(browser)


def prepare(visit):
    for name, (model, feeds) in SAMPLES.items():
        visit.export(name, model, feeds)
    for name in [*EVERYWHERE, *(WIDE if visit.target == "webgl2" else ())]:
        visit.export(name, table(name).model(), table(name).feeds)
    network, image = SAMPLES["network"]
    visit.job("twice", "run", "network", image, {"x": -image["x"]})
    visit.job("fewest_targets", "run", "network", image, renderTargets=1 if visit.target == "webgl1" else 4)
    for name, limits in SMALL_DEVICES.items():
        visit.export(name, network, image, limits=limits)
    for count in (*ACCEPTED_TARGETS, 0):
        visit.job(f"accepts_{count}", "refuse", "network", image, floatTargets=count)
    visit.job("packed_accepts_0", "refuse", "no_float_targets", image, floatTargets=0)

    indices = [LOOKUP_FEEDS | {"i": np.int64(i)} for i in ([0, 3], [-4, 0], [2**32, 0], [2, -3])]
    visit.export("lookup", make_model("y = Gather(x, i)", LOOKUP_FEEDS), *indices)
    visit.export("computed_lookup", make_model("j = Neg(i) k = Neg(j) y = Gather(x, k)", LOOKUP_FEEDS), *indices)
    for kind in ("feeds", "life", "worker"):
        visit.job(kind, kind, "lookup", LOOKUP_FEEDS)
    numbers = [{"x": np.int32([n])} for n in (2**24 + 1, 4097, 4095)]
    visit.export("square", make_model("y = Mul(x, x)", numbers[0]), *numbers)
    visit.export("names", awkwardly_named(), dict(zip(AWKWARD_NAMES, np.float32([[5, 7], [1, 2]]), strict=False)))
    visit.job("page", "page", "names")
    shutil.copy(ROOT / "tests/released/index.html", visit.folder / "names/released.html")
    visit.job("released_page", "page", "names", page="released.html")
    return visit


@pytest.mark.parametrize("name", SAMPLES)
def test_operators_match_onnxruntime(visit, name):
    assert_close(visit.outputs(name), onnxruntime_run(*SAMPLES[name]))


@pytest.mark.parametrize("name", EVERYWHERE)
def test_math_is_numpys(visit, name):
    table(name).check(visit.outputs(name))


def test_wide_integers_are_exact_or_reject(visit):
    if visit.target == "webgl1":
        too_large, overflowing, _ = visit["square"]
        assert "16777217" in too_large
        assert "Mul" in overflowing and "2^24" in overflowing
    else:
        for name in WIDE:
            table(name).check(visit.outputs(name))
    assert_close(visit.outputs("square", 2), [np.int32([4095**2])])


@pytest.mark.parametrize("name", ["fewest_targets", *SMALL_DEVICES])
def test_lesser_devices(visit, name):
    assert_close(visit.outputs(name), onnxruntime_run(*SAMPLES["network"]))


@pytest.mark.parametrize(("accepted", "drawn"), ACCEPTED_TARGETS.items())
def test_the_fastest_variant_that_the_device_accepts_is_chosen(visit, accepted, drawn):
    assert_close(visit.outputs(f"accepts_{accepted}"), onnxruntime_run(*SAMPLES["network"]))
    assert visit[f"accepts_{accepted}"][1] == drawn


def test_a_device_that_accepts_no_float_target_is_told_the_export_that_works(visit):
    assert visit["accepts_0"][0].endswith("export again with --limit float_targets=0")
    assert_close(visit.outputs("packed_accepts_0"), onnxruntime_run(*SAMPLES["network"]))


def test_runs_do_not_disturb_each_other(visit):
    model, feeds = SAMPLES["network"]
    assert_close(visit.outputs("twice", 0), onnxruntime_run(model, feeds))
    assert_close(visit.outputs("twice", 1), onnxruntime_run(model, {"x": -feeds["x"]}))


@pytest.mark.parametrize("name", ["lookup", "computed_lookup"])
def test_an_index_out_of_range_rejects(visit, name):
    above, below, huge, _ = visit[name]
    assert "Gather" in above and "index 3 is out of range" in above
    assert "index -4 is out of range" in below
    assert "4294967296" in huge
    assert visit.outputs(name, 3)[0].ravel().tolist() == LOOKED_UP


def test_feeds_are_converted_or_explained(visit):
    outcome = visit["feeds"]
    assert outcome["typed"] == outcome["plain"] == outcome["otherTypes"] == LOOKED_UP
    assert '"i" is missing' in outcome["missing"]
    assert 'no input "z"' in outcome["unknown"]
    assert "6 elements in the shape [3,2], not 5" in outcome["short"]
    assert "not 6 in [2,3]" in outcome["transposed"]
    assert "must be a Float32Array" in outcome["pixels"]
    assert "element 1" in outcome["fraction"]


def test_a_lost_context_rejects_until_the_model_is_loaded_again(visit):
    outcome = visit["life"]
    assert "context was lost" in outcome["lost"]
    assert "context was lost" in outcome["restored"]
    assert "disposed" in outcome["disposed"]
    assert outcome["reloaded"] == LOOKED_UP


def test_wrong_weights_reject(visit):
    assert "another export's" in visit["life"]["stale"]
    assert "status 404" in visit["life"]["absent"]


def test_it_runs_in_a_worker(visit):
    assert visit["worker"] == LOOKED_UP


def test_names_stay_text_and_the_page_times_the_model(visit):
    assert visit["names"][0][0][0] == "__proto__"
    assert_close(visit.outputs("names"), [np.float32([4, 5])])
    assert all(name in visit["page"]["text"] for name in [*AWKWARD_NAMES, "median of 10 runs"])
    assert visit["page"]["elements"] == 0


def test_the_page_of_version_1_runs_unchanged(visit):
    assert "median of 10 runs" in visit["released_page"]["text"]
