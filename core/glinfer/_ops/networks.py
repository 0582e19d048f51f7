"""The layers of a network."""

from glinfer import tensor as T
from glinfer._ops.table import Table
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
    y = T.matmul(T.transpose(a, [1, 0]) if transA else a, T.transpose(b, [1, 0]) if transB else b) * alpha
    return y if c is None else y + c * beta
