"""Reads onnxruntime's .ort format, which is an optimised ONNX graph in a FlatBuffer, back into ONNX's messages.

A field's number is its place in its table of onnxruntime's schema, ort.fbs. Types of tensors and of attributes have
ONNX's codes. What only serves onnxruntime is not read: edges, kernels' types and the rewrites that it saved for later.
"""

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, TensorShapeProto, TypeProto

from glinfer._frontend.flatbuffer import DAMAGE, Table
from glinfer._frontend.weights import LARGE_BYTES, Data, Hold
from glinfer.errors import ModelError

#: Each version added to the one before it, or changed only what is not read here.
_VERSIONS = range(1, 7)
_TENSOR, _SEQUENCE, _MAP = 1, 2, 3
_FIXED_SIZE, _NAMED_SIZE = 1, 2


def read_ort(data: Data, name: str, hold: Hold | None) -> ModelProto:
    """The model in a .ort file. If `hold` is given, it takes the large initializers."""
    try:
        session = Table.root(data)
        if (version := int(session.string(0))) not in _VERSIONS:
            raise ModelError(
                f"{name} has version {version} of the .ort format, and only those up to {_VERSIONS[-1]} are known: "
                "upgrade glinfer, or use the .onnx file that it was made from"
            )
        return _model(_required(session.table(1), "model"), hold)
    except DAMAGE as error:
        raise ModelError(f"{name} is a truncated or damaged .ort file: {str(error)[:200]}") from error


def _required(table: Table | None, what: str) -> Table:
    if table is None:
        raise ValueError(f"it lacks a {what}")
    return table


def _text(string: bytes) -> str:
    return string.decode(errors="backslashreplace")  # names that differ must stay different


def _model(table: Table, hold: Hold | None) -> ModelProto:
    model = ModelProto(
        ir_version=table.number(0, "q"),
        producer_name=_text(table.string(2)),
        producer_version=_text(table.string(3)),
        domain=_text(table.string(4)),
        model_version=table.number(5, "q"),
        doc_string=_text(table.string(6)),
    )
    for opset in table.tables(1):
        model.opset_import.add(domain=_text(opset.string(0)), version=opset.number(1, "q"))
    _graph(_required(table.table(7), "graph"), model.graph, hold)
    model.graph.doc_string = _text(table.string(8))
    for entry in table.tables(9):
        model.metadata_props.add(key=_text(entry.string(0)), value=_text(entry.string(1)))
    return model


def _graph(table: Table, graph: GraphProto, hold: Hold | None) -> None:
    graph.SetInParent()
    for tensor in table.tables(0):
        _tensor(tensor, graph.initializer.add(), hold)
    for sparse in table.tables(7):
        initializer = graph.sparse_initializer.add(dims=sparse.numbers(2, "q"))
        _tensor(_required(sparse.table(0), "sparse tensor's values"), initializer.values)
        _tensor(_required(sparse.table(1), "sparse tensor's indices"), initializer.indices)
    for node in table.tables(2):
        _node(node, graph.node.add())
    values = {value.string(0): value for value in table.tables(1)}
    for field, interface in ((5, graph.input), (6, graph.output)):
        for name in table.strings(field):
            value = _required(values.get(name), f"type for {_text(name)!r}")
            _type(value.table(2), interface.add(name=_text(name)).type)


def _node(table: Table, node: NodeProto) -> None:
    node.name, node.domain, node.op_type = _text(table.string(0)), table.string(2).decode(), table.string(5).decode()
    if not node.op_type or not (node.domain + node.op_type).isprintable():
        raise ValueError("a node in it names no operator")
    node.input.extend(map(_text, table.strings(8)))
    node.output.extend(map(_text, table.strings(9)))
    for attribute in table.tables(10):
        _attribute(attribute, node.attribute.add())


def _attribute(table: Table, attribute: AttributeProto) -> None:
    attribute.name, attribute.type = _text(table.string(0)), table.number(2, "i")
    match attribute.type:
        case AttributeProto.FLOAT:
            attribute.f = table.number(3, "f")
        case AttributeProto.INT:
            attribute.i = table.number(4, "q")
        case AttributeProto.STRING:
            attribute.s = table.string(5)
        case AttributeProto.TENSOR:
            _tensor(_required(table.table(6), "tensor"), attribute.t)
        case AttributeProto.GRAPH:
            attribute.g.name = attribute.name  # the format keeps none, and ONNX wants one
            _graph(_required(table.table(7), "subgraph"), attribute.g, None)
        case AttributeProto.FLOATS:
            attribute.floats.extend(table.numbers(8, "f"))
        case AttributeProto.INTS:
            attribute.ints.extend(table.numbers(9, "q"))
        case AttributeProto.STRINGS:
            attribute.strings.extend(table.strings(10))
        case AttributeProto.TENSORS:
            for tensor in table.tables(11):
                _tensor(tensor, attribute.tensors.add())
        case _:
            raise ValueError(f"the attribute {attribute.name!r} is of a type that onnxruntime does not write")


def _tensor(table: Table, tensor: TensorProto, hold: Hold | None = None) -> None:
    tensor.name, tensor.data_type = _text(table.string(0)), table.number(3, "i")
    tensor.dims.extend(table.numbers(2, "q"))
    if tensor.data_type == TensorProto.STRING:
        tensor.string_data.extend(table.strings(5))
    elif len(data := table.blob(4)) > LARGE_BYTES and hold is not None:
        hold(data, tensor)
    else:
        tensor.raw_data = data


def _type(table: Table | None, kind: TypeProto) -> None:
    if table is None:
        return
    which, value = table.number(1, "b"), _required(table.table(2), "type")  # a union takes two places
    if which == _TENSOR:
        kind.tensor_type.elem_type = value.number(0, "i")
        if (shape := value.table(1)) is not None:
            kind.tensor_type.shape.SetInParent()
            for dim in shape.tables(0):
                _dimension(dim, kind.tensor_type.shape.dim.add())
    elif which == _SEQUENCE:
        _type(_required(value.table(0), "type"), kind.sequence_type.elem_type)
    elif which == _MAP:
        kind.map_type.key_type = value.number(0, "i")
        _type(_required(value.table(1), "type"), kind.map_type.value_type)
    else:
        raise ValueError("a value in it is neither a tensor, a sequence nor a map")


def _dimension(table: Table, dim: TensorShapeProto.Dimension) -> None:
    if denotation := table.string(1):
        dim.denotation = _text(denotation)
    if (size := table.table(0)) is not None:
        which = size.number(0, "b")
        if which == _FIXED_SIZE:
            dim.dim_value = size.number(1, "q")
        elif which == _NAMED_SIZE:
            dim.dim_param = _text(size.string(2))
