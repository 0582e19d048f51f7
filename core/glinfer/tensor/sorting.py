"""Sort: the positions of each row's elements, in order.

The expansion is a merge sort in which every result finds its own source, so no step writes to a computed place.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from glinfer.dtypes import INT32, Array
from glinfer.errors import ModelError
from glinfer.ir.expr import as_index
from glinfer.ir.graph import Primitive, Tensor, Values, map_, reduce_
from glinfer.ir.node import Expr
from glinfer.ir.sizes import Size, ceil_div, is_empty, upper_bound
from glinfer.tensor.math import clip, isnan, maximum, minimum, where
from glinfer.tensor.scans import suits_one_loop
from glinfer.tensor.views import axis_of, full, move_axis, replaced, stored

#: The length of the runs that are sorted by counting, before any merge. Each doubling saves a shader.
_RUN = 128


@dataclass(frozen=True, eq=False)
class Sort(Primitive):
    """The int32 positions of the first `count` of each row, in order. Ties keep their order, and NaN is greatest."""

    x: Tensor
    count: Size
    descending: bool

    def expand(self) -> Tensor:
        keys, length = stored(self.x), self.x.shape[-1]
        if suits_one_loop(keys.size, length):
            return self._counted(keys, None)
        width = min(_RUN, upper_bound(length))
        order = self._counted(keys, width)
        while width < upper_bound(length):
            order, width = self._merged(keys, order, width), 2 * width
        return map_((*keys.shape[:-1], self.count), lambda *i: order[i], INT32)

    def evaluate(self, values: Values) -> Array:
        x = values.of(self.x)
        if self.descending:
            order = x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1]
        else:
            order = np.argsort(x, kind="stable")
        return np.array(order[..., : values.size(self.count)], INT32)

    def _precedes(self, a: Expr, b: Expr) -> Expr:
        less, greater = (b, a) if self.descending else (a, b)
        return (less < greater) | (isnan(greater) & ~isnan(less)) if a.dtype.kind == "f" else less < greater

    def _kept(self, width: int) -> int:
        """How many of a sorted run can still be among the first `count`. A row holds only those, run after run."""
        return min(width, upper_bound(self.count))

    def _shape_of_runs(self, width: int) -> tuple[Size, ...]:
        length, kept = self.x.shape[-1], self._kept(width)
        return (*self.x.shape[:-1], length if kept == width else ceil_div(length, width) * kept)

    def _counted(self, keys: Tensor, width: int | None) -> Tensor:
        """Sort each run, or the whole row: an element's place is the number of those that precede it."""
        length = keys.shape[-1]

        def precedes(i: Sequence[Expr], inner: Sequence[Expr]) -> Any:
            other = inner[0] + (i[-1] // width * width if width else 0)
            own, rival = keys[i], keys[(*i[:-1], other)]
            ahead = self._precedes(rival, own) | ((other < i[-1]) & ~self._precedes(own, rival))
            return where(ahead & (other < length), 1, 0)

        places = reduce_("add", keys.shape, [width or length], precedes)

        def holder(i: Sequence[Expr], inner: Sequence[Expr]) -> Any:
            place = i[-1] % self._kept(width) if width else i[-1]
            other = inner[0] + (i[-1] // self._kept(width) * width if width else 0)
            return where((other < length) & (places[(*i[:-1], other)] == place), other, 0)

        shape = self._shape_of_runs(width) if width else (*keys.shape[:-1], self.count)
        return reduce_("max", shape, [width or length], holder)

    def _merged(self, keys: Tensor, order: Tensor, width: int) -> Tensor:
        """Merge pairs of runs. A result's place is split between the two runs by a binary search."""
        length, kept, merged = keys.shape[-1], self._kept(width), self._kept(2 * width)

        def element(*i: Expr) -> Any:
            row, pair, place = i[:-1], i[-1] // merged, i[-1] % merged
            left, right = 2 * pair * kept, (2 * pair + 1) * kept
            in_left, in_right = (clip(length - (2 * pair + side) * width, 0, kept) for side in (0, 1))

            def left_first(from_left: Expr, from_right: Expr) -> Expr:
                a, b = order[(*row, left + from_left)], order[(*row, right + from_right)]
                return ~self._precedes(keys[(*row, b)], keys[(*row, a)])

            most = minimum(place, in_left)
            taken = _last_true(maximum(place - in_right, 0), kept, lambda n: (n <= most) & left_first(n - 1, place - n))
            rest = place - taken
            is_left = (rest >= in_right) | ((taken < in_left) & left_first(taken, rest))
            return order[(*row, where(is_left, left + taken, right + rest))]

        result = map_(self._shape_of_runs(2 * width), element, INT32)
        result.pinned = True
        return result


def _last_true(start: Expr | int, reach: int, holds: Callable[[Expr], Expr]) -> Expr:
    """Binary search: the last index, at most `reach` past `start`, before `holds` turns false for good."""
    found = as_index(start)
    for bit in reversed(range(reach.bit_length())):
        found = where(holds(found + (1 << bit)), found + (1 << bit), found)
    return found


def count_below(rising: Tensor, row: Sequence[Expr], value: Any) -> Expr:
    """How many elements of one sorted row are less than a value, by a binary search."""
    length = rising.shape[-1]
    return _last_true(0, min(upper_bound(length), 2**31 - 1), lambda n: (n <= length) & (rising[(*row, n - 1)] < value))


def argsort(x: Tensor, axis: int = -1, *, descending: bool = False, count: Size | None = None) -> Tensor:
    """The int32 positions that put an axis in order, or the first `count` of them. See `Sort`."""
    axis = axis_of(axis, x.ndim)
    length = x.shape[axis]
    count = length if count is None else count
    if not 0 <= count <= length:
        raise ModelError(f"cannot take {count} of {length} elements")
    if is_empty(x.size) or is_empty(count):
        return full(replaced(x.shape, axis, count), 0, INT32)
    rows = move_axis(x, axis, -1)
    order = Tensor((*rows.shape[:-1], count), INT32, Sort(rows, count, descending))
    order.bounds = 0, length - 1
    return move_axis(order, -1, axis)
