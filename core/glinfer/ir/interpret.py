"""The primitives in NumPy: their definition, the `numpy` backend's kernels, and constant folding."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from glinfer.dtypes import Array, compute_type
from glinfer.ir.graph import Constant, Map, Primitive, Reduce, Tensor
from glinfer.ir.index import flatten, terms_of, within
from glinfer.ir.node import Expr, post_order
from glinfer.ir.scalar_ops import SCALAR_OPS, compute
from glinfer.ir.sizes import Size

#: The most elements that a Reduce's body is evaluated for at once.
_BLOCK = 1 << 22


class Interpreter:
    """Evaluates tensors. `size` gives the value of a symbolic size; `int` ties the plan to it."""

    def __init__(self, size: Callable[[Size], int] = int) -> None:
        self.size = size
        self.arrays: dict[Tensor, Array] = {}

    def evaluate(self, root: Tensor) -> Array:
        """The values of a tensor, in its compute type unless they were only moved."""
        missing = post_order([root], lambda x: () if x in self.arrays else x.source.operands)
        for tensor in missing:
            if tensor not in self.arrays:
                self.arrays[tensor] = self.run(tensor.source, tensor.shape)
        return self.arrays[root]

    def of(self, tensor: Tensor) -> Array:
        return self.evaluate(tensor).astype(compute_type(tensor.dtype), copy=False)

    def run(self, source: Primitive, shape: Sequence[Size]) -> Array:
        """The result of one primitive."""
        extents = [self.size(n) for n in shape]
        if isinstance(source, Constant):
            return source.read()
        if isinstance(source, Map):
            if 0 in extents:
                return np.zeros(extents, source.body.dtype)
            return np.broadcast_to(self._grid(source.body, source.axes, [range(n) for n in extents]), extents)
        if isinstance(source, Reduce):
            return self._reduce(source, extents)
        with np.errstate(all="ignore"):
            result = source.evaluate(self)
        if result is not None:
            return result
        scratch = Interpreter(self.size)
        scratch.arrays = {x: self.evaluate(x) for x in source.operands}
        return scratch.evaluate(source.expand())

    def _reduce(self, source: Reduce, shape: list[int]) -> Array:
        ranges = [range(n) for n in (*shape, *map(self.size, source.extents))]
        with np.errstate(all="ignore"):
            return self._reduce_over(source, ranges).astype(source.body.dtype)

    def _reduce_over(self, source: Reduce, ranges: list[range]) -> Array:
        combine: Any = SCALAR_OPS[source.op]
        lengths, inner = list(map(len, ranges)), tuple(range(len(source.axes), len(ranges)))
        longest = max(inner, key=lengths.__getitem__)
        if math.prod(lengths) > _BLOCK and lengths[longest] > 1:
            middle, whole = lengths[longest] // 2, ranges[longest]
            halves = ([*ranges[:longest], part, *ranges[longest + 1 :]] for part in (whole[:middle], whole[middle:]))
            return np.asarray(combine(*(self._reduce_over(source, half) for half in halves)))
        values = np.broadcast_to(self._grid(source.body, source.axes + source.inner, ranges), lengths)
        wide = np.float64 if source.body.dtype.kind == "f" and source.op == "add" else source.body.dtype
        return np.asarray(combine.reduce(values, inner, wide))

    def _grid(self, body: Expr, axes: Sequence[Expr], ranges: list[range]) -> Array:
        """`body` at every point of the ranges, with length 1 along the axes that it ignores."""
        position = {axis.args[0]: n for n, axis in enumerate(axes) if axis.args}
        views: dict[Expr, Array | None] = {}

        def needs(node: Expr) -> Sequence[Expr]:
            if node.op == "load":
                views[node] = self._strided(node, position, ranges)
            return node.args if views.get(node) is None else ()

        order = post_order([body], needs)
        uses = Counter(arg for node in order if views.get(node) is None for arg in node.args)
        values: dict[Expr, Any] = {}
        for node in order:
            value = views.get(node)
            if node.op == "variable":
                span = ranges[position[node]]
                value = np.arange(span.start, span.stop, dtype=np.int32)
                value = value.reshape([-1] + [1] * (len(ranges) - 1 - position[node]))
            elif value is None:
                value = self._node(node, [values[arg] for arg in node.args])
                for arg in node.args:
                    uses[arg] -= 1
                    if not uses[arg]:
                        del values[arg]
            values[node] = value if node is body else np.asarray(value).astype(node.dtype, copy=False)
        return np.asarray(values[body])

    def _node(self, node: Expr, args: list[Any]) -> Any:
        if node.op == "const":
            return node.value
        if node.op == "index":
            total = np.asarray(self.size(node.value[1]), np.int64)
            for arg, factor in zip(args, node.value[0], strict=True):
                total = total + arg.astype(np.int64) * self.size(factor)
            return total.astype(np.int32)
        if node.op in ("index_div", "index_mod"):
            return (np.floor_divide if node.op == "index_div" else np.mod)(args[0], self.size(node.value))
        if node.op == "load":
            array = self.evaluate(node.value)
            return array[tuple(np.clip(i, 0, n - 1) for i, n in zip(args, array.shape, strict=True))]
        return compute(node.op, node.dtype, *args)

    def _strided(self, load: Expr, position: dict[Expr, int], ranges: list[range]) -> Array | None:
        """A load as a view of its array, where the index is linear and in range."""
        tensor = load.value
        array = self.evaluate(tensor)
        indices, extents = load.args, tensor.shape
        if not all(term in position for index in indices for term in index.args):
            indices, extents = (flatten(indices, extents),), (tensor.size,)
            if not all(term in position for term in indices[0].args):
                return None
            array = array.reshape(-1)
        if not all(map(within, indices, extents)):
            return None
        strides = [0] * len(ranges)
        start: list[Any] = []
        for index, stride in zip(indices, array.strides, strict=True):
            first = self.size(index.value[1])
            for term, factor in terms_of(index):
                strides[position[term]] += self.size(factor) * stride
                first += self.size(factor) * ranges[position[term]].start
            start.append(slice(first, None))
        shape = [len(span) if stride else 1 for span, stride in zip(ranges, strides, strict=True)]
        corner = array[(*start, ...)].view(f"u{array.itemsize}")  # as_strided knows only NumPy's own types
        return as_strided(corner, shape, strides, writeable=False).view(array.dtype)
