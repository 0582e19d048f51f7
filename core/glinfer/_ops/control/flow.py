"""If, Loop, Scan and SequenceMap: the operators with subgraphs."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from glinfer import dtypes
from glinfer import tensor as T
from glinfer._ops.control import pieces
from glinfer._ops.table import Table
from glinfer.contracts import NodeInfo, Subgraph
from glinfer.errors import InputError, ModelError
from glinfer.ir import Depends, Sym
from glinfer.ir.known import known_values
from glinfer.ir.sizes import NeedsRunError
from glinfer.tensor import Tensor
from glinfer.tensor.views import unchecked

OPERATORS = Table()

_UNROLLED_ITERATIONS = 16
_UNROLLED_NODES = 1024


@OPERATORS.op("If")
@OPERATORS.op("If", kind="control")
def if_(cond: T.Int, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Any, ...]:
    return tuple(then_branch() if cond else else_branch())


@OPERATORS.op("Loop")
def unrolled_loop(
    trips: Tensor | None = None, cond: Tensor | None = None, *state: Any, body: Subgraph, info: NodeInfo
) -> tuple[Any, ...]:
    most = _most_unrolled(body)
    count = None if trips is None else _fixed(trips)
    if count is not None and count > most:
        raise NeedsRunError
    return _loop(count, cond, list(state), body, info, most)


@OPERATORS.op("Loop", kind="control")
def loop(trips: T.Int | None = None, cond: Any = None, *state: Any, body: Subgraph, info: NodeInfo) -> tuple[Any, ...]:
    return _loop(trips, cond, list(state), body, info, None)


def _loop(
    trips: T.Size | None, cond: Any, state: list[Any], body: Subgraph, info: NodeInfo, most_unrolled: int | None
) -> tuple[Any, ...]:
    """`most_unrolled` is None at run time, where values are the run's and not tensors."""
    wrap = np.asarray if most_unrolled is None else T.constant
    limit = info.options.get("max_loop_iterations")
    counted = trips is not None and cond is None  # a plain for loop ignores its body's condition
    if len(body.proto.input) < 2:
        raise ModelError("its body must take the iteration number and the condition")
    counter_shape, cond_shape = (_one_element(value.type) for value in body.proto.input[:2])
    if cond is None:
        cond = wrap(np.full(cond_shape or (), True))
    elif cond_shape is not None and len(cond.shape) != len(cond_shape):
        cond = info.compute(_reshaped, cond, shape=cond_shape)

    def counter(iteration: int) -> Any:
        return wrap(np.full(counter_shape or (), iteration, np.int64))

    rows: list[list[Any]] = []
    for iteration in itertools.count() if trips is None else range(trips):
        if most_unrolled is None and not counted:
            cond = np.asarray(pieces.as_data(cond))
        if not (counted or (cond.item() if most_unrolled is None else _fixed(cond))):
            break
        if iteration == most_unrolled:
            raise NeedsRunError
        if iteration == limit:
            raise InputError(f"it has not ended after {limit} iterations, the limit that max_loop_iterations sets")
        cond, *results = body(counter(iteration), *map(pieces.as_data, (cond, *state)))
        state, row = results[: len(state)], results[len(state) :]
        if row:
            rows.append(row)
    if rows:
        return *state, *(pieces.stack(info, column) for column in zip(*rows, strict=True))
    scanned = body.proto.output[1 + len(state) :]
    if all(value.type.tensor_type.elem_type for value in scanned):
        return *state, *(wrap(_no_rows(value.type)) for value in scanned)
    # Only running the body tells the types that it does not declare.
    with unchecked():
        row = body(counter(0), wrap(np.full(cond.shape, True)), *state)[1 + len(state) :]
    return *state, *(_none_like(info, value, 0) for value in row)


def _one_element(declared: onnx.TypeProto) -> tuple[int, ...] | None:
    """The shape of a body's counter or condition, if it declares one. Many exporters give them an axis."""
    return (1,) * len(declared.tensor_type.shape.dim) if declared.tensor_type.HasField("shape") else None


def _reshaped(x: Tensor, *, shape: tuple[int, ...]) -> Tensor:
    return T.reshape(x, shape)


def _no_rows(declared: onnx.TypeProto) -> dtypes.Array:
    """A scan output of no trips. A size that is a name, or -1, is 0."""
    shape = [0, *(max(dim.dim_value, 0) for dim in declared.tensor_type.shape.dim)]
    return np.zeros(shape, dtypes.from_onnx(declared.tensor_type.elem_type))


def _none_like(info: NodeInfo, row: Any, axis: int) -> Any:
    """A stack of no rows."""
    return info.compute(pieces.leading, pieces.stack(info, [row]), np.array(0), axis=axis)


def _fixed(scalar: Tensor) -> int:
    """A trip count or a condition that every run of the plan shares."""
    if scalar.depends == Depends.DATA or isinstance(value := known_values(scalar).item(), Sym):
        raise NeedsRunError
    return int(value)


