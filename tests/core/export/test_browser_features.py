"""What the shared runtime does on WebGPU and on WebGL 2: branches, loops, kept tensors, pictures, turns and weights."""

import functools

import numpy as np
import pytest

import glinfer
from support.browser_models import SAMPLES
from support.environment import SOAK
from support.models import assert_close, make_model, noise, onnxruntime_run
from support.visits import Visit, decoded, quick_to_compile, require_browser, targets_among

f32, i64 = np.float32, np.int64
X, W = noise(6, 8), noise(8, 8)
BRANCH = """s = ReduceSum<keepdims=0>(x) c = Greater(s, zero) y = If(c) <
    then_branch = a () => (float[] p) { p = MatMul(x, w) }, else_branch = b () => (float[] q) { q = Identity(w) }>"""
LOOP = """y, y1 = Loop(trips, on, x) <body = b (int64 i, bool c, float[6, 8] h) => (bool d, float[6, 8] g, float r) {
    p = MatMul(h, w) g = Tanh(p) s = ReduceSum<keepdims=0>(g) d = Less(s, limit) n = Cast<to=1>(i) r = Add(s, n) }>"""
TYPES = "y = Not(b) y1 = Neg(i) y2 = Add(u, u) y3 = Neg(wide) y4 = Reshape(x, all) y5 = Abs(x) y6 = Identity(y5)"
CONSTANTS = {"w": W, "zero": f32(0), "on": np.array(True), "all": [-1]}
#: Each is a model's body, and the feeds of its runs.
FLOWS = {
    "branch": (BRANCH, [{"x": abs(X)}, {"x": -abs(X)}]),
    "loop": (LOOP, [{"x": X, "trips": np.array(n), "limit": np.array(m, f32)} for n, m in [(3, 99), (7, -99), (0, 0)]]),
    "types": (
        TYPES,
        [
            {
                "b": X[0, :5] > 0,
                "i": np.int8([-7, 9, 0]),
                "u": np.uint8([100]),
                "wide": i64([2**40, -3, 1]),
                "x": X[0, :7],
            }
        ],
    ),
}
DECODER = make_model(
    """e = Gather(table, token) kept = Slice(past, one, end, axis) y_cache = Concat<axis=0>(kept, e)
    scores = Gemm<transB=1>(e, y_cache) p = Softmax(scores) y = MatMul(p, y_cache)""",
    {"token": i64([0]), "past": noise(5, 7)},
    {"table": noise(11, 7), "one": [1], "end": [99], "axis": [0]},
)
STEPS = [{"token": i64([token]), "past": noise(5, 7)} for token in (3, 1, 4, 10)]
HEIGHT, WIDTH = 6, 10
PIXELS = np.random.default_rng(0).integers(0, 256, (HEIGHT, WIDTH, 4), np.uint8) | np.uint8([0, 0, 0, 255])
#: For each shape in which a model takes the picture, the tensor that it should get.
FORMS = {
    "planar": PIXELS.transpose(2, 0, 1)[None, :3] / f32(255),
    "interleaved": PIXELS / f32(255),
    "plain": PIXELS[..., 0] / f32(255),
}
MEAN, SCALE = f32([0.5, 0.25, 0.125]), f32([2, 4, 255])
NORMALIZED = {"mean": MEAN.tolist(), "scale": SCALE.tolist()}
RESIZED = {"smaller": (4, 3), "larger": (13, 17)}
WIDE_LAYERS = make_model(
    "a = MatMul(x, u) b = Relu(a) y = MatMul(b, v)", {"x": noise(72, 64)}, {"u": noise(64, 96), "v": noise(96, 64)}
)
RANDOM = make_model(
    """y = RandomNormalLike(x) y1 = RandomUniformLike<seed=3.0>(x)
    y2 = Loop(trips, on) <body = b (int64 i, bool c) => (bool d, float[2] r) {
        d = Identity(c) r = RandomUniform<shape=[2]>() }>""",
    DRAWN := {"x": noise(4000), "trips": np.array(3)},
    CONSTANTS,
)


