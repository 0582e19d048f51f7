"""MatMul and Conv: primitives that a kernel set tunes, each with its plain expansion."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from glinfer.dtypes import Array, compute_type
from glinfer.errors import ModelError
from glinfer.ir.graph import Primitive, Tensor, Values, broadcast_shape, reduce_
from glinfer.ir.node import Expr
from glinfer.ir.sizes import Shape, Size, is_empty, product, same_size
from glinfer.tensor.views import broadcast_to, full, load_or, reshape


@dataclass(frozen=True, eq=False)
class MatMul(Primitive):
    """[*batch, M, K] times [*batch, K, N]. Both have the whole batch shape, and one compute type."""

    a: Tensor
    b: Tensor

    def expand(self) -> Tensor:
        a, b = self.a, self.b
        shape = (*a.shape[:-1], b.shape[-1])
        return reduce_("add", shape, a.shape[-1:], lambda i, k: a[(*i[:-1], *k)] * b[(*i[:-2], *k, i[-1])])

    def evaluate(self, values: Values) -> Array:
        return _matmul(values.of(self.a), values.of(self.b))


@dataclass(frozen=True, eq=False)
class Conv(Primitive):
    """x [N, C, *space] with weights [M, C / groups, *window]. `pads` come before; reads outside x are 0."""

    x: Tensor
    weights: Tensor
    space: Shape  # of the result
    strides: tuple[int, ...]
    pads: Shape
    dilations: tuple[int, ...]
    groups: int

    def source_position(self, position: Sequence[Expr], tap: Sequence[Expr | int]) -> list[Expr]:
        """Where in x's space a tap of the window at an output position reads."""
        parts = zip(position, self.strides, tap, self.dilations, self.pads, strict=True)
        return [p * stride + t * dilation - pad for p, stride, t, dilation, pad in parts]

    def expand(self) -> Tensor:
        x, w = self.x, self.weights

        def term(i: Sequence[Expr], r: Sequence[Expr]) -> Expr:
            channel = i[1] // (w.shape[0] // self.groups) * w.shape[1] + r[0]
            return load_or(x, (i[0], channel, *self.source_position(i[2:], r[1:])), 0) * w[(i[1], *r)]

        return reduce_("add", (x.shape[0], w.shape[0], *self.space), w.shape[1:], term)

    def evaluate(self, values: Values) -> Array:
        x, w = values.of(self.x), values.of(self.weights)
        space, pads = ([values.size(n) for n in sizes] for sizes in (self.space, self.pads))
        window, batch = w.shape[2:], x.shape[0]
        reach = [
            (n - 1) * s + (k - 1) * d + 1
            for n, s, k, d in zip(space, self.strides, window, self.dilations, strict=True)
        ]
        margins = [(max(p, 0), max(r - p - n, 0)) for p, r, n in zip(pads, reach, x.shape[2:], strict=True)]
        x = _last_axes(np.pad(x, [(0, 0), (0, 0), *margins]), [slice(max(-p, 0), None) for p in pads])
        w = w.reshape(self.groups, -1, *w.shape[1:])
        total = np.zeros((batch, *w.shape[:2], int(np.prod(space))), x.dtype)
        for tap in itertools.product(*map(range, window)):
            parts = zip(tap, self.dilations, space, self.strides, strict=True)
            taken = _last_axes(x, [slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, n, s in parts])
            total += _matmul(
                np.ascontiguousarray(_last_axes(w, tap)), taken.reshape(batch, self.groups, w.shape[2], -1)
            )
        return total.reshape(batch, -1, *space)


def _last_axes(x: Array, index: Sequence[Any]) -> Array:
    return x[(..., *index)]


def _matmul(a: Array, b: Array) -> Array:
    result: Array = a * b if a.shape[-1] == 1 else np.matmul(a, b)
    return result


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """The matrix product, with NumPy's rules for vectors and batches."""
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[max(b.ndim - 2, 0)]:
        raise ModelError(f"cannot multiply {list(a.shape)} by {list(b.shape)}")
    if compute_type(a.dtype) != compute_type(b.dtype):
        raise ModelError(f"cannot multiply {a.dtype} by {b.dtype}")
    batch = broadcast_shape(a.shape[:-2], b.shape[:-2])
    rows, columns, inner = a.shape[-2:-1], b.shape[-1:] if b.ndim > 1 else (), a.shape[-1]
    shape = (*batch, *rows, *columns)
    if is_empty(product(shape) * inner):
        return full(shape, 0, a.dtype)
    if same_size(product(b.shape[:-2]), 1):
        a, b = reshape(a, (product(a.shape[:-1]), inner)), reshape(b, (inner, product(columns)))
    else:
        a, b = broadcast_to(a, (*batch, product(rows), inner)), broadcast_to(b, (*batch, inner, *columns))
    return reshape(Tensor((*a.shape[:-1], b.shape[-1]), _sum_type(a), MatMul(a, b)), shape)


def conv(
    x: Tensor,
    weights: Tensor,
    *,
    strides: Sequence[int],
    pads: Sequence[tuple[Size, Size]],
    dilations: Sequence[int],
    groups: int = 1,
) -> Tensor:
    """Convolve over any number of spatial axes. `pads` has (before, after) for each, and may be negative."""
    fits = x.ndim == weights.ndim >= 3 and groups > 0 and x.shape[1] == weights.shape[1] * groups
    if not fits or weights.shape[0] % groups != 0:
        raise ModelError(f"cannot convolve {list(x.shape)} with {list(weights.shape)} in {groups} groups")
    if min(*strides, *dilations) < 1:
        raise ModelError("strides and dilations must be positive")
    parts = zip(x.shape[2:], weights.shape[2:], strides, pads, dilations, strict=True)
    space = tuple((n + before + after - (k - 1) * d - 1) // s + 1 for n, k, s, (before, after), d in parts)
    if any(n < 0 for n in space):
        raise ModelError(f"the window {list(weights.shape[2:])} does not fit in {list(x.shape)}")
    shape = (x.shape[0], weights.shape[0], *space)
    if is_empty(product(shape) * x.size):
        return full(shape, 0, x.dtype)
    before = tuple(pad for pad, _ in pads)
    result = Tensor(shape, _sum_type(x), Conv(x, weights, space, tuple(strides), before, tuple(dilations), groups))
    result._is_declared = True  # only a bias is missing
    return result


def _sum_type(x: Tensor) -> np.dtype[np.generic]:
    return x.dtype if x.dtype.itemsize > 1 else compute_type(x.dtype)
