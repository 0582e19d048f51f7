"""The attention operators of com.microsoft, against onnxruntime."""

import numpy as np
import pytest
from onnx import TensorProto

import glinfer
from glinfer.errors import InputError
from support.microsoft import agree, expected, in_domain, run
from support.models import assert_close, make_model, noise, onnxruntime_run
from support.quantized import levels

MASKS = {
    "ends": np.int32([4, 2]),
    "ends and starts": np.int32([4, 3, 0, 1]),
    "lengths and offsets": np.int32([4, 2, 0, 4, 8, 0, 4, 8]),
    "flags": np.int32([[1, 1, 0, 1], [1, 0, 0, 0]]),
    "flags for each query": (noise(2, 4, 4) > 0).astype(np.int32) | np.eye(4, dtype=np.int32),
}


@pytest.mark.parametrize("mask", MASKS)
def test_attention_masks(mask):
    body = """y1 = .Attention<num_heads=2, qkv_hidden_sizes=[8, 8, 4], scale=0.2>(x, w, b, mask, , extra)"""
    if mask != "ends and starts":
        body += " y2 = .MultiHeadAttention<num_heads=2, mask_filter_value=-3.0>(x, x, x, , mask)"
    feeds = {"x": noise(2, 4, 6), "mask": MASKS[mask], "extra": noise(1, 2, 4, 4)}
    agree(body, feeds, {"w": noise(6, 20), "b": noise(20)})


def test_causal_attention_with_a_past(backend):
    body = """y1, y2 = .Attention<num_heads=2, unidirectional=1>(x, w, b, , past)
        y3, y4, y5 = .MultiHeadAttention<num_heads=2, unidirectional=1>(x, x, x, b, , , keys, values)"""
    feeds = {"x": noise(2, 3, 8), "past": noise(2, 2, 2, 5, 4), "keys": noise(2, 2, 5, 4)}
    agree(body, feeds | {"values": noise(2, 2, 5, 4, seed=1)}, {"w": noise(8, 24) / 3, "b": noise(24)}, backend)


def test_quantized_attention():
    constants = {"w": levels(8, 24), "b": noise(24), "s": np.float32(0.01), "z": np.uint8(128)}
    body = "y = .QAttention<num_heads=2>(x, w, b, s, s, mask, z, z)"
    agree(body, {"x": levels(2, 4, 8), "mask": MASKS["flags"]}, constants)


def test_cross_attention_from_a_cache():
    feeds = {"q": noise(2, 3, 8), "k": noise(2, 2, 5, 4), "v": noise(2, 2, 5, 4, seed=1), "b": noise(24)}
    agree("y = .MultiHeadAttention<num_heads=2>(q, k, v, b)", feeds)


def with_scores(body, feeds, constants, backend):
    """Compare with onnxruntime, which needs the type of the output yqk declared. Hidden scores must be equal."""
    model = make_model(in_domain(body), feeds, constants)
    model.graph.output[-1].type.tensor_type.elem_type = TensorProto.FLOAT
    with glinfer.InferenceSession(model, backend, host_fallback=False) as session:
        for got, want in zip(session.run(None, feeds), onnxruntime_run(model, feeds), strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5, strict=True)


def fixed_cache_feeds(queries, past, batch=2):
    tokens = {name: noise(batch, queries, 8, seed=seed) for seed, name in enumerate("qkv")}
    return tokens | {"keys": noise(batch, 2, 6, 4), "values": noise(batch, 2, 6, 4, seed=1), "n": np.int32([past])}


FIXED_CACHE = "y, y_keys, y_values = .MultiHeadAttention<num_heads=2, unidirectional=1>(q, k, v, , , , keys, values, n)"