def flow_model(name):
    body, runs = FLOWS[name]
    return make_model(body, runs[0], CONSTANTS)


def prepare(visit):
    for name, (_, runs) in FLOWS.items():
        visit.export(name, flow_model(name), *runs)
    visit.job("buffers", "buffers", "loop", *FLOWS["loop"][1])
    visit.export("decoder", DECODER)
    visit.job("decoder", "decode", "decoder", *STEPS, other="decoder")
    visit.export("layers", WIDE_LAYERS)
    visit.job("turns", "turns", "layers", *({"x": noise(72, 64, seed=n)} for n in range(3)), shaped=False)
    visit.job("weights", "weights", "layers", {"x": noise(72, 64)})
    visit.export("halves", WIDE_LAYERS, {"x": noise(72, 64)}, options=["--precision", "float16"])
    visit.export("no_work", *SAMPLES["no_work"])
    visit.export("random", RANDOM, DRAWN, DRAWN)
    picture = {"pixels": PIXELS}
    for name, tensor in FORMS.items():
        visit.export(name, make_model("y = Abs(x)", {"x": tensor}))
        visit.job(name, "pictures", name, picture, options=[[{}, None]])
    visit.job(
        "normalized", "pictures", "planar", picture, options=[[NORMALIZED, None], [{"scale": 255}, {"scale": 255}]]
    )
    for name, size in RESIZED.items():
        visit.export(name, make_model("y = Identity(x)", {"x": noise(1, 3, *size)}))
        options = [
            [{"resize": True}, None],
            [{"resize": {"height": size[0], "width": size[1]}, **NORMALIZED}, NORMALIZED],
        ]
        visit.job(name, "pictures", name, picture, options=options)
    for kind in ("sources", "wrongPictures", "pictureInWorker"):
        visit.job(kind, kind, "planar", picture)
    return visit


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    @functools.cache
    def of(target):
        return prepare(Visit(tmp_path_factory.mktemp("site"), target, *quick_to_compile(target), shaped=True))

    return of


@pytest.fixture(
    scope="module",
    params=[f"chromium {x}" for x in targets_among("webgpu", "webgl2")]
    + [f"firefox {x}" for x in targets_among("webgl2") if SOAK],
)
def visit(request, exports):
    browser, target = request.param.split()
    return exports(target).opened_in(require_browser(browser))


@pytest.mark.parametrize("name", FLOWS)
def test_results_match_onnxruntime(visit, name):
    for run, feeds in enumerate(FLOWS[name][1]):
        assert_close(visit.outputs(name, run), onnxruntime_run(flow_model(name), feeds), 1e-4)


def test_outputs_that_need_no_work(visit):
    assert_close(visit.outputs("no_work"), onnxruntime_run(*SAMPLES["no_work"]))


def test_runs_leave_no_buffers_behind(visit):
    assert visit["buffers"][-1] <= visit["buffers"][5]


def test_a_decoder_keeps_its_cache_on_the_device(visit):
    (*results, cache), facts = visit["decoder"]
    past = STEPS[0]["past"]
    for feeds, result in zip(STEPS, results, strict=True):
        past, y = onnxruntime_run(DECODER, feeds | {"past": past})
        assert_close(decoded(result), [y])
    assert_close(decoded(cache), [past])
    assert facts["reads"] == len(STEPS)
    assert "another model's tensor" in facts["foreign"]
    assert 'the tensor of the input "past" was disposed' in facts["disposed"]
    assert 'no output "z"' in facts["unknown"]
    assert 'no option "keep"' in facts["misspelt"]


def test_overlapping_runs_capture_their_feeds_take_turns_and_free_the_thread(visit):
    results, order = visit["turns"]
    for n, result in enumerate(results):
        assert_close(decoded(result), onnxruntime_run(WIDE_LAYERS, {"x": noise(72, 64, seed=n)}))
    assert order == ["task", 0, 1, 2]


