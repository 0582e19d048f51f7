"""Graphs of nodes, in an order in which they can run."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx
from onnx import AttributeProto, defs

from glinfer._frontend.storage import Storage
from glinfer._frontend.tensors import read_constant
from glinfer.errors import ModelError
from glinfer.ir import Constant, post_order

#: How many inputs these operators read the elements of. Of the rest they take only the shape or the type.
_INPUTS_READ = {"Shape": 0, "Size": 0, "CastLike": 1}


@dataclass(frozen=True)
class Imports:
    """What a graph's nodes are read against."""

    opsets: Mapping[str, int]
    functions: Mapping[tuple[str, str, str], onnx.FunctionProto]
    storage: Storage
    #: Put before the labels of the nodes, to say which node they are inside.
    prefix: str = ""


@dataclass(eq=False)
class Node:
    proto: onnx.NodeProto
    imports: Imports
    label: str
    op_type: str
    domain: str
    opset: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]
    #: Its inputs, and the outer values that its subgraphs use.
    reads: tuple[str, ...]
    #: What planning has worked out about it: function bodies, types and runners.
    memo: dict[Hashable, Any] = field(default_factory=dict)
    #: Those of its inputs that are among its graph's `shared` values.
    shared: frozenset[str] = frozenset()

    @property
    def subgraphs(self) -> list[Graph]:
        return _graphs_among(self.attributes)


@dataclass(frozen=True, eq=False)
class Graph:
    proto: onnx.GraphProto
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    constants: Mapping[str, Constant]
    nodes: tuple[Node, ...]

    @functools.cached_property
    def captures(self) -> tuple[str, ...]:
        """The values that it takes from the graphs around it."""
        own = {*self.inputs, *self.constants, *(name for node in self.nodes for name in node.outputs)}
        return tuple(name for name in self.last_use if name not in own)

    @functools.cached_property
    def last_use(self) -> dict[str, int]:
        """The position of the last node that reads each value. For an output it is past the end."""
        uses = {name: position for position, node in enumerate(self.nodes) for name in node.reads}
        return uses | dict.fromkeys(self.outputs, len(self.nodes))

    @functools.cached_property
    def shared(self) -> frozenset[str]:
        """The values that may have several readers, here or in an outer graph."""
        reads = (name for node in self.nodes for name in node.reads[: _INPUTS_READ.get(node.op_type)])
        repeated = (name for name, count in Counter([*reads, *self.outputs]).items() if count > 1)
        return frozenset([*repeated, *self.captures])

    def select(self, outputs: Sequence[str], overridden: Collection[str]) -> Graph:
        """The part that computes some outputs, with some initializers turned into inputs."""
        constants = {name: value for name, value in self.constants.items() if name not in overridden}
        nodes = _ordered(self.nodes, outputs, constants)
        return replace(
            self, inputs=(*self.inputs, *overridden), outputs=tuple(outputs), constants=constants, nodes=nodes
        )


