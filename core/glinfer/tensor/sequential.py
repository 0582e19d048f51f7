"""Primitives whose work is a sequence of dependent steps. They have no expansion, so only some devices get them."""

from dataclasses import dataclass

from glinfer.ir.graph import Primitive, Tensor
from glinfer.ir.node import Expr


@dataclass(frozen=True, eq=False)
class Suppression(Primitive):
    """Greedy non-maximum suppression, as int32 [batch, classes, most + 1]: the chosen boxes, and last their number."""

    corners: Tensor  # [batch, boxes, 4]: the two least coordinates, and the two greatest
    order: Tensor  # [batch, classes, boxes]: the boxes, best first
    eligible: Tensor  # [batch, classes]: how many of those may be chosen
    overlap: Tensor  # the intersection over union above which a box is suppressed


@dataclass(frozen=True, eq=False)
class Recurrence(Primitive):
    """Some steps of a recurrent cell, as [steps + 1, directions, batch, hidden]: h after each, and then the last c.

    A step multiplies h by the first gates of `matrix`, and `second` by any that are left, and then sets h and c. The
    expressions are of the indices "step_number", "d", "b" and "j", and of the floats "h", "c", "gate0", "gate1" etc.,
    which are all those of unit j.
    """

    state: Tensor  # [1 or 2, directions, batch, hidden]
    matrix: Tensor  # [directions, hidden, gates * hidden]
    first_gates: int
    second: Expr | None
    next_h: Expr
    next_c: Expr
