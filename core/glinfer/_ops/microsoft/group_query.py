"""GroupQueryAttention. Each sequence's length is data on the device, so one plan serves every token."""

from typing import Any

from glinfer import tensor as T
from glinfer._ops.heads import Attending, merge_heads, rotated, split_heads
from glinfer._ops.microsoft.attention import split_features
from glinfer._ops.microsoft.fused import labelled
from glinfer._ops.table import Table
from glinfer.contracts import NodeInfo
from glinfer.errors import InputError, ModelError, UnsupportedError
from glinfer.ir import Input, as_index, same_size
from glinfer.tensor import Expr, Size, Tensor
from glinfer.tensor.views import Extension, extending, may_grow

OPERATORS = Table("com.microsoft")


@OPERATORS.op("GroupQueryAttention")
def group_query_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    total_sequence_length: T.Int | None = None,
    cos_cache: Tensor | None = None,
    sin_cache: Tensor | None = None,
    position_ids: Tensor | None = None,
    attention_bias: Tensor | None = None,
    head_sink: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    query_seqlens: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = -1,
    qk_output: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float | None = None,
    k_norm_epsilon: float | None = None,
    sliding_window_cache: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    node: NodeInfo,
) -> tuple[Tensor, ...]:
    is_quantized = k_scale is not None or v_scale is not None or {k_quant_type, v_quant_type} != {"NONE"}
    if is_quantized or kv_cache_bit_width:
        raise UnsupportedError("it does not handle a quantized cache")
    if sliding_window_cache:
        raise UnsupportedError("it does not handle sliding_window_cache")
    is_shown = any(node.outputs[3:])
    if is_shown and qk_output not in (1, 2):
        raise ModelError(f"the output output_qk needs a qk_output of 1 or 2, not {qk_output}")
    if seqlens_k is None or total_sequence_length is None or (past_key is None) != (past_value is None):
        raise ModelError("expected seqlens_k, total_sequence_length, and past_key together with past_value")
    if key is None or value is None:
        depth = query.shape[-1] // (num_heads + 2 * kv_num_heads)
        query, key, value = split_features(query, [heads * depth for heads in (num_heads, kv_num_heads, kv_num_heads)])
    q, k, v = split_heads(query, num_heads), split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    q = _normalized(q, q_norm_weight, q_norm_epsilon or qk_norm_epsilon)
    k = _normalized(k, k_norm_weight, k_norm_epsilon or qk_norm_epsilon)

    batch, _, queries, _ = q.shape
    total, cached = total_sequence_length, 0 if past_key is None else past_key.shape[2]
    fresh = k.shape[2]  # 0 in a layer that shares another's cache, which already holds this step's tokens
    if fresh != queries and (fresh != 0 or query_seqlens is not None):
        raise ModelError(f"expected a new key for each of {queries} queries, or none, but there are {fresh}")
    if total < queries or (query_seqlens is None and total > cached + fresh):
        raise InputError(f"total_sequence_length is {total}, with {cached} cached tokens and {fresh} new ones")
    capacity = max(total, cached)
    is_plain_prompt = causal and fresh != 0 and query_seqlens is None and same_size(total, queries)
    if is_plain_prompt and not isinstance(seqlens_k.source, Input) and seqlens_k.depends:
        # No length changes the result, so they are not worth computing only to be checked.
        seqlens_k = T.full(seqlens_k.shape, total - 1, seqlens_k.dtype)
    last = T.reshape(T.positions(seqlens_k, total, from_end=False), [batch])
    if query_seqlens is None:
        # A prompt is padded on the right, so a sequence that is shorter than it has no past.
        past = T.map([batch], lambda b: T.maximum(as_index(last[b]) + 1 - queries, 0))
    else:
        unpadded = T.reshape(T.positions(query_seqlens, queries + 1, from_end=False), [batch])
        past = T.positions(last + 1 - unpadded, min(cached, capacity - queries) + 1, from_end=False)

    if do_rotary:
        if cos_cache is None or sin_cache is None:
            raise ModelError("do_rotary needs cos_cache and sin_cache")
        limit, pairs = cos_cache.shape
        if position_ids is not None and query_seqlens is None and total == queries:
            rows = _counted_from_first(position_ids, batch, queries, limit)
        else:
            rows = _rotary_rows(position_ids, past, queries, total, limit)
        q, k = (rotated(x, cos_cache, sin_cache, lambda b, s: (rows[b, s],), pairs, rotary_interleaved) for x in (q, k))
    present_key, present_value = _written(past_key, k, past, capacity), _written(past_value, v, past, capacity)
    if fresh == 0 or query_seqlens is not None:
        present_key, present_value = _cleared(present_key, last), _cleared(present_value, last)

    def visible(b: Expr, _: Expr, row: Expr, column: Expr) -> Expr:
        distance = as_index(past[b]) + row - column
        if not causal:
            return column <= as_index(last[b])
        return (distance >= 0) & (distance < local_window_size) if local_window_size >= 0 else distance >= 0

    if head_sink is None and smooth_softmax == 1:
        head_sink = T.full([num_heads], 0, q.dtype)
    keep = T.map((batch, 1, queries, total), visible)
    stages = Attending(
        q,
        T.narrow(present_key, 2, 0, total),
        T.narrow(present_value, 2, 0, total),
        scale or None,
        bias=None if attention_bias is None else T.narrow(attention_bias, -1, 0, min(total, attention_bias.shape[-1])),
        keep=keep,
        softcap=softcap,
        sinks=None if head_sink is None else T.reshape(head_sink, [num_heads]),
    )
    if not is_shown:
        return merge_heads(stages.result()), present_key, present_value
    # onnxruntime shows a hidden key's score as 0, before the softmax as well as after it.
    scores = T.where(keep, stages.masked, 0.0) if qk_output == 1 else stages.weights
    return merge_heads(stages.result(fused=False)), present_key, present_value, labelled(scores, query.dtype)


