"""Edits a decoder's graph so that it computes the logits of the last position only."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

#: Operators that treat each position alone, so long as their other operands do not vary with the position.
_ELEMENTWISE = frozenset(["Add", "Sub", "Mul", "Div", "Cast", "Identity", "Tanh"])
#: The same, but only for their first operand.
_PRODUCTS = frozenset(
    ["MatMul", "MatMulInteger", "MatMulNBits", "MatMulBnb4", "MatMulIntegerToFloat", "DynamicQuantizeMatMul"]
)
_POSITIONS = -2
_PREFIX = "last position of "


def keep_last_position(model: ModelProto, logits: str) -> None:
    """Make the output `logits` float32 [batch, 1, vocabulary], if it is [batch, positions, vocabulary]."""
    graph = model.graph
    output = next((value for value in graph.output if value.name == logits), None)
    if output is None or len(output.type.tensor_type.shape.dim) != 3:
        return
    if output.type.tensor_type.shape.dim[1].dim_value != 1:
        _narrow(graph, logits, set())
        output.type.tensor_type.shape.dim[1].dim_value = 1
    # NumPy is slow on halves.
    if output.type.tensor_type.elem_type != TensorProto.FLOAT:
        _follow(graph, logits, "Cast", to=TensorProto.FLOAT)
        output.type.tensor_type.elem_type = TensorProto.FLOAT


def _narrow(graph: GraphProto, name: str, outer_shared: set[str]) -> None:
    """Pick the last position as far ahead of an output as that changes no other value."""
    shared = _shared_by_positions(graph, outer_shared)
    producers = {output: node for node in graph.node for output in node.output}
    readers = collections.Counter(_names_read(graph))
    reader: tuple[NodeProto, int] | None = None
    while readers[name] == 1 and (node := producers.get(name)):
        if node.op_type == "If" and reader is None:  # Optimum's merged decoders
            for branch in (attribute.g for attribute in node.attribute):
                output = branch.output[list(node.output).index(name)]
                output.type.tensor_type.ClearField("shape")
                _narrow(branch, output.name, shared)
                del branch.value_info[:]
            return
        varying = [n for n, operand in enumerate(node.input) if operand not in shared]
        if not (len(varying) == 1 if node.op_type in _ELEMENTWISE else node.op_type in _PRODUCTS and varying == [0]):
            break
        reader, name = (node, varying[0]), node.input[varying[0]]
    index = f"{_PREFIX}{name}: index"
    graph.initializer.append(numpy_helper.from_array(np.array([-1], np.int64), index))
    if reader is None:
        _follow(graph, name, "Gather", index, axis=_POSITIONS)
    else:
        node, operand = reader
        node.input[operand] = _PREFIX + name
        gather = helper.make_node("Gather", [name, index], [_PREFIX + name], _PREFIX + name, axis=_POSITIONS)
        graph.node.insert(list(graph.node).index(node), gather)


def _follow(graph: GraphProto, name: str, operator: str, *operands: str, **attributes: Any) -> None:
    """Put a node between an output and the node that makes it."""
    before = f"{name} before {operator}"
    for node in graph.node:
        for names in (node.input, node.output):
            if name in names:
                names[:] = [before if one == name else one for one in names]
    graph.node.append(helper.make_node(operator, [before, *operands], [name], f"{operator} of {name}", **attributes))


def _shared_by_positions(graph: GraphProto, outer: set[str]) -> set[str]:
    """The values that are the same for every position: weights, and the scales of dynamic quantization."""
    shared = {"", *outer, *(tensor.name for tensor in graph.initializer)}
    for node in graph.node:
        if node.op_type == "DynamicQuantizeLinear":
            shared.update(node.output[1:])
        elif shared.issuperset(node.input) and not any(attribute.HasField("g") for attribute in node.attribute):
            shared.update(node.output)
    return shared


def _names_read(graph: GraphProto) -> Iterator[str]:
    yield from (value.name for value in graph.output)
    for node in graph.node:
        yield from node.input
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _names_read(attribute.g)