def _most_unrolled(body: Subgraph) -> int:
    return min(_UNROLLED_ITERATIONS, max(1, _UNROLLED_NODES // _weight(body.proto)))


def _weight(graph: onnx.GraphProto) -> int:
    """The most nodes that a graph becomes in line."""
    total = 1 + len(graph.node)
    for node in graph.node:
        inner = sum(_weight(attribute.g) for attribute in node.attribute if attribute.HasField("g"))
        total += inner if node.op_type == "If" else inner * _UNROLLED_ITERATIONS
    return total


def _iterations(count: T.Size, like: Any, body: Subgraph) -> int:
    """A number of iterations, unless it is too great or too changeable for the lowering that `like` belongs to."""
    if isinstance(count, Sym) or (isinstance(like, Tensor) and count > _most_unrolled(body)):
        raise NeedsRunError
    return count


@OPERATORS.op("Scan", since=9)
@OPERATORS.op("Scan", since=9, kind="control")
def scan(
    *inputs: Any,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    info: NodeInfo,
) -> tuple[Any, ...]:
    if not 0 < num_scan_inputs <= len(inputs):
        raise ModelError(f"num_scan_inputs is {num_scan_inputs}, but there are {len(inputs)} inputs")
    state, scanned = list(inputs[:-num_scan_inputs]), inputs[-num_scan_inputs:]
    axes = [T.axis_of(a, len(x.shape)) for x, a in zip(scanned, scan_input_axes or [0] * len(scanned), strict=True)]
    lengths = [x.shape[axis] for x, axis in zip(scanned, axes, strict=True)]
    if any(n != lengths[0] for n in lengths):
        raise ModelError(f"its scanned inputs differ in length: {lengths}")
    length = _iterations(lengths[0], scanned[0], body)
    backwards = scan_input_directions or [0] * len(scanned)
    sources = list(zip([pieces.on_device(info, x) for x in scanned], axes, backwards, strict=True))
    rows = []
    for step in range(max(length, 1)):  # with no steps, one over zeros tells the shapes of the outputs
        slices = [pieces.take(info, x, axis, length - 1 - step if back else step) for x, axis, back in sources]
        with contextlib.nullcontext() if length else unchecked():
            results = body(*map(pieces.as_data, state), *slices)
        rows.append(results[len(state) :])
        state = results[: len(state)] if length else state
    columns, unset = zip(*rows, strict=True), [0] * len(rows[0])
    stacked = [
        pieces.stack(info, column[::-1] if back else column, axis) if length else _none_like(info, column[0], axis)
        for column, axis, back in zip(columns, scan_output_axes or unset, scan_output_directions or unset, strict=True)
    ]
    return *state, *stacked


@OPERATORS.op("Scan", since=8)
@OPERATORS.op("Scan", since=8, kind="control")
def batched_scan(
    sequence_lens: T.Ints | None = None,
    *inputs: Any,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
    info: NodeInfo,
) -> tuple[Any, ...]:
    """Each input has a batch axis first, and each member of the batch is scanned by itself."""
    batch, length = (_iterations(n, inputs[-1], body) for n in inputs[-1].shape[:2])
    _iterations(batch * length, inputs[-1], body)
    lengths = sequence_lens or (length,) * batch
    if len(lengths) != batch or not all(0 <= n <= length for n in lengths):
        raise InputError(f"sequence_lens must hold {batch} lengths in 0..{length}, not {list(lengths)}")
    states = len(inputs) - num_scan_inputs
    members = []
    for position, count in enumerate(lengths or [0]):  # with no members, one of zeros tells the shapes
        member = [pieces.take(info, x, 0, position) for x in inputs]
        member[states:] = [info.compute(_resized, x, rows=int(count)) for x in member[states:]]
        results = scan(*member, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions, info=info)
        members.append([*results[:states], *(info.compute(_resized, y, rows=length) for y in results[states:])])
    columns = zip(*members, strict=True)
    return tuple(pieces.stack(info, column) if batch else _none_like(info, column[0], 0) for column in columns)


def _resized(x: Tensor, *, rows: int) -> Tensor:
    return T.map((rows, *x.shape[1:]), lambda *i: T.load_or(x, i, 0), x.dtype)


@OPERATORS.op("SequenceMap", since=17)
@OPERATORS.op("SequenceMap", since=17, kind="control")
def sequence_map(first: list[Any], *others: Any, body: Subgraph) -> tuple[list[Any], ...]:
    if any(isinstance(other, list) and len(other) != len(first) for other in others):
        raise InputError("its sequences differ in length")
    rows = [
        body(*(pieces.as_data(x[n]) if isinstance(x, list) else x for x in (first, *others)))
        for n in range(_iterations(len(first), first[0], body) if first else 0)
    ]
    return tuple([row[n] for row in rows] for n in range(len(body.proto.output)))