def _normalized(x: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
    return x if weight is None else T.normalize(x, epsilon, centered=False) * weight


def _rotary_rows(position_ids: Tensor | None, past: Tensor, queries: Size, total: Size, limit: Size) -> Tensor:
    """The row of the rotary tables for each new token."""
    shape = past.shape[0], queries
    if position_ids is not None:
        if position_ids.ndim == 2 and shape[0] == 1 and position_ids.shape[1] > queries:  # spare ids are not read
            position_ids = T.narrow(position_ids, 1, 0, queries)
        return T.broadcast_to(T.positions(position_ids, limit, from_end=False), shape)
    if total > limit:
        raise InputError(f"the rotary tables have {limit} rows, which is too few for {total} tokens")
    return T.map(shape, lambda b, position: position + past[b])


def _counted_from_first(position_ids: Tensor, batch: Size, queries: Size, limit: Size) -> Tensor:
    """The rotary rows of a first prompt. By the schema, every sequence counts up from the very first position id."""
    given = T.narrow(T.reshape(position_ids, [position_ids.size]), 0, 0, 1)
    first = T.positions(given, limit - queries + 1, from_end=False)
    return T.map((batch, queries), lambda _, position: position + first[0])


def _written(cache: Tensor | None, new: Tensor, past: Tensor, capacity: Size) -> Tensor:
    """The cache with the new tokens written after each sequence's past, and zeros after them."""
    if cache is not None and T.replaced(cache.shape, 2, 0) != T.replaced(new.shape, 2, 0):
        raise ModelError(f"a cache {list(cache.shape)} does not fit new tokens {list(new.shape)}")
    if cache is not None and new.shape[2] == 0:
        return cache

    def element(b: Expr, head: Expr, position: Expr, feature: Expr) -> Any:
        offset = position - as_index(past[b])
        fresh = T.load_or(new, (b, head, offset, feature), 0.0)
        return fresh if cache is None else T.where(offset < 0, cache[b, head, position, feature], fresh)

    present = T.map(T.replaced(new.shape, 2, capacity), element, new.dtype)
    if cache is None or not may_grow(cache, 2) or capacity != (cached := cache.shape[2]) + new.shape[2]:
        return present

    def last(b: Expr, head: Expr, position: Expr, feature: Expr) -> Expr:
        return T.load_or(new, (b, head, position + cached - as_index(past[b]), feature), 0.0)

    head, tail = T.map(cache.shape, element, new.dtype), T.map(new.shape, last, new.dtype)
    return extending(present, Extension(cache, 2, head, tail, T.map(past.shape, lambda b: as_index(past[b]) == cached)))


def _cleared(cache: Tensor, last: Tensor) -> Tensor:
    """The cache with zeros after each sequence's last token."""
    return T.map(cache.shape, lambda *i: T.where(i[2] <= as_index(last[i[0]]), cache[i], 0.0), cache.dtype)
