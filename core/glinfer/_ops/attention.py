"""Attention and RotaryEmbedding."""

import functools
import math
import operator
from typing import Any

from glinfer import dtypes
from glinfer import tensor as T
from glinfer._ops.heads import Attending, after, merge_heads, rotated, split_heads
from glinfer._ops.table import Table
from glinfer.contracts import NodeInfo
from glinfer.errors import ModelError
from glinfer.ir import as_index
from glinfer.tensor import Expr, Size, Tensor

OPERATORS = Table()

_STAGES = ("scores", "capped", "masked", "weights")


@OPERATORS.op("Attention", since=23)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    nonpad_kv_seqlen: Tensor | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    qk_matmul_output_mode: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    node: NodeInfo,
) -> tuple[Tensor, ...]:
    """Whatever `softmax_precision` asks, the softmax is taken in float32, or in float64 for such inputs."""
    if (past_key is None) != (past_value is None) or (past_key is not None and nonpad_kv_seqlen is not None):
        raise ModelError("past_key and past_value come together, and never with nonpad_kv_seqlen")
    if min(left_window_size, right_window_size) < -1 or qk_matmul_output_mode not in range(len(_STAGES)):
        raise ModelError("a window size is below -1, or qk_matmul_output_mode is not one of 0 to 3")
    merged = q.ndim == 3
    if merged:
        q, k, v = split_heads(q, q_num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    k, v = after(past_key, k), after(past_value, v)
    past = 0 if past_key is None else past_key.shape[2]
    keep = _in_reach(
        q.shape[2], k.shape[2], past, nonpad_kv_seqlen, left_window_size, 0 if is_causal else right_window_size
    )
    bias = None
    if attn_mask is not None and attn_mask.dtype == dtypes.BOOL:
        allowed = _padded(attn_mask, k.shape[2], False)
        keep = allowed if keep is None else keep & allowed
    elif attn_mask is not None:
        bias = _padded(T.cast(attn_mask, q.dtype), k.shape[2], -math.inf)
    may_mask_a_row = attn_mask is not None or nonpad_kv_seqlen is not None or left_window_size >= 0
    stages = Attending(q, k, v, scale, bias, keep, softcap, zero_if_masked=may_mask_a_row)
    shown = [getattr(stages, _STAGES[qk_matmul_output_mode])] if any(node.outputs[3:]) else []
    y = stages.result(fused=not shown)
    return merge_heads(y) if merged else y, k, v, *shown


def _in_reach(queries: Size, keys: Size, past: Size, lengths: Tensor | None, left: int, right: int) -> Tensor | None:
    """Which keys lie within the window around each query, and before any padding. A side of -1 has no limit."""
    if lengths is None and left < 0 and right < 0:
        return None

    def element(b: Expr, _: Expr, query: Expr, key: Expr) -> Any:
        limits, position = [], query + past
        if lengths is not None:
            length = as_index(lengths[b])
            limits, position = [key < length], query + length - queries
        if left >= 0:
            limits.append(position - key <= left)
        if right >= 0:
            limits.append(key - position <= right)
        return functools.reduce(operator.and_, limits)

    return T.map((1 if lengths is None else lengths.size, 1, queries, keys), element)


def _padded(mask: Tensor, keys: Size, fill: Any) -> Tensor:
    """A mask may be shorter than the keys, and then hides the rest."""
    if not mask.ndim or mask.shape[-1] >= keys:
        return mask
    return T.map((*mask.shape[:-1], keys), lambda *index: T.load_or(mask, index, fill), mask.dtype)


@OPERATORS.op("RotaryEmbedding", since=23)
def rotary_embedding(
    x: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    position_ids: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = x if x.ndim == 4 else split_heads(x, num_heads)
    places, pairs = (heads.shape[0], heads.shape[2]), (rotary_embedding_dim or heads.shape[3]) // 2
    if position_ids is None:
        cos, sin = (T.broadcast_to(table, (*places, table.shape[-1])) for table in (cos_cache, sin_cache))
        y = rotated(heads, cos, sin, lambda b, s: (b, s), pairs, interleaved)
    else:
        rows = T.broadcast_to(T.positions(position_ids, cos_cache.shape[0]), places)
        y = rotated(heads, cos_cache, sin_cache, lambda b, s: (rows[b, s],), pairs, interleaved)
    return y if x.ndim == 4 else merge_heads(y)
