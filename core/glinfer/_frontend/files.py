"""Reads a model and its weights."""

import functools
import os
import uuid
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from glinfer import dtypes
from glinfer.errors import ModelError
from glinfer.ir import Constant

ModelSource = str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto
_KEPT_ELEMENTS = 1024


def read_model(source: ModelSource) -> tuple[onnx.ModelProto, Path | None]:
    """The model, and the folder in which its external weights lie."""
    if isinstance(source, onnx.ModelProto):
        return onnx.ModelProto.FromString(source.SerializeToString()), None
    path = None if isinstance(source, bytes | bytearray | memoryview) else Path(source)
    try:
        model = onnx.ModelProto.FromString(path.read_bytes() if path else bytes(source))  # type: ignore[arg-type]
    except (OSError, DecodeError) as error:
        raise ModelError(f"cannot read {path or 'the model'}: {error}") from error
    return model, path.absolute().parent if path else None


def read_constant(proto: onnx.TensorProto, folder: Path | None) -> Constant:
    """A tensor of the model. A large one is decoded only when it is needed."""
    read = functools.partial(numpy_helper.to_array, proto, str(folder or ""))
    constant = Constant(uuid.uuid4().hex, tuple(proto.dims), dtypes.from_onnx(proto.data_type), read)
    return Constant.of(read()) if functools.reduce(int.__mul__, proto.dims, 1) <= _KEPT_ELEMENTS else constant
