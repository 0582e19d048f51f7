"""Recognises attention: a product, then scales and masks, a softmax, and another product."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from glinfer import ir
from glinfer import tensor as T
from glinfer._passes.graphs import aliases, only_feeds, readers_of, tabulate, varies_with
from glinfer._passes.patterns import Matcher, anything, call, either, element_of, number
from glinfer.dtypes import DType
from glinfer.ir import Expr, Tensor
from glinfer.ir.expr import ROUNDINGS
from glinfer.tensor import MatMul, Softmax

_log = logging.getLogger("glinfer")
#: The most operations on the scores, not counting casts.
_MAX_OPERATIONS = 6
#: Adding a score to a number below this leaves that number.
_ABSORBING = -1e38

inner, other, condition = map(anything, ("inner", "other", "condition"))
_GUARDED = call("where", call("isnan", other), 0, inner)
_SCALED = either(inner * number("factor"), inner / number("divisor"))
_ON_SCORES = {
    "add": inner + other,
    "subtract": inner - other,
    "keep": call("where", condition, inner, other),
    "drop": call("where", condition, other, inner),
    "floor": call("max", inner, number("other")),
}


@dataclass(frozen=True)
class _Scores:
    """where(keep, product * scale, fill) + bias, at one query and key. The casts are those of `Attention`."""

    product: Expr
    scale: float = 1.0
    keep: Expr | None = None
    fill: float = 0.0
    bias: Expr | None = None
    product_casts: tuple[tuple[float, DType], ...] = ()
    score_cast: DType | None = None

    def cast(self, dtype: DType) -> _Scores:
        if self.keep is None and self.bias is None:
            return _Scores(self.product, product_casts=(*self.product_casts, (self.scale, dtype)))
        return replace(self, score_cast=dtype)

    def times(self, factor: float) -> _Scores:
        bias = None if self.bias is None else self.bias * factor
        return replace(self, scale=self.scale * factor, fill=self.fill * factor, bias=bias)

    def plus(self, bias: Expr) -> _Scores:
        return replace(self, bias=bias if self.bias is None else self.bias + bias)

    def masked(self, keep: Expr, fill: Expr) -> _Scores:
        if fill.op == "const" and self.keep is None and self.bias is None:
            return replace(self, keep=keep, fill=float(fill.value))
        bias = ir.const(0, fill.dtype) if self.bias is None else self.bias
        if self.keep is not None:
            bias = T.where(self.keep, bias, bias + self.fill)
        both = keep if self.keep is None else keep & self.keep
        return replace(self, keep=both, fill=0.0, bias=T.where(keep, bias, fill))


@dataclass(frozen=True)
class _Weights:
    """An element of a softmax, which may be cast, and may be replaced by 0 where it is NaN."""

    softmax: Expr
    cast: DType | None
    guarded: bool


def recognise_attention(outputs: Sequence[Tensor]) -> None:
    tensors = ir.topological(outputs)
    if not any(isinstance(tensor.source, Softmax) for tensor in tensors):
        return
    matcher, readers = Matcher(), readers_of(tensors)
    for tensor in tensors:
        if isinstance(tensor.source, MatMul) and (fused := _fused(matcher, tensor, readers)) is not None:
            tensor.become(fused)


def _fused(matcher: Matcher, result: Tensor, readers: Mapping[Tensor, list[Tensor]]) -> Tensor | None:
    """The attention that a product of weights and values ends, if it ends one."""
    assert isinstance(result.source, MatMul)
    shape, values = result.source.a.shape, result.source.b
    axes = ir.variables(shape)
    if (weights := _weights(matcher, result.source.a[axes])) is None:
        return None
    softmax = weights.softmax
    reason = "its softmax does not run over the keys"
    if _runs_over_keys(softmax, axes, shape):
        reason = "its scores are not a scaled and masked product"
        for scores in _readings(matcher, softmax.value.source.x[softmax.args], _MAX_OPERATIONS):
            product = scores.product
            if not _runs_over_keys(product, axes, shape) or any(varies_with(i, axes[-2]) for i in product.args[:-2]):
                reason = "its scores are rearranged across queries or keys"
            elif not only_feeds(product.value, result, readers, Softmax):
                reason = "its scores or its weights have another reader"
            else:
                return _attention(matcher, scores, axes, shape, values, weights)
    _log.debug("%s is not fused as attention: %s", ", ".join(result.origin), reason)
    return None


def _weights(matcher: Matcher, weight: Expr) -> _Weights | None:
    weight, outer_cast = _uncast(matcher, weight)
    guard = matcher.first(_GUARDED, weight)
    weight, inner_cast = _uncast(matcher, guard["inner"] if guard else weight)
    found = matcher.first(element_of(Softmax, "softmax"), weight)
    casts = [dtype for dtype in {outer_cast, inner_cast} if dtype is not None]
    if found is None or len(casts) > 1:
        return None
    if guard and matcher.definition(_uncast(matcher, guard["other"])[0]) is not found["softmax"]:
        return None
    return _Weights(found["softmax"], casts[0] if casts else None, guard is not None)


def _uncast(matcher: Matcher, value: Expr) -> tuple[Expr, DType | None]:
    """A value as another one that is cast, once or again and again, to one type of half float."""
    dtype = next((dtype for dtype, op in ROUNDINGS.items() if matcher.definition(value).op == op), None)
    while dtype is not None and matcher.definition(value).op == ROUNDINGS[dtype]:
        value = matcher.definition(value).args[0]
    return value, dtype


def _runs_over_keys(load: Expr, axes: Sequence[Expr], shape: ir.Shape) -> bool:
    whole_row = ir.same_size(load.value.shape[-1], shape[-1]) and load.args[-1] is axes[-1]
    return whole_row and not any(varies_with(index, axes[-1]) for index in load.args[:-1])


def _readings(matcher: Matcher, score: Expr, operations: int) -> Iterator[_Scores]:
    """Each way to read a score as a product under at most so many operations."""
    score, dtype = _uncast(matcher, score)
    for scores in _uncast_readings(matcher, score, operations):
        yield scores if dtype is None else scores.cast(dtype)


def _uncast_readings(matcher: Matcher, score: Expr, operations: int) -> Iterator[_Scores]:
    def before(operand: Expr) -> Iterator[_Scores]:
        """The cast of masked scores is the last thing that the kernel does to them."""
        return (scores for scores in _readings(matcher, operand, operations - 1) if scores.score_cast is None)

    if (found := matcher.first(element_of(MatMul, "product"), score)) is not None:
        yield _Scores(found["product"])
    if not operations:
        return
    unscaled, factor = _unscaled(matcher, score)
    if unscaled is not score:
        yield from (scores.times(factor) for scores in before(unscaled))
    for kind, pattern in _ON_SCORES.items():
        for found in matcher.all(pattern, score, {}):
            operand = found["other"]
            for scores in before(found["inner"]):
                if kind in ("add", "subtract"):
                    yield scores.plus(operand if kind == "add" else -operand)
                elif kind in ("keep", "drop"):
                    keep = found["condition"] if kind == "keep" else ~found["condition"]
                    fill = matcher.definition(operand)
                    yield scores.masked(keep, fill if fill.op == "const" else operand)
                elif operand.value < _ABSORBING and scores.keep is None and scores.bias is not None:
                    yield replace(scores, bias=T.maximum(scores.bias, operand))


def _unscaled(matcher: Matcher, value: Expr) -> tuple[Expr, float]:
    """A value as another one times a positive number."""
    found = matcher.first(_SCALED, value)
    if found is not None:
        given = float(found.get("factor", found.get("divisor", value)).value)
        if 0 < given < math.inf:
            return found["inner"], given if "factor" in found else 1 / given
    return value, 1.0


def _unscaled_operand(matcher: Matcher, element: Expr) -> tuple[Expr, float]:
    """As `_unscaled`, but a query or a key that must be rounded keeps its scale."""
    is_rounded = any(alias.op == "load" and alias.value._must_round for alias in aliases(element))
    return (element, 1.0) if is_rounded else _unscaled(matcher, element)


def _attention(
    matcher: Matcher, scores: _Scores, axes: Sequence[Expr], shape: ir.Shape, values: Tensor, weights: _Weights
) -> Tensor:
    product, index = scores.product.value.source, scores.product.args
    depth = product.a.shape[-1]
    feature = ir.variable("feature", depth)
    query, query_scale = _unscaled_operand(matcher, product.a[(*index[:-1], feature)])
    key, key_scale = _unscaled_operand(matcher, product.b[(*index[:-2], feature, index[-1])])
    bias, keep = (None if mask is None else tabulate(mask, axes, shape) for mask in (scores.bias, scores.keep))
    scale, casts = scores.scale, list(scores.product_casts)
    if casts:
        casts[0] = casts[0][0] * query_scale * key_scale, casts[0][1]
    else:
        scale = scale * query_scale * key_scale
    return T.attention(
        tabulate(query, (*axes[:-1], feature), (*shape[:-1], depth)),
        tabulate(key, (*axes[:-2], axes[-1], feature), (*shape[:-2], shape[-1], depth)),
        values,
        scale,
        bias=bias,
        keep=keep,
        fill=scores.fill,
        zero_if_masked=weights.guarded,
        product_casts=casts,
        score_cast=scores.score_cast,
        weight_cast=weights.cast,
    )
