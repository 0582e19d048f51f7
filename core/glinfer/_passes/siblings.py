"""Merges the products of one input by constant matrices, such as Q, K and V, into one whose results are slices."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from glinfer import ir
from glinfer import tensor as T
from glinfer._passes.graphs import aliases, is_view, opened, readers_of, tabulate, varies_with
from glinfer.dtypes import DType, compute_type
from glinfer.ir import Constant, Expr, Map, Tensor
from glinfer.tensor import MatMul

_log = logging.getLogger("glinfer")
#: A larger matrix fills a device by itself, and might not fit in one binding once merged.
_MAX_WEIGHTS = 1 << 24
_MAX_WEIGHT_DEPTH = 12


@dataclass(frozen=True)
class _Sibling:
    """`result` is cast(product) * scale + bias, reshaped. The scale and the bias have one value for each column."""

    product: MatMul
    result: Tensor
    dtype: DType
    scale: Tensor | None = None
    bias: Tensor | None = None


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
    """Follow a product through the reshapes, the cast, the scale and the bias that nothing else reads."""
    assert isinstance(product.source, MatMul)
    row, column = ir.variables(product.shape)
    offset = ir.flatten((row, column), product.shape)
    sibling, last = _Sibling(product.source, product, compute_type(product.dtype)), product

    def is_last(value: Expr) -> bool:
        return value.op == "load" and value.value is last and ir.flatten(value.args, last.shape) is offset

    def per_column(value: Expr) -> Tensor | None:
        precedes = all(levels[load.value] < levels[product] for load in ir.loads(value))
        return tabulate(value, [column], product.shape[1:]) if precedes and not varies_with(value, row) else None

    while len(readers[last]) == 1 and sibling.bias is None:
        reader = readers[last][0]
        if not isinstance(reader.source, Map) or reader.pinned or not ir.same_size(reader.size, product.size):
            break
        body = ir.substitute(reader.source.body, reader.source.axes, ir.unflatten(offset, reader.shape))
        others = [arg for arg in body.args if not is_last(arg)]
        if is_last(body):
            pass
        elif body.op == "cast" and not others and sibling.result is product:
            sibling = replace(sibling, result=reader, dtype=body.dtype)
        elif body.op == "add" and len(others) == 1 and (bias := per_column(others[0])) is not None:
            sibling = replace(sibling, result=reader, bias=bias)
        elif body.op == "mul" and len(others) == 1 and sibling.scale is None:
            if (scale := per_column(others[0])) is None:
                break
            sibling = replace(sibling, result=reader, scale=scale)
        else:
            break
        last = reader
    return sibling


def _merge(siblings: Sequence[_Sibling]) -> str | None:
    """Merge the products, or say why not."""
    matrices, dtype = [sibling.product.b for sibling in siblings], siblings[0].dtype
    if sum(matrix.size for matrix in matrices) > _MAX_WEIGHTS:
        return "the weights are too large"
    if any(sibling.dtype != dtype for sibling in siblings):
        return "the results differ in type"
    widths = [matrix.shape[1] for matrix in matrices]
    shape = matrices[0].shape[0], sum(widths)
    element = _side_by_side([matrix[ir.variables(matrix.shape)] for matrix in matrices], widths, _MAX_WEIGHT_DEPTH)
    if element is None:
        return "the weights are stored in different ways"

    def joined(parts: Sequence[Tensor | None], neutral: int) -> Tensor | int:
        if all(part is None for part in parts):
            return neutral
        return T.concat(
            [T.full([n], neutral, dtype) if x is None else x for x, n in zip(parts, widths, strict=True)], 0
        )

    product = T.matmul(siblings[0].product.a, tabulate(element, ir.variables(shape), shape))
    merged = T.elementwise(
        lambda value, scale, bias: ir.cast(value, dtype) * scale + bias,
        product,
        joined([sibling.scale for sibling in siblings], 1),
        joined([sibling.bias for sibling in siblings], 0),
    )
    start: ir.Size = 0
    for sibling, width in zip(siblings, widths, strict=True):
        sibling.result.become(T.reshape(T.narrow(merged, 1, start, width), sibling.result.shape))
        start += width
    return None


def _side_by_side(elements: Sequence[Expr], widths: Sequence[ir.Size], depth: int) -> Expr | None:
    """One element of matrices that are joined along their columns.

    The stored data is joined, under the arithmetic that the matrices share, so quantized weights stay quantized.
    """
    columns = [ir.variable("i1", width) for width in widths]
    column, first = ir.variable("i1", sum(widths)), elements[0]
    if any(x.dtype != first.dtype for x in elements) or not depth:
        return None
    if all(x is first and not varies_with(x, own) for x, own in zip(elements, columns, strict=True)):
        return first
    if not any(node.op == "variable" and node.value == "i0" for node in ir.walk(*elements)):
        vectors = [tabulate(x, [own], [width]) for x, own, width in zip(elements, columns, widths, strict=True)]
        return T.concat(vectors, 0)[column]
    if all(x.op == "load" and isinstance(x.value.source, Constant) for x in (aliases(x)[-1] for x in elements)):
        return _joined_load(elements, columns, widths, column)
    if any(x.op == "load" for x in elements):
        inside = [x if (definition := opened(x)) is None else definition for x in elements]
        return _side_by_side(inside, widths, depth - 1)
    if any(x.op != first.op for x in elements) or first.op not in ("cast", "add", "sub", "mul", "div", "round_float16"):
        return None
    args = [_side_by_side(parts, widths, depth - 1) for parts in zip(*(x.args for x in elements), strict=True)]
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
    return T.concat([load.value for load in loads], axis)[T.replaced(first.args, axis, column)]
