"""Plain data as JSON. Large arrays stay outside the text, as blobs."""

import base64
import dataclasses
import json
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar, dataclass_transform

import numpy as np

from glinfer import dtypes
from glinfer.dtypes import Array, DType

_Record = TypeVar("_Record")
#: Of the encoding, and of the records in this package. A kernel set's Program has a version of its own.
_VERSION = 1
_classes: dict[str, type] = {}
_layouts: dict[type, tuple[str, tuple[str, ...]]] = {}


class Blob(Protocol):
    """An array that is made when it is read, such as a packed weight. Equal keys mean equal data."""

    @property
    def key(self) -> str: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> DType: ...

    @property
    def read(self) -> Callable[[], Array]: ...


def packed_fields(blob: Blob) -> Array | None:
    """The bytes of a blob of 2-bit or 4-bit integers, lowest bits first, if they are at hand without unpacking it."""
    packed = getattr(blob.read, "packed", None)
    return None if packed is None else packed.read()


@dataclass_transform(frozen_default=True)
def plain_data(record: type[_Record]) -> type[_Record]:
    """Make a class a frozen dataclass that `to_json` writes and `from_json` reads.

    Its fields may hold None, numbers, text, bytes, dtypes, Blobs, other such classes, and tuples and dicts of those.
    """
    made: Any = dataclasses.dataclass(frozen=True)(record)
    name = f"{record.__module__.partition('.')[0]}.{record.__name__}"
    _classes[name], _layouts[made] = made, (name, tuple(field.name for field in dataclasses.fields(made)))
    return record


def to_json(value: object) -> tuple[str, list[Blob]]:
    """The text of some plain data, and the blobs that it refers to by their positions."""
    blobs: dict[str, tuple[int, Blob]] = {}

    def encoded(item: Any) -> Any:
        if item is None or isinstance(item, int | float | str):
            return item
        if isinstance(item, tuple):
            return [encoded(part) for part in item]
        if type(item) in _layouts:
            name, fields = _layouts[type(item)]
            return {"is": name, **{field: encoded(getattr(item, field)) for field in fields}}
        if isinstance(item, dict):
            return {"is": "dict", "items": encoded(tuple(item.items()))}
        if isinstance(item, np.dtype):
            return {"is": "dtype", "onnx": dtypes.to_onnx(item)}
        if isinstance(item, bytes):
            return {"is": "bytes", "base64": base64.b64encode(item).decode()}
        if not hasattr(item, "read"):
            raise TypeError(f"a {type(item).__name__} is not plain data")
        return {"is": "blob", "position": blobs.setdefault(item.key, (len(blobs), item))[0]}

    text = json.dumps([_VERSION, encoded(value)], separators=(",", ":"))
    return text, [blob for _, blob in blobs.values()]


def from_json(text: str | bytes, blobs: Sequence[Blob] = ()) -> Any:
    """Read what `to_json` wrote. Only classes marked with `plain_data` are constructed.

    Raises a ValueError for another version, or for a class that has not been imported.
    """

    def decoded(fields: dict[str, Any]) -> Any:
        kind = fields.pop("is")
        if kind in _classes:
            return _classes[kind](**{name: _with_tuples(value) for name, value in fields.items()})
        if kind == "dict":
            return dict(_with_tuples(fields["items"]))
        if kind == "dtype":
            return dtypes.from_onnx(fields["onnx"])
        if kind == "bytes":
            return base64.b64decode(fields["base64"])
        if kind == "blob":
            return blobs[fields["position"]]
        raise ValueError(f"{kind!r} is not a class of plain data")

    version, value = json.loads(text, object_hook=decoded)
    if version != _VERSION:
        raise ValueError(f"the data is of version {version!r}, and this glinfer reads version {_VERSION}")
    return _with_tuples(value)


def _with_tuples(value: Any) -> Any:
    return tuple([_with_tuples(item) for item in value]) if type(value) is list else value
