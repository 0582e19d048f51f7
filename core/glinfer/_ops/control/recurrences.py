"""RNN, GRU and LSTM. A short sequence of a fixed length is put in line; any other replays a plan of some steps."""

import functools
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from glinfer._ops.control import cells, in_one_kernel, pieces
from glinfer._ops.table import Table
from glinfer.contracts import NodeInfo
from glinfer.dtypes import FLOAT32, compute_type
from glinfer.errors import ModelError, UnsupportedError
from glinfer.ir import Sym, ceil_div, hint
from glinfer.ir.sizes import NeedsRunError
from glinfer.tensor import Tensor

OPERATORS = Table()

_STEPS_IN_A_PLAN = 16
_DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
_DEFAULT_ACTIVATIONS = {"RNN": ("Tanh",), "GRU": ("Sigmoid", "Tanh"), "LSTM": ("Sigmoid", "Tanh", "Tanh")}


def rnn(
    kind: Literal["RNN", "GRU"],
    x: Any,
    w: Any,
    r: Any,
    bias: Any = None,
    lengths: Any = None,
    h: Any = None,
    *,
    info: NodeInfo,
    **attributes: Any,
) -> tuple[Any, ...]:
    return _run(_cell(kind, **attributes), info, x, [w], [r], bias, None, lengths, [h])


for _name in ("RNN", "GRU"):
    OPERATORS.op(_name)(functools.partial(rnn, _name))
    OPERATORS.op(_name, kind="control")(functools.partial(rnn, _name))


@OPERATORS.op("LSTM")
@OPERATORS.op("LSTM", kind="control")
def lstm(
    x: Any,
    w: Any,
    r: Any,
    bias: Any = None,
    lengths: Any = None,
    h: Any = None,
    c: Any = None,
    peepholes: Any = None,
    *,
    info: NodeInfo,
    **attributes: Any,
) -> tuple[Any, ...]:
    return _run(_cell("LSTM", **attributes), info, x, [w], [r], bias, peepholes, lengths, [h, c])


@OPERATORS.op("DynamicQuantizeLSTM", domain="com.microsoft")
@OPERATORS.op("DynamicQuantizeLSTM", domain="com.microsoft", kind="control")
def dynamic_quantize_lstm(x: Any, w: Any, r: Any, *others: Any, info: NodeInfo, **attributes: Any) -> tuple[Any, ...]:
    bias, lengths, h, c, peepholes, w_scale, w_zero, r_scale, r_zero = others
    cell = _cell("LSTM", **attributes)
    return _run(cell, info, x, [w, w_scale, w_zero], [r, r_scale, r_zero], bias, peepholes, lengths, [h, c])


def _cell(
    kind: Literal["RNN", "GRU", "LSTM"],
    *,
    direction: str = "forward",
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    hidden_size: int | None = None,
    layout: int = 0,
    clip: float | None = None,
    input_forget: int = 0,
    linear_before_reset: int = 0,
    output_sequence: int = 0,
) -> cells.Cell:
    """Before opset 7, `output_sequence` said whether Y may be left out, which the node's outputs also say."""
    if direction not in _DIRECTIONS:
        raise ModelError(f"there is no direction {direction!r}")
    defaults = _DEFAULT_ACTIVATIONS[kind] * len(_DIRECTIONS[direction])
    names = [name.lower() for name in activations or defaults]
    if len(names) < len(defaults):
        raise ModelError(f"it needs {len(defaults)} activations, not {len(names)}")
    if unknown := set(names) - set(cells.ACTIVATIONS):
        raise UnsupportedError(f"there is no activation {min(unknown)!r}")
    # Only the functions that take an alpha or a beta use one up.
    given = iter(activation_alpha), iter(activation_beta)
    bound = tuple((name, tuple(map(next, given, cells.ACTIVATIONS[name][1]))) for name in names[: len(defaults)])
    flags = bool(input_forget), bool(linear_before_reset)
    return cells.Cell(kind, _DIRECTIONS[direction], bound, hidden_size, bool(layout), clip, *flags)


def _run(
    cell: cells.Cell,
    info: NodeInfo,
    x: Any,
    w: list[Any],
    r: list[Any],
    bias: Any,
    peepholes: Any,
    lengths: Any,
    initial: list[Any],
) -> tuple[Any, ...]:
    length, longest = x.shape[cell.batch_first], _longest_in_one_kernel(cell, info, x, r)
    if isinstance(x, Tensor):
        if isinstance(length, Sym) or length > max(longest, _STEPS_IN_A_PLAN):
            raise NeedsRunError
    else:
        # Zeros made for each batch size arrive as constants, and would each need a plan.
        x, lengths, *initial = map(pieces.as_data, (x, lengths, *initial))
    shares, state, lengths = info.compute(cells.begin, x, w, r, bias, peepholes, lengths, initial, cell=cell)
    blocks, length = [], max(length, 1)
    steps = (
        ceil_div(length, ceil_div(length, longest))
        if longest
        else length
        if isinstance(x, Tensor)
        else _STEPS_IN_A_PLAN
    )
    for start in range(0, length, steps):
        operands = shares, state, lengths, np.array(start, np.int32), r, bias, peepholes
        if longest:
            state, block = info.compute(in_one_kernel.advance, *operands, np.array(steps, np.int32), cell=cell)
        else:
            state, block = info.compute(cells.advance, *operands, cell=cell, steps=steps)
        blocks.append(block)
    history = pieces.pile(info, blocks) if info.outputs[0] else None
    return tuple(info.compute(cells.finish, shares, state, lengths, history, cell=cell, dtype=x.dtype))


def _longest_in_one_kernel(cell: cells.Cell, info: NodeInfo, x: Any, r: list[Any]) -> int:
    """The most steps that the device runs in one dispatch, or 0 if it takes them one by one."""
    longest, shape = info.options.get("longest_recurrence"), r[0].shape
    if longest is None or len(r) > 1 or len(shape) != 3 or len(x.shape) != 3 or compute_type(x.dtype) != FLOAT32:
        return 0
    steps: int = longest(int(shape[1] * shape[2]), hint(shape[0] * x.shape[not cell.batch_first]))
    return steps
