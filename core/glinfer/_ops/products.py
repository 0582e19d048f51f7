"""Matrix products."""

from glinfer import dtypes
from glinfer import tensor as T
from glinfer._ops.table import Table
from glinfer.errors import ModelError, UnsupportedError
from glinfer.tensor import Tensor

OPERATORS = Table()


@OPERATORS.op("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return T.matmul(a, b)


@OPERATORS.op("Gemm", since=7)
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    if a.ndim < 1 or b.ndim != 2:
        raise ModelError(f"expected rows and a matrix, not the shapes {list(a.shape)} and {list(b.shape)}")
    y = scaled(T.matmul(transposed_if(transA, a), transposed_if(transB, b)), alpha)
    return y if c is None or beta == 0 else plus(y, scaled(c, beta))


def plus(x: Tensor, *addends: Tensor | None) -> Tensor:
    """x and those of the addends that are given, each of which must broadcast to it."""
    for addend in addends:
        if addend is not None:
            if T.broadcast_shape(x.shape, addend.shape) != x.shape:
                raise ModelError(f"cannot broadcast {list(addend.shape)} to {list(x.shape)}")
            x = x + addend
    return x


def transposed_if(wanted: int, x: Tensor) -> Tensor:
    """x, with its last two axes swapped if that is wanted. A vector is its own transpose."""
    return T.move_axis(x, -1, -2) if wanted and x.ndim > 1 else x


def scaled(x: Tensor, factor: float) -> Tensor:
    if factor == 1:
        return x
    if dtypes.is_float(x.dtype):
        return x * factor
    if not factor.is_integer():
        raise UnsupportedError(f"a kernel does not scale integers by {factor}")
    return x * int(factor)


@OPERATORS.op("GroupedMatMul", since=29)
def grouped_matmul(
    x: Tensor, weights: Tensor, group_indices: Tensor, bias: Tensor | None = None, *, transB: int = 0
) -> Tensor:
    """Reads only the chosen groups' weights, where the function body would multiply by all of them."""
    if (x.ndim, weights.ndim, group_indices.ndim) != (2, 3, 2) or group_indices.shape[0] != x.shape[0]:
        raise ModelError("expected an input [M, K], weights of rank 3 and group indices [M, S]")
    matrices = transposed_if(transB, weights)
    groups, depth, width = matrices.shape
    if x.shape[1] != depth or (bias is not None and bias.shape != (groups, width)):
        raise ModelError(f"the input or the bias does not fit weights of the shape {list(weights.shape)}")
    chosen = T.positions(group_indices, groups, from_end=False)
    y = T.reduce(
        "add", (*chosen.shape, width), [depth], lambda i, k: x[i[0], k[0]] * matrices[chosen[i[:2]], k[0], i[2]]
    )
    return y if bias is None else T.map(y.shape, lambda m, s, n: y[m, s, n] + bias[chosen[m, s], n])
