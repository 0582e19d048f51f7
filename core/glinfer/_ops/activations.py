"""Activation functions, each in a form that neither overflows nor cancels."""

import math
from typing import Any

from glinfer import dtypes
from glinfer import tensor as T
from glinfer._ops.operands import as_float, one_of
from glinfer._ops.randomness import dropped_out
from glinfer._ops.table import Table
from glinfer.contracts import NodeInfo
from glinfer.errors import ModelError, UnsupportedError
from glinfer.ir.known import known_array
from glinfer.tensor import Expr, Tensor

OPERATORS = Table()


@OPERATORS.op("Relu", since=6)
def relu(x: Tensor) -> Tensor:
    return T.elementwise(T.maximum, x, 0)


@OPERATORS.op("LeakyRelu", since=6)
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return T.elementwise(_leak, x, alpha)


@OPERATORS.op("PRelu", since=7)
def parametric_relu(x: Tensor, slope: Tensor) -> Tensor:
    return T.elementwise(_leak, x, slope)


def _leak(x: Expr, slope: Expr | float) -> Any:
    return T.where(x < 0, x * slope, x)


@OPERATORS.op("ThresholdedRelu", since=10)
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return T.elementwise(lambda v: T.where(v > alpha, v, 0), x)


@OPERATORS.op("Elu", since=6)
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return selu(x, alpha=alpha, gamma=1.0)


@OPERATORS.op("Selu", since=6)
def selu(x: Tensor, *, alpha: float = 1.67326319217681884765625, gamma: float = 1.05070102214813232421875) -> Tensor:
    return T.elementwise(lambda v: T.where(v < 0, T.expm1(v) * alpha, v) * gamma, x)


@OPERATORS.op("Celu", since=12)
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return T.elementwise(lambda v: T.where(v < 0, T.expm1(v / alpha) * alpha, v), x)


@OPERATORS.op("HardSigmoid", since=6)
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return T.elementwise(lambda v: T.clip(v * alpha + beta, 0, 1), x)


@OPERATORS.op("HardSwish", since=14)
def hard_swish(x: Tensor) -> Tensor:
    return x * hard_sigmoid(x, alpha=1 / 6)


@OPERATORS.op("Softplus")
def softplus(x: Tensor) -> Tensor:
    return T.elementwise(lambda v: T.maximum(v, 0) + T.log1p(T.exp(-abs(v))), x)


@OPERATORS.op("Softsign")
def softsign(x: Tensor) -> Tensor:
    return T.elementwise(lambda v: v / (1 + abs(v)), x)


@OPERATORS.op("Mish", since=18)
def mish(x: Tensor) -> Tensor:
    def element(v: Expr) -> Any:
        # tanh(softplus(v)) with one exponential. Past 20 it is 1 in every float type.
        growth = T.exp(T.minimum(v, 20))
        ratio = growth * (growth + 2)
        return v * (ratio / (ratio + 2))

    return T.elementwise(element, x)


@OPERATORS.op("Shrink", since=9)
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    return T.elementwise(
        lambda v: T.where(v < -lambd, v + bias, T.where(v > lambd, v - bias, 0)), as_float(x), dtype=x.dtype
    )


@OPERATORS.op("Swish", since=24)
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return T.elementwise(lambda v: v * T.sigmoid(v * alpha), x)


@OPERATORS.op("Gelu", since=20)
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    if one_of("approximate", approximate, "none", "tanh") == "none":
        return T.elementwise(lambda v: v * 0.5 * (1 + T.erf(v * math.sqrt(0.5))), x)
    # (1 + tanh(u)) / 2 is sigmoid(2u).
    return T.elementwise(lambda v: v * T.sigmoid((v + v * v * v * 0.044715) * math.sqrt(8 / math.pi)), x)


@OPERATORS.op("SwiGLU", since=28)
def swish_gate(gate: Tensor, value: Tensor, *, alpha: float = 1.0) -> Tensor:
    return _gated(swish(gate, alpha=alpha), value)


@OPERATORS.op("GeGLU", since=29)
def gelu_gate(gate: Tensor, value: Tensor, *, approximate: str = "none") -> Tensor:
    return _gated(gelu(gate, approximate=approximate), value)


def _gated(gate: Tensor, value: Tensor) -> Tensor:
    if gate.shape != value.shape:
        raise ModelError(f"the gate {list(gate.shape)} and the value {list(value.shape)} must have one shape")
    return gate * value


@OPERATORS.op("Dropout", since=7)
def dropout_by_attributes(x: Tensor, *, ratio: float = 0.5, node: NodeInfo) -> tuple[Tensor, Tensor]:
    """Before opset 12 a model cannot ask for training, so `ratio` has no effect."""
    return x, T.full(x.shape, 1, dtypes.BOOL if node.opset >= 10 else x.dtype)


@OPERATORS.op("Dropout", since=12)
def dropout(
    x: Tensor,
    ratio: Tensor | None = None,
    training_mode: T.Known | None = None,
    *,
    seed: int | None = None,
    info: NodeInfo,
) -> tuple[Tensor, Tensor]:
    if training_mode and (share := 0.5 if ratio is None else float(known_array(ratio).item())):
        if seed is not None or not 0 < share < 1:
            raise UnsupportedError("with a seed it draws NumPy's random numbers")
        return dropped_out(x, share, info)
    return x, T.full(x.shape, True, dtypes.BOOL)
