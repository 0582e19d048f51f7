"""Merges the products of one input by constant matrices, such as Q, K and V, into one whose results are slices."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from glinfer import ir
from glinfer import tensor as T
from glinfer._passes.graphs import aliases, is_view, opened, readers_of, tabulate, varies_with
from glinfer.ir import Constant, Expr, Map, Tensor
from glinfer.ir.expr import ROUNDINGS
from glinfer.ir.recipes import BitFields, Joined
from glinfer.tensor import MatMul

_log = logging.getLogger("glinfer")
#: A larger matrix fills a device by itself, and might not fit in one binding once merged.
_MAX_WEIGHT_BYTES = 1 << 26
_MAX_DEPTH = 10
_JOINABLE = ("cast", "add", "sub", "mul", "div", *ROUNDINGS.values())
_ROW, _COLUMN = "i0", "i1"  # as `ir.variables` names the axes of a matrix


@dataclass(frozen=True)
class _Sibling:
    """`result` is cast(product) * scale + bias, reshaped. The scale and the bias vary only with the column."""

    product: MatMul
    result: Tensor
    scale: Expr
    bias: Expr


def merge_sibling_products(outputs: Sequence[Tensor]) -> None:
    tensors = ir.topological(outputs)
    readers = readers_of(tensors)
    levels: dict[Tensor, int] = {}  # the most products on a path to each tensor
    families: dict[Tensor, list[Tensor]] = {}
    for tensor in tensors:
        source = tensor.source
        levels[tensor] = max((levels[x] for x in source.operands), default=0) + isinstance(source, MatMul)
        if isinstance(source, MatMul) and tensor.ndim == 2 and source.a.depends and not source.b.depends:
            families.setdefault(source.a, []).append(tensor)
    groups = [[_with_epilogue(x, readers, levels) for x in family] for family in families.values() if len(family) > 1]
    for group in groups:
        # An output would have to be copied out of the merged product.
        siblings = [sibling for sibling in group if not _is_output(sibling.result, readers)]
        if len(siblings) > 1 and (reason := _merge(siblings)):
            _log.debug("%s is not merged with its siblings: %s", ", ".join(siblings[0].result.origin), reason)


def _is_output(tensor: Tensor, readers: Mapping[Tensor, list[Tensor]]) -> bool:
    return any(x.pinned or (is_view(x) and any(y.pinned for y in readers[x])) for x in readers[tensor])


def _with_epilogue(product: Tensor, readers: Mapping[Tensor, list[Tensor]], levels: Mapping[Tensor, int]) -> _Sibling:
    """Follow a product through the reshapes, the cast, the scales and the biases that nothing else reads."""
    assert isinstance(product.source, MatMul)
    row, column = ir.variables(product.shape)
    offset = ir.flatten((row, column), product.shape)
    sibling = _Sibling(product.source, product, ir.as_expr(1, product.dtype), ir.as_expr(0, product.dtype))
    last = product

    def is_last(value: Expr) -> bool:
        return value.op == "load" and value.value is last and ir.flatten(value.args, last.shape) is offset

    def is_per_column(value: Expr) -> bool:
        precedes = all(levels[load.value] < levels[product] for load in ir.loads(value))
        return precedes and not varies_with(value, row)

    while len(readers[last]) == 1:
        reader = readers[last][0]
        if not isinstance(reader.source, Map) or reader.pinned or not ir.same_size(reader.size, product.size):
            break
        body = ir.substitute(reader.source.body, reader.source.axes, ir.unflatten(offset, reader.shape))
        others = [aliases(arg)[-1] for arg in body.args if not is_last(arg)]
        if body.op == "cast" and not others and sibling.result is product:
            sibling = _Sibling(product.source, reader, ir.const(1, body.dtype), ir.const(0, body.dtype))
        elif body.op in ("add", "mul") and len(others) == 1 and is_per_column(others[0]):
            sibling = _extended(sibling, reader, body.op, others[0])
            if sibling.result is not reader:
                break
        elif not is_last(body):
            break
        elif reader._is_declared and reader.dtype == sibling.result.dtype:  # a reshape of the result
            sibling.result._is_declared = True
        last = reader
    return sibling


def _extended(sibling: _Sibling, result: Tensor, op: str, operand: Expr) -> _Sibling:
    """The sibling with one more operation, or as it is where that might change more than the last bit."""
    has_bias = sibling.bias is not ir.const(0, operand.dtype)
    if op == "add":
        return sibling if has_bias else replace(sibling, result=result, bias=operand)
    if not has_bias:
        return replace(sibling, result=result, scale=sibling.scale * operand)
    if operand.op == "const" and abs(operand.value) <= 1:
        return replace(sibling, result=result, scale=sibling.scale * operand, bias=sibling.bias * operand)
    return sibling


def _merge(siblings: Sequence[_Sibling]) -> str | None:
    """Merge the products, or say why not."""
    matrices, dtype = [sibling.product.b for sibling in siblings], siblings[0].scale.dtype
    if sum(map(_stored_bytes, matrices)) > _MAX_WEIGHT_BYTES:
        return "the weights are too large"
    if any(sibling.scale.dtype != dtype for sibling in siblings):
        return "the results differ in type"
    widths = [matrix.shape[1] for matrix in matrices]
    shape = matrices[0].shape[0], sum(widths)
    weight = _side_by_side([matrix[ir.variables(matrix.shape)] for matrix in matrices], widths)
    if weight is None:
        return "the weights are stored in different ways"
    product = T.matmul(siblings[0].product.a, tabulate(weight, ir.variables(shape), shape))
    scale = _side_by_side([sibling.scale for sibling in siblings], widths)
    bias = _side_by_side([sibling.bias for sibling in siblings], widths)
    axes = ir.variables(product.shape)
    # Where all the results are half floats, so is the whole, and it can be rounded in the product's epilogue.
    types = {sibling.result.dtype for sibling in siblings}
    common = types.pop() if len(types) == 1 else dtype
    merged = tabulate(ir.cast(product[axes], dtype) * scale + bias, axes, product.shape, common)
    merged._is_declared = all(sibling.result._is_declared for sibling in siblings)
    start: ir.Size = 0
    for sibling, width in zip(siblings, widths, strict=True):
        sibling.result.become(T.reshape(T.narrow(merged, 1, start, width), sibling.result.shape))
        start += width
    return None


def _side_by_side(elements: Sequence[Expr], widths: Sequence[ir.Size], depth: int = _MAX_DEPTH) -> Expr | None:
    """One element of matrices that are joined along their columns. It is never None if they ignore the row.

    The stored data is joined, under the arithmetic that the matrices share, so quantized weights stay quantized.
    """
    columns = [ir.variable(_COLUMN, width) for width in widths]
    column, first = ir.variable(_COLUMN, sum(widths)), elements[0]
    if any(x.dtype != first.dtype for x in elements):
        return None
    if all(x is first and not varies_with(x, own) for x, own in zip(elements, columns, strict=True)):
        return first
    nodes = ir.walk(*elements)
    is_vector = not any(node.op == "variable" and node.value == _ROW for node in nodes)
    is_constant = not any(node.op == "load" and node.value.depends for node in nodes)
    joined = None
    if depth and not (is_vector and is_constant):
        if all(x.op == "load" and isinstance(x.value.source, Constant) for x in (aliases(x)[-1] for x in elements)):
            joined = _joined_load(elements, columns, widths, column)
        else:
            joined = _joined_operation(elements, widths, depth - 1)
    if joined is None and is_vector:
        vectors = [tabulate(x, [own], [width]) for x, own, width in zip(elements, columns, widths, strict=True)]
        return T.concat(vectors, 0)[column]
    return joined


def _joined_operation(elements: Sequence[Expr], widths: Sequence[ir.Size], depth: int) -> Expr | None:
    inside = [x if (definition := opened(x)) is None else definition for x in elements]
    if any(new is not old for new, old in zip(inside, elements, strict=True)):
        return _side_by_side(inside, widths, depth)
    first = elements[0]
    if first.op not in _JOINABLE or any(x.op != first.op for x in elements):
        return None
    args = [_side_by_side(parts, widths, depth) for parts in zip(*(x.args for x in elements), strict=True)]
    if args[0] is None or args[-1] is None:
        return None
    return ir.cast(args[0], first.dtype) if first.op == "cast" else ir.apply(first.op, *args)


def _joined_load(
    loads: Sequence[Expr], columns: Sequence[Expr], widths: Sequence[ir.Size], column: Expr
) -> Expr | None:
    first = loads[0]
    axis = next((n for n, index in enumerate(first.args) if index is columns[0]), None)
    if axis is None or any(varies_with(index, columns[0]) for n, index in enumerate(first.args) if n != axis):
        return None
    for load, own, width in zip(loads, columns, widths, strict=True):
        if load.value.shape != T.replaced(first.value.shape, axis, width) or load.value.dtype != first.value.dtype:
            return None
        if load is not ir.load(load.value, T.replaced(first.args, axis, own)):
            return None
    return _concatenated([load.value for load in loads], axis)[T.replaced(first.args, axis, column)]


def _concatenated(parts: Sequence[Tensor], axis: int) -> Tensor:
    """Packed integers are joined as they are, since unpacking them would take most of the time to load."""
    fields = [x.source.read for x in parts if isinstance(x.source, Constant) and isinstance(x.source.read, BitFields)]
    joined = T.concat(parts, axis)
    if axis or len(fields) < len(parts):
        return joined
    packed = Joined(tuple(x.packed for x in fields)).constant()
    return T.constant(BitFields(packed, fields[0].bits, tuple(map(int, joined.shape))).constant())


def _stored_bytes(matrix: Tensor) -> int:
    constants = (x.source for x in ir.topological([matrix]) if isinstance(x.source, Constant))
    return (
        sum(
            math.prod(x.shape) * (x.read.bits if isinstance(x.read, BitFields) else 8 * x.dtype.itemsize)
            for x in constants
        )
        // 8
    )
