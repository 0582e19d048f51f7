"""One session's device memory: weights, scratch that its plans share, and tensors that stay on the device."""

import math
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeGuard

import numpy as np

from glinfer.backend import DeviceTensor
from glinfer.dtypes import Array, DType
from glinfer.errors import BackendError
from glinfer_wgpu_gl import _program
from glinfer_wgpu_gl._format import Format
from glinfer_wgpu_gl._program import Weight
from glinfer_wgpu_gl._runtime.driver import Driver, Job, Resource, Transfer
from glinfer_wgpu_gl._runtime.staging import threads
from glinfer_wgpu_gl._target import Limits

_SPARE_BUFFERS = 256
_SPARE_POSITIONS, _SPARE_ELEMENTS = 256, 1 << 19
_PACKED_AHEAD, _PACKED_AHEAD_BYTES = 128, 1 << 26


class Room:
    """A buffer that caches of growing lengths share. Only the longest may grow further, so no tensor ever changes."""

    __slots__ = ("__weakref__", "elements", "used")

    def __init__(self, used: int, elements: int) -> None:
        #: The length of the longest cache, and the elements that the buffer can hold.
        self.used, self.elements = used, elements


class BufferTensor(DeviceTensor):
    """Its elements lie in `form`, with `leading_axis` outermost."""

    def __init__(
        self,
        driver: Driver,
        buffer: Resource,
        shape: tuple[int, ...],
        dtype: DType,
        form: Format,
        leading_axis: int = 0,
        room: Room | None = None,
    ) -> None:
        self.driver, self.buffer, self.shape, self.dtype = driver, buffer, shape, dtype
        self.format, self.leading_axis, self.room = form, leading_axis, room

    def numpy(self) -> Array:
        array = empty_in_order(self.shape, self.dtype, self.leading_axis)
        if array.size:
            job = Job(downloads=[Transfer(self.buffer, array, self.format.dtype)])
            self.driver.call(lambda: self.driver.submit(job))
        return row_major(array, self.leading_axis)

    def prefix(self, shape: tuple[int, ...]) -> DeviceTensor:
        return _Prefix(self, shape)


class _Prefix(BufferTensor):
    def __init__(self, whole: BufferTensor, shape: tuple[int, ...]) -> None:
        super().__init__(whole.driver, whole.buffer, shape, whole.dtype, whole.format)
        self._whole = whole  # whose buffer would otherwise be used again


def lies_as(value: object, wanted: _program.Transfer, driver: Driver) -> TypeGuard[BufferTensor]:
    """Whether a value is on a driver's device, in the form that a Program takes. Any other goes by way of the host."""
    if not isinstance(value, BufferTensor) or value.driver is not driver:
        return False
    return value.leading_axis == wanted.leading_axis and value.format.dtype == wanted.format.dtype


def empty_in_order(shape: tuple[int, ...], dtype: DType, leading_axis: int) -> Array:
    """An array for a tensor's elements as they lie on the device."""
    return np.empty(
        (shape[leading_axis], *shape[:leading_axis], *shape[leading_axis + 1 :]) if leading_axis else shape, dtype
    )


def row_major(array: Array, leading_axis: int) -> Array:
    """The tensor that such an array holds."""
    return np.ascontiguousarray(np.moveaxis(array, 0, leading_axis)) if leading_axis else array


