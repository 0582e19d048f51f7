"""Legacy operators: those that com.microsoft defined before ONNX adopted them, and that older exports still hold."""

from glinfer import tensor as T
from glinfer._ops.convolution import causal_conv
from glinfer._ops.gathers import gather_nd
from glinfer._ops.sampling import grid_sample
from glinfer._ops.slices import trilu
from glinfer._ops.table import Table
from glinfer.contracts import NodeInfo
from glinfer.errors import UnsupportedError
from glinfer.tensor import Tensor

OPERATORS = Table("com.microsoft")
OPERATORS.op("GatherND")(gather_nd)
OPERATORS.op("GridSample")(grid_sample)
OPERATORS.op("Trilu")(trilu)


@OPERATORS.op("CausalConvWithState")
def causal_conv_with_state(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    past: Tensor | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
    ndim: int = 1,
    channels_last: int = 0,
    state_window: int = 0,
    state_update_capacity: int = 0,
    state_channels_last: int = -1,
    state_length: int = 0,
    input_channel_offset: int = 0,
    input_channels: int = 0,
    node: NodeInfo,
) -> tuple[Tensor, Tensor]:
    """A causal depthwise convolution that carries its history. What it refuses, onnxruntime's CPU refuses too."""
    if ndim != 1:
        raise UnsupportedError("it does not handle more than one spatial axis")
    if state_window or state_update_capacity or any(node.outputs[2:]):
        raise UnsupportedError("it does not handle state_window, state_update_capacity or the output state_update")
    if state_length or state_channels_last not in (-1, channels_last) or input_channel_offset or input_channels:
        raise UnsupportedError("it does not handle a state with its own length or layout, or a slice of the channels")
    if not channels_last:
        return causal_conv(x, w, bias, past, activation=activation, dilation=dilation)
    past = None if past is None else _channels_first(past)
    results = causal_conv(_channels_first(x), w, bias, past, activation=activation, dilation=dilation)
    y, state = (T.reshape(T.move_axis(z, 1, 2), (z.shape[0], z.shape[2], *x.shape[2:])) for z in results)
    return y, state


def _channels_first(x: Tensor) -> Tensor:
    """A sequence [batch, position, *channels] as [batch, channel, position]."""
    return T.move_axis(T.reshape(x, (*x.shape[:2], T.product(x.shape[2:]))), 2, 1)
