"""Moves arrays in and out of mapped memory. One core cannot keep up with the bus, so large copies use several."""

import functools
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from glinfer.dtypes import Array
from glinfer_wgpu_gl._driver import ALIGNMENT, Transfer

_CHUNK_BYTES = 1 << 20


@functools.cache
def threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(8, os.cpu_count() or 1), "glinfer copy")


def transfer_bytes(transfer: Transfer) -> int:
    return int(transfer.array.size * transfer.stored.itemsize)


def offsets_of(transfers: Sequence[Transfer]) -> list[int]:
    """Where each transfer lies in a staging buffer, and last the buffer's size."""
    offsets = [0]
    for transfer in transfers:
        offsets.append(offsets[-1] + -(-transfer_bytes(transfer) // ALIGNMENT) * ALIGNMENT)
    return offsets


def stage(transfer: Transfer, mapped: Array) -> Iterator[int]:
    """Copy an array into mapped bytes. Yields how many bytes are in place, so that they can be sent meanwhile."""
    return _copy(_view(transfer, mapped), transfer.array, transfer.stored.itemsize)


def unstage(transfer: Transfer, mapped: Array) -> None:
    with np.errstate(all="ignore"):
        for _ in _copy(transfer.array, _view(transfer, mapped), transfer.stored.itemsize):
            pass


def _view(transfer: Transfer, mapped: Array) -> Array:
    return mapped[: transfer_bytes(transfer)].view(transfer.stored).reshape(transfer.array.shape)


def _copy(target: Array, source: Array, itemsize: int) -> Iterator[int]:
    contiguous = source.flags.c_contiguous and source.dtype == target.dtype
    if source.size * itemsize < 2 * _CHUNK_BYTES or not contiguous:
        np.copyto(target, source, casting="unsafe")
        yield source.size * itemsize
        return
    target, source = target.reshape(-1), source.reshape(-1)
    step = max(_CHUNK_BYTES // itemsize, source.size // 8 // ALIGNMENT * ALIGNMENT + ALIGNMENT)
    starts = range(0, source.size, step)
    copies = [threads().submit(np.copyto, target[n : n + step], source[n : n + step]) for n in starts]
    for start, copy in zip(starts, copies, strict=True):
        copy.result()
        yield min(start + step, source.size) * itemsize
