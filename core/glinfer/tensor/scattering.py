"""Scatter: writes at positions that come as data. In the expansion each result looks for its own updates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from glinfer.dtypes import Array
from glinfer.errors import ModelError
from glinfer.ir.expr import apply, as_index
from glinfer.ir.graph import Primitive, ReduceOp, Tensor, Values, identity_of, map_, reduce_
from glinfer.ir.node import Expr
from glinfer.ir.scalar_ops import SCALAR_OPS
from glinfer.ir.sizes import is_empty
from glinfer.tensor.math import where
from glinfer.tensor.scans import running, suits_one_loop
from glinfer.tensor.sorting import argsort, count_below
from glinfer.tensor.views import move_axis, stored


@dataclass(frozen=True, eq=False)
class Scatter(Primitive):
    """x, with `updates[g, m]` combined into `x[g, positions[g, m]]` by `op`. With no `op` the last update stays."""

    x: Tensor  # [groups, rows, width]
    positions: Tensor  # [groups, count], int32 and in range
    updates: Tensor  # [groups, count, width]
    op: ReduceOp | None

    def expand(self) -> Tensor:
        x, positions, updates, op = self.x, stored(self.positions), self.updates, self.op
        count = positions.shape[1]
        if op is None and suits_one_loop(x.shape[0] * x.shape[1], count):
            last = reduce_("max", x.shape[:2], [count], lambda i, m: where(positions[i[0], m[0]] == i[1], m[0], -1))
            return self._written(last, updates)
        if op is not None and suits_one_loop(x.size, count):
            return self._combined_by_loop(op, positions)
        order, starts = self.segments()
        if op is None:
            return self.overwritten(order, starts)
        # After a running total, the last of each target's updates holds all of them.
        targets = stored(map_(order.shape, lambda g, m: positions[g, order[g, m]]))
        lanes = move_axis(stored(map_(updates.shape, lambda g, m, w: updates[g, order[g, m], w], updates.dtype)), 1, 2)
        totals = running(op, lanes, map_(lanes.shape, lambda g, _, m: targets[g, m]))
        return self._written(self._last_of_each(starts, lambda _, m: m), move_axis(totals, 2, 1))

    def segments(self) -> tuple[Tensor, Tensor]:
        """The order that sorts the updates by target, and where in it each row's begin, [groups, rows + 1]."""
        positions, (groups, rows, _) = self.positions, self.x.shape
        order = argsort(positions)
        targets = stored(map_(order.shape, lambda g, m: positions[g, order[g, m]]))
        return order, stored(map_((groups, rows + 1), lambda g, row: count_below(targets, (g,), row)))

    def overwritten(self, order: Tensor, starts: Tensor) -> Tensor:
        """The result where there is no `op`, given the `segments`."""
        return self._written(self._last_of_each(starts, lambda g, m: order[g, m]), self.updates)

    def evaluate(self, values: Values) -> Array:
        result, positions = np.array(values.of(self.x)), values.of(self.positions)
        places = np.arange(len(result))[:, None], positions
        if self.op is None:
            result[places] = values.of(self.updates)
        else:
            combine: Any = SCALAR_OPS[self.op]
            combine.at(result, places, values.of(self.updates))
        return result

    def _combined_by_loop(self, op: ReduceOp, positions: Tensor) -> Tensor:
        def term(i: Sequence[Expr], m: Sequence[Expr]) -> Any:
            update = self.updates[i[0], m[0], i[2]]
            return where(positions[i[0], m[0]] == i[1], update, identity_of(op, update.dtype))

        combined = reduce_(op, self.x.shape, positions.shape[1:], term)
        return map_(self.x.shape, lambda *i: apply(op, self.x[i], combined[i]), self.x.dtype)

    def _last_of_each(self, starts: Tensor, source: Callable[[Expr, Expr], Expr]) -> Tensor:
        """For each row of x, the `source` of the last place in its segment, or -1 if that is empty."""

        def element(group: Expr, row: Expr) -> Any:
            end = as_index(starts[group, row + 1])
            return where(starts[group, row] < end, source(group, end - 1), -1)

        return map_(self.x.shape[:2], element)

    def _written(self, last: Tensor, updates: Tensor) -> Tensor:
        def element(group: Expr, row: Expr, lane: Expr) -> Any:
            old, source = self.x[group, row, lane], as_index(last[group, row])
            new = updates[group, source, lane]
            return where(source < 0, old, new if self.op is None else apply(self.op, old, new))

        return map_(self.x.shape, element, self.x.dtype)


def scatter(x: Tensor, positions: Tensor, updates: Tensor, op: ReduceOp | None = None) -> Tensor:
    """See `Scatter`. Indices that come from a model go through `positions` first."""
    if x.ndim != 3 or positions.shape[:-1] != x.shape[:1] or updates.shape != (*positions.shape, x.shape[2]):
        raise ModelError(f"cannot scatter {list(updates.shape)} into {list(x.shape)} at {list(positions.shape)}")
    if is_empty(x.size) or is_empty(updates.size):
        return x
    return Tensor(x.shape, x.dtype, Scatter(x, positions, updates, op))
