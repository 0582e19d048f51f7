"""Softmax, Norm and Attention: primitives that work along the last axis, each with its plain expansion."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from glinfer.dtypes import DType
from glinfer.errors import ModelError
from glinfer.ir.expr import cast
from glinfer.ir.graph import Primitive, Tensor, broadcast_shape, elementwise
from glinfer.ir.node import Expr
from glinfer.ir.sizes import at_most, is_empty, product
from glinfer.tensor import math
from glinfer.tensor.products import matmul
from glinfer.tensor.views import broadcast_to, full, move_axis


@dataclass(frozen=True, eq=False)
class Softmax(Primitive):
    """Softmax along the last axis."""

    reads_once = True
    x: Tensor

    def expand(self) -> Tensor:
        weights: Tensor = math.exp(self.x - math.reduce_axes("max", self.x, [-1], keepdims=True))
        return weights / math.reduce_axes("add", weights, [-1], keepdims=True)


@dataclass(frozen=True, eq=False)
class Norm(Primitive):
    """Each row, less its mean if `centered`, over the root of its mean square plus `epsilon`."""

    reads_once = True
    x: Tensor
    epsilon: float
    centered: bool

    def expand(self) -> Tensor:
        x = self.x - math.mean(self.x, [-1], keepdims=True) if self.centered else self.x
        spread: Tensor = math.sqrt(math.mean(x * x, [-1], keepdims=True) + self.epsilon)
        return x / spread


@dataclass(frozen=True, eq=False)
class Attention(Primitive):
    """softmax(where(keep, q kᵀ * scale, fill) + bias) v. All operands have the whole batch shape."""

    q: Tensor  # [*batch, queries, depth]
    k: Tensor  # [*batch, keys, depth]
    v: Tensor  # [*batch, keys, width]
    scale: float
    bias: Tensor | None  # [*batch, queries, keys], as is `keep`
    keep: Tensor | None
    fill: float
    zero_if_masked: bool  # whether weights that are NaN, as in a row of only -inf, count as 0
    #: The model's own casts to half floats. Before `scale`, q kᵀ is multiplied by each factor and then cast.
    product_casts: tuple[tuple[float, DType], ...] = ()
    score_cast: DType | None = None  # just before the softmax
    weight_cast: DType | None = None  # just after it

    def score(self, product: Any, keep: Any, bias: Any) -> Any:
        """What the softmax reads, given q kᵀ and the masks: as tensors, or as one element of each."""
        for factor, dtype in self.product_casts:
            product = _rounded(product * factor, dtype)
        score = product * self.scale
        if keep is not None:
            score = math.where(keep, score, self.fill)
        return _rounded(score if bias is None else score + bias, self.score_cast)

    def expand(self) -> Tensor:
        scores = self.score(matmul(self.q, move_axis(self.k, -1, -2)), self.keep, self.bias)
        weights = _rounded(softmax(scores), self.weight_cast)
        if self.zero_if_masked:
            weights = elementwise(lambda w: math.where(math.isnan(w), 0.0, w), weights)
        return matmul(weights, self.v)


def _rounded(x: Tensor | Expr, dtype: DType | None) -> Any:
    """x rounded to a half float, even if it is a tensor of that type, which may hold wider values."""
    if dtype is None:
        return x
    return cast(x, dtype) if isinstance(x, Expr) else elementwise(lambda value: cast(value, dtype), x, dtype=dtype)


def along(axis: int, x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply a function of the last axis along another."""
    return move_axis(function(move_axis(x, axis, -1)), -1, axis)


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    return x if is_empty(x.size) else along(axis, x, lambda rows: Tensor(rows.shape, x.dtype, Softmax(rows)))


def normalize(x: Tensor, epsilon: float, *, centered: bool = True) -> Tensor:
    """Layer normalisation along the last axis, or RMS normalisation if not `centered`, with no scale or bias."""
    return x if is_empty(x.size) else Tensor(x.shape, x.dtype, Norm(x, float(epsilon), centered))


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    *,
    bias: Tensor | None = None,
    keep: Tensor | None = None,
    fill: float = float("-inf"),
    zero_if_masked: bool = False,
    product_casts: Sequence[tuple[float, DType]] = (),
    score_cast: DType | None = None,
    weight_cast: DType | None = None,
) -> Tensor:
    """See `Attention`. The batch axes, `bias` and `keep` broadcast."""
    if q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ModelError(f"cannot attend with queries {list(q.shape)}, keys {list(k.shape)} and values {list(v.shape)}")
    batch = broadcast_shape(*(x.shape[:-2] for x in (q, k, v, bias, keep) if x is not None))
    shape = (*batch, q.shape[-2], v.shape[-1])
    # One guard covers both ways to have no keys: only with queries does that need an answer.
    if is_empty(product(shape)) or k.shape[-2] < at_most(1, product(shape)):
        return full(shape, 0, q.dtype)
    q, k, v = (broadcast_to(x, (*batch, *x.shape[-2:])) for x in (q, k, v))
    bias, keep = (None if x is None else broadcast_to(x, (*shape[:-1], k.shape[-2])) for x in (bias, keep))
    casts = tuple(product_casts), score_cast, weight_cast
    return Tensor(shape, q.dtype, Attention(q, k, v, float(scale), bias, keep, float(fill), zero_if_masked, *casts))
