"""Normalisation over a batch, a layer, a group of channels or a neighbourhood."""

from collections.abc import Sequence

from glinfer import dtypes
from glinfer import tensor as T
from glinfer._ops.sliding import per_channel
from glinfer._ops.table import Table
from glinfer.contracts import NodeInfo
from glinfer.errors import ModelError
from glinfer.tensor import Expr, Size, Tensor

OPERATORS = Table()


def _as_type_of(value: Tensor, x: Tensor) -> Tensor:
    """Parameters may have another float type than the data."""
    wanted = dtypes.compute_type(x.dtype)
    converted: Tensor = value if dtypes.compute_type(value.dtype) == wanted else T.cast(value, wanted)
    return converted


def _moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The mean and the variance, with the axes kept."""
    mean = T.mean(x, axes, keepdims=True)
    return mean, T.mean((x - mean) ** 2, axes, keepdims=True)


@OPERATORS.op("BatchNormalization", since=7)
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    node: NodeInfo,
) -> tuple[Tensor, ...]:
    if x.ndim == 0:
        raise ModelError("a scalar has no batch to normalise")
    data = T.reshape(x, (x.shape[0], 1)) if x.ndim == 1 else x
    scale, bias, mean, variance = (_as_type_of(value, x) for value in (scale, bias, mean, variance))
    statistics: tuple[Tensor, ...] = ()
    if training_mode or (node.opset < 14 and any(node.outputs[1:])):
        axes = [0, *range(2, data.ndim)] if spatial else [0]
        seen = [T.reshape(moment, mean.shape) for moment in _moments(data, axes)]
        running = [old * momentum + new * (1 - momentum) for old, new in zip((mean, variance), seen, strict=True)]
        statistics = (*running, *seen)
        mean, variance = seen
    # These are worked out on the small vectors, so that they fold into two constants.
    factor = scale / T.sqrt(variance + epsilon)
    shift = bias - mean * factor
    factor, shift = (per_channel(v, data) if spatial else T.reshape(v, data.shape[1:]) for v in (factor, shift))
    return T.reshape(data * factor + shift, x.shape), *statistics


def _normalize_from(axis: int, x: Tensor, epsilon: float, centered: bool) -> Tensor:
    """Normalise over all of the axes from `axis` on."""
    rows = T.reshape(x, (*x.shape[:axis], T.product(x.shape[axis:])))
    return T.reshape(T.normalize(rows, epsilon, centered=centered), x.shape)


@OPERATORS.op("LayerNormalization")
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    axis = T.axis_of(axis, x.ndim)
    y = _normalize_from(axis, _stashed(x, stash_type), epsilon, centered=True)
    y = _as_type_of(y, scale) * T.broadcast_to(scale, x.shape)
    mean, variance = _moments(x, range(axis, x.ndim))
    return y if bias is None else y + T.broadcast_to(bias, x.shape), mean, 1 / T.sqrt(variance + epsilon)


@OPERATORS.op("RMSNormalization", since=23)
def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    y = _normalize_from(T.axis_of(axis, x.ndim), _stashed(x, stash_type), epsilon, centered=False)
    return _as_type_of(y, scale) * T.broadcast_to(scale, x.shape)


def _stashed(x: Tensor, stash_type: int) -> Tensor:
    """x in a type that is at least as precise as the one that the model asks statistics to be taken in."""
    widened: Tensor = T.cast(x, dtypes.FLOAT64) if dtypes.from_onnx(stash_type) == dtypes.FLOAT64 else x
    return widened


def _in_groups(x: Tensor, groups: Size) -> Tensor:
    """x as [batch, group, all else]."""
    if x.ndim < 2 or groups < 1 or x.shape[1] % groups != 0:
        raise ModelError(f"the channels of {list(x.shape)} do not make {groups} groups")
    return T.reshape(x, (x.shape[0], groups, T.product(x.shape[1:]) // groups))


@OPERATORS.op("InstanceNormalization", since=6)
def instance_normalization(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return _normalize_from(2, x, epsilon, centered=True) * per_channel(scale, x) + per_channel(bias, x)


@OPERATORS.op("GroupNormalization", since=18)
def group_normalization_18(x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5) -> Tensor:
    """Scale and bias have a value for each group."""
    return T.reshape(instance_normalization(_in_groups(x, num_groups), scale, bias, epsilon=epsilon), x.shape)


@OPERATORS.op("GroupNormalization", since=21)
def group_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    y = T.reshape(T.normalize(_in_groups(_stashed(x, stash_type), num_groups), epsilon), x.shape)
    return _as_type_of(y, x) * per_channel(scale, x) + per_channel(bias, x)


@OPERATORS.op("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    if p not in (1, 2):
        raise ModelError(f"p must be 1 or 2, not {p}")
    total = T.reduce_axes("add", abs(x) if p == 1 else x * x, [axis], keepdims=True)
    norm = total if p == 1 else T.sqrt(total)
    return T.elementwise(lambda value, length: T.where(length == 0, 0, value / length), x, norm)


@OPERATORS.op("MeanVarianceNormalization", since=9)
def mean_variance_normalization(x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Tensor:
    mean, variance = _moments(x, axes or range(x.ndim))
    deviation: Tensor = T.sqrt(variance)
    return (x - mean) / (deviation + epsilon)


@OPERATORS.op("LRN")
def local_response_normalization(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    if size < 1:
        raise ModelError(f"size must be positive, not {size}")

    def square(i: Sequence[Expr], near: Sequence[Expr]) -> Expr:
        return T.load_or(x, T.replaced(i, 1, i[1] + near[0] - (size - 1) // 2), 0) ** 2

    return x / (T.reduce("add", x.shape, [size], square) * (alpha / size) + bias) ** beta
