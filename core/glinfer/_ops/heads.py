"""What the attention operators share. Queries, keys and values are [batch, head, position, feature]."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from glinfer import tensor as T
from glinfer.errors import ModelError
from glinfer.tensor import Expr, Size, Tensor


def split_heads(x: Tensor, heads: Size | None) -> Tensor:
    """From [batch, position, head * feature]."""
    if not heads or heads < 0 or x.ndim != 3 or x.shape[2] % heads != 0:
        raise ModelError(f"cannot split {list(x.shape)} into {heads} heads")
    return T.transpose(T.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), [0, 2, 1, 3])


def merge_heads(x: Tensor) -> Tensor:
    """To [batch, position, head * feature]."""
    batch, heads, length, depth = x.shape
    return T.reshape(T.transpose(x, [0, 2, 1, 3]), (batch, length, heads * depth))


def after(past: Tensor | None, x: Tensor) -> Tensor:
    """A cache with new positions at its end."""
    return x if past is None else T.concat([past, x], 2)


def rotated(
    x: Tensor, cos: Tensor, sin: Tensor, row: Callable[[Expr, Expr], Any], pairs: Size, interleaved: int
) -> Tensor:
    """Rotate the first `pairs` pairs of each head's features. `row(batch, position)` indexes the tables' rows."""
    if cos.shape != sin.shape or not pairs <= cos.shape[-1] or not 0 < 2 * pairs <= x.shape[3]:
        raise ModelError(f"cannot rotate {2 * pairs} of {x.shape[3]} features by tables {list(cos.shape)}")

    def element(b: Expr, h: Expr, s: Expr, d: Expr) -> Any:
        if interleaved:
            pair, is_first, partner = d // 2, d % 2 < 1, d + 1 - d % 2 * 2
        else:
            pair, is_first, partner = d % pairs, d < pairs, (d + pairs) % (2 * pairs)
        angle = (*row(b, s), pair)
        turned = x[b, h, s, partner] * sin[angle]
        return T.where(d < 2 * pairs, x[b, h, s, d] * cos[angle] + T.where(is_first, -turned, turned), x[b, h, s, d])

    return T.map(x.shape, element, x.dtype)


@dataclass(frozen=True, eq=False)
class Attending:
    """Attention, and the stages that an operator may be asked for. Keys and values may have fewer heads."""

    q: Tensor
    k: Tensor
    v: Tensor
    scale: float | None = None
    bias: Tensor | None = None
    keep: Tensor | None = None
    softcap: float = 0.0
    sinks: Tensor | None = None  # for each head, the score of one more key, which has no value
    zero_if_masked: bool = False  # whether a query that sees no key gives zeros

    def __post_init__(self) -> None:
        q, k, v = (x.shape for x in (self.q, self.k, self.v))
        if {len(q), len(k), len(v)} != {4} or k[:3] != v[:3] or q[0] != k[0] or k[1] < 1 or q[1] % k[1] != 0:
            raise ModelError(f"cannot attend with queries {list(q)}, keys {list(k)} and values {list(v)}")
        for mask in (self.bias, self.keep):
            if mask is not None:
                T.broadcast_to(mask, (*q[:3], k[2]))

    def result(self, *, fused: bool = True) -> Tensor:
        """Not `fused`, it shares the work of the stages."""
        values = self._for_each_head(self.v)
        if not fused or self.softcap > 0 or self.sinks is not None:
            return T.matmul(self.weights, values)
        keys = self._for_each_head(self.k)
        return self._zero_where_masked(T.attention(self.q, keys, values, self._scale, bias=self.bias, keep=self.keep))

    @functools.cached_property
    def scores(self) -> Tensor:
        return T.matmul(self.q, T.move_axis(self._for_each_head(self.k), -1, -2)) * self._scale

    @functools.cached_property
    def capped(self) -> Tensor:
        return T.tanh(self.scores / self.softcap) * self.softcap if self.softcap > 0 else self.scores

    @functools.cached_property
    def masked(self) -> Tensor:
        scores = self.capped if self.keep is None else T.where(self.keep, self.capped, -math.inf)
        return scores if self.bias is None else scores + self.bias

    @functools.cached_property
    def weights(self) -> Tensor:
        scores, sinks = self.masked, self.sinks
        if sinks is not None:
            extra = T.map((*scores.shape[:3], 1), lambda _, head, *__: sinks[head], scores.dtype)
            return T.narrow(T.softmax(T.concat([scores, extra], 3)), 3, 0, scores.shape[3])
        return self._zero_where_masked(T.softmax(scores))

    def _zero_where_masked(self, rows: Tensor) -> Tensor:
        """The masks alone tell which queries see no key, so a NaN that came from the data is kept."""
        mask = (
            self.bias if self.keep is None else T.where(self.keep, 0.0 if self.bias is None else self.bias, -math.inf)
        )
        if not self.zero_if_masked or mask is None:
            return rows
        greatest = T.reduce_axes("max", mask, [-1], keepdims=True) if mask.ndim else mask
        return T.elementwise(lambda x, hidden: T.where(hidden, 0.0, x), rows, greatest == -math.inf)

    @property
    def _scale(self) -> float:
        return 1 / math.sqrt(self.q.shape[3] or 1) if self.scale is None else self.scale

    def _for_each_head(self, x: Tensor) -> Tensor:
        heads = self.q.shape[1]
        if heads == x.shape[1]:
            return x
        return T.map(T.replaced(x.shape, 1, heads), lambda b, h, *i: x[(b, h // (heads // x.shape[1]), *i)], x.dtype)
