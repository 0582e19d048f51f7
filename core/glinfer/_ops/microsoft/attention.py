"""Attention, MultiHeadAttention and RotaryEmbedding."""

from collections.abc import Sequence
from typing import Any

from glinfer import tensor as T
from glinfer._ops.heads import Attending, after, merge_heads, rotated, split_heads
from glinfer._ops.microsoft.quantized import matmul_integer_to_float
from glinfer._ops.products import plus
from glinfer._ops.table import Table
from glinfer.contracts import NodeInfo
from glinfer.errors import ModelError, UnsupportedError
from glinfer.ir import as_index
from glinfer.tensor import Expr, Size, Tensor

OPERATORS = Table("com.microsoft")


def split_features(x: Tensor, widths: Sequence[Size]) -> list[Tensor]:
    """Queries, keys and values that lie side by side along the last axis."""
    if sum(widths) != x.shape[-1]:
        raise ModelError(f"cannot split {list(x.shape)} into parts of the widths {list(widths)}")
    return [T.narrow(x, -1, sum(widths[:n]), width) for n, width in enumerate(widths)]


def _padding_bias(mask: Tensor, q: Tensor, keys: Size, filter_value: float) -> Tensor:
    """What a mask adds to the scores. It has a flag for each key, or each sequence's end and perhaps its start."""
    batch, _, queries, _ = q.shape
    if mask.shape not in ((batch,), (2 * batch,), (batch, keys), (1, keys), (batch, 1), (batch, queries, keys)):
        raise UnsupportedError(f"a mask {list(mask.shape)} is not one for {batch} sequences of {keys} keys")

    def element(b: Expr, _: Expr, query: Expr, key: Expr) -> Any:
        if mask.ndim > 1:
            visible = T.broadcast_load(mask, (b, key) if mask.ndim == 2 else (b, query, key)) > 0
        else:
            visible = key < as_index(mask[b])
            if mask.size != batch:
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


def _self_attention(
    projected: Tensor,
    mask: Tensor | None,
    past: Tensor | None,
    bias: Tensor | None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[Size] = (),
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
    **masking: Any,
) -> tuple[Tensor, ...]:
    if do_rotary or past_present_share_buffer:
        raise UnsupportedError("it does not handle do_rotary or past_present_share_buffer")
    parts = split_features(projected, qkv_hidden_sizes or [projected.shape[-1] // 3] * 3)
    q, k, v = (split_heads(x, num_heads) for x in parts)
    if past is not None:
        k, v = (after(T.reshape(T.narrow(past, 0, n, 1), past.shape[1:]), x) for n, x in enumerate((k, v)))
    y = merge_heads(_attending(q, k, v, k.shape[2] - q.shape[2], mask, bias, **masking).result())
    return (y, T.concat([T.reshape(x, (1, *x.shape)) for x in (k, v)], 0)) if k.shape == v.shape else (y,)


@OPERATORS.op("Attention")
def attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask_index: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    return _self_attention(plus(T.matmul(x, weights), bias), mask_index, past, attention_bias, **attributes)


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
    return _self_attention(projected, mask_index, past, None, **attributes)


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
    k, v, past = after(past_key, k), after(past_value, v), 0 if past_key is None else past_key.shape[2]
    stages = _attending(q, k, v, past, key_padding_mask, attention_bias, **masking)
    shown = [stages.masked] if any(node.outputs[3:]) else []
    return merge_heads(stages.result(fused=not shown)), k, v, *shown


def _unstacked(x: Tensor) -> list[Tensor]:
    """The parts of a packed input [batch, position, head, part, feature], or else the input."""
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
    if scale not in (0, 1) or is_packed_batching:
        raise UnsupportedError("it does not handle a scale or packed batching")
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
