"""Checks a model's structure before anything is built from it: values, cycles, nesting and operators."""

from __future__ import annotations

import graphlib
from collections import ChainMap
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, defs

from glinfer._frontend.graph import canonical, functions_of, label_of, opset_of, opsets_of
from glinfer.errors import ModelError, UnsupportedError

#: Subgraphs and function calls, together. Protobuf itself cannot parse subgraphs much deeper.
MAX_NESTING = 30
#: With every function call written out.
MAX_NODES = 1_000_000
_CYCLE_SHOWN = 8


class Use(NamedTuple):
    """An operator, at the opset in which a model uses it."""

    domain: str
    op_type: str
    opset: int


class _Extent(NamedTuple):
    nodes: int
    depth: int


def validate(model: ModelProto) -> list[Use]:
    """Raise if the model is malformed. Gives the operators that it uses, other than its own functions."""
    if not model.HasField("graph"):
        raise ModelError("it has no graph: it is truncated, or is not an ONNX model")
    if not model.opset_import:
        raise ModelError("it imports no opset: it is truncated, or is not an ONNX model")
    if not model.graph.output:
        raise ModelError("its graph has no outputs")
    walk = _Walk(model)
    extent = walk.graph(model.graph, ChainMap(), opsets_of(model), 0)
    if extent.nodes > MAX_NODES:
        raise ModelError(f"with its functions written out it has {extent.nodes:,} nodes: the limit is {MAX_NODES:,}")
    newest = defs.C.schema_version_map()
    for domain, _, opset in walk.uses:
        if domain in newest and opset > newest[domain][1]:
            raise UnsupportedError(
                f"it uses opset {opset} of {domain or 'ai.onnx'}, but the newest known here is {newest[domain][1]}: "
                "upgrade glinfer and onnx, or export to an older opset"
            )
    return list(walk.uses)


class _Walk:
    def __init__(self, model: ModelProto) -> None:
        self.uses: dict[Use, None] = {}
        self._functions = functions_of(model)
        self._extents: dict[tuple[str, str, str], _Extent] = {}
        self._calling: list[tuple[str, str, str]] = []
        #: For each graph being walked, innermost last, the names that its current node has read.
        self._reading: list[set[str]] = []

    def graph(self, graph: GraphProto, outer: ChainMap[str, Any], opsets: Mapping[str, int], depth: int) -> _Extent:
        inputs = _distinct((value.name for value in graph.input), "input")
        named: list[tuple[str, Any]] = [(tensor.name, tensor) for tensor in graph.initializer]
        named += [(tensor.values.name, tensor) for tensor in graph.sparse_initializer]
        initializers: dict[str, Any] = {}
        for name, tensor in named:
            if name in initializers and initializers[name] != tensor:
                raise ModelError(f"two different initializers are named {name!r}")
            initializers[name] = tensor
        outputs = [value.name for value in graph.output]
        return self._body(graph.node, {*inputs, *initializers}, outputs, outer, opsets, depth)

    def _body(
        self,
        nodes: Sequence[NodeProto],
        given: Collection[str],
        outputs: Sequence[str],
        outer: ChainMap[str, Any],
        opsets: Mapping[str, int],
        depth: int,
    ) -> _Extent:
        _check_depth(depth)
        producers = _producers(nodes, given)
        scope = outer.new_child(producers)
        read = set(outputs)
        sources: dict[int, list[int]] = {}
        count = deepest = 0
        for position, node in enumerate(nodes):
            names = {name for name in node.input if name}
            if undefined := [name for name in names if name not in producers and name not in outer]:
                raise ModelError(f"{label_of(node)} reads the value {undefined[0]!r}, which is undefined")
            self._reading.append(names)
            extent = self._node(node, scope, opsets, depth)
            self._reading.pop()
            count, deepest = count + extent.nodes, max(deepest, extent.depth)
            sources[position] = [source for name in names if (source := producers.get(name)) is not None]
            read |= names
        if undefined := [name for name in outputs if name not in scope]:
            raise ModelError(f"the output {undefined[0]!r} is undefined: nothing computes it")
        if outer.maps[1:]:
            self._reading[-1].update(read - producers.keys())
        _check_acyclic(nodes, sources)
        return _Extent(count, deepest)

    def _node(self, node: NodeProto, scope: ChainMap[str, Any], opsets: Mapping[str, int], depth: int) -> _Extent:
        _distinct((attribute.name for attribute in node.attribute), f"attribute of {node.op_type}")
        graphs = [attribute.g for attribute in node.attribute if attribute.HasField("g")]
        graphs += [graph for attribute in node.attribute for graph in attribute.graphs]
        inner = [self.graph(graph, scope, opsets, depth + 1) for graph in graphs]
        domain = canonical(node.domain)
        key = domain, node.op_type, node.overload
        if (function := self._functions.get(key)) is None:
            self.uses[Use(domain, node.op_type, opset_of(domain, opsets))] = None
        elif len(node.input) > len(function.input) or len(node.output) > len(function.output):
            raise ModelError(f"{label_of(node)} has more inputs or outputs than the function that it calls")
        else:
            inner.append(self._function(key, function, opsets, depth + 1))
        return _Extent(1 + sum(one.nodes for one in inner), max((1 + one.depth for one in inner), default=0))

    def _function(
        self, key: tuple[str, str, str], function: FunctionProto, opsets: Mapping[str, int], depth: int
    ) -> _Extent:
        if key in self._calling:
            calls = [name for _, name, _ in (*self._calling[self._calling.index(key) :], key)]
            raise ModelError(f"the function {function.name!r} is recursive: {' calls '.join(map(repr, calls))}")
        if key not in self._extents:
            self._calling.append(key)
            inputs, opsets = _distinct(function.input, "input"), {**opsets, **opsets_of(function)}
            self._extents[key] = self._body(function.node, inputs, function.output, ChainMap(), opsets, depth)
            self._calling.pop()
        _check_depth(depth + self._extents[key].depth)
        return self._extents[key]


def _check_depth(depth: int) -> None:
    if depth > MAX_NESTING:
        raise ModelError(f"its subgraphs and functions are nested past the limit of {MAX_NESTING} levels")


def _distinct(names: Iterable[str], what: str) -> set[str]:
    seen: set[str] = set()
    for name in names:
        if name in seen:
            raise ModelError(f"there is more than one {what} named {name!r}")
        seen.add(name)
    return seen


def _producers(nodes: Sequence[NodeProto], given: Collection[str]) -> dict[str, int | None]:
    """The position of the node that computes each value, or None for an input or an initializer."""
    producers: dict[str, int | None] = dict.fromkeys(given)
    for position, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in producers:
                raise ModelError(f"the value {name!r} is defined twice, the second time by {label_of(node)}")
            producers[name] = position
    return producers


def _check_acyclic(nodes: Sequence[NodeProto], sources: Mapping[int, Sequence[int]]) -> None:
    try:
        graphlib.TopologicalSorter(sources).prepare()
    except graphlib.CycleError as error:
        labels = [label_of(nodes[position]) for position in error.args[1][:-1]]
        shown = labels if len(labels) <= _CYCLE_SHOWN else [*labels[:_CYCLE_SHOWN], "and more"]
        raise ModelError(f"the graph has a cycle through {', '.join(shown)}") from None
