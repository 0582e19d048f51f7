"""What ONNX's own schemas say about a node: its types, and its function body."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx
from onnx import defs, helper, shape_inference

from glinfer import dtypes
from glinfer._frontend.graph import Graph, Node, opsets_of, read_graph
from glinfer.dtypes import DType
from glinfer.errors import ModelError

#: The element type and the rank of each input, or None for one that is absent or is not a tensor.
Signature = tuple[tuple[DType, int] | None, ...]


@functools.cache
def find_schema(domain: str, op_type: str, opset: int) -> defs.OpSchema | None:
    try:
        return defs.get_schema(op_type, opset, domain)
    except (defs.SchemaError, TypeError):  # a damaged name or opset is not of the type that it takes
        return None


def output_types(node: Node, signature: Signature) -> dict[str, DType]:
    """Check the node against its schema, and give the element types of the outputs that it can tell."""
    schema = find_schema(node.domain, node.op_type, node.opset)
    tensors_only = all(kind or not name for name, kind in zip(node.inputs, signature, strict=True))
    if schema is None or not tensors_only or node.subgraphs:
        return {}
    if schema.deprecated:
        return {}  # onnx refuses to check these, yet models hold them
    proto = node.proto
    if any(isinstance(name, bytes) for name in (*proto.input, *proto.output)):  # names that are not UTF-8
        proto = onnx.NodeProto(op_type=node.op_type, domain=proto.domain, attribute=proto.attribute)
        proto.input.extend(name and repr(name) for name in node.inputs)
        proto.output.extend(name and repr(name) for name in node.outputs)
    types = dict(zip(proto.input, _type_protos(signature, ranked=False), strict=True))
    try:
        inferred = shape_inference.infer_node_outputs(schema, proto, types)
    except shape_inference.InferenceError:
        return {}  # some rules want shapes, which the lowering checks under guards
    except onnx.checker.ValidationError as error:
        raise ModelError(str(error).splitlines()[0]) from error
    names = dict(zip(proto.output, node.outputs, strict=True))
    codes = {names[name]: kind.tensor_type.elem_type for name, kind in inferred.items()}
    return {name: dtypes.from_onnx(code) for name, code in codes.items() if code}


def local_function(node: Node) -> onnx.FunctionProto | None:
    return node.imports.functions.get((node.domain, node.op_type, node.proto.overload))


def function_body(node: Node, signature: Signature) -> Graph | None:
    """The graph that defines the node: the model's own function, or its schema's."""
    function = local_function(node)
    defaults = list(function.attribute_proto) if function else []
    schema = None if function else find_schema(node.domain, node.op_type, node.opset)
    if schema is not None:
        function = _schema_function(schema, node, signature)
        defaults = [a.default_value for a in schema.attributes.values() if a.default_value.name]
    if function is None:
        return None
    given = {attribute.name: attribute for attribute in (*defaults, *node.proto.attribute)}
    absent = {name for n, name in enumerate(function.input) if n >= len(node.inputs) or not node.inputs[n]}
    wanted = [inner for inner, outer in zip(function.output, node.outputs, strict=False) if outer]
    inputs, outputs = ([onnx.ValueInfoProto(name=name) for name in names] for names in (function.input, wanted))
    graph = helper.make_graph(function.node, function.name, inputs, outputs)
    _bind(graph, given, absent)
    opsets = {**node.imports.opsets, **opsets_of(function)}
    return read_graph(graph, replace(node.imports, opsets=opsets, prefix=f"{node.label} > "))


def _schema_function(schema: defs.OpSchema, node: Node, signature: Signature) -> onnx.FunctionProto | None:
    def version(available: Sequence[int]) -> int:
        return max((v for v in available if v <= node.opset), default=min(available))

    if schema.has_function:  # type: ignore[attr-defined]
        data = schema.get_function_with_opset_version(version(schema.function_opset_versions))  # type: ignore[attr-defined]
    elif schema.has_context_dependent_function:  # type: ignore[attr-defined]
        data = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            version(schema.context_dependent_function_opset_versions),  # type: ignore[attr-defined]
            node.proto.SerializeToString(),
            [kind.SerializeToString() for kind in _type_protos(signature, ranked=True)],
        )
    else:
        return None
    function = onnx.FunctionProto.FromString(data)
    return function if function.node else None


def _type_protos(signature: Signature, *, ranked: bool) -> list[onnx.TypeProto]:
    return [
        helper.make_tensor_type_proto(dtypes.to_onnx(kind[0]), [None] * kind[1] if ranked else None)
        if kind
        else onnx.TypeProto()
        for kind in signature
    ]


def _bind(graph: onnx.GraphProto, given: Mapping[str, onnx.AttributeProto], absent: set[str]) -> None:
    """Give a function's nodes the caller's attributes, and blank the inputs that the caller left out."""
    for node in graph.node:
        node.input[:] = ["" if name in absent else name for name in node.input]
        for attribute in list(node.attribute):
            name, source = attribute.name, attribute.ref_attr_name
            if source in given:
                attribute.CopyFrom(given[source])
                attribute.name = name
            elif source:
                node.attribute.remove(attribute)
            elif attribute.type == onnx.AttributeProto.GRAPH:
                _bind(attribute.g, given, absent)
