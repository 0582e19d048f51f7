"""Operators that com.microsoft had before ONNX did. Exports of that time hold them."""

from typing import Any

from glinfer._ops.convolution import causal_conv
from glinfer._ops.gathers import gather_nd
from glinfer._ops.sampling import grid_sample
from glinfer._ops.slices import trilu
from glinfer._ops.table import Table
from glinfer.errors import UnsupportedError
from glinfer.tensor import Tensor

OPERATORS = Table("com.microsoft")
OPERATORS.op("GatherND")(gather_nd)
OPERATORS.op("GridSample")(grid_sample)
OPERATORS.op("Trilu")(trilu)


@OPERATORS.op("CausalConvWithState")
def causal_conv_with_state(
    *inputs: Any,
    ndim: int = 1,
    channels_last: int = 0,
    state_window: int = 0,
    activation: str = "none",
    dilation: int = 1,
) -> tuple[Tensor, Tensor]:
    if ndim != 1 or channels_last or state_window:
        raise UnsupportedError("it handles one spatial axis, with channels first and no state_window")
    return causal_conv(*inputs, activation=activation, dilation=dilation)