def test_a_cache_of_fixed_size_fills_token_by_token(backend):
    model = make_model(in_domain(FIXED_CACHE), fixed_cache_feeds(1, 0))
    with glinfer.InferenceSession(model, backend, host_fallback=False) as session:
        for feeds in (fixed_cache_feeds(1, past) for past in range(6)):
            assert_close(session.run(None, feeds), onnxruntime_run(model, feeds))
        for past in (-1, 6):
            with pytest.raises(InputError, match="past_sequence_length"):
                session.run(None, fixed_cache_feeds(1, past))


def test_scores_of_a_chunk_in_a_cache_of_fixed_size(backend):
    body = "y, y2, y3, yqk = .MultiHeadAttention<num_heads=2, unidirectional=1>(q, k, v, b, m, e, keys, values, n)"
    feeds = fixed_cache_feeds(3, 2) | {"m": np.int32([[1, 0, 1, 1, 1], [1, 1, 1, 1, 1]]), "e": noise(1, 2, 3, 5)}
    with_scores(body, feeds, {"b": noise(24)}, backend)


def test_beams_read_the_cache_through_an_indirection(backend):
    body = "y, y2, y3, yqk = .MultiHeadAttention<num_heads=2>(q, k, v, , , , keys, values, n, beams)"
    feeds = fixed_cache_feeds(1, 3, batch=4) | {"beams": np.int32(noise(2, 2, 6) > 0)}
    with_scores(body, feeds, None, backend)
    with pytest.raises(InputError, match="out of range"):
        run(body, feeds | {"beams": feeds["beams"] + 1}, None, backend)


def test_attention_with_a_cache_of_fixed_size(backend):
    """onnxruntime's CPU cannot run this, so it runs the growing cache that holds the same tokens."""
    body = "y1, y2 = .Attention<num_heads=2, unidirectional=1 {}>(x, w, b, , past {})"
    x, past, weights = noise(1, 2, 8), noise(2, 1, 2, 7, 4), {"w": noise(8, 24) / 3, "b": noise(24)}
    y, grown = expected(body.format("", ""), {"x": x, "past": past[:, :, :, :3].copy()}, weights)
    feeds = {"x": x, "past": past, "n": np.int32([3])}
    got = run(body.format(", past_present_share_buffer=1", ", , n"), feeds, weights, backend)
    assert_close(got, [y, np.concatenate([grown, past[:, :, :, 5:]], 3)])


@pytest.mark.parametrize(("queries", "past", "rotated"), [(3, 0, 0), (1, 5, 32)])
def test_attention_with_do_rotary(backend, queries, past, rotated):
    """Only onnxruntime's CUDA kernel has this. Its CPU runs the same as RotaryEmbedding and MultiHeadAttention."""
    width = rotated or 64
    angles = np.arange(8)[:, None] / 10000 ** (np.arange(0, width, 2) / width)
    tables = {"cos": np.float32(np.cos(angles)), "sin": np.float32(np.sin(angles)), "first": np.int64([past])}
    feeds, weights = {"x": noise(2, queries, 8), "past": noise(2, 2, 2, past, 64)}, {"w": noise(8, 384) / 3}
    rotary = f".RotaryEmbedding<num_heads=2, rotary_embedding_dim={width}>"
    apart = f"""p = MatMul(x, w) q, k, v = Split<axis=2, num_outputs=3>(p)
        rq = {rotary}(q, first, cos, sin) rk = {rotary}(k, first, cos, sin)
        y, y_keys, y_values = .MultiHeadAttention<num_heads=2, unidirectional=1>(rq, rk, v, , , , keys, values)"""
    y, *cache = expected(
        apart, {"x": feeds["x"], "keys": feeds["past"][0], "values": feeds["past"][1]}, weights | tables
    )
    attributes = f"num_heads=2, unidirectional=1, do_rotary=1, rotary_embedding_dim={rotated}"
    got = run(f"y1, y2 = .Attention<{attributes}>(x, w, , , past)", feeds, weights, backend)
    assert_close(got, [y, np.stack(cache)])


