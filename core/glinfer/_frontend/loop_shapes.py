"""Completes the shapes that Loop bodies declare for their scan outputs.

A Loop with no trips has no row to take a shape from. As in onnxruntime, a size is then the one that the body declares
or that shape inference finds, and otherwise 0.
"""

from collections.abc import Iterator

from google.protobuf.message import Error as ProtobufError
from onnx import GraphProto, ModelProto, TypeProto, ValueInfoProto, checker, shape_inference


def infer_scan_outputs(model: ModelProto) -> None:
    """Write the inferred types of scan outputs into the model, if it leaves any of their sizes open."""
    declared = list(_scan_outputs(model.graph))
    if all(_is_fixed(value.type) for value in declared):
        return
    copy = ModelProto()
    copy.CopyFrom(model)
    for graph in _graphs(copy.graph):
        for value in (*graph.input, *graph.value_info, *graph.output):
            for dim in value.type.tensor_type.shape.dim:
                if dim.dim_value < 0:  # exporters write -1 for an unknown size, which onnx would take literally
                    dim.ClearField("dim_value")
    try:
        inferred = shape_inference.infer_shapes(copy)
    except (shape_inference.InferenceError, checker.ValidationError, ProtobufError, RuntimeError, ValueError):
        return  # what is wrong with a node is reported when it is planned
    for value, found in zip(declared, _scan_outputs(inferred.graph), strict=False):
        value.type.CopyFrom(found.type)


def _graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)


def _scan_outputs(outermost: GraphProto) -> Iterator[ValueInfoProto]:
    for loop in (node for graph in _graphs(outermost) for node in graph.node if node.op_type == "Loop"):
        for body in (attribute.g for attribute in loop.attribute if attribute.name == "body"):
            yield from body.output[len(body.input) - 1 :]


def _is_fixed(kind: TypeProto) -> bool:
    tensor = kind.tensor_type
    return tensor.HasField("shape") and all(dim.dim_value > 0 for dim in tensor.shape.dim)
