"""What a backend provides: a descriptor, a device for each session, and an executable for each plan."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from glinfer.errors import BackendError, InputError

if TYPE_CHECKING:
    from glinfer.backend.schedule import Kernel, Schedule, Step
    from glinfer.dtypes import Array, DType
    from glinfer.ir import Tensor

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class DeviceInfo:
    """A device that a backend can open."""

    backend: str
    index: int
    name: str
    kind: Literal["discrete", "integrated", "software", "host"]
    driver: str = ""


@dataclass(frozen=True)
class Backend:
    """A cheap descriptor. Its GL library is loaded only by `devices` and `open`.

    Both raise a BackendError that gives the cause and the cure. `open` takes the session's options:
    `device` (None, an index, or part of a name), `precision`, and those of `options` that were given.
    """

    name: str
    devices: Callable[[], Sequence[DeviceInfo]]
    open: Callable[[Mapping[str, Any]], Device]
    options: tuple[str, ...] = ()
    #: The order in which "auto" tries backends on devices of one kind. None: only when asked for by name.
    priority: int | None = 0


class DeviceTensor:  # no ABC, whose isinstance is slow: a decoder's token asks some hundred times
    """A tensor that stays in device memory. It never changes, and is freed when it is dropped."""

    shape: tuple[int, ...]
    dtype: DType
    #: Where it lies. The session that hands it out sets this.
    device: DeviceInfo | None = None

    @abstractmethod
    def numpy(self) -> Array:
        """A copy on the host. Any thread may call it."""

    def prefix(self, shape: tuple[int, ...]) -> DeviceTensor | Array:
        """The first of a vector's elements, in another shape."""
        return self.numpy()[: math.prod(shape)].reshape(shape)

    def defer_range_check(self, label: str, low: int, high: int) -> bool:
        """Whether it takes over checking that its elements lie in `low..high`, as one that has no data yet must."""
        return False

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        return self.numpy() if dtype is None else self.numpy().astype(dtype)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """It pickles as its array, which can be fed in its place."""
        return self.numpy().__reduce__()

    def __repr__(self) -> str:
        return f"DeviceTensor({self.dtype}, {list(self.shape)})"


class Executable(ABC):
    """A schedule, compiled and bound. `symbols` are the values of its guards' symbols."""

    @abstractmethod
    def run(self, symbols: tuple[int, ...], inputs: Sequence[Array | DeviceTensor], keep: Sequence[bool]) -> list[Any]:
        """The outputs: new arrays, or DeviceTensors where `keep` says so.

        An input array may have any strides. A DeviceTensor may be another device's.
        """

    def profile(self, symbols: tuple[int, ...], inputs: Sequence[Array | DeviceTensor]) -> list[tuple[Step, float]]:
        """Run once, and give each step's seconds on the device."""
        return []

    def sources(self) -> list[tuple[Step, str, str]]:
        """Each step's shader: the step, a file extension, and the text."""
        return []

    def close(self) -> None:  # noqa: B027
        """Free what only this executable holds."""


class Device(ABC):
    """One session's use of a device. All its methods, and its executables', are called inside `call`."""

    info: DeviceInfo
    #: How many inputs one step may take. Fusion stays within it.
    max_step_inputs: int
    #: The families of targets that it belongs to, such as "compute". A kernel may name one in the place of a backend.
    families: tuple[str, ...] = ()
    #: Whether it has a kernel for `Append`, and honours an output's `growth`.
    grows_caches = False
    #: Whether operators whose sizes depend on data run on it. It then has a kernel for `Suppression`.
    reads_counts = False

    def inputs_taken(self, tensor: Tensor) -> int:
        """How many of a step's inputs a tensor in memory takes up: more than one if it is split."""
        return 1

    def refusal(self, tensor: Tensor) -> str | None:
        """Why this device cannot compute a tensor exactly from its operands, or None."""
        return None

    @abstractmethod
    def load(self, schedule: Schedule) -> Executable: ...

    def call(self, function: Callable[[], _Result]) -> _Result:
        """Run a function where the device can be used. Calls may nest."""
        return function()

    def adopt(self, value: object, dtype: DType, shape: Sequence[int | None] | None) -> DeviceTensor | None:
        """The contents of one of the caller's own buffers or textures, or None if the value is neither.

        `dtype` and `shape` are what the model declares, with None for what it leaves open.
        """
        return None

    def write(self, tensor: DeviceTensor, target: object) -> None:
        """Copy a tensor into one of the caller's own buffers or textures."""
        raise InputError(f"the backend {self.info.backend} cannot write into a {type(target).__name__}")

    def tune(self, rank: int) -> None:
        """Plan with the choices of this rank, 0 being the default, and remember those that profile as the fastest."""
        raise InputError(f"the backend {self.info.backend} has nothing to tune")

    def describe(self) -> dict[str, Any]:
        """Limits and features, for a bug report."""
        return {}

    def memory(self) -> tuple[int, int]:
        """The bytes of device memory that the session holds now, and the most that it has held."""
        return 0, 0

    def longest_recurrence(self, weights: int, sequences: int) -> int:
        """The most steps in a `Recurrence` with so many weights in a direction, or 0 if its kernel does not suit."""
        return 0

    def can_alias(self, whole: Tensor) -> bool:
        """Whether a schedule may place other tensors inside this one's memory. See `Schedule.aliases`."""
        return False

    def takes(self, kernel: Kernel) -> bool:
        """Whether a kernel is registered for this device's backend, or for one of its families."""
        return any(name in kernel.backends for name in (self.info.backend, *self.families))

    def close(self) -> None:  # noqa: B027
        """Free all that the session holds. Unlike the rest, any thread may call it, a collector's too."""


def choose_device(devices: Sequence[DeviceInfo], wanted: int | str | None) -> DeviceInfo:
    """The device with an index, or with some text in its name, or else the best."""
    if wanted is None:
        matching = sorted(devices, key=lambda d: ("discrete", "integrated", "software", "host").index(d.kind))
    elif isinstance(wanted, str) and not wanted.isdecimal():
        matching = [device for device in devices if wanted.casefold() in device.name.casefold()]
    else:
        matching = [device for device in devices if device.index == int(wanted)]
    if not matching:
        listed = "; ".join(f"{device.index}: {device.name}" for device in devices)
        raise BackendError(f"there is no device {wanted!r}: choose one of {listed}")
    return matching[0]
