"""Selection and recurrences on the compute backends, with no node on the host."""

import numpy as np
import pytest

import glinfer
from support.compute_plans import LARGE_GPU, run
from support.models import assert_close, check, make_model, noise, onnxruntime_run


def detections(count, classes=3, images=2, seed=0):
    random = np.random.default_rng(seed)
    centres, sides = random.uniform(0, 100, (images, count, 2)), random.uniform(5, 30, (images, count, 2))
    return {
        "boxes": np.float32(np.concatenate([centres, sides], -1)),
        "scores": random.random((images, classes, count), "f"),
    }


@pytest.mark.parametrize(
    ("count", "most", "threshold", "centred"), [(700, 2**62, 0.3, 1), (300, 5, 0.0, 0), (129, 1000, -1.0, 1)]
)
def test_non_max_suppression(compute_backend, count, most, threshold, centred):
    constants = {"most": np.int64([most]), "overlap": np.float32([0.4]), "least": np.float32([threshold])}
    body = f"y = NonMaxSuppression<center_point_box={centred}>(boxes, scores, most, overlap, least)"
    feeds = detections(count)
    feeds["scores"] = feeds["scores"].round(2) if centred else feeds["scores"]  # ties go to the earlier box
    check(compute_backend, body, feeds, constants)


def test_frames_with_any_number_of_objects_make_no_new_plan(compute_backend):
    body = """kept = NonMaxSuppression<center_point_box=1>(boxes, scores, most, overlap, least)
        at = Gather<axis=1>(kept, two) found = Gather<axis=1>(boxes, at) y = Mul(found, overlap)"""
    inputs = detections(1100, 1, 1) | {"least": np.float32([0])}
    model = make_model(body, inputs, {"most": [1000], "overlap": np.float32([0.9]), "two": np.int64(2)})
    with glinfer.InferenceSession(model, compute_backend, host_fallback=False) as session:
        counts = []
        for least in (0.5, 2, np.sort(inputs["scores"], None)[-2], -1):
            feeds = inputs | {"least": np.float32([least])}
            assert_close(got := session.run(None, feeds), onnxruntime_run(model, feeds))
            counts.append(got[0].shape[1])
        assert counts[1:] == [0, 1, 1000] and session._context.plans_made == 1


@pytest.mark.parametrize(("size", "trips"), [(3000, 1), (50_000, 2)])
def test_a_selection_with_a_small_bound_comes_back_in_one_trip(compute_backend, size, trips, monkeypatch):
    feeds = {"x": noise(size) > 1}
    with glinfer.InferenceSession(make_model("y = NonZero(x)", feeds), compute_backend) as session:
        session.run(None, feeds)
        driver, jobs = session._context.device.driver, []
        monkeypatch.setattr(driver, "submit", lambda job, submit=driver.submit: jobs.append(job) or submit(job))
        assert_close(session.run(None, feeds), [np.array(np.nonzero(feeds["x"]))])
        assert len(jobs) == trips


def test_too_many_boxes_for_one_workgroup_go_to_the_host(compute_backend):
    model = make_model("y = NonMaxSuppression(boxes, scores, most)", feeds := detections(70_000, 1, 1), {"most": [3]})
    with glinfer.InferenceSession(model, compute_backend) as session:
        assert_close(session.run(None, feeds), onnxruntime_run(model, feeds))
        assert "too long" in str(session.host_nodes)


@pytest.mark.parametrize("shape", [(1,), (5000,), (7, 1, 33), (3, 0)])
def test_non_zero(compute_backend, shape):
    x = np.where(noise(*shape) > 0.3, noise(*shape, seed=1), -0.0).astype(np.float32)
    x.flat[-1:] = np.nan
    check(compute_backend, "y = NonZero(x) y1 = Transpose(y)", {"x": x})


@pytest.mark.parametrize("attributes", ["", "<axis=0>", "<axis=1>", "<axis=-1>"])
def test_compress(compute_backend, attributes):
    check(compute_backend, f"y = Compress{attributes}(x, c)", {"x": noise(9, 8, 7), "c": noise(7) > 0})


def test_selection_in_a_branch_whose_condition_is_known(compute_backend):
    body = """y = If(c) <then_branch = a () => (p) { n = NonZero(x) p = Neg(n) },
        else_branch = b () => (q) { q = Shape(x) }>"""
    got, _ = run(compute_backend, make_model(body, {"x": noise(9)}, {"c": True}), [{"x": noise(9).clip(0)}])
    assert_close(got, [-np.argwhere(noise(9) > 0).T])


@pytest.mark.parametrize(
    ("operator", "gates", "hidden", "limits"),
    [
        ('LSTM<direction="bidirectional", hidden_size={}>', 4, 72, LARGE_GPU),
        ("GRU<linear_before_reset=1, hidden_size={}>", 3, 32, LARGE_GPU),
        ('GRU<direction="reverse", hidden_size={}>', 3, 13, {}),
        ("RNN<hidden_size={}>", 1, 5, {}),
    ],
)
def test_a_sequence_takes_a_few_dispatches(compute_backend, operator, gates, hidden, limits):
    directions = 1 + ("bidirectional" in operator)
    shapes = {"w": (gates * hidden, 6), "r": (gates * hidden, hidden), "b": (2 * gates * hidden,)}
    weights = {name: noise(directions, *shape) / hidden**0.5 for name, shape in shapes.items()}
    inputs = {"x": ("float32", ["steps", 2, 6]), "lengths": ("int32", [2])}
    model = make_model(f"y, y1 = {operator.format(hidden)}(x, w, r, b, lengths)", inputs, weights)
    with glinfer.InferenceSession(model, compute_backend, host_fallback=False, limits=limits) as session:
        for steps in (1100 if not limits else 60, 1):
            plans, feeds = [], {"x": noise(steps, 2, 6), "lengths": np.int32([steps, -(-steps // 3)])}
            session._context.watcher = lambda plan, *_, seen=plans: seen.append(plan)
            assert_close(session.run(None, feeds), onnxruntime_run(model, feeds))
            assert sum(len(plan.schedule.steps) for plan in plans if plan.schedule) <= 16
