"""The nodes after a selection run at its bound, in the same plan, unless they need its true size."""

import numpy as np
import pytest

import glinfer
from glinfer.errors import InputError
from support.models import assert_close, make_model, noise, onnxruntime_run

ROWS = 40
CONSTANTS = {
    **{name: np.int64([n]) for n, name in enumerate(["zero", "one", "two", "three"])},
    "first": np.int64(0),
    "back": np.int64([-1]),
    "start": np.int64([-(2**62)]),
    "rows": np.int64([ROWS]),
    "w": noise(4, 5),
}
MASKS = [np.arange(ROWS) % 3 == 1, np.zeros(ROWS, bool), np.arange(ROWS) == 7, np.arange(ROWS) < ROWS - 1]


def stages_of(backend, model, all_feeds):
    """The stages of a model, once its results have been compared with onnxruntime's."""
    with glinfer.InferenceSession(model, backend, host_fallback=False) as session:
        stages = {}
        session._context.watcher = lambda loaded, *_: stages.setdefault(loaded.stage.end, loaded.stage)
        for feeds in all_feeds:
            assert_close(session.run(None, feeds), onnxruntime_run(model, feeds))
        assert session._context.plans_made == len(stages)
        return list(stages.values())


def after_compress(backend, body, masks=MASKS):
    """`s` has some rows of x. The last row, which the padding repeats, would spoil any result that it reached."""
    x = noise(ROWS, 4)
    x[-1] = np.nan, np.inf, -np.inf, 1e30
    model = make_model(f"s = Compress<axis=0>(x, mask) {body}", {"x": x, "mask": masks[0]}, CONSTANTS)
    return stages_of(backend, model, [{"x": x, "mask": mask} for mask in masks])


@pytest.mark.parametrize(
    "body",
    [
        "t = Transpose(s) y = Exp(t) y1 = Reshape(t, back) y2 = Concat<axis=0>(s, s)",
        "p = MatMul(s, w) y = Softmax(p)",
        "t = Transpose(s) y = MatMul(t, s) y1 = Softmax<axis=0>(s)",
        "y = ReduceSum(s, zero) y1 = ReduceMax(s, zero) y2 = ReduceProd(s)",
        "y = CumSum<reverse=1>(s, first) y1 = Slice(s, back, start, zero, back) y2 = Slice(s, one, three)",
        "n = Shape<end=1>(s) k = Min(n, three) y, y1 = TopK<axis=0>(s, k) y2, y3 = TopK<axis=0, largest=0>(s, n)",
        "n = Shape<end=1>(s) y = Cast<to=1>(n) y1 = Shape(s) m = Squeeze(n) e = Squeeze(one) y2 = Range(first, m, e)",
        "n = Shape<end=1>(s) more = Sub(rows, n) pads = Concat<axis=0>(zero, zero, more, zero) y = Pad(s, pads)",
        "c = ReduceMin<keepdims=0>(s, one) f = Floor(c) b = Cast<to=9>(f) y = Compress<axis=0>(s, b)",
        "n = NonZero(mask) at = Transpose(n) size = Shape(x) z = ConstantOfShape(size) y = ScatterND(z, at, s)",
    ],
)
def test_what_follows_a_selection_is_in_its_plan(compute_backend, body):
    assert len(after_compress(compute_backend, body)) == 1


def test_a_bound_may_be_a_symbol(compute_backend):
    body = "n = NonZero(mask) at = Transpose(n) s = GatherND(x, at) e = Exp(s) y = ScatterND(x, at, e) y1 = Neg(e)"
    model = make_model(body, {"x": ("float32", ["b", "n", 4]), "mask": ("bool", ["b", "n"])})
    shapes = [(2, 50), (1, 1), (3, 0), (5, 400)]
    feeds = [{"x": noise(*shape, 4), "mask": noise(*shape) > 0.2} for shape in shapes]
    with glinfer.InferenceSession(model, compute_backend, host_fallback=False) as session:
        for one in feeds:
            assert_close(session.run(None, one), onnxruntime_run(model, one))
        assert session._context.plans_made == 1


