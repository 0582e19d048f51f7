"""An operator with a primitive of its own, which a pass can recognise and a kernel can serve."""

from dataclasses import dataclass

import glinfer
from glinfer import ir
from glinfer import tensor as T
from glinfer.errors import ModelError
from glinfer.hooks import Pass


@dataclass(frozen=True, eq=False)
class MovingMax(ir.Primitive):
    """The greatest of each element and the `width - 1` before it, along the last axis."""

    x: T.Tensor
    width: int

    def expand(self) -> T.Tensor:
        x = self.x
        return T.reduce("max", x.shape, [self.width], lambda i, back: x[(*i[:-1], T.maximum(i[-1] - back[0], 0))])


@glinfer.op("MovingMax", domain="com.acme", since=1)
def moving_max(x: T.Tensor, *, width: int) -> T.Tensor:
    if width < 1 or x.ndim < 1:
        raise ModelError("it needs an axis, and a width of at least 1")
    return T.Tensor(x.shape, x.dtype, MovingMax(x, width))


def merge_windows(outputs):
    """A moving maximum of a moving maximum is one with a wider window."""
    for tensor in reversed(ir.topological(outputs)):
        x, widths = tensor, []
        while isinstance(x.source, MovingMax):
            widths.append(x.source.width)
            x = x.source.x
        if len(widths) > 1:
            tensor.become(moving_max(x, width=sum(widths) - len(widths) + 1))


MERGE_WINDOWS = Pass("merge moving maxima", merge_windows)
