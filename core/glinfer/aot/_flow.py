"""Records an If or a Loop whose course depends on data as an instruction, with its subgraphs as blocks."""

from collections.abc import Callable, Sequence
from typing import Any

from glinfer import dtypes
from glinfer._frontend.graph import Graph, Node
from glinfer.aot._values import ANY_SIZE, Placeholder, Recording, free_axes
from glinfer.errors import UnsupportedError
from glinfer.program import Branch, Loop, TensorType

#: Gives the function that traces a subgraph.
Tracing = Callable[[Graph], Callable[..., list[Any]]]
#: The length that a stack of rows is planned for, when there is no example.
_ASSUMED_TRIPS = 8


def record_branch(node: Node, inputs: list[Any], recording: Recording, tracing: Tracing) -> list[Placeholder]:
    then, then_results = recording.block((), tracing(node.attributes["then_branch"]))
    otherwise, other_results = recording.block((), tracing(node.attributes["else_branch"]))
    outputs = [_either(recording, *pair) for pair in zip(then_results, other_results, strict=True)]
    recording.instructions.append(
        Branch(node.label, recording.number_of(inputs[0]), then, otherwise, _numbers(outputs))
    )
    return outputs


def record_loop(node: Node, inputs: list[Any], recording: Recording, tracing: Tracing) -> list[Placeholder]:
    trips, condition, *initial = [*inputs, None, None][: max(len(inputs), 2)]
    operands = [None if x is None else recording.number_of(x) for x in (trips, condition)]
    first = tuple(map(recording.number_of, initial))
    graph: Graph = node.attributes["body"]
    counter_shape, condition_shape = ((1,) * len(x.type.tensor_type.shape.dim) for x in graph.proto.input[:2])
    state = [_either(recording, x, x) for x in initial]
    while True:  # until every axis of the state that an iteration may change is free
        counter = Placeholder(recording, dtypes.INT64, counter_shape, [None] * len(counter_shape))
        going_on = Placeholder(recording, dtypes.BOOL, condition_shape, [None] * len(condition_shape))
        body, (_, *results) = recording.block([counter, going_on, *state], tracing(graph))
        widened = [_either(recording, *pair) for pair in zip(state, results, strict=False)]
        if [x.free for x in widened] == [x.free for x in state]:
            break
        state = widened
    rows = results[len(state) :]
    stacks = [Placeholder(recording, x.dtype, (_ASSUMED_TRIPS, *x.shape), (ANY_SIZE, *free_axes(x))) for x in rows]
    empty = tuple(TensorType(x.dtype, (0, *_fixed_sizes(x))) for x in rows)
    outputs, shapes = [*widened, *stacks], (counter_shape, condition_shape)
    recording.instructions.append(
        Loop(node.label, operands[0], operands[1], first, body, shapes, empty, _numbers(outputs))
    )
    return outputs


def _either(recording: Recording, one: Any, other: Any) -> Placeholder:
    """A new placeholder that can hold either of two tensors. It has the first one's shape and example."""
    if (one.dtype, len(one.shape)) != (other.dtype, len(other.shape)):
        raise UnsupportedError("the type or the rank of one of its values depends on the data")
    axes = zip(one.shape, other.shape, free_axes(one), free_axes(other), strict=True)
    free = [a if (n, a) == (m, b) else ANY_SIZE for n, m, a, b in axes]
    either = Placeholder(recording, one.dtype, tuple(one.shape), free)
    either.example = one.example if isinstance(one, Placeholder) else None
    return either


def _fixed_sizes(value: Any) -> list[int]:
    return [0 if axis else size for size, axis in zip(value.shape, free_axes(value), strict=True)]


def _numbers(placeholders: Sequence[Placeholder]) -> tuple[int, ...]:
    return tuple(x.number for x in placeholders)