def test_a_detector_with_a_fixed_output_reads_no_count_back(compute_backend):
    """The tail that YOLO exports have: a threshold, suppression among what is left, and padding to a fixed length."""
    body = """good = Greater(scores, least) n = NonZero(good) at = Transpose(n)
        b = GatherND(boxes, at) s = GatherND(scores, at) b3 = Unsqueeze(b, zero) s3 = Unsqueeze(s, front)
        kept = NonMaxSuppression<center_point_box=1>(b3, s3, most, overlap)
        column = Gather<axis=1>(kept, third) best = Slice(column, zero, limit) found = Gather(b, best)
        count = Shape<end=1>(found) more = Sub(limit, count) pads = Concat<axis=0>(zero, zero, more, zero)
        y = Pad(found, pads)"""
    constants = {"zero": [0], "front": [0, 1], "most": [2**62], "overlap": np.float32([0.3]), "third": 2, "limit": [30]}
    inputs = {"boxes": np.abs(noise(500, 4)) * np.float32([50, 50, 20, 20]), "scores": noise(500)}
    feeds = [inputs | {"least": np.float32([least])} for least in (1.8, 9, np.sort(inputs["scores"])[-2], -9)]
    [stage] = stages_of(compute_backend, make_model(body, feeds[0], constants), feeds)
    assert not stage.plan.checks and len(stage.plan.program.outputs) == 1


@pytest.mark.parametrize(
    "body",
    [
        "t = Transpose(s) y = MatMul(s, t)",  # two axes depend on the count
        "y = Gather(s, zero)",  # the index is in range only for some counts
        "big = Concat<axis=0>(rows, rows, rows, one, one) y = Expand(s, big)",  # the padding would cost too much
    ],
)
def test_a_node_waits_for_the_count_where_a_bound_will_not_do(compute_backend, body):
    assert len(after_compress(compute_backend, body, masks=[MASKS[2], np.arange(ROWS) < 2])) == 2


def test_a_bad_index_is_reported_only_outside_the_padding(compute_backend):
    feeds = {"at": np.int64([1, 3, 9]), "mask": np.array([True, True, False])}
    model = make_model("s = Compress(at, mask) y = Gather(w, s)", feeds, CONSTANTS)
    with glinfer.InferenceSession(model, compute_backend) as session:
        assert_close(session.run(None, feeds), [CONSTANTS["w"][[1, 3]]])
        with pytest.raises(InputError, match="Gather 'y': the index 9 is out of range"):
            session.run(None, feeds | {"mask": np.ones(3, bool)})
        assert session._context.plans_made == 1


def test_a_selection_may_be_a_shape(compute_backend):
    feeds = {"sizes": np.int64([2, 7, 3]), "mask": np.array([True, False, True])}
    stages_of(compute_backend, make_model("s = Compress(sizes, mask) y = ConstantOfShape(s)", feeds), [feeds])


def test_a_half_float_has_one_value_for_all_of_its_readers(compute_backend):
    body = "s = Compress(x, mask) p = Mul(s, s) y = Cast<to=1>(p) y1 = Neg(p)"
    feeds = {"x": noise(ROWS).astype(np.float16), "mask": MASKS[0]}
    with glinfer.InferenceSession(make_model(body, feeds), compute_backend) as session:
        wide, negated = session.run(None, feeds)
    np.testing.assert_array_equal(wide, -negated)


@pytest.mark.parametrize("total", ["s = Compress(x, mask) t = ReduceSum(s)", "s = Cast<to=7>(mask) t = ReduceSum(s)"])
def test_a_size_from_a_short_mask_makes_no_plan_for_each_mask(compute_backend, total):
    masks = [noise(12, seed=seed) > 0 for seed in range(5)]
    feeds = [{"x": np.ones(12, np.int64), "mask": mask, "d": noise(20)} for mask in masks]
    assert (
        len(stages_of(compute_backend, make_model(f"{total} y = Slice(d, zero, t)", feeds[0], CONSTANTS), feeds)) == 2
    )


def test_a_selection_among_sizes_serves_every_size(compute_backend):
    """Before ONNX had Range, exporters wrote it so."""
    body = "n = Shape(x) ones = ConstantOfShape<value=float[1]{1}>(n) y = NonZero(ones)"
    model = make_model(body, {"x": ("float32", ["n"])})
    stages_of(compute_backend, model, [{"x": noise(size)} for size in (0, 5, 9, 70)])


@pytest.mark.parametrize(("free", "small", "large"), [(False, 60_000, 70_000), (True, 60_000, 270_000)])
def test_a_large_bound_is_not_sorted(compute_backend, free, small, large):
    for size, stages in ((small, 1), (large, 2)):
        feeds = {"x": noise(size), "mask": np.arange(size) % 9000 == 0}
        inputs = {"x": ("float32", ["n"]), "mask": ("bool", ["n"])} if free else feeds
        model = make_model("s = Compress(x, mask) k = Shape(s) y, at = TopK(s, k)", inputs)
        assert len(stages_of(compute_backend, model, [feeds])) == stages


def test_hardmax_of_an_empty_selection(compute_backend):
    after_compress(compute_backend, "y = Hardmax<axis=0>(s)", masks=[MASKS[1]])
