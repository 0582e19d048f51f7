"""Moves arrays in and out of mapped memory. One core cannot keep up with the bus, so large copies use several."""

import functools
import mmap
import os
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from typing import Any, Literal

import numpy as np

from glinfer.dtypes import Array
from glinfer_wgpu_gl._runtime.driver import Transfer
from glinfer_wgpu_gl._target import ALIGNMENT, aligned

_SHARE_BYTES = 1 << 20
#: Waking more threads than this costs more than they add.
_COPYING_THREADS = 6


class _Threads(Executor):
    """Daemon threads. The standard pool refuses work once the main thread has ended, though others may still run."""

    def __init__(self, work: str, most: int) -> None:
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = queue.SimpleQueue()
        for _ in range(min(most, os.cpu_count() or 1)):
            threading.Thread(target=self._serve, name=f"glinfer {work}", daemon=True).start()

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self._jobs.put((future, functools.partial(function, *arguments, **keywords)))
        return future

    def _serve(self) -> None:
        while True:
            self._do_next()

    def _do_next(self) -> None:
        future, work = self._jobs.get()
        if future.set_running_or_notify_cancel():
            try:
                result = work()
                del work  # the caller may free a weight as soon as it has the result
                future.set_result(result)
            except BaseException as error:
                future.set_exception(error)


@functools.cache
def threads(work: Literal["copy", "compile"] = "copy") -> Executor:
    """A pool for each kind of work, so that no run's copies wait behind another session's compiling."""
    return _Threads(work, 8 if work == "copy" else 16)


def transfer_bytes(transfer: Transfer) -> int:
    return int(transfer.array.size * transfer.stored.itemsize)


def offsets_of(transfers: Sequence[Transfer]) -> list[int]:
    """Where each transfer lies in a staging buffer, and last the buffer's size."""
    offsets = [0]
    for transfer in transfers:
        offsets.append(offsets[-1] + aligned(transfer_bytes(transfer)))
    return offsets


def stage(transfer: Transfer, mapped: Array) -> Iterator[int]:
    """Copy an array into mapped bytes. Yields how many bytes are in place, so that they can be sent meanwhile."""
    return _copy(_view(transfer, mapped), transfer.array, transfer.stored.itemsize)


def fault_in(downloads: Sequence[Transfer]) -> None:
    """Touch the pages of new arrays while the device is busy, since that takes longer than filling them."""
    for download in downloads:
        if download.array.nbytes >= _SHARE_BYTES:
            download.array.reshape(-1).view(np.uint8)[:: mmap.PAGESIZE] = 0


def unstage(transfer: Transfer, mapped: Array) -> None:
    with np.errstate(all="ignore"):
        for _ in _copy(transfer.array, _view(transfer, mapped), transfer.stored.itemsize):
            pass


def _view(transfer: Transfer, mapped: Array) -> Array:
    return mapped[: transfer_bytes(transfer)].view(transfer.stored).reshape(transfer.array.shape)


def _copy(target: Array, source: Array, itemsize: int) -> Iterator[int]:
    contiguous = source.flags.c_contiguous and source.dtype == target.dtype
    if source.size * itemsize < 2 * _SHARE_BYTES or not contiguous:
        np.copyto(target, source, casting="unsafe")
        yield source.size * itemsize
        return
    target, source = target.reshape(-1), source.reshape(-1)
    step = max(_SHARE_BYTES // itemsize, source.size // _COPYING_THREADS // ALIGNMENT * ALIGNMENT + ALIGNMENT)
    starts = range(step, source.size, step)
    copies = [threads().submit(np.copyto, target[n : n + step], source[n : n + step]) for n in starts]
    np.copyto(target[:step], source[:step])
    yield step * itemsize
    for start, copy in zip(starts, copies, strict=True):
        copy.result()
        yield min(start + step, source.size) * itemsize