def test_causal_attention_hides_later_keys_from_its_last_query_too():
    """onnxruntime shows the last query every key, so it gets only those that a query may see."""
    body, q, k = "y = .MultiHeadAttention<num_heads=2, unidirectional=1>(q, k, k)", noise(1, 2, 8), noise(1, 4, 8)
    assert_close(run(body, {"q": q, "k": k}), expected(body, {"q": q, "k": k[:, :2].copy()}))


def test_packed_inputs_are_the_same_attention():
    packed = noise(2, 3, 2, 3, 4)
    parts = {name: packed[:, :, :, n].reshape(2, 3, 8) for n, name in enumerate("qkv")}
    want = onnxruntime_run(make_model(in_domain("y = .MultiHeadAttention<num_heads=2>(q, k, v)"), parts), parts)
    body = "y1 = .MultiHeadAttention<num_heads=2>(qkv) y2 = .MultiHeadAttention<num_heads=2>(q, kv)"
    assert_close(run(body, {"qkv": packed, "q": parts["q"], "kv": packed[:, :, :, 1:].copy()}), want * 2)


def rotary_tables(rows, pairs):
    angles = noise(rows, pairs) * 3
    return {"cos": np.cos(angles), "sin": np.sin(angles)}


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding(interleaved):
    body = f"""y1 = .RotaryEmbedding<interleaved={interleaved}>(x, first, cos, sin)
        y2 = .RotaryEmbedding<interleaved={interleaved}, rotary_embedding_dim=4, num_heads=2>(heads, at, cos, sin)"""
    feeds = {"x": noise(2, 3, 8), "heads": noise(2, 2, 3, 6), "first": np.int64([4])}
    agree(body, feeds | {"at": np.int64([[0, 6, 2], [1, 1, 5]])}, rotary_tables(7, 2))


def test_a_wide_rotary_table_is_read_by_its_rows():
    """onnxruntime reads it as if it were narrow, so it gets the columns that are used."""
    body = "y = .RotaryEmbedding<num_heads=2, rotary_embedding_dim=4, scale=2.0, is_packed_batching=1>(x, at, cos, sin)"
    feeds, tables = {"x": noise(1, 3, 16), "at": np.int64([[1, 2, 5]])}, rotary_tables(7, 4)
    assert_close(run(body, feeds, tables), expected(body, feeds, {name: x[:, :2] for name, x in tables.items()}))


def group_query_feeds(queries, cached, lengths):
    batch = len(lengths)
    return {
        "q": noise(batch, queries, 128), "k": noise(batch, queries, 64), "v": noise(batch, queries, 64, seed=1),
        "keys": noise(batch, 2, cached, 32), "values": noise(batch, 2, cached, 32, seed=1),
        "last": np.int32(lengths) - 1, "total": np.array(max(lengths), np.int32),
    }  # fmt: skip


def group_query(attributes="", inputs="q, k, v", more=""):
    return f"""y, y_keys, y_values = .GroupQueryAttention<num_heads=4, kv_num_heads=2 {attributes}>(
        {inputs}, keys, values, last, total {more})"""


@pytest.mark.parametrize(
    ("queries", "cached", "lengths"),
    [(5, 0, [5, 5]), (1, 6, [7, 4]), (3, 4, [7]), (1, 9, [5, 3]), (4, 9, [4])],
    ids=["prompt", "ragged token", "second chunk", "token in a long buffer", "prompt in a long buffer"],
)
@pytest.mark.parametrize(
    "body",
    [
        group_query(),
        group_query(", local_window_size=3, scale=0.1"),
        group_query(", do_rotary=1", more=", cos, sin"),
        "qkv = Concat<axis=2>(q, k, v)" + group_query(", do_rotary=1, rotary_interleaved=1", "qkv, , ", ", cos, sin"),
        group_query(", softcap=2.0, smooth_softmax=1"),
        group_query(more=", , , , , sinks"),
    ],
    ids=["plain", "window", "rotary", "packed", "softcap", "sinks"],
)
def test_group_query_attention(body, queries, cached, lengths):
    agree(body, group_query_feeds(queries, cached, lengths), rotary_tables(12, 8) | {"sinks": noise(4)})


