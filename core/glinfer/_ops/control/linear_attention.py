"""The LinearAttention of com.microsoft. One token is put in line, and a longer sequence replays one plan for each.

Axes: b is the member of the batch, h the head, k a feature of the keys and v one of the values.
"""

import math
from typing import Any

import numpy as np

from glinfer import dtypes
from glinfer import tensor as T
from glinfer._ops.control import pieces
from glinfer._ops.heads import split_heads
from glinfer._ops.operands import one_of
from glinfer._ops.table import Table
from glinfer.contracts import NodeInfo
from glinfer.errors import ModelError, UnsupportedError
from glinfer.ir import as_index
from glinfer.ir.sizes import NeedsRunError
from glinfer.tensor import Expr, Tensor

OPERATORS = Table("com.microsoft")


@OPERATORS.op("LinearAttention")
@OPERATORS.op("LinearAttention", kind="control")
def linear_attention(
    q: Any,
    k: Any,
    v: Any,
    state: Any = None,
    decay: Any = None,
    beta: Any = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    update_rule: str = "gated_delta",
    scale: float = 0.0,
    chunk_size: int = 0,
    state_window: int = 0,
    info: NodeInfo,
) -> tuple[Any, ...]:
    """`chunk_size` is a hint for onnxruntime's kernels."""
    one_of("update_rule", update_rule, "linear", "gated", "delta", "gated_delta")
    gated, delta = "gated" in update_rule, "delta" in update_rule
    if (gated and decay is None) or (delta and beta is None):
        raise ModelError(f"the rule {update_rule} lacks its decay or its beta")
    if state_window:
        raise UnsupportedError("it does not handle a state_window")
    length = q.shape[1]
    if isinstance(q, Tensor) and length > 1:
        raise NeedsRunError
    inputs = [pieces.on_device(info, x) for x in (q, k, v, decay if gated else None, beta if delta else None)]
    rows = []
    for time in range(max(int(length), 1)):  # with no tokens, a step over zeros changes nothing and tells the shapes
        operands = *inputs, state, np.array(time, np.int32)
        state, row = info.compute(_step, *operands, query_heads=q_num_heads, heads=kv_num_heads, scale=scale)
        rows.append(row)
    return tuple(info.compute(_finish, pieces.stack(info, rows, 1), q, state))


def _step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    decay: Tensor | None,
    beta: Tensor | None,
    state: Tensor | None,
    time: Tensor,
    *,
    query_heads: int,
    heads: int,
    scale: float,
) -> list[Tensor]:
    """The state [b, h, k, v] after one token, and that token's output."""
    if any(x is not None and x.shape[:2] != q.shape[:2] for x in (k, v, decay, beta)):
        raise ModelError("its inputs differ in batch or in length")
    now, q, v = as_index(time[()]), split_heads(q, query_heads), split_heads(v, heads)
    batch, _, _, depth = q.shape
    keys, shape = split_heads(k, k.shape[2] // depth), (batch, heads, depth, v.shape[3])
    most = max(heads, query_heads)
    if keys.shape[3] != depth or heads % keys.shape[1] != 0 or most % min(heads, query_heads):
        raise ModelError(f"cannot share {query_heads} heads of queries and {keys.shape[1]} of keys among {heads}")
    if state is not None and state.shape != shape:
        raise ModelError(f"the state must have the shape {list(shape)}, not {list(state.shape)}")

    def key(b: Expr, h: Expr, feature: Expr) -> Expr:
        return keys[b, h // (heads // keys.shape[1]), now, feature]

    kept = T.full(shape, 0, dtypes.FLOAT32) if state is None else state
    if decay is not None:
        rates = T.broadcast_to(split_heads(decay, heads), (batch, heads, q.shape[2], depth))
        kept = kept * T.map((*shape[:3], 1), lambda b, h, feature, _: T.exp(rates[b, h, now, feature]))
    news = T.map((batch, heads, shape[3]), lambda b, h, feature: v[b, h, now, feature])
    if beta is not None:
        speeds = T.broadcast_to(beta, (batch, q.shape[2], heads))
        recalled = T.reduce("add", news.shape, [depth], lambda i, r: kept[(*i[:2], *r, i[2])] * key(*i[:2], *r))
        news = (news - recalled) * T.map((batch, heads, 1), lambda b, h, _: speeds[b, now, h])
    updated = T.stored(T.map(shape, lambda *i: kept[i] + key(*i[:3]) * news[(*i[:2], i[3])], dtypes.FLOAT32))

    def term(i: Any, r: Any) -> Expr:
        b, h, feature = i
        return q[b, h // (most // query_heads), now, r[0]] * updated[b, h // (most // heads), r[0], feature]

    read = T.reduce("add", (batch, most, shape[3]), [depth], term) * (scale or 1 / math.sqrt(depth))
    return [updated, T.reshape(read, (batch, most * shape[3]))]


def _finish(rows: Tensor, q: Tensor, state: Tensor) -> list[Tensor]:
    results = T.narrow(rows, 1, 0, q.shape[1]), state
    return [T.cast(x, q.dtype) for x in results]