class Memory:
    def __init__(self, driver: Driver, limits: Limits) -> None:
        self.held = self.peak = 0
        #: Slot n of every plan is the same buffer, since a session runs one plan at a time.
        self.scratch: list[Resource] = []
        #: Changes whenever a scratch buffer is replaced, which ends the bindings to it.
        self.generation = 0
        self._driver, self._limits = driver, limits
        self._weights: weakref.WeakValueDictionary[tuple[str, Format], Resource] = weakref.WeakValueDictionary()
        self._spare: list[Resource] = []
        self._closed = False

    def allocate(self, nbytes: int) -> Resource:
        return self._counted(self._driver.allocate(nbytes))

    def check_room(self, sizes: Sequence[int], weights: Sequence[Weight] = ()) -> None:
        """Refuse scratch and weights that cannot fit, before any of it is allocated."""
        new = [_nbytes(weight) for weight in weights if _key(weight) not in self._weights]
        largest = max([*sizes, *new], default=0)
        if largest > self._limits.buffer_bytes:
            raise BackendError(f"a tensor needs {largest} bytes, and buffer_bytes is {self._limits.buffer_bytes}")
        present = [buffer.nbytes for buffer in self.scratch] + [0] * len(sizes)
        total = self.held + sum(new) + sum(max(size - have, 0) for size, have in zip(sizes, present, strict=False))
        if total > self._limits.memory_bytes:
            raise BackendError(f"the model needs {total} bytes, and memory_bytes is {self._limits.memory_bytes}")

    def weights(self, wanted: Sequence[Weight]) -> Callable[[], list[Resource]]:
        """Start packing the weights that are new. The result uploads them, and gives the buffer of each one.

        Any thread may do this. It holds the device's for one weight at a time.
        """
        held = {key: self._weights.get(key) for key in map(_key, wanted)}
        waiting = deque({_key(weight): weight for weight in wanted if held[_key(weight)] is None}.values())
        packing: deque[tuple[tuple[str, Format], int, Future[Array]]] = deque()

        def pack_ahead() -> None:
            while waiting and len(packing) < _PACKED_AHEAD and sum(n for _, n, _ in packing) < _PACKED_AHEAD_BYTES:
                weight = waiting.popleft()
                packing.append((_key(weight), _nbytes(weight), threads().submit(_packed, weight)))

        def upload() -> list[Resource]:
            while packing:
                key, _, job = packing.popleft()
                held[key] = self._weights[key] = self._uploaded(job.result())
                pack_ahead()
            return [self._weights[_key(weight)] for weight in wanted]

        pack_ahead()
        return upload

    def reserve(self, sizes: Sequence[int]) -> None:
        """Make each scratch slot at least so large."""
        if len(sizes) <= len(self.scratch) and all(n <= b.nbytes for n, b in zip(sizes, self.scratch, strict=False)):
            return
        self.check_room(sizes)
        self.generation += 1
        for slot, size in enumerate(sizes):
            if slot == len(self.scratch):
                self.scratch.append(self.allocate(size))
            elif self.scratch[slot].nbytes < size:
                self.scratch[slot] = self.allocate(self._with_headroom(size))

    def growing_tensor(self, shape: tuple[int, ...], dtype: DType, form: Format, axis: int) -> BufferTensor:
        """An unfilled tensor with room to grow along an axis."""
        length, row = shape[axis], math.prod(shape[:axis] + shape[axis + 1 :])
        spare = max(min(_SPARE_POSITIONS, _SPARE_ELEMENTS // max(row, 1)), length // 8)
        nbytes = min(form.nbytes((length + spare) * row), self._limits.buffer_bytes // 16 * 16)
        buffer = self._reused(nbytes) or self.allocate(max(nbytes, 16))
        room = Room(length, buffer.nbytes // 16 * 128 // form.bits)
        self._recycle_after(room, buffer)
        return BufferTensor(self._driver, buffer, shape, dtype, form, axis, room)

    def tensor(self, shape: tuple[int, ...], dtype: DType, form: Format, leading_axis: int = 0) -> BufferTensor:
        """An unfilled tensor. Its buffer is used again once it is dropped."""
        nbytes = max(form.nbytes(math.prod(shape)), 16)
        buffer = self._reused(nbytes) or self.allocate(self._with_headroom(nbytes))
        tensor = BufferTensor(self._driver, buffer, shape, dtype, form, leading_axis)
        self._recycle_after(tensor, buffer)
        return tensor

    def _reused(self, nbytes: int) -> Resource | None:
        fitting = next((n for n, spare in enumerate(self._spare) if nbytes <= spare.nbytes <= 2 * nbytes), None)
        if fitting is not None:
            return self._spare.pop(fitting)
        self._spare = [spare for spare in self._spare if spare.nbytes > nbytes]  # the others may be outgrown
        return None

    def _recycle_after(self, owner: object, buffer: Resource) -> None:
        weakref.finalize(owner, self._driver.post, lambda: self._recycle(buffer)).atexit = False

    def close(self) -> None:
        self._closed = True
        self.scratch, self._spare = [], []

    def _uploaded(self, data: Array) -> Resource:
        return self._driver.call(lambda: self._counted(self._driver.upload(data)))

    def _with_headroom(self, nbytes: int) -> int:
        """A size that has grown will grow again. Small buffers double, where that costs little."""
        return min(max(nbytes + min(nbytes, 1 << 18), nbytes // 128 * 144), self._limits.buffer_bytes // 16 * 16)

    def _recycle(self, buffer: Resource) -> None:
        if not self._closed:
            self._spare = [*self._spare[-_SPARE_BUFFERS:], buffer]

    def _counted(self, buffer: Resource) -> Resource:
        self.held += buffer.nbytes
        self.peak = max(self.peak, self.held)
        weakref.finalize(buffer, self._freed, buffer.nbytes).atexit = False
        return buffer

    def _freed(self, nbytes: int) -> None:
        self.held -= nbytes


def _key(weight: Weight) -> tuple[str, Format]:
    return weight.data.key, weight.format


def _nbytes(weight: Weight) -> int:
    return weight.format.nbytes(math.prod(weight.data.shape))


def _packed(weight: Weight) -> Array:
    return weight.packed()
