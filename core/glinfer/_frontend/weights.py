"""Takes the large initializers out of a model's bytes before protobuf parses them, which would copy each twice."""

import mmap
from collections.abc import Callable, Iterator
from typing import NamedTuple

from onnx import GraphProto, ModelProto, TensorProto

Data = bytes | mmap.mmap
#: Keeps a tensor's bytes, and makes a message refer to them.
Hold = Callable[[bytes, TensorProto], None]

LARGE_BYTES = 1 << 16
_VARINT, _SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_EXTERNAL = TensorProto(data_location=TensorProto.EXTERNAL).SerializeToString()


class _Field(NamedTuple):
    number: int  # 0 for bytes that are no field, which protobuf will refuse
    start: int
    content: int
    end: int


def without_weights(data: Data, hold: Hold) -> bytes:
    """The same model, with references in place of its large initializers' raw data."""
    references: dict[bytes, tuple[bytes, bytes]] = {}

    def message(start: int, end: int, number: int, rewrite: Callable[[int, int], bytes]) -> bytes:
        parts = []
        for field in _fields(data, start, end):
            if field.number == number and field.end - field.content > LARGE_BYTES:
                content = rewrite(field.content, field.end)
                parts += [_encoded(number << 3 | _SIZED), _encoded(len(content)), content]
            else:
                parts.append(data[field.start : field.end])
        return b"".join(parts)

    def tensor(start: int, end: int) -> bytes:
        fields = list(_fields(data, start, end))
        raw = [field for field in fields if field.number == TensorProto.RAW_DATA_FIELD_NUMBER]
        rest = [data[field.start : field.end] for field in fields if field.number != TensorProto.RAW_DATA_FIELD_NUMBER]
        if len(raw) != 1 or _EXTERNAL in rest or not fields[-1].number:
            return data[start:end]
        header, weights = b"".join(rest), data[raw[0].content : raw[0].end]
        if header not in references or references[header][0] != weights:  # a repeated initializer stays equal
            hold(weights, reference := TensorProto())
            references[header] = weights, reference.SerializeToString()
        return header + references[header][1]

    def graph(start: int, end: int) -> bytes:
        return message(start, end, GraphProto.INITIALIZER_FIELD_NUMBER, tensor)

    return message(0, len(data), ModelProto.GRAPH_FIELD_NUMBER, graph)


def _fields(data: Data, position: int, end: int) -> Iterator[_Field]:
    while position < end:
        tag, content = _varint(data, position, end)
        number, stop = tag >> 3, end + 1
        if tag & 7 == _SIZED:
            length, content = _varint(data, content, end)
            stop = content + length
        elif tag & 7 == _VARINT:
            stop = _varint(data, content, end)[1]
        elif tag & 7 in _FIXED_BYTES:
            stop = content + _FIXED_BYTES[tag & 7]
        field = _Field(number, position, content, stop) if number and stop <= end else _Field(0, position, end, end)
        yield field
        position = field.end


def _varint(data: Data, start: int, end: int) -> tuple[int, int]:
    """A number and the position after it, which lies past `end` if the number is cut off."""
    value = 0
    for position in range(start, min(start + 10, end)):
        value |= (data[position] & 0x7F) << 7 * (position - start)
        if data[position] < 0x80:
            return value, position + 1
    return 0, end + 1


def _encoded(value: int) -> bytes:
    groups = [value >> shift & 0x7F for shift in range(0, value.bit_length() or 1, 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])
