"""Exports whose sizes are free, or depend on data, in a browser."""

import numpy as np
import pytest

from support.decoders import make_decoder
from support.models import assert_close, make_model, noise, onnxruntime_run
from support.visits import Visit, decoded, quick_to_compile, require_browser, targets_among

f32, i64 = np.float32, np.int64
RANDOM = np.random.default_rng(0)
ENCODER = make_model(
    """e = Gather(table, ids) s = Shape<start=1>(ids) p = Slice(places, zero, s) h = Add(e, p)
    n = LayerNormalization(h, gain) q = MatMul(n, w) k = Transpose<perm=[0, 2, 1]>(n) a = MatMul(q, k)
    m = Unsqueeze(mask, one) b = Add(a, m) c = Softmax(b) y = MatMul(c, n) y1 = Identity(s)""",
    {"ids": ("int64", ["batch", "length"]), "mask": ("float32", ["batch", "length"])},
    {"table": noise(50, 24), "places": noise(70, 24), "gain": noise(24), "w": noise(24, 24) / 4}
    | {"zero": [0], "one": [1]},
)
FILTER = make_model(
    "a = Conv<pads=[1,1,1,1], strides=[2,2]>(x, u) b = Relu(a) y = Conv<pads=[1,1,1,1]>(b, v)",
    {"x": ("float32", [1, 3, "height", "width"])},
    {"u": noise(8, 3, 3, 3), "v": noise(3, 8, 3, 3)},
)
DETECTOR = make_model(
    """kept = NonMaxSuppression(boxes, scores, most, overlap, least) at = Gather<axis=1>(kept, two)
    found = Gather<axis=1>(boxes, at) y = MatMul(found, w) y1 = Identity(kept)""",
    {"boxes": noise(1, 60, 4), "scores": noise(1, 3, 60)},
    {"most": [20], "overlap": f32([0.5]), "least": f32([0.5]), "two": i64(2), "w": noise(4, 5)},
)
#: Its first count never comes back, and the second does, with two outputs of other shapes.
MASKED = make_model(
    """good = Greater(x, zero) n = NonZero(good) at = Transpose(n) s = GatherND(x, at) e = Exp(s)
    y = ScatterND(x, at, e) y1 = ReduceSum(s) large = Greater(s, one) y2 = Compress(e, large) y3 = NonZero(large)""",
    {"x": noise(6, 7)},
    {"zero": f32(0), "one": f32(1)},
)
READ_BACK = make_model(
    "p = Greater(x, zero) c = Cast<to=7>(p) n = ReduceSum(c) first = Slice(x, start, n) y = Softmax(first)",
    {"x": noise(9)},
    {"zero": f32(0), "start": [0]},
)


def sentences(batch, length):
    return {"ids": RANDOM.integers(0, 50, (batch, length)), "mask": noise(batch, length)}


def frame(objects):
    scores = np.zeros(180, f32)
    scores[RANDOM.permutation(180)[:objects]] = RANDOM.uniform(0.6, 1, objects)
    return {"boxes": noise(1, 60, 4), "scores": scores.reshape(1, 3, 60)}


#: Each is a model, the options of its export, and the feeds of its runs.
FREE = {
    "encoder": (
        ENCODER,
        ["--size=batch=1:3", "--size=length=1:70"],
        [sentences(*size) for size in [(2, 9), (1, 1), (3, 70), (1, 33), (3, 1), (2, 2), (3, 3), (1, 4)]],
    ),
    "filter": (
        FILTER,
        ["--size=height=4:40", "--size=width=4:40"],
        [{"x": noise(1, 3, *size)} for size in [(17, 30), (4, 4), (40, 40), (5, 39)]],
    ),
}
FROM_DATA = {
    "detector": (DETECTOR, [], [frame(objects) for objects in (12, 0, 1, 180, 2)]),
    "masked": (MASKED, [], [{"x": noise(6, 7) + shift} for shift in (0, 9, -9)]),
    "read_back": (READ_BACK, [], [{"x": noise(9) + shift} for shift in (0, 9, -9, 0.5)]),
}
WRONG = [sentences(2, 71), sentences(4, 5), sentences(2, 5) | {"mask": noise(2, 6)}]
TURNS = [[5, 9, 2], [7], [1], [4, 4, 8, 3, 6], [2]]


@pytest.fixture(scope="module", params=targets_among("webgpu", "webgl2"))
def visit(request, tmp_path_factory):
    run_module, visit = require_browser("chromium"), Visit(tmp_path_factory.mktemp("site"), request.param, shaped=True)
    quick = quick_to_compile(request.param)
    for name, (model, options, runs) in (FREE | (FROM_DATA if request.param == "webgpu" else {})).items():
        visit.export(name, model, *runs, options=options + quick * (name != "encoder"))
    visit.job("wrong", "run", "encoder", *WRONG)
    visit.job("flat", "run", "encoder", sentences(2, 5), shaped=False)
    visit.job("page", "page", "encoder")
    sizes = ["--size=batch=1:1", "--size=new=1:8", "--size=past=0:16", "--size=total=1:24"]
    visit.export("chat", make_decoder(), options=sizes + quick)
    visit.job("chat", "chat", "chat", *({"input_ids": i64([ids])} for ids in TURNS))
    return visit.opened_in(run_module)


@pytest.mark.parametrize("name", FREE)
def test_one_export_runs_at_every_size(visit, name):
    model, _, runs = FREE[name]
    for run, feeds in enumerate(runs):
        assert_close(visit.outputs(name, run), onnxruntime_run(model, feeds), 1e-4)


@pytest.mark.parametrize("visit", targets_among("webgpu"), indirect=True)
@pytest.mark.parametrize("name", FROM_DATA)
def test_sizes_may_depend_on_data(visit, name):
    model, _, runs = FROM_DATA[name]
    for run, feeds in enumerate(runs):
        assert_close(visit.outputs(name, run), onnxruntime_run(model, feeds), 1e-4)


def test_a_wrong_size_is_rejected_by_name(visit):
    assert visit["wrong"] == [
        'the size "length" is 71 in the input "ids", and must lie in 1..70',
        'the size "batch" is 4 in the input "ids", and must lie in 1..3',
        'the size "length" is 6 in the input "mask", but 5 in the input "ids"',
    ]
    assert "feed { data, dims }" in visit["flat"][0]


def test_the_page_makes_up_sizes(visit):
    assert "median of 10 runs" in visit["page"]["text"]


def test_a_cache_grows_on_the_device(visit):
    model, ids = make_decoder(), np.concatenate(TURNS)[None]
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(ids.size)[None]}
    for value in model.graph.input[3:]:
        heads, size = (value.type.tensor_type.shape.dim[n].dim_value for n in (1, 3))
        feeds[value.name] = np.zeros((1, heads, 0, size), f32)
    logits = np.concatenate([decoded(result)[0] for result in visit["chat"]], axis=1)
    assert_close([logits], onnxruntime_run(model, feeds)[:1], 1e-4)