def canonical(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def functions_of(model: onnx.ModelProto) -> dict[tuple[str, str, str], onnx.FunctionProto]:
    return {(canonical(f.domain), f.name, f.overload): f for f in model.functions}


def opsets_of(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {canonical(opset.domain): opset.version for opset in owner.opset_import}


def opset_of(domain: str, opsets: Mapping[str, int]) -> int:
    """Graph optimisers often add nodes of a domain without importing it, and onnxruntime takes its newest opset."""
    if domain in opsets:
        return opsets[domain]
    if not domain:
        raise ModelError("it does not say which opset of ai.onnx it uses")
    return defs.C.schema_version_map().get(domain, (1, 1))[1]


def label_of(node: onnx.NodeProto) -> str:
    return f"{node.op_type} {node.name or next(filter(None, node.output), '')!r}"


def constant_in(node: onnx.NodeProto) -> onnx.TensorProto | onnx.SparseTensorProto | None:
    """The tensor of a Constant node that holds one."""
    if node.op_type != "Constant" or canonical(node.domain) or len(node.attribute) != 1 or len(node.output) != 1:
        return None
    attribute = node.attribute[0]
    if attribute.name == "sparse_value":
        return attribute.sparse_tensor
    return attribute.t if attribute.name == "value" else None


def read_graph(proto: onnx.GraphProto, imports: Imports) -> Graph:
    """A graph that is known to be well formed, with its Constant nodes as constants."""
    constants = {tensor.name: read_constant(tensor, imports.storage) for tensor in proto.initializer}
    constants |= {tensor.values.name: read_constant(tensor, imports.storage) for tensor in proto.sparse_initializer}
    nodes, masks = [], dict[str, str]()
    for node in proto.node:
        if (tensor := constant_in(node)) is not None:
            constants[node.output[0]] = read_constant(tensor, imports.storage)
        else:
            nodes.append(_unless_repeated(read_node(node, imports), masks))
    inputs = tuple(value.name for value in proto.input if value.name not in constants)
    outputs = tuple(value.name for value in proto.output)
    graph = Graph(proto, inputs, outputs, constants, _ordered(nodes, outputs, constants))
    for reader in graph.nodes:
        reader.shared = graph.shared.intersection(reader.inputs)
    return graph


def _unless_repeated(node: Node, masks: dict[str, str]) -> Node:
    """A NonZero of a mask that has had one, as an Identity. PyTorch has one for each x[mask], in any stage."""
    if (node.domain, node.op_type, len(node.inputs), len(node.outputs)) != ("", "NonZero", 1, 1):
        return node
    if (first := masks.setdefault(node.inputs[0], node.outputs[0])) == node.outputs[0]:
        return node
    return read_node(onnx.helper.make_node("Identity", [first], node.outputs, node.proto.name), node.imports)


def read_node(proto: onnx.NodeProto, imports: Imports) -> Node:
    domain, label = canonical(proto.domain), imports.prefix + label_of(proto)
    for attribute in proto.attribute:
        if attribute.ref_attr_name or attribute.type == AttributeProto.UNDEFINED:
            raise ModelError(f"the attribute {attribute.name!r} of {label} has no value")
    attributes = {attribute.name: _decode(attribute, imports) for attribute in proto.attribute}
    captures = [name for graph in _graphs_among(attributes) for name in graph.captures]
    inputs, outputs = tuple(proto.input), tuple(proto.output)
    reads = tuple(dict.fromkeys(filter(None, (*inputs, *captures))))
    opset = opset_of(domain, imports.opsets)
    return Node(proto, imports, label, proto.op_type, domain, opset, inputs, outputs, attributes, reads)


def _graphs_among(attributes: Mapping[str, Any]) -> list[Graph]:
    return [value for value in attributes.values() if isinstance(value, Graph)]


def _decode(attribute: AttributeProto, imports: Imports) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if attribute.type == AttributeProto.STRING:
        return value.decode(errors="replace")
    if attribute.type == AttributeProto.STRINGS:
        return tuple(item.decode(errors="replace") for item in value)
    if attribute.type in (AttributeProto.TENSOR, AttributeProto.SPARSE_TENSOR):
        return read_constant(value, imports.storage).read()
    if attribute.type == AttributeProto.GRAPH:
        return read_graph(value, imports)
    return tuple(value) if isinstance(value, list) else value


def _ordered(nodes: Sequence[Node], outputs: Sequence[str], constants: Collection[str]) -> tuple[Node, ...]:
    """The nodes that the outputs need. Work on constants waits for its first use, so as to be in the same plan."""
    producers = {name: node for node in nodes for name in node.outputs if name}

    def sources(node: Node) -> list[Node]:
        return [producers[name] for name in node.reads if name in producers]

    needed = post_order([producers[name] for name in outputs if name in producers], sources)
    placed: dict[Node, bool] = {}
    for node in needed:
        placed[node] = all(name in constants or placed.get(producers.get(name, node)) for name in node.reads)
    return tuple(post_order([*(node for node in nodes if placed.get(node) is False), *needed], sources))
