"""MoE and QMoE: mixtures of experts. Each token reads only the weights of the experts that it chose."""

import math
from typing import Any

from glinfer import tensor as T
from glinfer._ops import activations
from glinfer._ops.microsoft.quantized import unpacked
from glinfer._ops.table import Table
from glinfer.dtypes import FLOAT32
from glinfer.errors import ModelError, UnsupportedError
from glinfer.tensor import Expr, Tensor

OPERATORS = Table("com.microsoft")

_ACTIVATIONS: dict[str, Any] = {
    "identity": lambda x: x,
    "relu": activations.relu,
    "gelu": lambda x: activations.gelu(x, approximate="tanh"),
    "silu": activations.swish,
}


@OPERATORS.op("MoE")
def mixture_of_experts(
    x: Tensor,
    router: Tensor,
    up: Tensor,
    up_bias: Tensor | None = None,
    down: Tensor | None = None,
    down_bias: Tensor | None = None,
    *,
    k: int = 1,
    normalize_routing_weights: int = 0,
    use_sparse_mixer: int = 0,
    activation_type: str = "relu",
    swiglu_fusion: int = 0,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    swiglu_limit: float = math.inf,
) -> Tensor:
    is_gated = activation_type == "swiglu" and swiglu_fusion == 1
    if use_sparse_mixer or not (is_gated or activation_type in _ACTIVATIONS):
        raise UnsupportedError(f"it handles {', '.join(_ACTIVATIONS)} and interleaved swiglu, with no sparse mixer")
    rows = T.reshape(x, (T.product(x.shape[:-1]), x.shape[-1]))
    if down is None or router.shape != (rows.shape[0], up.shape[0]) or down.shape[:2] != (up.shape[0], rows.shape[1]):
        raise ModelError(f"the router's scores {list(router.shape)} or the experts do not fit {list(x.shape)}")
    chosen = T.argsort(router, descending=True, count=k)
    shares = T.softmax(_picked(router, chosen)) if normalize_routing_weights else _picked(T.softmax(router), chosen)
    hidden = _projected(T.map((*chosen.shape, rows.shape[1]), lambda token, _, i: rows[token, i]), chosen, up, up_bias)
    if is_gated:
        gate, linear = (T.narrow(hidden, 2, start, hidden.shape[2] // 2, 2) for start in (0, 1))
        gate, linear = T.minimum(gate, swiglu_limit), T.clip(linear, -swiglu_limit, swiglu_limit)
        hidden = activations.swish(gate, alpha=activation_alpha) * (linear + activation_beta)
    else:
        hidden = _ACTIVATIONS[activation_type](hidden)
    answers = _projected(hidden, chosen, down, down_bias)
    mixed = T.reduce("add", rows.shape, [k], lambda i, slot: answers[i[0], slot[0], i[1]] * shares[i[0], slot[0]])
    return T.reshape(T.map(rows.shape, lambda *i: mixed[i], x.dtype), x.shape)


def _picked(scores: Tensor, chosen: Tensor) -> Tensor:
    return T.map(chosen.shape, lambda token, slot: scores[token, chosen[token, slot]])


def _projected(x: Tensor, chosen: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
    """Each row of x [token, slot, feature], through the layer of its slot's expert."""
    if weights.shape[2:] != x.shape[2:] or (bias is not None and bias.shape != weights.shape[:2]):
        raise ModelError(f"the weights {list(weights.shape)} or their bias do not fit {x.shape[2]} features")
    shape = (*chosen.shape, weights.shape[1])
    y = T.reduce("add", shape, x.shape[2:], lambda i, r: x[(*i[:2], *r)] * weights[(chosen[i[:2]], i[2], *r)])
    return y if bias is None else T.map(shape, lambda *i: y[i] + bias[chosen[i[:2]], i[2]])


@OPERATORS.op("QMoE")
def quantized_mixture_of_experts(
    x: Tensor,
    router: Tensor,
    *layers: Any,
    expert_weight_bits: int = 4,
    block_size: int = 0,
    quant_type: str = "int",
    accuracy_level: int = 0,
    **attributes: Any,
) -> Tensor:
    """Three layers each have weights, scales and a bias, and their zero points follow. The scales tell `block_size`."""
    given: list[Any] = [*layers, *[None] * (11 - len(layers))]
    if quant_type != "int" or any(extra is not None for extra in (*given[6:9], *given[11:])):
        raise UnsupportedError("it handles two layers of integer weights, with no router_weights")
    up, down = (_dequantized(given[3 * n], given[3 * n + 1], given[9 + n], expert_weight_bits) for n in (0, 1))
    return mixture_of_experts(x, router, up, given[2], down, given[5], **attributes)


def _dequantized(packed: Tensor, scales: Tensor, zero_points: Tensor | None, bits: int) -> Tensor:
    levels, steps = unpacked(packed, bits, packed.shape[:2]), T.reshape(scales, (*packed.shape[:2], -1))
    block, rest = levels.shape[2] // steps.shape[2], levels.shape[2] % steps.shape[2]
    if rest != 0:
        raise ModelError(f"the scales {list(scales.shape)} do not divide the weights {list(levels.shape)}")
    zeros = None if zero_points is None else unpacked(zero_points, bits, zero_points.shape[:-1])
    if zeros is not None and any(n < wanted for n, wanted in zip(zeros.shape, scales.shape, strict=True)):
        raise ModelError(f"expected a zero point for each of {list(scales.shape)} scales, not {list(zeros.shape)}")

    def weight(expert: Expr, row: Expr, column: Expr) -> Any:
        place = expert, row, column // block
        zero = 2.0 ** (bits - 1) if zeros is None else T.cast(zeros[place[: zeros.ndim]], FLOAT32)
        return (T.cast(levels[expert, row, column], FLOAT32) - zero) * steps[place]

    return T.map(levels.shape, weight)
