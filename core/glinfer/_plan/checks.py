"""Turns each InRange into a check: of an input on the host, or else of the least and greatest index on the device."""

from collections.abc import Sequence
from dataclasses import dataclass

from glinfer import tensor as T
from glinfer.ir import Input, Map, Size, Tensor, flatten, same_size, topological
from glinfer.ir.graph import InRange, label_new


@dataclass(frozen=True)
class RangeCheck:
    """All of `values` must lie in `low..high`."""

    label: str
    values: Tensor
    low: Size
    high: Size


def range_checks(outputs: Sequence[Tensor]) -> list[RangeCheck]:
    checks = []
    for tensor in topological(outputs):
        source = tensor.source
        if isinstance(source, InRange):
            values = _unwrapped(source.indices)
            if not isinstance(values.source, Input) and values.size > _READ_BACK_ELEMENTS:
                ends = [T.reduce_axes(op, T.reshape(values, [-1]), [0], keepdims=True) for op in ("min", "max")]
                values = T.concat(ends, 0)
                label_new([values], tensor.origin)
            checks.append(RangeCheck(", ".join(tensor.origin), values, source.low, source.high))
            tensor.source = Map(source.axes, source.body)
    return checks


#: Up to this many indices, reading them all back costs less than reducing them first.
_READ_BACK_ELEMENTS = 1 << 16


def _unwrapped(tensor: Tensor) -> Tensor:
    """The tensor behind any reshapes."""
    while isinstance(tensor.source, Map) and (body := tensor.source.body).op == "load":
        reshaped = flatten(body.args, body.value.shape) is flatten(tensor.source.axes, tensor.shape)
        if not reshaped or not same_size(body.value.size, tensor.size):
            break
        tensor = body.value
    return tensor
