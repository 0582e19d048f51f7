"""Scan: the running sums, products or extremes along the last axis."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from glinfer.dtypes import FLOAT64, Array
from glinfer.ir.graph import Primitive, ReduceOp, Tensor, Values, identity_of, reduce_
from glinfer.ir.node import Expr
from glinfer.ir.scalar_ops import SCALAR_OPS
from glinfer.ir.sizes import Size, hint, is_empty, upper_bound
from glinfer.tensor.math import where
from glinfer.tensor.rows import along

#: How many elements each pass of a long scan combines.
_RADIX = 16
#: Up to this much work in all, and this long a loop, one quadratic step costs less than several launches.
_QUADRATIC_WORK = 1 << 22
_QUADRATIC_LOOP = 1024


@dataclass(frozen=True, eq=False)
class Scan(Primitive):
    """Each element combines those of its row up to and including its own."""

    reads_once = True
    op: ReduceOp
    x: Tensor

    def expand(self) -> Tensor:
        return running(self.op, self.x)

    def evaluate(self, values: Values) -> Array:
        x = values.of(self.x)
        combine: Any = SCALAR_OPS[self.op]
        return np.asarray(combine.accumulate(x, -1, FLOAT64 if x.dtype.kind == "f" else x.dtype), x.dtype)


def scan(op: ReduceOp, x: Tensor, axis: int = -1) -> Tensor:
    """The inclusive running sums, products, minima or maxima along an axis."""
    return x if is_empty(x.size) else along(axis, x, lambda rows: Tensor(rows.shape, x.dtype, Scan(op, rows)))


def suits_one_loop(results: Size, loop: Size) -> bool:
    """Whether each of so many results may as well loop over all candidates. Either way is right at any size."""
    return hint(loop) <= 2 * _RADIX or (hint(loop) <= _QUADRATIC_LOOP and hint(results * loop) <= _QUADRATIC_WORK)


def passes_of(x: Tensor) -> list[tuple[int, Size]]:
    """A stride and a count for each pass, in which an element is combined with so many at and before it."""
    length = x.shape[-1]
    if suits_one_loop(x.size, length):
        return [(1, length)]
    passes: list[tuple[int, Size]] = []
    stride = 1
    while stride < upper_bound(length):
        passes.append((stride, min(_RADIX, -(-upper_bound(length) // stride))))
        stride *= _RADIX
    return passes


def running(op: ReduceOp, x: Tensor, segments: Tensor | None = None) -> Tensor:
    """A scan out of Reduces. It starts afresh wherever the sorted `segments`, of the shape of x, change."""
    for stride, count in passes_of(x):
        x = _combined(op, x, segments, stride, count)
    return x


def _combined(op: ReduceOp, x: Tensor, segments: Tensor | None, stride: int, count: Size) -> Tensor:
    def term(i: Sequence[Expr], back: Sequence[Expr]) -> Any:
        earlier = (*i[:-1], i[-1] - back[0] * stride)
        counts = earlier[-1] >= 0
        if segments is not None:
            counts = counts & (segments[earlier] == segments[i])
        return where(counts, x[earlier], identity_of(op, x[earlier].dtype))

    return reduce_(op, x.shape, [count], term)
