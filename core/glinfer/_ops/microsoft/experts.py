"""MoE and QMoE: mixtures of experts. Each token reads only the weights of the experts that it chose."""

import math
from collections.abc import Callable
from typing import Any

from glinfer import tensor as T
from glinfer._ops import activations
from glinfer._ops.microsoft.quantized import unpacked
from glinfer._ops.table import Table
from glinfer.dtypes import FLOAT32
from glinfer.errors import ModelError, UnsupportedError
from glinfer.ir import as_index
from glinfer.tensor import Expr, Tensor

OPERATORS = Table("com.microsoft")

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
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
    fc3: Tensor | None = None,
    fc3_bias: Tensor | None = None,
    **attributes: Any,
) -> Tensor:
    return _mixture(x, router, None, up, up_bias, down, down_bias, fc3, fc3_bias, **attributes)


def _mixture(
    x: Tensor,
    router: Tensor,
    router_weights: Tensor | None,
    up: Tensor,
    up_bias: Tensor | None,
    down: Tensor | None,
    down_bias: Tensor | None,
    *third_layer: Tensor | None,
    k: int = 1,
    normalize_routing_weights: int = 0,
    use_sparse_mixer: int = 0,
    **activation: Any,
) -> Tensor:
    """Mix each token's `k` best experts. `router_weights`, which only QMoE has, replaces the softmax of the scores."""
    if use_sparse_mixer or any(part is not None for part in third_layer):
        raise UnsupportedError("it does not handle a third layer (fc3) or the sparse mixer")
    rows = T.reshape(x, (T.product(x.shape[:-1]), x.shape[-1]))
    if down is None or router.shape != (rows.shape[0], up.shape[0]) or down.shape[:2] != (up.shape[0], rows.shape[1]):
        raise ModelError(f"the router's scores {list(router.shape)} or the experts do not fit {list(x.shape)}")
    # Of experts with equal scores onnxruntime takes the last, and the sort keeps their order, so it runs backwards.
    last = router.shape[1] - 1
    ranked = T.argsort(T.narrow(router, 1, last, last + 1, -1), descending=True, count=k)
    chosen = T.map(ranked.shape, lambda *i: last - as_index(ranked[i]))
    shares = _shares(router, chosen, router_weights, bool(normalize_routing_weights))
    hidden = _projected(T.map((*chosen.shape, rows.shape[1]), lambda token, _, i: rows[token, i]), chosen, up, up_bias)
    answers = _projected(_activated(hidden, **activation), chosen, down, down_bias)
    mixed = T.reduce("add", rows.shape, [k], lambda i, slot: answers[i[0], slot[0], i[1]] * shares[i[0], slot[0]])
    return T.reshape(T.map(rows.shape, lambda *i: mixed[i], x.dtype), x.shape)


def _shares(router: Tensor, chosen: Tensor, weights: Tensor | None, normalize: bool) -> Tensor:
    """The weight of each chosen expert in its token's result."""
    if weights is None:
        return T.softmax(_picked(router, chosen)) if normalize else _picked(T.softmax(router), chosen)
    if weights.shape != router.shape:
        raise ModelError(f"router_weights must have the shape {list(router.shape)}, not {list(weights.shape)}")
    shares = _picked(weights, chosen)
    if normalize:
        total = T.reduce_axes("add", shares, [1], keepdims=True)
        shares = T.where(total == 0, 0.0, shares / total)
    positive: Tensor = T.maximum(shares, 0.0)  # onnxruntime skips an expert whose share is negative
    return positive


def _activated(
    hidden: Tensor,
    *,
    activation_type: str = "relu",
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: int = 0,
) -> Tensor:
    """The activation between an expert's two layers. For SwiGLU, gates and values alternate in the features."""
    if activation_type in _ACTIVATIONS:
        return _ACTIVATIONS[activation_type](hidden)
    if activation_type != "swiglu" or swiglu_fusion != 1:
        raise UnsupportedError("it handles only identity, relu, gelu, silu and interleaved swiglu")
    gate, linear = (T.narrow(hidden, 2, start, hidden.shape[2] // 2, 2) for start in (0, 1))
    if swiglu_limit_after_activation:
        gate = T.minimum(activations.swish(gate, alpha=activation_alpha), swiglu_limit)
    else:
        gate = activations.swish(T.minimum(gate, swiglu_limit), alpha=activation_alpha)
    gated: Tensor = gate * (T.clip(linear, -swiglu_limit, swiglu_limit) + activation_beta)
    return gated


def _picked(scores: Tensor, chosen: Tensor) -> Tensor:
    return T.map(chosen.shape, lambda token, slot: scores[token, chosen[token, slot]])


def _projected(x: Tensor, chosen: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
    """Apply to each row of x [token, slot, feature] the linear layer of the expert that was chosen for its slot."""
    if weights.shape[2:] != x.shape[2:] or (bias is not None and bias.shape != weights.shape[:2]):
        raise ModelError(f"the weights {list(weights.shape)} or their bias do not fit {x.shape[2]} features")
    shape = (*chosen.shape, weights.shape[1])
    y = T.reduce("add", shape, x.shape[2:], lambda i, r: x[(*i[:2], *r)] * weights[(chosen[i[:2]], i[2], *r)])
    return y if bias is None else T.map(shape, lambda *i: y[i] + bias[chosen[i[:2]], i[2]])


@OPERATORS.op("QMoE")
def quantized_mixture_of_experts(
    x: Tensor,
    router: Tensor,
    up: Tensor,
    up_scales: Tensor | None = None,
    up_bias: Tensor | None = None,
    down: Tensor | None = None,
    down_scales: Tensor | None = None,
    down_bias: Tensor | None = None,
    fc3: Tensor | None = None,
    fc3_scales: Tensor | None = None,
    fc3_bias: Tensor | None = None,
    up_zeros: Tensor | None = None,
    down_zeros: Tensor | None = None,
    fc3_zeros: Tensor | None = None,
    router_weights: Tensor | None = None,
    *float_scales: Tensor | None,
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int = 0,
    fc2_expert_weight_bits: int = 0,
    fc3_expert_weight_bits: int = 0,
    block_size: int = 0,
    quant_type: str = "int",
    weights_prepacked: int = -1,
    accuracy_level: int = 0,
    **attributes: Any,
) -> Tensor:
    """MoE with quantized weights. The shape of the scales gives the size of a block, so `block_size` is unused."""
    if quant_type != "int" or any(scale is not None for scale in float_scales):
        raise UnsupportedError("it does not handle FP4 or FP8 weights, or their global and activation scales")
    if weights_prepacked == 1:
        raise UnsupportedError("it does not handle weights that are prepacked for one of onnxruntime's kernels")
    up_bits, down_bits = fc1_expert_weight_bits or expert_weight_bits, fc2_expert_weight_bits or expert_weight_bits
    if 3 in (up_bits, down_bits):
        raise UnsupportedError("it does not handle 3-bit weights")
    if down is None or up_scales is None or down_scales is None:
        raise ModelError("the second layer's weights or a layer's scales are missing")
    up, down = _dequantized(up, up_scales, up_zeros, up_bits), _dequantized(down, down_scales, down_zeros, down_bits)
    third_layer = fc3, fc3_scales, fc3_bias, fc3_zeros
    return _mixture(x, router, router_weights, up, up_bias, down, down_bias, *third_layer, **attributes)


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
