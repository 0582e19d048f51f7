"""A model's inputs and outputs as onnxruntime reports them: with sizes overridden, and with inferred shapes."""

import contextlib
import copy
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from google.protobuf.message import EncodeError
from onnx import ModelProto, TensorShapeProto, ValueInfoProto, shape_inference
from onnx.checker import ValidationError

from glinfer._frontend.standalone import normalize


@dataclass
class FreeDimensions:
    """Values for the sizes of inputs that a model leaves open. Denotations are in lower case."""

    by_name: dict[str, int] = field(default_factory=dict)
    by_denotation: dict[str, int] = field(default_factory=dict)

    def applied(self, value: ValueInfoProto) -> ValueInfoProto:
        value = copy.deepcopy(value)
        for dim in _dims(value):
            size = self.by_name.get(dim.dim_param, self.by_denotation.get(dim.denotation.lower()))
            if size is not None and _is_open(dim):
                dim.dim_value = size
        return value


def inferred_outputs(model: ModelProto, overrides: FreeDimensions) -> list[ValueInfoProto]:
    """The outputs, with what ONNX's shape inference adds to their declared types. `model` need have no weights."""
    if all(map(_is_fixed, model.graph.output)):
        return list(model.graph.output)
    model = copy.deepcopy(model)
    for value in model.graph.input:
        value.CopyFrom(overrides.applied(value))
    dims = [dim for value in itertools.chain(model.graph.input, model.graph.output) for dim in _dims(value)]
    for dim in dims:
        if dim.dim_value < 0:  # as some exporters write an unknown size
            dim.ClearField("dim_value")
    names = {dim.dim_param for dim in dims}
    normalize(model)
    # A run says what is wrong with a model that inference refuses.
    with contextlib.suppress(shape_inference.InferenceError, ValidationError, EncodeError, ValueError):
        model = shape_inference.infer_shapes(model, data_prop=True)
    outputs = copy.deepcopy(list(model.graph.output))
    for dim in itertools.chain.from_iterable(map(_dims, outputs)):
        if dim.dim_param in overrides.by_name:
            dim.dim_value = overrides.by_name[dim.dim_param]
        elif dim.HasField("dim_param") and dim.dim_param not in names:  # inference makes names up
            dim.ClearField("dim_param")
    return outputs


def _dims(value: ValueInfoProto) -> Iterator[TensorShapeProto.Dimension]:
    return iter(value.type.tensor_type.shape.dim)


def _is_fixed(value: ValueInfoProto) -> bool:
    return value.type.tensor_type.HasField("shape") and not any(map(_is_open, _dims(value)))


def _is_open(dim: TensorShapeProto.Dimension) -> bool:
    return not dim.HasField("dim_value") or dim.dim_value < 0
