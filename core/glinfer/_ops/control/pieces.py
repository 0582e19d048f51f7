"""Takes tensors apart and joins them, in a lowering or at run time, with a few plans whatever their number."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from glinfer import dtypes
from glinfer import tensor as T
from glinfer.contracts import NodeInfo
from glinfer.ir import Constant
from glinfer.ir.known import known_values
from glinfer.tensor import Tensor

_JOIN_WIDTH = 4


def as_data(value: Any) -> Any:
    """A run's value, as an array if it is a constant: a plan is made for each constant, but serves any array."""
    return value.read() if isinstance(value, Constant) else value


def on_device(info: NodeInfo, x: Any) -> Any:
    """x where it can be read many times without an upload for each."""
    return info.compute(T.stored, x) if isinstance(x, np.ndarray) and not _is_text(x) else x


def take(info: NodeInfo, x: Any, axis: int, position: int) -> Any:
    """One slice of x, without the axis."""
    if _is_text(x):
        return np.take(as_data(x), [position], axis).squeeze(axis)
    return info.compute(_take, x, np.array(position, np.int32), axis=axis)


def concat(info: NodeInfo, parts: Sequence[Any], axis: int) -> Any:
    parts = [as_data(part) for part in parts]
    if _is_text(parts[0]):
        return np.concatenate(parts, axis)
    while len(parts) > 1:
        groups = [parts[n : n + _JOIN_WIDTH] for n in range(0, len(parts), _JOIN_WIDTH)]
        parts = [info.compute(_concat, *group, axis=axis) if len(group) > 1 else group[0] for group in groups]
    return parts[0]


def stack(info: NodeInfo, parts: Sequence[Any], axis: int = 0) -> Any:
    """Join tensors of one shape along a new axis."""
    parts = [as_data(part) for part in parts]
    if _is_text(parts[0]):
        return np.stack(parts, axis)
    if isinstance(parts[0], Tensor):
        return T.move_axis(_stack(*parts), 0, axis)
    blocks = [info.compute(_stack, *group) for group in _full_groups(parts)]
    return info.compute(leading, pile(info, blocks), np.array(len(parts)), axis=axis)


def pile(info: NodeInfo, blocks: Sequence[Any]) -> Any:
    """Join tensors of one shape along their first axis, with up to as many rows again of padding at the end."""
    while len(blocks) > 1:
        blocks = [info.compute(_concat, *group, axis=0) for group in _full_groups(blocks)]
    return blocks[0]


def leading(x: Tensor, count: Tensor, *, axis: int) -> Tensor:
    """The first rows of x, along another axis."""
    return T.move_axis(T.narrow(x, 0, 0, known_values(count).item()), 0, axis)


def _full_groups(parts: Sequence[Any]) -> list[list[Any]]:
    """Groups of one width, so that one plan joins them all. The last part is repeated to fill its group."""
    width = 2 if len(parts) <= 2 else _JOIN_WIDTH
    padded = [*parts, *[parts[-1]] * (-len(parts) % width)]
    return [padded[n : n + width] for n in range(0, len(padded), width)]


def _is_text(x: Any) -> bool:
    """Strings never leave the host, so they are moved there."""
    return not isinstance(x, Tensor) and bool(x.dtype == dtypes.STRING)


def _take(x: Tensor, position: Tensor, *, axis: int) -> Tensor:
    shape = (*x.shape[:axis], *x.shape[axis + 1 :])
    return T.map(shape, lambda *i: x[(*i[:axis], position[()], *i[axis:])], x.dtype)


def _concat(*parts: Tensor, axis: int) -> Tensor:
    return T.concat(parts, axis)


def _stack(*parts: Tensor) -> Tensor:
    return T.concat([T.reshape(part, (1, *part.shape)) for part in parts], 0)
