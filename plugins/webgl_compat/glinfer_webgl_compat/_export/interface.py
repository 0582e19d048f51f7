"""An exported model's inputs and outputs: their shapes, and their types in JavaScript."""

import json
import re
from collections.abc import Mapping

from onnx import TensorProto

from glinfer import InferenceSession, dtypes
from glinfer.dtypes import DType
from glinfer.errors import InputError, UnsupportedError
from glinfer.program import TensorType


def input_types(session: InferenceSession, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, TensorType]:
    """Each input's shape and type. A named axis that is given for one input holds for the others."""
    inputs = {value.name: value for value in session.get_inputs()}
    if unknown := [name for name in shapes if name not in inputs]:
        raise InputError(f"the model has no input {unknown[0]!r}: its inputs are {', '.join(map(repr, inputs))}")
    for value in [*inputs.values(), *session.get_outputs()]:
        if not re.fullmatch(r"tensor\((?!string|complex)\w+\)", value.type):
            raise UnsupportedError(f"{value.name!r} is a {value.type}, and a page passes only tensors of real numbers")
    named = {
        axis: size
        for name, shape in shapes.items()
        for axis, size in zip(inputs[name].shape, shape, strict=False)
        if isinstance(axis, str)
    }
    types = {}
    for name, value in inputs.items():
        sizes = shapes.get(name, [named.get(axis) if isinstance(axis, str) else axis for axis in value.shape])
        if None in sizes:
            axes = ",".join("?" if axis is None else str(axis) for axis in value.shape)
            raise InputError(f"the shape of the input {name!r} is not fixed: give numbers in --shape {name}={axes}")
        element = TensorProto.DataType.Value(value.type.removeprefix("tensor(").removesuffix(")").upper())
        types[name] = TensorType(dtypes.from_onnx(element), tuple(size or 0 for size in sizes))
    return types


def type_name(dtype: DType) -> str:
    """JavaScript has no arrays of the narrow types, so it holds them in the type that they are computed in."""
    return str(dtypes.compute_type(dtype))


def declare(tensors: Mapping[str, TensorType], generic: str) -> str:
    """The members of a TypeScript interface."""
    lines = []
    for name, tensor in tensors.items():
        element = type_name(tensor.dtype).replace("bool", "uint8").capitalize()
        array = f"{'Big' * element.endswith('nt64')}{element}Array"
        lines += [f"  /** {tensor.dtype} {list(tensor.shape)} */", f"  {json.dumps(name)}: {generic}<{array}>;"]
    return "\n".join(lines)
