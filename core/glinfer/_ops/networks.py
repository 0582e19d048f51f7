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


@OPERATORS.op("Conv")
def conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    strides=(1, 1),
    pads=(0, 0, 0, 0),
    dilations=(1, 1),
    group: int = 1,
    kernel_shape=None,
    auto_pad="NOTSET",
) -> Tensor:
    y = T.conv(x, w, strides=strides, pads=list(zip(pads[:2], pads[2:])), dilations=dilations, groups=group)
    return y if bias is None else y + T.reshape(bias, [-1, 1, 1])


@OPERATORS.op("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape,
    strides=(1, 1),
    pads=(0, 0, 0, 0),
    dilations=(1, 1),
    ceil_mode=0,
    storage_order=0,
    auto_pad="NOTSET",
) -> Tensor:
    space = [(x.shape[2 + n] + pads[n] + pads[2 + n] - kernel_shape[n]) // strides[n] + 1 for n in (0, 1)]
    return T.reduce(
        "max",
        (*x.shape[:2], *space),
        kernel_shape,
        lambda i, r: T.load_or(x, (*i[:2], *(i[2 + n] * strides[n] + r[n] - pads[n] for n in (0, 1))), float("-inf")),
    )


@OPERATORS.op("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return T.mean(x, range(2, x.ndim), keepdims=True)


@OPERATORS.op("ReduceMean")
def reduce_mean(x: Tensor, axes: T.Ints = (), *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
    return T.mean(x, axes or range(x.ndim), bool(keepdims))


@OPERATORS.op("Softmax")
def softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return T.softmax(x, axis)
