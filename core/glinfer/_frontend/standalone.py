"""A model in the form that other programs need: one message with all its weights, and its nodes in order."""

from collections.abc import Mapping

from onnx import GraphProto, ModelProto, TensorProto, numpy_helper

from glinfer._frontend.files import ModelSource, read_model
from glinfer._frontend.graph import canonical, opset_of, opsets_of
from glinfer._frontend.storage import Storage
from glinfer._frontend.tensors import external_tensors, read_constant
from glinfer.dtypes import Array
from glinfer.errors import InputError
from glinfer.ir import post_order


def read_standalone(source: ModelSource, weights: Mapping[str, Array] | None = None) -> ModelProto:
    """A copy of the model that needs no other file. `weights` replace the initializers of their names."""
    model, storage = read_model(source), Storage.of(source)
    initializers = {tensor.name: tensor for tensor in (*external_tensors(model), *model.graph.initializer)}
    for name, array in (weights or {}).items():
        old, new = initializers.get(name, TensorProto()), numpy_helper.from_array(array, name)
        if (old.data_type, old.dims) != (new.data_type, new.dims):
            raise InputError(f"the model has no initializer {name!r} that is {array.dtype} {list(array.shape)}")
        old.CopyFrom(new)
    for tensor in external_tensors(model):
        tensor.CopyFrom(numpy_helper.from_array(read_constant(tensor, storage).read(), tensor.name))
    normalize(model)
    return model


def normalize(model: ModelProto) -> None:
    """Mend what glinfer and onnxruntime accept but ONNX does not: nodes out of order, and domains not imported."""
    if not model.graph.name:
        model.graph.name = "main"
    domains: set[str] = set()
    _sort_nodes(model.graph, domains)
    for domain in sorted(domains - opsets_of(model).keys() - {""}):
        model.opset_import.add(domain=domain, version=opset_of(domain, {}))


def _sort_nodes(graph: GraphProto, domains: set[str]) -> set[str]:
    """Put each node after those that it reads from, and note its domain. Gives what is read from outer graphs."""
    reads = []
    for node in graph.node:
        domains.add(canonical(node.domain))
        captures = [_sort_nodes(attribute.g, domains) for attribute in node.attribute if attribute.HasField("g")]
        reads.append([*node.input, *sorted(set().union(*captures), key=repr)])
    producers = {name: position for position, node in enumerate(graph.node) for name in node.output if name}
    positions = range(len(reads))
    order = post_order(positions, lambda position: [producers[name] for name in reads[position] if name in producers])
    if order != list(positions):
        nodes = [graph.node[position] for position in order]
        del graph.node[:]
        graph.node.extend(nodes)
    own = {*producers, *(value.name for value in graph.input), *(tensor.name for tensor in graph.initializer)}
    return {value.name for value in graph.output}.union(*reads) - own
