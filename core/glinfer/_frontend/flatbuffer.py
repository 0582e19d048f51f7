"""Reads the tables of a FlatBuffer that may be damaged. The flatbuffers library checks nothing itself."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import Any

from flatbuffers import number_types
from flatbuffers.table import Table as _Unchecked

from glinfer._frontend.weights import Data

_OFFSET_BYTES = 4
_MAX_DEPTH = 128
#: Writers share strings, so together these may be this many times longer than the room that the rest leaves them.
_SHARING = 16
_SPARE_BYTES = 1 << 16
_NUMBERS = {
    "b": number_types.Int8Flags,
    "i": number_types.Int32Flags,
    "q": number_types.Int64Flags,
    "f": number_types.Float32Flags,
}
#: What reading a damaged buffer raises. The library's TypeError is for a position that is negative or too large.
DAMAGE = (ValueError, TypeError, struct.error)


class _Buffer:
    """Bytes, and how many more may be read: offsets that lead to one place could make a small file read as huge."""

    def __init__(self, data: Data) -> None:
        self.data = data
        self._allowance = _SHARING * (len(data) + _SPARE_BYTES)

    def spend(self, start: int, size: int, *, shared: bool = False) -> None:
        if start + size > len(self.data):
            raise ValueError("a part of it lies past its end")
        self._allowance -= size if shared else size * _SHARING
        if self._allowance < 0:
            raise ValueError("its parts overlap")


class Table:
    """A table, whose fields are asked for by their place in the schema. An absent field is zero or empty."""

    def __init__(self, buffer: _Buffer, reference: int, depth: int) -> None:
        if depth > _MAX_DEPTH:
            raise ValueError("its parts are nested too deeply")
        self._buffer, self._depth = buffer, depth
        position = _Unchecked(buffer.data, 0).Indirect(reference)
        if position == reference or position % _OFFSET_BYTES:
            raise ValueError("an offset in it leads to no table")
        buffer.spend(position, _OFFSET_BYTES)
        self._table = _Unchecked(buffer.data, position)

    @classmethod
    def root(cls, data: Data) -> Table:
        return cls(_Buffer(data), 0, 0)

    def number(self, field: int, kind: str) -> Any:
        """A scalar. `kind` is its letter in the struct module."""
        offset = self._offset(field)
        return self._table.Get(_NUMBERS[kind], self._table.Pos + offset) if offset else 0

    def numbers(self, field: int, kind: str) -> tuple[Any, ...]:
        start, count = self._vector(field, _NUMBERS[kind].bytewidth)
        return struct.unpack_from(f"<{count}{kind}", self._buffer.data, start)

    def blob(self, field: int) -> bytes:
        start, count = self._vector(field, 1)
        return self._buffer.data[start : start + count]

    def string(self, field: int) -> bytes:
        offset = self._offset(field)
        return self._string(self._table.Pos + offset) if offset else b""

    def strings(self, field: int) -> Iterator[bytes]:
        return map(self._string, self._references(field))

    def table(self, field: int) -> Table | None:
        offset = self._offset(field)
        return Table(self._buffer, self._table.Pos + offset, self._depth + 1) if offset else None

    def tables(self, field: int) -> Iterator[Table]:
        return (Table(self._buffer, reference, self._depth + 1) for reference in self._references(field))

    def _offset(self, field: int) -> int:
        return int(self._table.Offset(4 + 2 * field))  # a vtable starts with two sizes

    def _vector(self, field: int, width: int) -> tuple[int, int]:
        if not (offset := self._offset(field)):
            return 0, 0
        start, count = self._table.Vector(offset), self._table.VectorLen(offset)
        self._buffer.spend(start, count * width)
        return start, count

    def _references(self, field: int) -> range:
        start, count = self._vector(field, _OFFSET_BYTES)
        return range(start, start + count * _OFFSET_BYTES, _OFFSET_BYTES)

    def _string(self, reference: int) -> bytes:
        position = self._table.Indirect(reference)
        start, length = position + _OFFSET_BYTES, self._table.Get(number_types.UOffsetTFlags, position)
        self._buffer.spend(start, length + 1, shared=True)
        if self._buffer.data[start + length]:
            raise ValueError("a string in it has no end")
        return self._buffer.data[start : start + length]
