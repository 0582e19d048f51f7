"""The tensors of a model: checked when it is opened, decoded when they are needed, and read-only."""

import contextlib
import math
import re
import uuid
from collections.abc import Callable, Iterator

import numpy as np
from google.protobuf.message import Message
from onnx import SparseTensorProto, TensorProto, helper, numpy_helper

from glinfer import dtypes
from glinfer._frontend.storage import Storage
from glinfer.dtypes import Array
from glinfer.errors import ModelError
from glinfer.ir import Constant

#: A tensor this small is decoded at once, and equal ones are one constant.
SMALL_ELEMENTS = 1024
MAX_RANK = 32
MAX_SPARSE_BYTES = 2**30
_SUB_BYTE = re.compile(r"(?:U?INT|FLOAT)([246])(?:E\dM\d)?")


def read_constant(proto: TensorProto | SparseTensorProto, storage: Storage) -> Constant:
    if isinstance(proto, SparseTensorProto):
        with _blaming(proto.values.name):
            return _constant(tuple(proto.dims), proto.values.data_type, _sparse_reader(proto, storage))
    with _blaming(proto.name):
        return _constant(tuple(proto.dims), proto.data_type, _dense_reader(proto, storage))


def external_tensors(message: Message) -> Iterator[TensorProto]:
    """The tensors anywhere within a message whose data lies outside it."""
    if isinstance(message, TensorProto):
        if message.data_location == TensorProto.EXTERNAL:
            yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for part in [value] if isinstance(value, Message) else value:
                yield from external_tensors(part)


@contextlib.contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except (ModelError, OSError, OverflowError, TypeError, ValueError) as error:
        raise ModelError(f"cannot read the tensor {name!r}: {error}") from error


def _constant(shape: tuple[int, ...], code: int, decode: Callable[[], Array]) -> Constant:
    def read() -> Array:
        array = decode()
        array.flags.writeable = False
        return array

    if math.prod(shape) <= SMALL_ELEMENTS:
        return Constant.of(read())
    return Constant(uuid.uuid4().hex, shape, dtypes.from_onnx(code), read)


def _count(shape: tuple[int, ...]) -> int:
    if len(shape) > MAX_RANK:
        raise ModelError(f"it has {len(shape)} axes, and the limit is {MAX_RANK}")
    if any(n < 0 for n in shape):
        raise ModelError(f"its shape {list(shape)} has a negative size")
    return math.prod(shape)


def _bits(code: int) -> int:
    width = 8 * dtypes.from_onnx(code).itemsize
    sub_byte = _SUB_BYTE.fullmatch(TensorProto.DataType.Name(code))
    return int(sub_byte[1]) if sub_byte else width


def _dense_reader(proto: TensorProto, storage: Storage) -> Callable[[], Array]:
    shape, code = tuple(proto.dims), proto.data_type
    count, bits = _count(shape), _bits(code)
    size = (count * bits + 7) // 8
    external = proto.data_location == TensorProto.EXTERNAL
    if code == TensorProto.STRING or not (external or proto.HasField("raw_data")):
        given = len(getattr(proto, helper.tensor_dtype_to_field(code)))
        if given < (size if bits < 8 else count):
            raise ModelError(f"its shape {list(shape)} needs {count:,} elements, but it has {given:,}")
        array = numpy_helper.to_array(proto)
        return lambda: array
    if external:
        fetch = storage.locate(proto, size)
        return lambda: _decode(fetch(), shape, code)
    data = proto.raw_data
    if len(data) != size:
        raise ModelError(f"its shape {list(shape)} needs {size:,} bytes, but it has {len(data):,}")
    return lambda: _decode(memoryview(data), shape, code)


def _decode(data: memoryview, shape: tuple[int, ...], code: int) -> Array:
    if _bits(code) < 8:
        return numpy_helper.to_array(TensorProto(dims=shape, data_type=code, raw_data=bytes(data)))
    if code == TensorProto.BOOL:
        return np.frombuffer(data, np.uint8).astype(np.bool_).reshape(shape)
    array = np.frombuffer(data, dtypes.from_onnx(code)).reshape(shape)
    # A small one is kept, and must not depend on a file.
    return array if array.flags.aligned and array.size > SMALL_ELEMENTS else array.copy()


def _sparse_reader(proto: SparseTensorProto, storage: Storage) -> Callable[[], Array]:
    shape = tuple(proto.dims)
    count = _count(shape)
    values, indices = _dense_reader(proto.values, storage)(), _dense_reader(proto.indices, storage)()
    if count * values.itemsize > MAX_SPARSE_BYTES:
        raise ModelError(f"it is sparse with the shape {list(shape)}, over the limit of {MAX_SPARSE_BYTES:,} bytes")
    if values.ndim != 1 or indices.shape not in ((values.size,), (values.size, len(shape))):
        raise ModelError(f"it has values of shape {list(values.shape)}, but indices of shape {list(indices.shape)}")
    extents = shape if indices.ndim == 2 else count
    if indices.dtype.kind != "i" or ((indices < 0) | (indices >= np.array(extents))).any():
        raise ModelError(f"its indices are not all within its shape {list(shape)}")
    positions = np.ravel_multi_index(tuple(indices.T), shape) if indices.ndim == 2 else indices

    def decode() -> Array:
        dense = np.full(count, "", object) if values.dtype == dtypes.STRING else np.zeros(count, values.dtype)
        dense[positions] = values
        return dense.reshape(shape)

    return decode
