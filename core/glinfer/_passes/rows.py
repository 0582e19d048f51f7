"""Recognises LayerNorm, RMSNorm and softmax that an exporter wrote out as arithmetic and reductions."""

import functools
import logging
import math
from collections.abc import Callable, Mapping, Sequence

from glinfer import ir
from glinfer import tensor as T
from glinfer._passes.graphs import aliases, only_feeds, readers_of, tabulate
from glinfer._passes.patterns import Match, Matcher, Pattern, anything, call, either, inner_axes, mean, number, reduced
from glinfer.ir import Expr, Map, Reduce, Tensor
from glinfer.ir.expr import ROUNDINGS

_log = logging.getLogger("glinfer")
#: The most Maps between a pattern's last reduction and its result.
_REACH = 12

# `x` is the element that is being computed on, and `row` runs over all the elements that share its statistics.
x, row, gain, shift = map(anything, ("x", "row", "gain", "shift"))


def _square(value: Pattern) -> Pattern:
    return value * value


def _normalised(value: Pattern, variance: Pattern) -> tuple[Pattern, Pattern]:
    """The value over its deviation, and the inverse of that deviation."""
    padded = variance + number("epsilon")
    root, is_unbounded = call("sqrt", padded), padded == -math.inf
    # Pow by a half is written as a root that minds -inf, which a variance never is.
    deviation = either(root, call("where", is_unbounded, math.inf, abs(root)))
    inverse = either(1 / deviation, call("where", is_unbounded, 0, 1 / abs(root)), call("sqrt", 1 / padded))
    gained = either(gain * value / deviation, gain * value * inverse, value * (inverse * gain))
    return either(value / deviation, value * inverse, gained), inverse


def _layer_norm() -> Pattern:
    centre = mean("statistic", row)
    by_moments = mean("squares", _square(row)) - _square(centre)
    variance = either(mean("squares", _square(row - centre)), by_moments, call("max", by_moments, 0))
    normalised, inverse = _normalised(x - centre, variance)
    return either(normalised, x * (inverse * gain) + (shift - centre * (inverse * gain)))


def _softmax() -> Pattern:
    greatest = reduced("max", "statistic", row)
    weight, total = call("exp", x - greatest), reduced("add", "total", call("exp", row - greatest))
    return either(weight / total, weight * (1 / total))


_LAYER_NORM = _layer_norm()
_RMS_NORM = _normalised(x, mean("statistic", _square(row)))[0]
_SOFTMAX = _softmax()


def recognise_rows(outputs: Sequence[Tensor]) -> None:
    tensors = ir.topological(outputs)
    matcher, readers = Matcher(), readers_of(tensors)
    distances: dict[Tensor, int] = {}
    for tensor in tensors:
        source = tensor.source
        if isinstance(source, Reduce):
            distances[tensor] = 0
        elif isinstance(source, Map):
            distance = 1 + min((distances.get(operand, _REACH) for operand in source.operands), default=_REACH)
            if distance > _REACH:
                continue
            is_arithmetic = source.body.op in ("add", "mul", "div") and source.body.dtype.kind == "f"
            body = _recognised(matcher, tensor, source.body, readers) if is_arithmetic else None
            if body is None:
                distances[tensor] = distance
            else:
                tensor.become(tabulate(body, source.axes, tensor.shape, tensor.dtype))


def _recognised(matcher: Matcher, tensor: Tensor, body: Expr, readers: Mapping[Tensor, list[Tensor]]) -> Expr | None:
    for pattern in (_LAYER_NORM, _RMS_NORM, _SOFTMAX):
        for found in matcher.all(pattern, body, {}):
            statistic = found["statistic"].value
            if statistic.dtype in ROUNDINGS and not only_feeds(statistic, tensor, readers, Reduce):
                # The kernel would work with wide statistics, while their other readers saw rounded ones.
                _log.debug("%s is not fused: its half-float statistics have another reader", ", ".join(tensor.origin))
                continue
            function: Callable[[Tensor], Tensor] = T.softmax
            if pattern is not _SOFTMAX:
                epsilon = float(found["epsilon"].value)
                function = functools.partial(T.normalize, epsilon=epsilon, centered=pattern is _LAYER_NORM)
            value = _along_rows(matcher, found, function, _square(row) if pattern is _RMS_NORM else row)
            if value is not None:
                return value * found.get("gain", 1.0) + found.get("shift", 0.0)
            _log.debug("%s is not fused: its statistics are not those of its own row", ", ".join(tensor.origin))
    return None


def _along_rows(matcher: Matcher, found: Match, function: Callable[[Tensor], Tensor], term: Pattern) -> Expr | None:
    """What a function of whole rows gives for the matched element. `term` is what the statistic reduces."""
    statistic = found["statistic"]
    shape, reduction = statistic.value.shape, statistic.value.source
    others = [found[name].value.source for name in ("squares", "total") if name in found]
    if not all(ir.same_shape(other.extents, reduction.extents) for other in others):
        return None
    position = _position(found["x"], found["row"], reduction)
    own = matcher.first(term, reduction.body)
    if position is None or own is None:
        return None
    rows = tabulate(own["row"], reduction.axes + reduction.inner, shape + reduction.extents)
    kept = [axis for axis, n in enumerate(shape) if not ir.same_size(n, 1)]
    rows = T.reshape(rows, [*(shape[axis] for axis in kept), ir.product(reduction.extents)])
    return function(rows)[(*(statistic.args[axis] for axis in kept), ir.flatten(position, reduction.extents))]


def _position(element: Expr, member: Expr, reduction: Reduce) -> list[Expr] | None:
    """The values of a reduction's variables at which `member` is `element`."""
    inner = inner_axes(reduction)
    elements = {alias.value: alias for alias in aliases(element) if alias.op == "load"}
    for alias in aliases(member):
        if alias.op == "load" and (wanted := elements.get(alias.value)) is not None:
            solved = dict(zip(alias.args, wanted.args, strict=True))
            position = [solved.get(axis, ir.as_index(0)) for axis in inner]
            if all(map(ir.within, position, reduction.extents)) and ir.substitute(alias, inner, position) is wanted:
                return position
    return None
