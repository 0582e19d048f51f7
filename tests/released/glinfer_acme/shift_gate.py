"""A whole operator. It runs fused on every backend, and in a browser export."""

import glinfer
from glinfer import tensor as T


@glinfer.op("ShiftGate", domain="com.acme", since=1)
def shift_gate(x: T.Tensor, gate: T.Tensor, *, shift: int = 1) -> T.Tensor:
    """Roll the last axis of x, then gate it."""
    n = x.shape[-1]
    rolled = T.map(x.shape, lambda *i: x[(*i[:-1], (i[-1] + shift) % n)])
    return rolled * T.sigmoid(gate)
