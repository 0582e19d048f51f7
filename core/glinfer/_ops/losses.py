"""The losses of a classifier."""

from typing import Any

from glinfer import dtypes
from glinfer import tensor as T
from glinfer._ops.operands import one_of
from glinfer._ops.table import Table
from glinfer.errors import ModelError
from glinfer.tensor import Expr, Tensor

OPERATORS = Table()


@OPERATORS.op("NegativeLogLikelihoodLoss", since=12)
def negative_log_likelihood(
    scores: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Tensor:
    one_of("reduction", reduction, "none", "sum", "mean")
    if scores.ndim < 2 or labels.shape != (scores.shape[0], *scores.shape[2:]):
        raise ModelError(f"labels of the shape {list(labels.shape)} do not fit scores of {list(scores.shape)}")
    if weights is not None and weights.shape != scores.shape[1:2]:
        raise ModelError(f"expected a weight for each of {scores.shape[1]} classes, not {list(weights.shape)}")
    counted = T.full(labels.shape, True, dtypes.BOOL) if ignore_index is None else labels != ignore_index
    classes = T.positions(T.where(counted, labels, 0), scores.shape[1], from_end=False)

    def weight(*i: Expr) -> Any:
        return T.where(counted[i], 1 if weights is None else weights[classes[i]], 0)

    shares = T.map(labels.shape, weight, scores.dtype)
    losses = T.map(labels.shape, lambda *i: T.where(counted[i], -scores[(i[0], classes[i], *i[1:])] * shares[i], 0))
    if reduction == "none":
        return losses
    total = T.reduce_axes("add", losses, range(labels.ndim))
    return total if reduction == "sum" else total / T.reduce_axes("add", shares, range(labels.ndim))


@OPERATORS.op("SoftmaxCrossEntropyLoss", since=12)
def softmax_cross_entropy(
    scores: Tensor, labels: Tensor, weights: Tensor | None = None, **attributes: Any
) -> tuple[Tensor, Tensor]:
    shifted = scores - T.reduce_axes("max", scores, [1], keepdims=True)
    # The greatest score's term, which is 1, stays out of the sum, so that a confident answer's small loss survives.
    is_greatest = shifted == 0
    others = T.reduce_axes("add", T.where(is_greatest, 0, T.exp(shifted)), [1], keepdims=True)
    ties = T.reduce_axes("add", T.cast(is_greatest, others.dtype), [1], keepdims=True) - 1
    log_probabilities = shifted - T.log1p(others + ties)
    return negative_log_likelihood(log_probabilities, labels, weights, **attributes), log_probabilities
