"""A model's inputs, outputs and metadata, described as onnxruntime describes them."""

from __future__ import annotations

from dataclasses import dataclass

from onnx import ModelProto, TensorProto, TypeProto, ValueInfoProto

_ELEMENT_NAMES = {code: name.lower() for name, code in TensorProto.DataType.items()}


@dataclass(frozen=True)
class NodeArg:
    """An input or an output. A size is a number, a name, or None; a shape that is not declared is empty."""

    name: str
    type: str
    shape: list[int | str | None]

    @staticmethod
    def of(value: ValueInfoProto) -> NodeArg:
        return NodeArg(value.name, type_name(value.type), declared_shape(value.type) or [])


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]

    @staticmethod
    def of(model: ModelProto) -> ModelMetadata:
        return ModelMetadata(
            producer_name=model.producer_name,
            graph_name=model.graph.name,
            domain=model.domain,
            description=model.doc_string,
            graph_description=model.graph.doc_string,
            version=model.model_version,
            custom_metadata_map={entry.key: entry.value for entry in model.metadata_props},
        )


def element_name(code: int) -> str:
    return _ELEMENT_NAMES.get(code, "undefined")


def type_name(kind: TypeProto) -> str:
    match kind.WhichOneof("value"):
        case "sequence_type":
            return f"seq({type_name(kind.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({type_name(kind.optional_type.elem_type)})"
        case "map_type":
            return f"map({element_name(kind.map_type.key_type)},{type_name(kind.map_type.value_type)})"
        case "sparse_tensor_type":
            return f"sparse_tensor({element_name(kind.sparse_tensor_type.elem_type)})"
    return f"tensor({element_name(kind.tensor_type.elem_type)})"


def declared_shape(kind: TypeProto) -> list[int | str | None] | None:
    if kind.HasField("optional_type"):
        return declared_shape(kind.optional_type.elem_type)
    if not kind.tensor_type.HasField("shape"):
        return None
    # Some exporters write -1 for a size that is not known.
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in kind.tensor_type.shape.dim
    ]
