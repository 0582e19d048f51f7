"""Computes equal tensors once, and puts numbers in the place of tensors that hold only one."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from glinfer import ir
from glinfer._passes.graphs import opened
from glinfer.ir import Constant, Depends, Expr, Input, Map, Sym, Tensor

#: Arithmetic on shapes is written out in full, which shows where it comes to a plain number.
_SHAPE_ELEMENTS = 8
_SHAPE_DEPTH = 24


def share_subexpressions(outputs: Sequence[Tensor]) -> None:
    firsts: dict[Hashable, Tensor] = {}
    repeats: dict[Tensor, Tensor] = {}
    for tensor in ir.topological(outputs):
        if isinstance(tensor.source, Input):
            continue
        _redirect(tensor, repeats)
        first = firsts.setdefault(_identity(tensor), tensor)
        if first is not tensor:
            repeats[tensor] = first
            first._must_round |= tensor._must_round


def _redirect(tensor: Tensor, repeats: dict[Tensor, Tensor]) -> None:
    """Make a tensor read the first of each set of equal tensors."""
    source = tensor.source

    def is_written_out(operand: Tensor) -> bool:
        if not isinstance(operand.source, Map):
            return False
        is_shape = _is_shape(tensor) and _is_shape(operand) and operand.source.body.depth < _SHAPE_DEPTH
        return is_shape or operand.source.body.op == "const"

    def element(node: Expr, index: tuple[Expr, ...]) -> Expr | None:
        if node.op != "load":
            return None
        operand = repeats.get(node.value, node.value)
        return opened(ir.load(operand, index)) if is_written_out(operand) else operand[index]

    if not any(x in repeats or is_written_out(x) for x in source.operands):
        return
    changes: dict[str, Any] = {}
    for field in dataclasses.fields(source):
        value = getattr(source, field.name)
        if isinstance(value, Tensor):
            changes[field.name] = repeats.get(value, value)
        elif isinstance(value, Expr):
            changes[field.name] = ir.transform(value, element)
    tensor.source = dataclasses.replace(source, **changes)


def _is_shape(tensor: Tensor) -> bool:
    return tensor.depends != Depends.DATA and isinstance(tensor.size, int) and tensor.size <= _SHAPE_ELEMENTS


def _identity(tensor: Tensor) -> Hashable:
    source = tensor.source
    if isinstance(source, Constant):
        return source.key, source.shape, tensor.dtype
    parts = tuple(getattr(source, field.name) for field in dataclasses.fields(source))
    return _key((type(source), tensor.dtype, tensor.pinned, tensor.shape, parts))


def _key(value: Any) -> Hashable:
    if isinstance(value, tuple):
        return tuple(map(_key, value))
    if isinstance(value, Sym):
        return value.key
    if isinstance(value, int | float | str | np.dtype):
        return repr(value)
    return id(value)  # classes and tensors are unique, and equal expressions are one object