def test_half_precision(visit):
    (got,), (want,) = visit.outputs("halves"), onnxruntime_run(WIDE_LAYERS, {"x": noise(72, 64)})
    assert 1e-5 < np.linalg.norm(got - want) / np.linalg.norm(want) < 2e-3


def test_weights_report_progress_and_damaged_ones_reject(visit):
    _, facts = visit["weights"]
    assert facts["files"] == ["weights.bin"]
    assert facts["progress"][-1] == [(visit.folder / "layers/weights.bin").stat().st_size] * 2
    assert ["damaged" in message for message in facts["damaged"]] == [True] * 4
    assert "status 404" in facts["absent"]


@pytest.mark.parametrize("kind", ["imageData", "image", "canvas", "offscreen", "bitmap", "frame", "video"])
def test_each_kind_of_picture_is_a_feed(visit, kind):
    assert_close(decoded(visit["sources"][kind]), [FORMS["planar"]])


@pytest.mark.parametrize("name", FORMS)
def test_a_picture_takes_the_models_layout_and_is_drawn_upright(visit, name):
    tensor, drawn = visit.outputs(name)
    assert_close([tensor, drawn], [FORMS[name], PIXELS[..., [0, 0, 0, 3]] if name == "plain" else PIXELS])


def test_mean_and_scale(visit):
    want = abs((FORMS["planar"] - MEAN[:, None, None]) * SCALE[:, None, None])
    tensor, drawn = visit.outputs("normalized")
    assert_close([tensor], [want])
    assert abs(drawn[..., :3] - 255 * want[0].transpose(1, 2, 0).clip(0, 1)).max() < 0.6
    assert_close(visit.outputs("normalized", 1), [FORMS["planar"] * 255, PIXELS])


@pytest.mark.parametrize("name", RESIZED)
def test_resizing_is_onnxs_linear_resize(visit, name):
    feeds = {"x": FORMS["planar"]}
    model = make_model('y = Resize<mode="linear">(x, "", "", size)', feeds, {"size": [1, 3, *RESIZED[name]]})
    (want,) = onnxruntime_run(model, feeds)
    for run, tensor in enumerate([want, (want - MEAN[:, None, None]) * SCALE[:, None, None]]):
        got, drawn = visit.outputs(name, run)
        assert_close([got], [tensor])
        assert abs(drawn[..., :3] - 255 * want[0].transpose(1, 2, 0)).max() < 0.6


def test_wrong_pictures_and_targets_are_explained(visit):
    assert visit["wrongPictures"] == {
        "size": 'a picture of 3 x 2 does not fit the input "x", [1,3,6,10]: feed { image, resize: true }',
        "unloaded": 'the picture of the input "x" is empty, closed or not loaded yet',
        "mean": 'the mean of the input "x" must be a number, or one for each of 3 channels',
        "misspelt": 'the input "x" has no option "std", only image, resize, mean, scale',
        "url": 'the image of the input "x" must be an image, a video, a canvas, ImageData, an ImageBitmap or a '
        "VideoFrame",
        "notCanvas": 'the target of "y" must be a canvas',
        "taken": 'the target of "y" already has a context that is not "2d"',
        "afterwards": "it did not reject",
    }


def test_pictures_go_in_and_out_in_a_worker(visit):
    assert_close(visit.outputs("pictureInWorker"), [PIXELS])


def test_random_operators_draw_afresh_and_follow_a_seed(visit):
    (first, first_seeded, rows), (second, second_seeded, _) = (visit.outputs("random", run) for run in range(2))
    for numbers in (first, second):
        assert abs(numbers.mean()) < 0.1 and abs(numbers.std() - 1) < 0.1
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.1 and len(np.unique(rows)) == 6
    with glinfer.InferenceSession(RANDOM, "numpy") as session:
        assert_close([first_seeded, second_seeded], [session.run(["y1"], DRAWN)[0] for _ in range(2)])
