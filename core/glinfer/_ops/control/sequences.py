"""Sequences, which are lists of tensors, and optionals, which are a value or None. No element leaves the device."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from glinfer import dtypes
from glinfer import tensor as T
from glinfer._ops.control import pieces
from glinfer._ops.control.appended import Appended
from glinfer._ops.table import Table
from glinfer.contracts import NodeInfo
from glinfer.errors import InputError, ModelError
from glinfer.ir.known import known_values
from glinfer.tensor import Tensor

OPERATORS = Table()
_MAX_PARTS = 100_000


@OPERATORS.op("SequenceEmpty", since=11)
def sequence_empty(*, dtype: int = 1) -> list[Tensor]:
    return []


@OPERATORS.op("SequenceConstruct", since=11)
def sequence_construct(*tensors: Tensor) -> list[Tensor]:
    return list(tensors)


@OPERATORS.op("SequenceLength", since=11)
def sequence_length(sequence: list[Tensor]) -> Tensor:
    return T.constant(len(sequence), dtypes.INT64)


@OPERATORS.op("SequenceLength", since=11, kind="control")
def sequence_length_now(sequence: list[Any]) -> dtypes.Array:
    return np.array(len(sequence), dtypes.INT64)


@OPERATORS.op("SequenceAt", since=11)
@OPERATORS.op("SequenceAt", since=11, kind="control")
def sequence_at(sequence: list[Any], position: T.Int) -> Any:
    return pieces.as_data(sequence[_position(position, sequence, len(sequence) - 1)])


@OPERATORS.op("SequenceInsert", since=11)
@OPERATORS.op("SequenceInsert", since=11, kind="control")
def sequence_insert(sequence: list[Any], tensor: Any, position: T.Int | None = None) -> Sequence[Any]:
    at = len(sequence) if position is None else _position(position, sequence, len(sequence))
    if at == len(sequence):
        return Appended(sequence, tensor)
    items = list(sequence)
    items.insert(at, tensor)
    return items


@OPERATORS.op("SequenceErase", since=11)
@OPERATORS.op("SequenceErase", since=11, kind="control")
def sequence_erase(sequence: Sequence[Any], position: T.Int = -1) -> Sequence[Any]:
    at = _position(position, sequence, len(sequence) - 1)
    if isinstance(sequence, Appended) and at == len(sequence) - 1:
        return sequence.before
    items = list(sequence)
    del items[at]
    return items


def _position(position: T.Size, sequence: Sequence[Any], last: int) -> int:
    if not -len(sequence) <= position <= last:
        raise InputError(f"the position {int(position)} is out of range for a sequence of {len(sequence)}")
    return int(position + len(sequence) if position < 0 else position)


@OPERATORS.op("SplitToSequence", since=11)
def split_to_sequence(x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1) -> list[Tensor]:
    axis = T.axis_of(axis, x.ndim)
    extent = x.shape[axis]
    lengths = [1] if split is None else known_values(split).ravel().tolist()
    if split is None or split.ndim == 0:
        if (each := lengths[0]) < 1:
            raise ModelError(f"cannot split into parts of {each}")
        if extent > each * _MAX_PARTS:
            raise ModelError(f"it would have {T.ceil_div(extent, each)} parts: the limit is {_MAX_PARTS:,}")
        lengths = [min(each, extent - n * each) for n in range(T.ceil_div(extent, each))]
    if any(n < 0 for n in lengths) or sum(lengths) != extent:
        raise ModelError(f"cannot split {extent} into {lengths}")
    starts = itertools.accumulate(lengths, initial=0)
    parts = [T.narrow(x, axis, start, length) for start, length in zip(starts, lengths, strict=False)]
    if split is None and not keepdims:
        return [T.reshape(part, (*x.shape[:axis], *x.shape[axis + 1 :])) for part in parts]
    return parts


@OPERATORS.op("ConcatFromSequence", since=11)
@OPERATORS.op("ConcatFromSequence", since=11, kind="control")
def concat_from_sequence(sequence: list[Any], *, axis: int, new_axis: int = 0, info: NodeInfo) -> Any:
    if not sequence:
        raise InputError("there is nothing to join in an empty sequence")
    return pieces.stack(info, sequence, axis) if new_axis else pieces.concat(info, sequence, axis)


@OPERATORS.op("Identity", kind="control")
def identity(value: Any) -> Any:
    """Passes on a sequence or a map without looking inside it."""
    return value


@OPERATORS.op("Optional", since=15)
@OPERATORS.op("Optional", since=15, kind="control")
def optional(value: Any = None, *, type: Any = None) -> Any:
    return value


@OPERATORS.op("OptionalHasElement", since=15)
def optional_has_element(value: Any = None) -> Tensor:
    return T.constant(value is not None)


@OPERATORS.op("OptionalHasElement", since=15, kind="control")
def optional_has_element_now(value: Any = None) -> dtypes.Array:
    return np.array(value is not None)


@OPERATORS.op("OptionalGetElement", since=15)
@OPERATORS.op("OptionalGetElement", since=15, kind="control")
def optional_get_element(value: Any = None) -> Any:
    if value is None:
        raise InputError("the optional is empty")
    return value
