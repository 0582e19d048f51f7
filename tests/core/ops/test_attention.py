"""Attention and RotaryEmbedding, beyond ONNX's node tests."""

import numpy as np
from onnx.reference import ReferenceEvaluator

import glinfer
from support.models import assert_close, check, make_model, noise
from support.planned import count_steps, schedule_of

CACHED = "y, y_keys, y_values = Attention<is_causal=1, q_num_heads=4, kv_num_heads=2>(q, k, v, mask, keys, values)"
FEEDS = {
    "q": noise(2, 3, 20), "k": noise(2, 3, 10), "v": noise(2, 3, 6), "mask": noise(3, 7),
    "keys": noise(2, 2, 4, 5), "values": noise(2, 2, 4, 3),
}  # fmt: skip


def test_grouped_heads_with_a_cache(backend):
    check(backend, CACHED, FEEDS, opset=23)


def test_the_operator_is_the_primitive():
    counts = count_steps(schedule_of(CACHED, FEEDS, opset=23))
    assert (counts["Attention"], counts["MatMul"]) == (1, 0)


def test_a_masked_row_is_zero_but_a_nan_is_not_hidden(compute_backend):
    feeds = {"q": noise(1, 1, 3, 4), "k": noise(1, 1, 5, 4), "mask": np.tri(3, 5, -1, dtype=bool)}
    feeds["q"][0, 0, 2, 1] = np.nan
    model = make_model("y = Attention(q, k, k, mask)", feeds, opset=24)
    with glinfer.InferenceSession(model, compute_backend, host_fallback=False) as session:
        (y,) = session.run(None, feeds)
    assert not y[0, 0, 0].any()
    assert np.isnan(y[0, 0, 2]).all()
    assert_close([y], ReferenceEvaluator(model).run(None, feeds))


def test_partial_rotation(backend):
    body = """y1 = RotaryEmbedding<rotary_embedding_dim=4, num_heads=2>(x, cos, sin, at)
        y2 = RotaryEmbedding<rotary_embedding_dim=4, num_heads=2, interleaved=1>(x, cos, sin, at)"""
    feeds = {"x": noise(2, 3, 12), "at": np.int64([[0, 6, 2], [1, 1, 5]])}
    check(backend, body, feeds, {"cos": noise(7, 2), "sin": noise(7, 2, seed=1)}, opset=23)
