"""Products, activations and layer norms that onnxruntime's optimizer fuses."""

from collections.abc import Callable, Sequence
from typing import Any

from glinfer import dtypes
from glinfer import tensor as T
from glinfer._ops import activations
from glinfer._ops.convolution import conv
from glinfer._ops.experimental import parametric_softplus, scaled_tanh
from glinfer._ops.normalization import rms_normalization
from glinfer._ops.products import gemm, plus, scaled, transposed_if
from glinfer._ops.table import Table
from glinfer.errors import ModelError, UnsupportedError
from glinfer.tensor import Expr, Tensor

OPERATORS = Table("com.microsoft")

#: The activations of FusedConv and FusedGemm. Each takes the tensor, and then its parameters in order.
_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "": lambda x: x,
    "Relu": activations.relu,
    "Tanh": T.tanh,
    "Sigmoid": T.sigmoid,
    "Softplus": activations.softplus,
    "Softsign": activations.softsign,
    "Clip": T.clip,
    "HardSwish": activations.hard_swish,
    "LeakyRelu": lambda x, alpha=0.01: activations.leaky_relu(x, alpha=alpha),
    "Elu": lambda x, alpha=1.0: activations.elu(x, alpha=alpha),
    "ThresholdedRelu": lambda x, alpha=1.0: activations.thresholded_relu(x, alpha=alpha),
    "Selu": lambda x, alpha, gamma: activations.selu(x, alpha=alpha, gamma=gamma),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: activations.hard_sigmoid(x, alpha=alpha, beta=beta),
    "ScaledTanh": lambda x, alpha, beta: scaled_tanh(x, alpha=alpha, beta=beta),
    "ParametricSoftplus": lambda x, alpha, beta: parametric_softplus(x, alpha=alpha, beta=beta),
}


def _activated(x: Tensor, name: str, parameters: Sequence[float]) -> Tensor:
    if name not in _ACTIVATIONS:
        raise UnsupportedError(f"there is no fused activation {name!r}")
    return _ACTIVATIONS[name](x, *parameters)


def labelled(x: Tensor, dtype: dtypes.DType) -> Tensor:
    """x with the float type that an operator's result must have. ONNX cannot infer it, having no such schema."""
    return x if x.dtype == dtype else T.map(x.shape, lambda *index: x[index], dtype)


@OPERATORS.op("FusedConv")
def fused_conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **geometry: Any,
) -> Tensor:
    return _activated(plus(conv(x, w, bias, **geometry), addend), activation, activation_params)


@OPERATORS.op("FusedGemm")
def fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **product: Any,
) -> Tensor:
    parameters = [value for value in (activation_alpha, activation_beta, activation_gamma) if value is not None]
    return _activated(gemm(a, b, c, **product), activation, parameters)


@OPERATORS.op("FusedMatMul")
@OPERATORS.op("TransposeMatMul")
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    a = T.move_axis(a, 0, -2) if transBatchA else a
    b = T.move_axis(b, 0, -2) if transBatchB else b
    return scaled(T.matmul(transposed_if(transA, a), transposed_if(transB, b)), alpha)


@OPERATORS.op("Gelu")
def gelu(x: Tensor) -> Tensor:
    return activations.gelu(x)


@OPERATORS.op("BiasGelu")
def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return activations.gelu(plus(x, bias))


@OPERATORS.op("FastGelu")
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return activations.gelu(plus(x, bias), approximate="tanh")


@OPERATORS.op("QuickGelu")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return activations.swish(x, alpha=alpha)


def _statistics(x: Tensor, axis: int, epsilon: float, *, centered: bool) -> tuple[Tensor, Tensor]:
    """A layer norm's optional outputs, in float32: the mean, and the inverse standard deviation."""
    axes = range(T.axis_of(axis, x.ndim), x.ndim)
    mean = T.mean(x, axes, keepdims=True)
    mean = mean if centered else T.full(mean.shape, 0, x.dtype)
    inverse = 1 / T.sqrt(T.mean((x - mean) ** 2, axes, keepdims=True) + epsilon)
    return labelled(mean, dtypes.FLOAT32), labelled(inverse, dtypes.FLOAT32)


def _normalized(x: Tensor, gamma: Tensor, beta: Tensor | None, epsilon: float, *, centered: bool = True) -> Tensor:
    return labelled(plus(T.normalize(x, epsilon, centered=centered) * T.broadcast_to(gamma, x.shape), beta), x.dtype)


@OPERATORS.op("SimplifiedLayerNormalization")
@OPERATORS.op("SimplifiedLayerNormalization", domain="")
def simplified_layer_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Tensor, Tensor]:
    y = rms_normalization(x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type)
    return labelled(y, scale.dtype), _statistics(x, axis, epsilon, centered=False)[1]


@OPERATORS.op("SkipLayerNormalization")
def skip_layer_normalization(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, ...]:
    total = plus(x, bias, skip)
    return _normalized(total, gamma, beta, epsilon), *_statistics(total, -1, epsilon, centered=True), total


@OPERATORS.op("SkipSimplifiedLayerNormalization")
def skip_simplified_layer_normalization(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    total = plus(x, bias, skip)
    y = _normalized(total, gamma, None, epsilon, centered=False)
    return y, *_statistics(total, -1, epsilon, centered=False), total


@OPERATORS.op("EmbedLayerNormalization")
def embed_layer_normalization(
    input_ids: Tensor,
    segment_ids: Tensor | None = None,
    word_embedding: Tensor | None = None,
    position_embedding: Tensor | None = None,
    segment_embedding: Tensor | None = None,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    if word_embedding is None or position_embedding is None or gamma is None:
        raise ModelError("the word embedding, the position embedding or gamma is missing")
    if (segment_ids is None) != (segment_embedding is None) or input_ids.ndim != 2:
        raise ModelError("expected ids of rank 2, and segment ids together with their embedding")
    batch, length = input_ids.shape
    if position_ids is None:
        position_ids = T.map((1, length), lambda _, position: position)
    total = plus(_embedded(input_ids, word_embedding), _embedded(position_ids, position_embedding))
    if segment_ids is not None and segment_embedding is not None:
        total = plus(total, _embedded(segment_ids, segment_embedding))
    lengths = T.full([batch], 0, dtypes.INT32)
    if mask is not None:
        lengths = T.reduce_axes("add", T.cast(mask == 1, dtypes.INT32), [1])
    return _normalized(total, gamma, beta, epsilon), lengths, total


def _embedded(ids: Tensor, table: Tensor) -> Tensor:
    rows = T.positions(ids, table.shape[0], from_end=False)

    def element(batch: Expr, position: Expr, feature: Expr) -> Expr:
        return table[rows[batch, position], feature]

    return T.map((*ids.shape, table.shape[1]), element)
