"""Checks what a run is fed against what the model declares."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TypeProto, ValueInfoProto

from glinfer import dtypes
from glinfer._session.arrays import as_array
from glinfer._session.interface import declared_shape
from glinfer.backend import Device, DeviceTensor
from glinfer.dtypes import DType
from glinfer.errors import GlinferError, InputError, UnsupportedError


def listed(names: Iterable[object]) -> str:
    return ", ".join(map(repr, names)) or "none"


class Feeds:
    """The inputs of a model. Those in `defaults` have an initializer, which a feed overrides."""

    def __init__(self, inputs: Iterable[ValueInfoProto], defaults: Collection[str], device: Device) -> None:
        declared = {value.name: value.type for value in inputs}
        self._readers = {name: _reader(name, kind, device) for name, kind in declared.items()}
        self._shapes = {name: declared_shape(kind) or [] for name, kind in declared.items()}
        self._plain = dict.fromkeys(name for name in declared if name not in defaults)
        self._optional = {name for name in self._plain if declared[name].HasField("optional_type")}

    def check(self, feed: Mapping[str, Any]) -> tuple[dict[str, Any], tuple[str, ...]]:
        """The values to run with, and the initializers that they override."""
        overridden: tuple[str, ...] = ()
        if type(feed) is not dict or feed.keys() != self._plain.keys():
            feed = self._completed(feed)
            overridden = tuple(sorted(feed.keys() - self._plain.keys()))
        readers = self._readers
        return {name: readers[name](value) for name, value in feed.items()}, overridden

    def disagreement(self, values: Mapping[str, Any]) -> str | None:
        """Two inputs that give one named size different values. Exporters reuse names, so alone that is no error."""
        seen: dict[str, tuple[str, int]] = {}
        for name, value in values.items():
            for declared, size in zip(self._shapes[name], getattr(value, "shape", ()), strict=False):
                if isinstance(declared, str):
                    other, known = seen.setdefault(declared, (name, size))
                    if known != size:
                        return f"the size {declared!r} is {known} in the input {other!r}, but {size} in {name!r}"
        return None

    def _completed(self, feed: object) -> dict[str, Any]:
        if not isinstance(feed, Mapping):
            raise InputError(f"the feed must be a dict with the keys {listed(self._plain)}, not {type(feed).__name__}")
        if unknown := [name for name in feed if name not in self._readers]:
            raise InputError(f"the model has no input {listed(unknown)}: its inputs are {listed(self._plain)}")
        if missing := [name for name in self._plain if name not in feed and name not in self._optional]:
            raise InputError(f"the feed lacks the input {listed(missing)}")
        return dict.fromkeys(self._optional) | dict(feed)


@dataclass(frozen=True)
class Foreign:
    """A feed that is no array, but may be the device's own: a buffer or a texture of the caller's."""

    value: Any
    slot: _TensorInput

    def adopt(self, device: Device) -> DeviceTensor:
        slot = self.slot
        tensor = None
        if slot.dtype is not None:
            try:
                tensor = device.call(functools.partial(device.adopt, self.value, slot.dtype, slot.sizes))
            except InputError as error:
                raise InputError(f"the input {slot.name!r}: {error}") from error
        if tensor is None:
            raise slot.not_an_array(self.value)
        slot.check(tensor)
        return tensor


def _reader(name: str, kind: TypeProto, device: Device) -> Callable[[Any], Any]:
    match kind.WhichOneof("value"):
        case "optional_type":
            present = _reader(name, kind.optional_type.elem_type, device)
            return lambda value: None if value is None else present(value)
        case "sequence_type":
            # The shapes in a sequence are not checked, as in onnxruntime: exporters declare the first one's.
            element = TypeProto()
            element.CopyFrom(kind.sequence_type.elem_type)
            if element.HasField("tensor_type"):
                element.tensor_type.ClearField("shape")
            read = _reader(name, element, device)
            return lambda value: [_not_foreign(read(item)) for item in _expect(name, value, list | tuple, "a list")]
        case "map_type":
            number = dtypes.from_onnx(kind.map_type.value_type.tensor_type.elem_type).type
            return lambda value: _read_map(name, _expect(name, value, Mapping, "a dict"), number)
        case "tensor_type" | None:
            return _TensorInput(name, kind, device).read
    raise UnsupportedError(f"the input {name!r} is a {kind.WhichOneof('value')}, which cannot be fed")


def _read_map(name: str, given: Mapping[Any, Any], number: Callable[[Any], Any]) -> dict[Any, Any]:
    try:
        return {key: number(value) for key, value in given.items()}
    except (TypeError, ValueError) as error:
        raise InputError(f"the input {name!r} has a value of the wrong type: {error}") from None


def _expect(name: str, value: Any, kind: Any, what: str) -> Any:
    if not isinstance(value, kind):
        raise InputError(f"the input {name!r} takes {what}, not {type(value).__name__}")
    return value


def _not_foreign(value: Any) -> Any:
    if isinstance(value, Foreign):
        raise value.slot.not_an_array(value.value)
    return value


class _TensorInput:
    def __init__(self, name: str, kind: TypeProto, device: Device) -> None:
        code = kind.tensor_type.elem_type
        self.name = name
        self.dtype: DType | None = dtypes.from_onnx(code) if code else None
        self._number_type = None if self.dtype == dtypes.STRING else self.dtype
        self._shape = declared_shape(kind)
        self.sizes = None if self._shape is None else tuple(n if isinstance(n, int) else None for n in self._shape)
        fixed = [axis for axis, n in enumerate(self.sizes or ()) if n is not None]
        self._fixed_sizes = operator.itemgetter(*fixed) if fixed else len
        self._fixed = self._fixed_sizes(self.sizes or ())
        self._device = device.info
        self._accepted: tuple[int, ...] | None = None

    def read(self, value: Any) -> Any:
        plain = type(value) is np.ndarray and value.dtype is self._number_type
        if plain and value.shape == self._accepted and value.flags.aligned:
            return value
        if isinstance(value, DeviceTensor):
            self.check(value)
            # Fetched here, since two devices' threads that waited for each other would hang.
            return value if value.device is self._device or value.device == self._device else value.numpy()
        try:
            array = as_array(value, self.dtype)
        except GlinferError:
            raise
        except Exception as error:  # another library's __array__ may raise anything
            raise InputError(f"the input {self.name!r} cannot be read as an array: {error}") from error
        if array is None:
            return Foreign(value, self)
        self.check(array)
        return array

    def check(self, value: dtypes.Array | DeviceTensor) -> None:
        if value.dtype is not self.dtype and self.dtype is not None and value.dtype != self.dtype:
            expected, given = ("string" if t == dtypes.STRING else str(t) for t in (self.dtype, value.dtype))
            cure = "" if "string" in (expected, given) else f': convert it with .astype("{expected}")'
            raise InputError(f"the input {self.name!r} must be {expected}, not {given}{cure}")
        shape = tuple(value.shape)
        if not self._fits(shape):
            declared = ", ".join("?" if n is None else str(n) for n in self._shape or ())
            raise InputError(
                f"the input {self.name!r} must have the shape [{declared}], not {list(shape)}: {self._advice(shape)}"
            )
        self._accepted = shape

    def not_an_array(self, value: object) -> InputError:
        backend = self._device.backend
        return InputError(
            f"the input {self.name!r} is {type(value).__name__}, which is not an array that {backend} takes"
        )

    def _fits(self, shape: tuple[int, ...]) -> bool:
        if self.sizes is None:
            return True
        return len(shape) == len(self.sizes) and self._fixed_sizes(shape) == self._fixed

    def _advice(self, shape: tuple[int, ...]) -> str:
        assert self.sizes is not None
        if len(shape) != len(self.sizes):
            batch = ", so add a batch axis with x[None]" if self._fits((1, *shape)) else ""
            return f"its rank must be {len(self.sizes)}, not {len(shape)}{batch}"
        if len(shape) == 4:
            for given, expected, order in (("NHWC", "NCHW", (0, 3, 1, 2)), ("NCHW", "NHWC", (0, 2, 3, 1))):
                if self._fits(tuple(shape[axis] for axis in order)):
                    return f"it looks like {given} where {expected} is expected, so use .transpose{order}"
        axis = next(axis for axis, n in enumerate(self.sizes) if n not in (None, shape[axis]))
        return f"axis {axis} must have the size {self.sizes[axis]}"
