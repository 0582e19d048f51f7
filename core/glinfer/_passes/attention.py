"""Recognises attention: a product, then scales and masks, a softmax, and another product."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from glinfer import ir
from glinfer import tensor as T
from glinfer._passes.graphs import readers_of, tabulate, varies_with
from glinfer._passes.patterns import Matcher, anything, call, either, element_of, number
from glinfer.ir import Expr, Map, Tensor
from glinfer.tensor import MatMul, Softmax

_log = logging.getLogger("glinfer")
#: The most operations on the scores, and the most tensors, between the two products.
_MAX_OPERATIONS = 6
_MAX_TENSORS = 32
#: Adding a score to a number below this leaves that number.
_ABSORBING = -1e38

inner, other, condition = map(anything, ("inner", "other", "condition"))
weights = element_of(Softmax, "weights")
_GUARDED_WEIGHTS = call("where", call("isnan", weights), 0, weights)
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
    """where(keep, product * scale, fill) + bias, at one query and key."""

    product: Expr
    scale: float = 1.0
    keep: Expr | None = None
    fill: float = 0.0
    bias: Expr | None = None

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
    guarded = matcher.first(_GUARDED_WEIGHTS, result.source.a[axes])
    found = guarded or matcher.first(weights, result.source.a[axes])
    if found is None:
        return None
    softmax = found["weights"]
    reason = "its softmax does not run over the keys"
    if _runs_over_keys(softmax, axes, shape):
        reason = "its scores are not a scaled and masked product"
        for scores in _readings(matcher, softmax.value.source.x[softmax.args], _MAX_OPERATIONS):
            product = scores.product
            if not _runs_over_keys(product, axes, shape) or any(varies_with(i, axes[-2]) for i in product.args[:-2]):
                reason = "its scores are rearranged across queries or keys"
            elif not _only_feeds(product.value, result, readers):
                reason = "its scores or its weights have another reader"
            else:
                return _attention(matcher, scores, axes, shape, values, zero_if_masked=guarded is not None)
    _log.debug("%s is not fused as attention: %s", ", ".join(result.origin), reason)
    return None


def _runs_over_keys(load: Expr, axes: Sequence[Expr], shape: ir.Shape) -> bool:
    whole_row = ir.same_size(load.value.shape[-1], shape[-1]) and load.args[-1] is axes[-1]
    return whole_row and not any(varies_with(index, axes[-1]) for index in load.args[:-1])


def _readings(matcher: Matcher, score: Expr, operations: int) -> Iterator[_Scores]:
    """Each way to read a score as a product under at most so many operations."""
    if (found := matcher.first(element_of(MatMul, "product"), score)) is not None:
        yield _Scores(found["product"])
    if not operations:
        return
    unscaled, factor = _unscaled(matcher, score)
    if unscaled is not score:
        yield from (scores.times(factor) for scores in _readings(matcher, unscaled, operations - 1))
    for kind, pattern in _ON_SCORES.items():
        for found in matcher.all(pattern, score, {}):
            operand = found["other"]
            for scores in _readings(matcher, found["inner"], operations - 1):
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


def _only_feeds(scores: Tensor, result: Tensor, readers: Mapping[Tensor, list[Tensor]]) -> bool:
    between = [scores]
    for tensor in between:
        for reader in readers[tensor]:
            if reader is result or any(reader is seen for seen in between):
                continue
            if reader.pinned or not isinstance(reader.source, Map | Softmax) or len(between) > _MAX_TENSORS:
                return False
            between.append(reader)
    return True


def _attention(
    matcher: Matcher, scores: _Scores, axes: Sequence[Expr], shape: ir.Shape, values: Tensor, *, zero_if_masked: bool
) -> Tensor:
    product, index = scores.product.value.source, scores.product.args
    depth = product.a.shape[-1]
    feature = ir.variable("feature", depth)
    query, query_scale = _unscaled(matcher, product.a[(*index[:-1], feature)])
    key, key_scale = _unscaled(matcher, product.b[(*index[:-2], feature, index[-1])])
    bias, keep = (None if mask is None else tabulate(mask, axes, shape) for mask in (scores.bias, scores.keep))
    return T.attention(
        tabulate(query, (*axes[:-1], feature), (*shape[:-1], depth)),
        tabulate(key, (*axes[:-2], axes[-1], feature), (*shape[:-2], shape[-1], depth)),
        values,
        scores.scale * query_scale * key_scale,
        bias=bias,
        keep=keep,
        fill=scores.fill,
        zero_if_masked=zero_if_masked,
    )
