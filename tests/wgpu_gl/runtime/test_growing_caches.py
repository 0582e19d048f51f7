"""A decoder's cache grows in place, and still no DeviceTensor ever changes."""

import numpy as np
import pytest

import glinfer
from support.compute_plans import LARGE_GPU
from support.models import assert_close, make_model, noise, onnxruntime_run

GROUPED = """y, yk, yv = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2, do_rotary=1{}>(
    q, k, v, pk, pv, last, total, cos, sin)"""
BODIES = {
    "grouped query": GROUPED.format(""),
    "a window": GROUPED.format(", local_window_size=5"),
    "attention": 'y, yk, yv = Attention<q_num_heads=4, kv_num_heads=2, is_causal=1>(q, k, v, "", pk, pv)',
    "concat": """r = Reshape(k, heads) t = Transpose<perm=[0,2,1,3]>(r) yk = Concat<axis=-2>(pk, t) n = Neg(t)
        yv = Concat<axis=2>(pv, n) y = Mul(yk, yv)""",
}


def model_of(form, dtype="float32"):
    inputs = {name: (dtype, ["batch", "new", width]) for name, width in (("q", 64), ("k", 32), ("v", 32))}
    inputs |= dict.fromkeys(["pk", "pv"], (dtype, ["batch", 2, "past", 16]))
    inputs |= {"last": ("int32", ["batch"]), "total": ("int32", [])}
    tables = {
        "cos": np.cos(noise(600, 8)).astype(dtype),
        "sin": np.sin(noise(600, 8)).astype(dtype),
        "heads": [0, 0, 2, 16],
    }
    model = make_model(BODIES[form], inputs, tables, opset=23)
    model.graph.output.sort(key=lambda output: output.name)
    return model


def step(session, model, cache, new, seed=0, lengths=None, tolerance=1e-5):
    """Run on a cache, compare with onnxruntime, and give the next cache."""
    batch, _, past, _ = cache[0].shape
    feeds = {
        name: noise(batch, new, width, seed=seed + n).astype(cache[0].dtype)
        for n, (name, width) in enumerate((("q", 64), ("k", 32), ("v", 32)))
    }
    feeds |= {"last": np.int32(lengths or [past + new] * batch) - 1, "total": np.array(past + new, np.int32)}
    got = session.run(None, feeds | {"pk": cache[0], "pv": cache[1]}, keep_on_device=["yk", "yv"])
    want = onnxruntime_run(model, feeds | {"pk": np.asarray(cache[0]), "pv": np.asarray(cache[1])})
    assert_close(list(map(np.asarray, got)), want, tolerance)
    return got[1:]


def empty(batch=1, dtype="float32"):
    return [np.zeros((batch, 2, 0, 16), dtype)] * 2


@pytest.mark.parametrize("form", BODIES)
def test_a_present_shares_the_memory_of_its_past(compute_backend, form):
    model = model_of(form)
    with glinfer.InferenceSession(model, compute_backend, host_fallback=False) as session:
        first = cache = step(session, model, empty(), 7)
        for seed, new in enumerate([1, 1, 5, 1]):
            cache = step(session, model, cache, new, seed)
        assert [x.buffer for x in cache] == [x.buffer for x in first]
        longer = step(session, model, step(session, model, cache, 300), 1)
        assert longer[0].buffer is not first[0].buffer


def test_a_cache_takes_its_memory_only_once(compute_backend):
    model = model_of("attention")
    with glinfer.InferenceSession(model, compute_backend) as session:
        cache = step(session, model, [noise(1, 2, 4000, 16)] * 2, 1)
        step(session, model, cache, 1)
        scratch = sum(buffer.nbytes for buffer in session._context.device.pool.scratch)
        assert scratch < cache[0].numpy().nbytes / 2


@pytest.mark.parametrize("body", ["y = Concat<axis=0>(past, x)", "c = Concat<axis=0>(past, x) y = Neg(c)"])
def test_a_kept_tensor_leaves_at_most_one_buffer_that_it_has_outgrown(compute_backend, body):
    shapes = {"past": ("float32", ["n", 256]), "x": ("float32", [900, 256])}
    with glinfer.InferenceSession(make_model(body, shapes), compute_backend) as session:
        past, x, pool = noise(6000, 256), noise(900, 256), session._context.device.pool
        for _ in range(6):
            (past,) = session.run(None, {"past": past, "x": x}, keep_on_device=["y"])
        assert pool.held - sum(buffer.nbytes for buffer in pool.scratch) < 2 * past.buffer.nbytes


def test_a_past_can_be_fed_twice(compute_backend):
    model = model_of("grouped query", "float16")
    with glinfer.InferenceSession(model, compute_backend) as session:
        past = step(session, model, empty(dtype="float16"), 4, tolerance=2e-3)
        one = step(session, model, past, 1, seed=1, tolerance=2e-3)
        before = [x.numpy() for x in (*past, *one)]
        other = step(session, model, past, 1, seed=5, tolerance=2e-3)
        for cache in (one, other, [other[0], other[0]]):
            step(session, model, cache, 1, tolerance=2e-3)
        assert_close([x.numpy() for x in (*past, *one)], before, 0)
        assert one[0].buffer is past[0].buffer and one[0].format.bits == 16


def test_a_padded_sequence_writes_inside_its_past_which_is_then_not_shared(compute_backend):
    model = model_of("grouped query")
    with glinfer.InferenceSession(model, compute_backend) as session:
        past = step(session, model, empty(batch=2), 6)
        before = [x.numpy() for x in past]
        present = step(session, model, past, 1, lengths=[7, 4])
        assert present[0].buffer is not past[0].buffer
        assert_close([x.numpy() for x in past], before, 0)


def test_a_cache_can_be_fed_to_any_other_model(compute_backend):
    model = model_of("concat")
    with glinfer.InferenceSession(model, compute_backend) as session:
        keys = step(session, model, empty(), 3)[0]
    with glinfer.InferenceSession(make_model("y = Neg(x)", {"x": keys.numpy()}), compute_backend) as other:
        assert_close(other.run(None, {"x": keys}), [-keys.numpy()])


@pytest.mark.parametrize("form", ["grouped query", "a window"])
def test_a_token_is_split_over_the_keys_and_builds_no_new_list_of_dispatches(compute_backend, form):
    model = model_of(form)
    with glinfer.InferenceSession(model, compute_backend, limits=LARGE_GPU) as session:
        plans = []
        session._context.watcher = lambda plan, *_: plans.append(plan)
        cache = step(session, model, [noise(1, 2, 530, 16)] * 2, 1)
        lists = []
        for seed in range(3):
            cache = step(session, model, cache, 1, seed)
            lists.append(plans[-1].executable._latest[1])
        assert lists[0] is lists[-1]
        assert any(
            "query1" in shader.source and "split" in shader.source for shader in plans[-1].stage.plan.program.shaders
        )
