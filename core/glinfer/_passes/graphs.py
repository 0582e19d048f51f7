"""What several passes ask of the graph and its expressions."""

from collections.abc import Mapping, Sequence

from glinfer import ir
from glinfer import tensor as T
from glinfer.dtypes import DType
from glinfer.ir import Expr, Map, Size, Tensor

#: The most tensors between the start of a fused pattern and its result.
_MAX_BETWEEN = 32


def readers_of(tensors: Sequence[Tensor]) -> dict[Tensor, list[Tensor]]:
    """Who reads each tensor of a graph in topological order."""
    readers: dict[Tensor, list[Tensor]] = {tensor: [] for tensor in tensors}
    for tensor in tensors:
        for operand in tensor.source.operands:
            readers[operand].append(tensor)
    return readers


def only_feeds(start: Tensor, result: Tensor, readers: Mapping[Tensor, list[Tensor]], through: type) -> bool:
    """Whether a tensor is used only to compute `result`, by way of Maps and one other kind of primitive."""
    between = [start]
    for tensor in between:
        for reader in readers[tensor]:
            if reader is result or any(reader is seen for seen in between):
                continue
            if reader.pinned or not isinstance(reader.source, (Map, through)) or len(between) > _MAX_BETWEEN:
                return False
            between.append(reader)
    return True


def varies_with(expr: Expr, axis: Expr) -> bool:
    """Whether an expression mentions an axis. An axis of length 1 is the number 0, which none does."""
    return any(node is variable for variable in axis.args for node in ir.walk(expr))


def tabulate(expr: Expr, axes: Sequence[Expr], shape: Sequence[Size], dtype: DType | None = None) -> Tensor:
    """The tensor of an expression's values over some axes."""
    return T.map(shape, lambda *index: ir.substitute(expr, axes, index), dtype)


def opened(expr: Expr) -> Expr | None:
    """What an element of a Map is defined as, or None for any other expression."""
    if expr.op != "load" or not isinstance(source := expr.value.source, Map):
        return None
    return ir.substitute(source.body, source.axes, expr.args)


def is_view(tensor: Tensor) -> bool:
    return isinstance(tensor.source, Map) and tensor.source.body.op == "load"


def aliases(expr: Expr) -> list[Expr]:
    """An expression, and then the same element in each tensor that it was moved from."""
    found = [expr]
    while expr.op == "load" and is_view(expr.value):
        expr = opened(expr)  # type: ignore[assignment]
        found.append(expr)
    return found
