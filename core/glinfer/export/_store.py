"""The shaders, formulas and weights of an export, each stored once however many variants use it."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from glinfer.dtypes import Array
from glinfer.program import Formula

_ALIGNMENT = 16
_EXACT_IN_A_DOUBLE = 2**53


class Store:
    """Each method takes one thing, and gives the JSON by which the runtime finds it."""

    def __init__(self) -> None:
        self._shaders: dict[str, int] = {}
        self._rows: dict[Formula, int] = {}
        self._table: list[list[Any]] = []
        self._stream = bytearray()
        self._spans: dict[str | bytes, tuple[int, int]] = {}

    def shader(self, source: str) -> int:
        return self._shaders.setdefault(source, len(self._shaders))

    def formula(self, formula: Formula) -> Any:
        if isinstance(formula, int):
            return int(formula) if abs(formula) <= _EXACT_IN_A_DOUBLE else str(formula)
        if formula not in self._rows:
            operator, *operands = formula
            self._table.append([operator, *self.formulas(operands)])
            self._rows[formula] = len(self._table) - 1
        return [self._rows[formula]]

    def formulas(self, formulas: Iterable[Formula]) -> list[Any]:
        return list(map(self.formula, formulas))

    def weights(self, key: str, read: Callable[[], Array]) -> tuple[int, int]:
        """The span of an array's bytes: their start and their number. `read` is called once for each key."""
        if key not in self._spans:
            array = read()
            data = np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1).view(np.uint8).data
            digest = hashlib.sha256(data).digest()
            if digest not in self._spans:
                self._spans[digest] = len(self._stream), len(data)
                self._stream += data
                self._stream += bytes(-len(data) % _ALIGNMENT)
            self._spans[key] = self._spans[digest]
        return self._spans[key]

    def _take_files(self, most_bytes: int | None) -> Iterator[tuple[int, bytes]]:
        """The weights so far, as files, each with its start in the stream. The next target then has its own.

        A file begins with a hash of the rest, so that no other export's has its checksum.
        """
        stream, self._stream, self._spans = self._stream, bytearray(), {}
        step = most_bytes or len(stream) or 1
        for start in reversed(range(0, len(stream) or 1, step)):
            piece = stream[start:]
            del stream[start:]  # from the end, so that the weights are never in memory twice
            yield start, hashlib.sha256(piece).digest() + piece


def checksum(data: bytes) -> list[int]:
    """Fletcher's checksum over 32-bit words, as weights.mjs computes it."""
    sums = np.frombuffer(data, "<i4").cumsum(dtype=np.int32)
    return [int(sums[-1]), int(sums.sum(dtype=np.int32))]
