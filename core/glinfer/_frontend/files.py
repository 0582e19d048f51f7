"""Reads a model from a path or from bytes, and says what a file is when it is not a model."""

import contextlib
import copy
import mmap
import os
import stat
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from glinfer._frontend.weights import Data, Hold, without_weights
from glinfer.errors import InputError, ModelError, UnsupportedError

ModelSource = str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto
MAX_FILE_BYTES = 2**31 - 1
HEAD_BYTES = 512

#: The high half of a small offset, then an identifier. An ONNX file has the latter if its producer's name starts so.
_ORT_MARK = b"\0\0ORTM"
_EXPORT = "export the model to ONNX first"
_SIGNATURES = {
    b"version https://git-lfs": "a Git LFS pointer: fetch the real file with `git lfs pull`",
    b"<": "an HTML or XML page, probably from a failed download: fetch the raw file",
    b"{": "JSON text, perhaps a configuration file or an error from a failed download",
    b"PK\x03\x04": f"a zip archive, such as a PyTorch checkpoint: unpack it, or {_EXPORT}",
    **{bytes([0x80, protocol]): f"a pickle, such as a PyTorch checkpoint: {_EXPORT}" for protocol in range(2, 6)},
    b"\x1f\x8b": "a gzip archive: unpack it",
    b"\x89HDF": f"an HDF5 file, such as a Keras model: {_EXPORT}",
    b"\x93NUMPY": "a NumPy array",
    b"GGUF": f"a GGUF file: {_EXPORT}",
}


def identify(head: bytes) -> str | None:
    """What a file that starts so is, if it is one of the things that people mistake for a model."""
    if not head:
        return "empty"
    if head[4:10] == b'\0\0\0\0{"':
        return f"a safetensors file, which has weights but no graph: {_EXPORT}"
    if head[4:8] == b"TFL3":
        return f"a TensorFlow Lite model: {_EXPORT}"
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip()
    return next((what for signature, what in _SIGNATURES.items() if text.startswith(signature)), None)


def name_of(source: ModelSource) -> str:
    return os.fsdecode(source) if isinstance(source, str | os.PathLike) else "the model"


def read_model(source: ModelSource, hold: Hold | None = None) -> onnx.ModelProto:
    """A copy of the model, unchecked. If `hold` is given, it takes the large initializers of a serialized one."""
    if isinstance(source, onnx.ModelProto):
        return copy.deepcopy(source)
    if isinstance(source, bytes | bytearray | memoryview):
        return _parse(bytes(source), name_of(source), hold)
    if isinstance(source, str | os.PathLike):
        return _read_file(Path(name_of(source)), hold)
    raise InputError(f"a model is a path, bytes or an onnx.ModelProto, not {type(source).__name__}")


def _read_file(path: Path, hold: Hold | None) -> onnx.ModelProto:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise ModelError(f"{path} is {'a folder, ' * stat.S_ISDIR(status.st_mode)}not a file")
        with path.open("rb", buffering=0) as file:
            _check_head(file.read(HEAD_BYTES), status.st_size, str(path))
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _parse(data, str(path), hold)
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def _parse(data: Data, name: str, hold: Hold | None) -> onnx.ModelProto:
    _check_head(data[:HEAD_BYTES], len(data), name)
    if data[2:8] == _ORT_MARK:
        return _parse_ort(data, name, hold)
    try:
        return onnx.ModelProto.FromString(data[:] if hold is None else without_weights(data, hold))
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise ModelError(f"{name} has subgraphs or types nested past protobuf's limit") from error
        raise ModelError(f"{name} is truncated or damaged, or is not an ONNX model{_text_of(data)}") from error


def _parse_ort(data: Data, name: str, hold: Hold | None) -> onnx.ModelProto:
    try:
        from glinfer._frontend.ort_format import read_ort
    except ImportError as error:
        raise UnsupportedError(
            f"{name} is in onnxruntime's .ort format, which needs the flatbuffers library of the extra glinfer[ort]: "
            'run pip install ".[ort]" in a checkout of glinfer'
        ) from error
    return read_ort(data, name, hold)


def _check_head(head: bytes, size: int, name: str) -> None:
    # A model starts with its IR version, field 1, which none of the signatures does.
    if not head.startswith(b"\x08") and head[2:8] != _ORT_MARK and (what := identify(head)):
        raise ModelError(f"{name} is not an ONNX model: it is {what}")
    if size > MAX_FILE_BYTES:
        raise ModelError(f"{name} is larger than 2 GB, which no ONNX file can be: save its weights as external data")


def _text_of(data: Data) -> str:
    """The start of a file of plain text, which is often a server's error message."""
    with contextlib.suppress(UnicodeDecodeError):
        text = " ".join(data[:80].decode("ascii").split())
        if text.isprintable():
            return f": it starts with {text!r}"
    return ""
