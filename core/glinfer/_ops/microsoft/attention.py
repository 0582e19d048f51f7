"""Attention, MultiHeadAttention and RotaryEmbedding."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from glinfer import tensor as T
from glinfer._ops.heads import Attending, after, merge_heads, rotated, split_heads
from glinfer._ops.microsoft.fused import labelled
from glinfer._ops.microsoft.quantized import matmul_integer_to_float
from glinfer._ops.products import plus
from glinfer._ops.table import Table
from glinfer.contracts import NodeInfo
from glinfer.dtypes import FLOAT32
from glinfer.errors import InputError, ModelError, UnsupportedError
from glinfer.ir import as_index
from glinfer.tensor import Expr, Size, Tensor

OPERATORS = Table("com.microsoft")


def split_features(x: Tensor, widths: Sequence[Size]) -> list[Tensor]:
    """Split packed queries, keys and values along the last axis, into parts of the given widths."""
    if sum(widths) != x.shape[-1]:
        raise ModelError(f"cannot split {list(x.shape)} into parts of the widths {list(widths)}")
    return [T.narrow(x, -1, sum(widths[:n]), width) for n, width in enumerate(widths)]


def _padding_bias(mask: Tensor, q: Tensor, keys: Size, filter_value: float) -> Tensor:
    """The bias that a padding mask adds to the attention scores.

    A mask of rank 2 or 3 has a flag for each key. One of rank 1 begins with where each sequence ends. That is followed
    by nothing, by where each starts, or by 2 * batch + 2 offsets that are not needed here.
    """
    batch, _, queries, _ = q.shape
    if mask.ndim == 4:
        raise UnsupportedError("it does not handle a mask of rank 4")
    flags = (batch, keys), (1, keys), (batch, 1), (batch, queries, keys)
    if mask.shape not in ((batch,), (2 * batch,), (3 * batch + 2,), *flags):
        raise ModelError(f"a mask {list(mask.shape)} is not one for {batch} sequences of {keys} keys")

    def element(b: Expr, _: Expr, query: Expr, key: Expr) -> Any:
        if mask.ndim > 1:
            visible = T.broadcast_load(mask, (b, key) if mask.ndim == 2 else (b, query, key)) > 0
        else:
            visible = key < as_index(mask[b])
            if mask.size == 2 * batch:
                visible &= key >= as_index(mask[b + batch])
        return T.where(visible, 0.0, filter_value)

    return T.map((batch, 1, queries if mask.ndim == 3 else 1, keys), element, q.dtype)


def _attending(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    past: Size,
    mask: Tensor | None,
    bias: Tensor | None,
    *,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = -10000.0,
) -> Attending:
    queries, keys, keep = q.shape[2], k.shape[2], None
    if mask is not None:
        padding = _padding_bias(mask, q, keys, mask_filter_value)
        bias = padding if bias is None else bias + padding
    if unidirectional and queries > 1:
        keep = T.map((queries, keys), lambda query, key: key <= query + past)
    return Attending(q, k, v, scale or None, bias, keep)


def _cached(past: Tensor | None, new: Tensor, length: Size | None) -> tuple[Tensor, Tensor]:
    """The keys or values to attend to, and the cache to return.

    With no `length` the cache grows. With one, it has a fixed size, and the new tokens overwrite those after `length`.
    """
    if past is None or length is None:
        grown = after(past, new)
        return grown, grown
    if T.replaced(past.shape, 2, 0) != T.replaced(new.shape, 2, 0):
        raise ModelError(f"a cache {list(past.shape)} does not fit new tokens {list(new.shape)}")
    if not 0 <= length <= past.shape[2] - new.shape[2]:
        raise InputError(
            f"past_sequence_length is {length}, with {new.shape[2]} new tokens and a cache of {past.shape[2]}"
        )
    present = T.map(past.shape, lambda *i: T.load_or(new, T.replaced(i, 2, i[2] - length), past[i]), new.dtype)
    return T.narrow(present, 2, 0, length + new.shape[2]), present


def _rotated_by_position(x: Tensor, first: Size, features: Size) -> Tensor:
    """GPT-NeoX's rotary embedding of each head's leading features, for tokens from position `first` on."""
    pairs = int(features) // 2

    def angle(token: Expr, pair: Expr) -> Any:
        return T.cast(token + first, FLOAT32) / 10000.0 ** (T.cast(pair, FLOAT32) / pairs)

    cos = T.map((x.shape[2], pairs), lambda *i: T.cos(angle(*i)))
    sin = T.map((x.shape[2], pairs), lambda *i: T.sin(angle(*i)))
    return rotated(x, cos, sin, lambda _, token: (token,), pairs, interleaved=0)


def _self_attention(
    projected: Tensor,
    mask: Tensor | None,
    past: Tensor | None,
    bias: Tensor | None = None,
    past_length: Size | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[Size] = (),
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
    **masking: Any,
) -> tuple[Tensor, ...]:
    """What Attention and QAttention compute after their projection. `past` stacks the cached keys and values."""
    if past is None or not past_present_share_buffer:
        past_length = None
    elif past_length is None:
        raise ModelError("past_present_share_buffer needs the input past_sequence_length")
    parts = split_features(projected, qkv_hidden_sizes or [projected.shape[-1] // 3] * 3)
    q, k, v = (split_heads(x, num_heads) for x in parts)
    past_key, past_value = (
        None if past is None else T.reshape(T.narrow(past, 0, n, 1), past.shape[1:]) for n in (0, 1)
    )
    v, present_value = _cached(past_value, v, past_length)
    first = v.shape[2] - q.shape[2]
    if do_rotary:
        q, k = (_rotated_by_position(x, first, rotary_embedding_dim or x.shape[3]) for x in (q, k))
    k, present_key = _cached(past_key, k, past_length)
    y = merge_heads(_attending(q, k, v, first, mask, bias, **masking).result())
    if k.shape != v.shape:
        return (y,)
    return y, T.concat([T.reshape(x, (1, *x.shape)) for x in (present_key, present_value)], 0)


@OPERATORS.op("Attention")
def attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask_index: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_sequence_length: T.Int | None = None,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    projected = plus(T.matmul(x, weights), bias)
    return _self_attention(projected, mask_index, past, attention_bias, past_sequence_length, **attributes)


@OPERATORS.op("QAttention")
def quantized_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask_index: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    projected = matmul_integer_to_float(x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    return _self_attention(projected, mask_index, past, **attributes)


@OPERATORS.op("MultiHeadAttention")
def multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    key_padding_mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_sequence_length: T.Int | None = None,
    cache_indirection: Tensor | None = None,
    *,
    num_heads: int,
    node: NodeInfo,
    **masking: Any,
) -> tuple[Tensor, ...]:
    parts = [part for x in (query, key, value) if x is not None for part in _unstacked(x)]
    if len(parts) != 3 or (past_key is None) != (past_value is None):
        raise ModelError("expected a query, a key and a value, packed or not, and past_key together with past_value")
    if bias is not None:
        # Keys and values that already have heads come from a cache, and have had their bias.
        biases = split_features(bias, [x.shape[2] if x.ndim == 3 else x.shape[1] * x.shape[3] for x in parts])
        parts = [x + own if x.ndim == 3 else x for x, own in zip(parts, biases, strict=True)]
    q, k, v = (x if x.ndim == 4 else split_heads(x, num_heads) for x in parts)
    past = 0 if past_key is None else past_key.shape[2] if past_sequence_length is None else past_sequence_length
    k, present_key = _cached(past_key, k, past_sequence_length)
    v, present_value = _cached(past_value, v, past_sequence_length)
    if cache_indirection is not None and past_sequence_length is not None and past > 0:
        k, v = _along_beams(k, v, cache_indirection, past)
    stages = _attending(q, k, v, past, key_padding_mask, attention_bias, **masking)
    if not any(node.outputs[3:]):
        return merge_heads(stages.result()), present_key, present_value
    scores = stages.masked
    if stages.keep is not None:  # onnxruntime shows a later key's score as the lowest finite number
        scores = T.where(stages.keep, scores, float(np.finfo(q.dtype).min))
    return merge_heads(stages.result(fused=False)), present_key, present_value, labelled(scores, q.dtype)


def _along_beams(k: Tensor, v: Tensor, indirection: Tensor, past: Size) -> tuple[Tensor, Tensor]:
    """Keys and values as a beam search sees them: `indirection` names the beam that holds each of the past tokens."""
    if indirection.ndim != 3 or T.product(indirection.shape[:2]) != k.shape[0] or indirection.shape[2] < past:
        raise ModelError(f"cache_indirection {list(indirection.shape)} does not fit keys {list(k.shape)}")
    beams = indirection.shape[1]
    sources = T.positions(T.narrow(indirection, 2, 0, past), beams, from_end=False)

    def gathered(x: Tensor) -> Tensor:
        def element(b: Expr, head: Expr, position: Expr, feature: Expr) -> Expr:
            row = T.where(position < past, b // beams * beams + as_index(sources[b // beams, b % beams, position]), b)
            return x[row, head, position, feature]

        return T.map(x.shape, element, x.dtype)

    return gathered(k), gathered(v)


def _unstacked(x: Tensor) -> list[Tensor]:
    """Split a packed QKV or KV input [batch, position, head, part, feature] into its parts. Any other is one part."""
    if x.ndim != 5:
        return [x]
    batch, length, heads, count, depth = x.shape
    return [T.reshape(T.narrow(x, 3, n, 1), (batch, length, heads * depth)) for n in range(int(count))]


@OPERATORS.op("RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    position_ids: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,
) -> Tensor:
    """Rotate each head by its token's row of the tables. `scale` and `is_packed_batching` do not change the result."""
    limit, pairs = cos_cache.shape
    heads = x if x.ndim == 4 else split_heads(x, num_heads or x.shape[-1] // (2 * pairs))
    batch, _, length, depth = heads.shape
    if position_ids.size == 1:  # the position of the first token
        first = T.reshape(T.positions(position_ids, limit - length + 1, from_end=False), ())
        rows = T.map((batch, length), lambda _, position: position + first[()])
    else:
        rows = T.broadcast_to(T.positions(position_ids, limit, from_end=False), (batch, length))
    y = rotated(
        heads, cos_cache, sin_cache, lambda b, s: (rows[b, s],), (rotary_embedding_dim or depth) // 2, interleaved
    )
    return y if x.ndim == 4 else merge_heads(y)
