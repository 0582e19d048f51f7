"""A model as a session keeps it: checked, its own copy, and with its weights apart from its structure."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from onnx import GraphProto, ModelProto, TensorProto

from glinfer._frontend import files
from glinfer._frontend.graph import Graph, Imports, constant_in, functions_of, opsets_of, read_graph
from glinfer._frontend.loop_shapes import infer_scan_outputs
from glinfer._frontend.storage import Storage
from glinfer._frontend.tensors import SMALL_ELEMENTS, external_tensors, read_constant
from glinfer._frontend.validation import Use, validate
from glinfer.errors import InputError, ModelError, UnsupportedError


@dataclass(frozen=True)
class Model:
    """It can be pickled. The large tensors of `proto` only refer to `storage`."""

    name: str
    proto: ModelProto
    storage: Storage
    operators: list[Use]

    def __getstate__(self) -> dict[str, Any]:
        # A function's tensors are located only when it is planned, and the storage digests only what is located.
        for function in self.proto.functions:
            for tensor in external_tensors(function):
                with contextlib.suppress(ModelError):  # nothing may call it
                    read_constant(tensor, self.storage)
        return vars(self)

    def read_graph(self) -> Graph:
        with _blaming(self.name):
            return read_graph(self.proto.graph, Imports(opsets_of(self.proto), functions_of(self.proto), self.storage))


def load(source: files.ModelSource, transform: Callable[[ModelProto], object] | None = None) -> Model:
    storage = Storage.of(source)
    proto = source if isinstance(source, ModelProto) else files.read_model(source, storage.hold)
    name = files.name_of(source)
    with _blaming(name):
        operators = validate(proto)
    own = ModelProto(**_fields(proto, but=("graph", "training_info")))
    _copy_without_weights(proto.graph, own.graph, storage)
    if transform is not None:
        if not callable(transform) or transform(own) not in (None, own):
            raise InputError("transform must be a function that changes the model in place")
        with _blaming(f"{name} after its transform"):
            operators = validate(own)
    infer_scan_outputs(own)
    return Model(name, own, storage, operators)


@contextlib.contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except (ModelError, UnsupportedError) as error:
        error.args = (f"cannot open {name}: {error}",)
        raise


def _copy_without_weights(graph: GraphProto, copy: GraphProto, storage: Storage) -> None:
    """Field by field, since protobuf cannot copy a message of over 2 GB whole.

    Protobuf gives a name that is not UTF-8 as bytes, and will not take it back, so what has one is copied whole.
    """
    copy.CopyFrom(GraphProto(**_fields(graph, but=("initializer", "node", "value_info"))))
    for tensor in graph.initializer:
        _copy_tensor(tensor, copy.initializer.add(), storage)
    for node in graph.node:
        if isinstance(value := constant_in(node), TensorProto) and isinstance(node.output[0], str):
            attribute = node.attribute[0]
            constant = copy.node.add(op_type=node.op_type, output=node.output)
            _copy_tensor(value, constant.attribute.add(name=attribute.name, type=attribute.type).t, storage)
        else:
            copy.node.add().CopyFrom(node)


def _copy_tensor(tensor: TensorProto, copy: TensorProto, storage: Storage) -> None:
    inside = tensor.data_location != TensorProto.EXTERNAL and tensor.HasField("raw_data")
    if inside and math.prod(tensor.dims) > SMALL_ELEMENTS and isinstance(tensor.name, str):
        copy.CopyFrom(TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type))
        storage.hold(tensor.raw_data, copy)
    else:
        copy.CopyFrom(tensor)


def _fields(message: ModelProto | GraphProto, but: tuple[str, ...]) -> dict[str, Any]:
    return {
        field.name: value.decode(errors="replace") if isinstance(value, bytes) else value
        for field, value in message.ListFields()
        if field.name not in but
    }
