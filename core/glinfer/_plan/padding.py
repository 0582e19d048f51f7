"""Lets the nodes after a selection run in its plan, on tensors that are padded to a bound.

A count is a symbol while nodes are lowered. Each tensor that involves one is then rewritten with room for the largest
count, and reads the true count on the device. What lies in the padding has no meaning, and reaches no result.
"""

import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import fields, replace
from typing import Any, NamedTuple

from glinfer import dtypes, ir
from glinfer import tensor as T
from glinfer._plan.counts import Counts, quotient
from glinfer.errors import UnsupportedError
from glinfer.ir import Depends, Expr, Guards, Map, Reduce, Shape, Size, Tensor
from glinfer.ir.graph import parameters
from glinfer.ir.sizes import CountNeededError, is_counted
from glinfer.tensor.views import RangeCheck

_SORTING_PASSES = 16


class Counted(NamedTuple):
    """A result whose size along one axis depends on data. Its elements, row-major, are the first of `elements`."""

    elements: Tensor
    shape: Shape  # of the largest result
    axis: int
    size: Tensor  # one int32


class Padding:
    """The padded tensors of one plan. Its methods raise CountNeededError where a bound will not do."""

    def __init__(self, guards: Guards) -> None:
        self.counts = Counts(guards)
        self._padded: dict[Tensor, Tensor] = {}
        self._sizes: dict[Hashable, Tensor] = {}

    def count(self, value: Tensor, bound: Size, mask: Tensor | None = None) -> Size:
        """The size that an int32 scalar holds, which is at most `bound`. Counts of one `mask` are one symbol."""
        if ir.is_empty(bound):
            return 0
        [padded] = self.pad([value], at_any_cost=True)
        return self.counts.symbol(padded, bound, (value if mask is None else mask, ir.size_key(bound)))

    def involves_count(self, tensor: Tensor) -> bool:
        return self._padded.get(tensor, tensor) is not tensor

    def pad(self, tensors: Sequence[Tensor], *, at_any_cost: bool = False) -> list[Tensor]:
        """The tensors with room for their largest counts. One that involves no count is its own result."""
        if not self.counts:
            return list(tensors)
        # Only tensors that involve no count are given an origin, so the search ends at the earlier nodes.
        for x in ir.post_order(tensors, lambda x: () if x.origin or x in self._padded else x.source.operands):
            if x not in self._padded:
                is_plain = x.origin or not (any(map(self.involves_count, x.source.operands)) or _holds_count(x))
                self._padded[x] = x if is_plain else self._rewritten(x, at_any_cost)
        return [self._padded[x] for x in tensors]

    def for_readers(self, tensor: Tensor) -> Tensor:
        """What later nodes read. They need not know of counts, unless its shape or its values are sizes."""
        is_plain = tensor.depends == Depends.DATA and not any(map(is_counted, tensor.shape))
        return self._padded.get(tensor, tensor) if is_plain else tensor

    def result(self, tensor: Tensor) -> Tensor | Counted:
        """A padded tensor as a plan gives it."""
        padded, axes = self._padded[tensor], [n for n, size in enumerate(tensor.shape) if is_counted(size)]
        if not axes:
            return padded
        [axis], shape = axes, self._rooms(tensor.shape)
        lines, width = T.product(shape[: axis + 1]), T.product(shape[axis + 1 :])
        size = tensor.shape[axis]
        scalar = self._sizes.setdefault(ir.size_key(size), T.map([], lambda: self.counts.value(size)))

        def element(offset: Expr) -> Expr:
            line, inner = ir.unflatten(offset, (lines, width))
            before = ir.as_index(0) if ir.same_size(lines, shape[axis]) else quotient(line, self.counts.value(size))
            place = line - before * self.counts.value(size)
            return padded[(*ir.unflatten(before, shape[:axis]), place, *ir.unflatten(inner, shape[axis + 1 :]))]

        empty = ir.is_empty(lines * width)
        elements = T.full([0], 0, tensor.dtype) if empty else T.map([lines * width], element, tensor.dtype)
        elements.origin = scalar.origin = padded.origin
        return Counted(elements, shape, axis, scalar)

    def check(self, check: RangeCheck) -> RangeCheck:
        """A range check that passes over the padding."""
        [padded] = self.pad([check.values])
        if is_counted(check.low) or is_counted(check.high):
            raise CountNeededError
        if not any(map(is_counted, check.values.shape)):
            return replace(check, values=padded)
        if ir.lower_bound(check.high - check.low) < 0:  # then no index is sure to pass
            raise CountNeededError
        return replace(check, values=self._filled(check.values, ir.as_expr(check.high, padded.dtype)))

    def keep_roundings(self) -> None:
        """Pass on the marks that later nodes have left on the tensors that they read."""
        for tensor, padded in self._padded.items():
            padded._must_round |= tensor._must_round

    def _rewritten(self, tensor: Tensor, at_any_cost: bool) -> Tensor:
        source = tensor.source
        extents = _extents_of_work(tensor)
        is_padded = any(map(is_counted, extents))
        if is_padded and not (at_any_cost or self.counts.is_cheap(T.product(self._rooms(extents)))):
            raise CountNeededError
        if isinstance(source, Map | Reduce):
            padded = self._padded_loop(tensor, source)
        elif isinstance(source, T.Scan | T.Sort | T.Scatter | T.Suppression):
            padded = self._padded_ordering(tensor, source)
        elif any(is_counted(n) for x in (tensor, *source.operands) for n in x.shape):
            try:
                [padded] = self.pad([source.expand()])
            except UnsupportedError:
                raise CountNeededError from None
        else:
            raise CountNeededError
        if padded.dtype != tensor.dtype:
            padded = T.map(padded.shape, lambda *i, wide=padded: wide[i], tensor.dtype)
        padded.pinned |= tensor.pinned
        return padded

    def _padded_loop(self, tensor: Tensor, source: Map | Reduce) -> Tensor:
        shape = self._rooms(tensor.shape)
        if isinstance(source, Map):
            return T.map(shape, lambda *i: self._expr(source.body, source.axes, i), tensor.dtype)

        def term(i: tuple[Expr, ...], inner: tuple[Expr, ...]) -> Any:
            body = self._expr(source.body, source.axes + source.inner, i + inner)
            return T.where(self._is_real(inner, source.extents), body, ir.identity_of(source.op, body.dtype))

        return T.reduce(source.op, shape, self._rooms(source.extents), term)

    def _padded_ordering(self, tensor: Tensor, source: T.Scan | T.Sort | T.Scatter | T.Suppression) -> Tensor:
        """These keep their own kernels. Padding comes last in an order, goes to a spare row, or is not eligible."""
        if isinstance(source, T.Scan):
            return T.scan(source.op, self._padded[source.x])
        if isinstance(source, T.Sort):
            kind = dtypes.compute_type(source.x.dtype)
            greatest = ir.const(math.nan, kind) if kind.kind == "f" else ir.identity_of("min", kind)
            keys = self._filled(source.x, ir.identity_of("max", kind) if source.descending else greatest)
            count = ir.minimum(self.counts.room(source.count), keys.shape[-1])
            return T.argsort(keys, descending=source.descending, count=count)
        if isinstance(source, T.Scatter):
            x, updates = self._filled(source.x, 0), self._filled(source.updates, 0)
            spare = T.map(T.replaced(x.shape, 1, x.shape[1] + 1), lambda *i: x[i], x.dtype)
            written = T.scatter(spare, self._filled(source.positions, x.shape[1]), updates, source.op)
            return T.narrow(written, 1, 0, x.shape[1])
        operands = {one.name: self._filled(getattr(source, one.name), 0) for one in fields(source)}
        shape = self._rooms(tensor.shape)
        kept, most = Tensor(shape, tensor.dtype, T.Suppression(**operands)), self.counts.value(tensor.shape[-1] - 1)
        # The choice is greedy, so a smaller limit takes the first of the same boxes.
        return T.map(shape, lambda *i: T.where(i[-1] < most, kept[i], T.minimum(kept[(*i[:-1], shape[-1] - 1)], most)))

    def _filled(self, tensor: Tensor, fill: Any) -> Tensor:
        padded = self._padded[tensor]
        return T.map(
            self._rooms(tensor.shape), lambda *i: T.where(self._is_real(i, tensor.shape), padded[i], fill), tensor.dtype
        )

    def _is_real(self, index: Sequence[Expr], shape: Shape) -> Expr:
        inside = (i < self.counts.value(size) for i, size in zip(index, shape, strict=True) if is_counted(size))
        return functools.reduce(Expr.__and__, inside, ir.as_expr(True))

    def _rooms(self, shape: Sequence[Size]) -> Shape:
        return tuple(map(self.counts.room, shape))

    def _expr(self, body: Expr, old: Sequence[Expr], new: Sequence[Expr]) -> Expr:
        """An element at other indices, reading padded tensors, and loading the counts."""
        variables = {a.args[0]: b for a, b in zip(old, new, strict=True) if a.args}

        def rewrite(node: Expr, args: tuple[Expr, ...]) -> Expr | None:
            if node.op == "load":
                return self._padded[node.value][args]
            if not any(map(is_counted, _sizes_of(node))):
                return variables.get(node)
            if node.op == "index":
                terms = (ir.as_index(a) * self.counts.value(n) for a, n in zip(args, node.value[0], strict=True))
                return sum(terms, self.counts.value(node.value[1]))
            whole = quotient(args[0], divisor := self.counts.value(node.value))
            return whole if node.op == "index_div" else args[0] - whole * divisor

        return ir.transform(body, rewrite)


def _extents_of_work(tensor: Tensor) -> Shape:
    """Sizes whose product is about the work of a primitive. A scatter sorts its positions."""
    source = tensor.source
    if isinstance(source, T.Sort | T.Scatter):
        return (*(source.x if isinstance(source, T.Sort) else source.positions).shape, _SORTING_PASSES)
    return (*tensor.shape, *(source.extents if isinstance(source, Reduce) else ()))


def _sizes_of(node: Expr) -> Sequence[Size]:
    if node.op == "index":
        return (*node.value[0], node.value[1])
    return (node.value,) if node.op in ("index_div", "index_mod") else ()


def _holds_count(tensor: Tensor) -> bool:
    values = parameters(tensor.shape, tensor.source)
    nodes = ir.walk(*(value for value in values if isinstance(value, Expr) and value.symbolic))
    return any(is_counted(n) for n in (*values, *(n for x in nodes for n in _sizes_of(x))))
