"""Hands a run's values to the caller, who then owns them."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from glinfer._executor.host import on_host
from glinfer._numpy_backend import HostTensor
from glinfer.backend import Device, DeviceTensor
from glinfer.dtypes import Array
from glinfer.errors import InputError

#: Past this many views of one array, as in a long sequence, a result is copied and not compared with each of them.
_MOST_COMPARED = 256


class Results:
    """Copies whatever shares memory with a feed or an earlier result. Weights are read-only, so they are copied too."""

    __slots__ = ("_adopted", "_device", "_taken")

    def __init__(self, device: Device, feeds: Iterable[Any], adopted: list[DeviceTensor]) -> None:
        self._device, self._adopted = device, adopted
        self._taken: dict[int, list[Array]] = {}
        self._take(feeds)

    def _take(self, values: Iterable[Any]) -> None:
        for value in values:
            if isinstance(value, np.ndarray):
                self._taken.setdefault(_owner(value), []).append(value)
            elif isinstance(value, list):
                self._take(value)

    def to_host(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            sharing = self._taken.setdefault(_owner(value), [])
            crowded = len(sharing) > _MOST_COMPARED
            if not value.flags.writeable or crowded or (sharing and any(_overlap(value, other) for other in sharing)):
                return value.copy()
            sharing.append(value)
            return value
        if isinstance(value, list):
            return [self.to_host(item) for item in value]
        if isinstance(value, dict):
            return dict(value)
        return np.asarray(value) if isinstance(value, np.generic) else on_host(value)

    def keep(self, value: Any) -> Any:
        """The value as a DeviceTensor. One that never reached the device stays on the host, behind that interface."""
        if isinstance(value, DeviceTensor) and value not in self._adopted:
            value.device = self._device.info
            return value
        if isinstance(value, list):
            return [self.keep(item) for item in value]
        array = self.to_host(value)
        return HostTensor(array) if isinstance(array, np.ndarray) else array

    def write(self, name: str, value: Any, target: Any) -> Any:
        """Write an output into the caller's array, buffer or texture."""
        tensor = value if isinstance(value, DeviceTensor) else self.keep(value)
        try:
            if not isinstance(tensor, DeviceTensor):
                raise InputError("it is not a tensor")
            if not isinstance(target, np.ndarray):
                self._device.call(functools.partial(self._device.write, tensor, target))
            elif (target.dtype, target.shape) == (tensor.dtype, tensor.shape) and target.flags.writeable:
                target[...] = tensor.numpy()
            else:
                raise InputError(f"it needs a writable array of {tensor.dtype} with the shape {list(tensor.shape)}")
        except InputError as error:
            raise InputError(f"cannot write the output {name!r} into its target: {error}") from error
        return target


def _owner(array: Array) -> int:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return id(array)


def _overlap(one: Array, other: Array) -> bool:
    return one is other or np.may_share_memory(one, other)
