"""OrtValue and IOBinding. Any device other than "cpu" means the session's own."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from glinfer import dtypes
from glinfer._session.interface import element_name
from glinfer.backend import DeviceTensor
from glinfer.dtypes import Array, DType
from glinfer.errors import InputError, UnsupportedError

_DLPACK_CPU = 1


class OrtValue:
    """An array, a DeviceTensor, or a sequence."""

    _device_id = 0  # for one that an older version pickled

    def __init__(self, value: Any, device_type: str = "cpu", device_id: int = 0) -> None:
        self._value, self._device_type, self._device_id = value, device_type, device_id

    @classmethod
    def ortvalue_from_numpy(cls, numpy_obj: Array, device_type: str = "cpu", device_id: int = 0) -> OrtValue:
        """On "cpu" it shares the array's memory, and elsewhere it is a copy."""
        return cls(numpy_obj if device_type == "cpu" else np.array(numpy_obj), device_type, device_id)

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, onnx_element_type: int) -> OrtValue:
        return cls(data.view(dtypes.from_onnx(onnx_element_type)))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        return cls(np.zeros(shape, _dtype(element_type)), device_type, device_id)

    @classmethod
    def from_dlpack(cls, data: Any) -> OrtValue:
        return cls(np.from_dlpack(data))

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype) if copy else np.asarray(self.numpy(), dtype)

    def __dlpack__(self, **keywords: Any) -> Any:
        """Share an array's memory. A tensor on the session's device is first copied to the host."""
        return self.numpy().__dlpack__(**keywords)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU, 0

    def numpy(self) -> Array:
        return np.asarray(self._tensor())

    def shape(self) -> list[int]:
        return list(self._tensor().shape)

    def element_type(self) -> int:
        return dtypes.to_onnx(self._tensor().dtype)

    def data_type(self) -> str:
        if isinstance(self._value, list):
            return f"seq({OrtValue(self._value[0]).data_type() if self._value else 'tensor(undefined)'})"
        return f"tensor({element_name(self.element_type())})"

    def tensor_size_in_bytes(self) -> int:
        return math.prod(self.shape()) * self._tensor().dtype.itemsize

    def device_name(self) -> str:
        return self._device_type

    def device_id(self) -> int:
        return self._device_id

    def has_value(self) -> bool:
        return self._value is not None

    def is_tensor(self) -> bool:
        return isinstance(self._value, np.ndarray | DeviceTensor)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._value, list)

    def is_sparse_tensor(self) -> bool:
        return False

    def data_ptr(self) -> int:
        if not isinstance(self._value, np.ndarray) or not self._value.flags.c_contiguous:
            raise UnsupportedError("only a contiguous array on the host has an address: bind the OrtValue itself")
        return self._value.ctypes.data

    def update_inplace(self, data: Array | OrtValue) -> None:
        array, tensor = np.asarray(data), self._tensor()
        if (array.dtype, array.shape) != (tensor.dtype, tensor.shape):
            raise InputError(f"the OrtValue is {tensor.dtype} {self.shape()}, not {array.dtype} {list(array.shape)}")
        if isinstance(tensor, np.ndarray):
            tensor[...] = array
        else:
            self._value = array.copy()

    def _tensor(self) -> Array | DeviceTensor:
        if not isinstance(self._value, np.ndarray | DeviceTensor):
            raise InputError("the OrtValue is not a tensor")
        return self._value


class IOBinding:
    """The inputs and the outputs of `run_with_iobinding`."""

    def __init__(self, session: object) -> None:
        self._inputs: dict[str, OrtValue] = {}
        #: For each output, the value that it is written into, or the device on which a new one is made.
        self._outputs: dict[str, OrtValue | str] = {}
        self._results: list[OrtValue] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self._inputs[name] = OrtValue(arr_on_cpu)

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[name] = ortvalue

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        self._inputs[name] = _at_address(name, device_type, element_type, shape, buffer_ptr)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._outputs[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        if buffer_ptr is None:
            self._outputs[name] = device_type
        elif element_type is None or shape is None:
            raise InputError(f"the buffer of {name!r} needs its element_type and its shape")
        else:
            self._outputs[name] = _at_address(name, device_type, element_type, shape, buffer_ptr)

    def get_outputs(self) -> list[OrtValue]:
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[Array]:
        return [np.array(result.numpy()) for result in self._results]

    def clear_binding_inputs(self) -> None:
        self._inputs = {}

    def clear_binding_outputs(self) -> None:
        self._outputs, self._results = {}, []

    def synchronize_inputs(self) -> None:
        """Nothing to wait for: a run, or reading a value, waits by itself."""

    synchronize_outputs = synchronize_inputs


def unwrapped(value: Any) -> Any:
    return value._value if isinstance(value, OrtValue) else value


def _dtype(element_type: Any) -> DType:
    return dtypes.from_onnx(element_type) if isinstance(element_type, int) else np.dtype(element_type)


def _at_address(name: str, device_type: str, element_type: Any, shape: Sequence[int], address: int) -> OrtValue:
    if device_type != "cpu":
        raise UnsupportedError(f"{name!r} is bound to a pointer on {device_type}: bind an array or an OrtValue")
    dtype = _dtype(element_type)
    size = math.prod(shape) * dtype.itemsize
    if dtype.hasobject or (size and not address):
        raise InputError(f"{name!r} is bound to {'strings' if dtype.hasobject else 'a null pointer'}")
    return OrtValue(np.frombuffer(memoryview((ctypes.c_char * size).from_address(address)), dtype).reshape(shape))
