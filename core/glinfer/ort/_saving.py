"""Writes the file that `SessionOptions.optimized_model_filepath` asks for."""

import os
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from onnx import ModelProto, TensorProto

from glinfer._frontend.files import MAX_FILE_BYTES
from glinfer.errors import InputError

_FORMAT = "session.save_model_format"
_DATA_FILE = "session.optimized_model_external_initializers_file_name"
_LEAST_EXTERNAL_BYTES = "session.optimized_model_external_initializers_min_size_in_bytes"
_ALIGNMENT = 64
#: Weights past this go into a file of their own, which leaves the graph room within protobuf's limit.
_MAX_EMBEDDED_BYTES = MAX_FILE_BYTES - 2**26


def save(make_model: Callable[[], ModelProto], path: Path, config: Mapping[str, str]) -> None:
    """Write a model, with its weights in a second file if the session's `config` or their size calls for that."""
    if config.get(_FORMAT, path.suffix[1:]).upper() == "ORT":
        warnings.warn(f"glinfer does not write the .ort format, so {path} is not written", RuntimeWarning, stacklevel=3)
        return
    model = make_model()
    sizes = [len(tensor.raw_data) for tensor in model.graph.initializer]
    location = config.get(_DATA_FILE) or (f"{path.name}.data" if sum(sizes) > _MAX_EMBEDDED_BYTES else None)
    try:
        if location:
            least = max(int(config.get(_LEAST_EXTERNAL_BYTES, 1024)), 1)
            large = [tensor for tensor, size in zip(model.graph.initializer, sizes, strict=True) if size >= least]
            _replace(path.parent / location, _moved_out(large, location))
        _replace(path, [model.SerializeToString()])
    except (OSError, ValueError) as error:
        raise InputError(f"cannot write the optimized_model_filepath {path}: {error}") from error


def _moved_out(tensors: Iterable[TensorProto], location: str) -> Iterator[bytes]:
    """The contents of a file of external data. Each tensor is changed to refer to it."""
    offset = 0
    for tensor in tensors:
        data = tensor.raw_data
        tensor.ClearField("raw_data")
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in (("location", location), ("offset", offset), ("length", len(data))):
            tensor.external_data.add(key=key, value=str(value))
        padding = bytes(-len(data) % _ALIGNMENT)
        offset += len(data) + len(padding)
        yield from (data, padding)


def _replace(path: Path, parts: Iterable[bytes]) -> None:
    """Write a new file, and then rename it: the old one may be mapped by a session, or be a link into a cache."""
    temporary = path.with_name(f".{uuid.uuid4().hex}")
    try:
        with temporary.open("xb") as file:
            file.writelines(parts)
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
