"""Gives a float16 or bfloat16 tensor one value for all of its readers.

Arithmetic on half floats is done in float32. A tensor with one reader may stay that wide. One that has several readers,
or leaves its plan, is rounded where it is computed, so it is the same in a register, in memory and on the host.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from glinfer import ir
from glinfer.ir import Constant, Depends, Expr, Input, Map, Reduce, Tensor
from glinfer.ir.expr import ROUNDINGS
from glinfer.tensor import Scatter

#: The operations that give a half float exactly if their operands are half floats.
_SELECTIONS = frozenset({"where", "min", "max", "neg", "abs"})


def require_rounding(tensors: Iterable[Tensor]) -> None:
    """Mark the half floats among some tensors, so that `round_marked` rounds them."""
    for tensor in tensors:
        if tensor.dtype in ROUNDINGS and not tensor._must_round:
            tensor._must_round = True
            if tensor.depends != Depends.DATA:  # planning may evaluate it at any time
                _round([tensor])


def round_marked(outputs: Sequence[Tensor]) -> None:
    """Round the marked tensors and the outputs. It follows the passes, so a fused norm stays wide inside."""
    _round([x for x in ir.topological(outputs) if x._must_round] + [x for x in outputs if x.dtype in ROUNDINGS])


def _round(roots: Sequence[Tensor]) -> None:
    """Round in place. Where a tensor only moves or selects values, those are rounded instead, which costs no step."""

    def visit(tensor: Tensor) -> Sequence[Tensor]:
        sources = _selected_from(tensor)
        if sources is None:
            _round_result(tensor)
        return [x for x in sources or () if not x._must_round]

    ir.post_order(roots, visit)


def _selected_from(tensor: Tensor) -> Sequence[Tensor] | None:
    """The tensors of its own type that its inexact elements are taken from, or None if it computes new values."""
    source = tensor.source
    if isinstance(source, Input) or (isinstance(source, Constant) and source.dtype == tensor.dtype):
        return ()
    if isinstance(source, Scatter) and source.op is None:
        sources = [source.x, source.updates]
    elif isinstance(source, Map) or (isinstance(source, Reduce) and source.op in _SELECTIONS):
        ends = [node for node in ir.post_order([source.body], _choices) if not _choices(node)]
        if any(node.op != "load" and ir.cast(node, tensor.dtype) is not node for node in ends):
            return None
        sources = [node.value for node in ends if node.op == "load"]
    else:
        return None
    return sources if all(x.dtype == tensor.dtype for x in sources) else None


def _choices(node: Expr) -> Sequence[Expr]:
    return node.args[node.op == "where" :] if node.op in _SELECTIONS else ()


def _round_result(tensor: Tensor) -> None:
    source = tensor.source
    if not isinstance(source, Map):
        wide, axes = Tensor(tensor.shape, tensor.dtype, source), ir.variables(tensor.shape)
        wide.origin = tensor.origin
        source = Map(axes, wide[axes])
    tensor.source, tensor.known = replace(source, body=ir.cast(source.body, tensor.dtype)), None
