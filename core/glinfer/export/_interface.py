"""An exported model's inputs and outputs: their shapes, and their types in JavaScript."""

import difflib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto

from glinfer import dtypes
from glinfer._session import InferenceSession
from glinfer._session.coverage import checked_ranges
from glinfer._session.feeds import listed
from glinfer.errors import InputError, UnsupportedError
from glinfer.program import TensorType


def cut_at(names: Sequence[str], model: ModelProto) -> None:
    """Make some values a model's outputs, and drop the nodes and the inputs that they do not need."""
    graph = model.graph
    producers = {name: n for n, node in enumerate(graph.node) for name in node.output if name}
    if unknown := [name for name in names if name not in producers]:
        close = difflib.get_close_matches(unknown[0], producers)
        raise InputError(f"no node computes {unknown[0]!r}" + f": the nearest names are {listed(close)}" * bool(close))
    needed, waiting = set(), list(names)
    while waiting:
        if (name := waiting.pop()) not in needed:
            needed.add(name)
            waiting += _reads(graph.node[producers[name]]) if name in producers else []
    for n in reversed(range(len(graph.node))):
        if needed.isdisjoint(filter(None, graph.node[n].output)):
            del graph.node[n]
    inputs, declared = [x for x in graph.input if x.name in needed], {y.name: y for y in graph.output}
    outputs = [declared.get(name) or ValueInfoProto(name=name) for name in dict.fromkeys(names)]
    del graph.input[:], graph.output[:]
    graph.input.extend(inputs)
    graph.output.extend(outputs)


def _reads(node: NodeProto) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        yield from (value.name for value in attribute.g.output)
        yield from (name for inner in attribute.g.node for name in _reads(inner))


def input_types(
    session: InferenceSession, shapes: Mapping[str, tuple[int, ...]], sizes: Mapping[str, tuple[int, int]]
) -> tuple[dict[str, TensorType], dict[str, tuple[int, int]]]:
    """Each input's shape and type, and the range of each free axis.

    A named axis that a shape gives for one input holds for the others, unless it has a range too.
    """
    inputs = {value.name: value for value in session.get_inputs()}
    if unknown := [name for name in shapes if name not in inputs]:
        raise InputError(f"the model has no input {unknown[0]!r}: its inputs are {', '.join(map(repr, inputs))}")
    for value in [*inputs.values(), *session.get_outputs()]:
        if not re.fullmatch(r"tensor\((?!string|complex)\w+\)", value.type):
            raise UnsupportedError(f"{value.name!r} is a {value.type}, and a page passes only tensors of real numbers")
    axes = dict.fromkeys(axis for value in inputs.values() for axis in value.shape if isinstance(axis, str))
    ranges = checked_ranges(sizes, axes)
    free = {name: (low, high) for name, (low, high) in ranges.items() if low < high}
    named: dict[Any, Any] = {axis: n for x in shapes for axis, n in zip(inputs[x].shape, shapes[x], strict=False)}
    ranged: dict[Any, Any] = {name: name if name in free else low for name, (low, _) in ranges.items()}
    types = {}
    for name, value in inputs.items():
        shape = [*shapes.get(name, [named.get(axis) if isinstance(axis, str) else axis for axis in value.shape])]
        shape[: len(value.shape)] = (ranged.get(axis, size) for axis, size in zip(value.shape, shape, strict=False))
        if None in shape:
            cure = f"give numbers in --shape {name}={','.join('?' if n is None else str(n) for n in value.shape)}"
            if isinstance(axis := value.shape[shape.index(None)], str):
                cure += f", or a range in --size {axis}=LOW:HIGH"
            raise InputError(f"the shape of the input {name!r} is not fixed: {cure}")
        element = TensorProto.DataType.Value(value.type.removeprefix("tensor(").removesuffix(")").upper())
        types[name] = TensorType(dtypes.from_onnx(element), tuple(shape))
    return types, free


def declare(tensor: Mapping[str, Any], *, is_input: bool) -> str:
    """The member of a TypeScript interface for one of the plan's inputs or outputs."""
    element, dims = tensor["type"].replace("bool", "uint8").capitalize(), list(tensor["dims"])
    generic = "Tensor" if not is_input else "ShapedFeed" if any(isinstance(n, str) for n in dims) else "Feed"
    kind = f"{generic}<{'Big' * element.endswith('nt64')}{element}Array>"
    if is_input and element == "Float32" and len(dims) >= 2:
        kind += " | Picture"
    shape = json.dumps(dims).replace("/", "\\/")  # so that the name of an axis cannot end the comment
    return f"  /** {tensor['type']} {shape} */\n  {json.dumps(tensor['name'])}: {kind};"
