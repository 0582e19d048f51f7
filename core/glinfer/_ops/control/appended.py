"""A persistent list, so that a Loop can append to a sequence without copying it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any


class Appended(Sequence[Any]):
    """A sequence with one more item at its end. The shorter one is shared, and stays as it was.

    This is Myers's random-access stack: appending takes constant time, and indexing logarithmic time.
    """

    __slots__ = ("_item", "_length", "_skip", "before")

    def __init__(self, before: Sequence[Any], item: Any) -> None:
        self.before, self._item, self._length = before, item, len(before) + 1
        #: An earlier version. Two skips of one length merge into a longer one, as in skew binary numbers.
        self._skip: Sequence[Any] = before
        if isinstance(before, Appended) and isinstance(middle := before._skip, Appended):
            merges = len(before) - len(middle) == len(middle) - len(middle._skip)
            self._skip = middle._skip if merges else before

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The executor and plugins tell a sequence by `isinstance(value, list)`.

        A subclass of list would not do, since C code reads a list's own storage, which would be empty.
        """
        return list

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, position: Any) -> Any:
        if isinstance(position, slice):
            return list(self)[position]
        length = range(self._length)[position] + 1
        version: Sequence[Any] = self
        while isinstance(version, Appended):
            if version._length == length:
                return version._item
            version = version._skip if len(version._skip) >= length else version.before
        return version[length - 1]

    def __iter__(self) -> Iterator[Any]:
        items = []
        version: Sequence[Any] = self
        while isinstance(version, Appended):
            items.append(version._item)
            version = version.before
        return iter([*version, *reversed(items)])

    def __add__(self, other: Sequence[Any]) -> list[Any]:
        return [*self, *other]

    def __radd__(self, other: Sequence[Any]) -> list[Any]:
        return [*other, *self]