def test_group_query_attention_on_a_device(backend):
    body = group_query(", do_rotary=1, local_window_size=4", more=", cos, sin, at, extra")
    feeds = group_query_feeds(1, 6, [7, 4]) | {"at": np.int64([[9], [2]]), "extra": noise(2, 1, 1, 7)}
    agree(body, feeds, rotary_tables(12, 16), backend)


@pytest.mark.parametrize(
    ("queries", "cached", "lengths", "ids"),
    [(4, 0, [4, 4], [[3, 1, 7, 2], [0, 0, 5, 9]]), (1, 3, [1, 1], [[3], [5]]), (2, 3, [5], [[7, 1, 0]])],
    ids=["prompt", "prompt of one token", "second chunk"],
)
def test_position_ids_of_group_query_attention(backend, queries, cached, lengths, ids):
    feeds = group_query_feeds(queries, cached, lengths) | {"at": np.int64(ids)}
    agree(group_query(", do_rotary=1", more=", cos, sin, at"), feeds, rotary_tables(12, 8), backend)


def test_a_prompt_may_not_count_past_the_rotary_tables():
    feeds = group_query_feeds(4, 0, [4]) | {"at": np.int64([[9, 0, 0, 0]])}
    with pytest.raises(InputError, match="out of range"):
        run(group_query(", do_rotary=1", more=", cos, sin, at"), feeds, rotary_tables(12, 8))


@pytest.mark.parametrize(
    ("queries", "cached", "lengths"), [(4, 4, [4]), (1, 9, [7, 4]), (3, 7, [7])], ids=["prompt", "token", "chunk"]
)
def test_a_layer_that_shares_a_cache_has_no_new_keys(backend, queries, cached, lengths):
    nothing = noise(len(lengths), 0, 64)
    feeds = group_query_feeds(queries, cached, lengths) | {"k": nothing, "v": nothing}
    agree(group_query(", do_rotary=1, local_window_size=3", more=", cos, sin"), feeds, rotary_tables(12, 8), backend)


@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.parametrize(("queries", "cached", "lengths"), [(3, 4, [7]), (1, 9, [7, 4])], ids=["chunk", "token"])
def test_scores_of_group_query_attention(backend, stage, queries, cached, lengths):
    body = group_query(f", qk_output={stage}, softcap=2.0, local_window_size=5", more=", , , , extra, sinks")
    feeds = group_query_feeds(queries, cached, lengths) | {"extra": noise(1, 4, queries, 7), "sinks": noise(4)}
    with_scores(body.replace("y_values", "y_values, yqk"), feeds, None, backend)


def test_padded_chunks_of_group_query_attention(backend):
    """`total` is only an upper bound here. The results of padding rows are unspecified."""
    body, counts = group_query(", do_rotary=1", more=", cos, sin, , , , , , , , counts"), np.int32([3, 0, 4])
    feeds = group_query_feeds(4, 8, [5, 3, 6]) | {"counts": counts, "total": np.array(8, np.int32)}
    got, want = run(body, feeds, rotary_tables(8, 8), backend), expected(body, feeds, rotary_tables(8, 8))
    valid = np.arange(4) < counts[:, None]
    assert_close([got[0][valid], *got[1:]], [want[0][valid], *want[1:]])
    with pytest.raises(InputError, match="out of range"):
        run(body, feeds | {"counts": np.int32([3, 4, 4])}, rotary_tables(8, 8), backend)


@pytest.mark.parametrize("wrong", [{"last": np.int32([7])}, {"total": np.array(9, np.int32)}])
def test_group_query_attention_refuses_lengths_beyond_its_cache(wrong):
    with pytest.raises(glinfer.GlinferError, match=r"out of range|total_sequence_length"):
        run(group_query(), group_query_feeds(1, 6, [7]) | wrong)
