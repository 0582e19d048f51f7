"""Moves arrays to and from buffers: straight into those that are mapped, and otherwise through staging buffers."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from glinfer_wgpu_gl._runtime.driver import Job, Resource, Transfer
from glinfer_wgpu_gl._runtime.staging import fault_in, offsets_of, stage, transfer_bytes, unstage
from glinfer_wgpu_gl._runtime.vulkan.commands import Queue, Region
from glinfer_wgpu_gl._target import aligned

#: So many staged bytes are sent at once, and the device copies them while the host stages the next.
_SENT_BYTES = 1 << 20
#: A download comes in pieces of about this size, and the host copies one while the device sends the next.
_PIECE_BYTES = 1 << 23
_LEAST_STAGING, _MOST_STAGING = 1 << 18, 1 << 26


class Transfers:
    """`allocate` gives a staging buffer. Small uploads wait for the next job, and are submitted with it."""

    def __init__(self, queue: Queue, allocate: Callable[[int], Resource]) -> None:
        self._queue, self._allocate = queue, allocate
        self._up: Resource | None = None
        self._down: Resource | None = None
        self._used = self._unsent_bytes = 0
        self._unsent: list[Region] = []
        #: The targets of uploads, which must not be freed before the device has written them.
        self._targets: list[Resource] = []

    def upload(self, transfer: Transfer) -> None:
        target, mapped = transfer.buffer.handle.handle, transfer.buffer.handle.mapped
        if mapped is not None:
            for _ in stage(transfer, mapped):
                pass
            return
        for piece, offset in _pieces(transfer, _MOST_STAGING // 2):
            staging, start = self._room(transfer_bytes(piece))
            self._targets.append(transfer.buffer)
            sent = 0
            for ready in stage(piece, staging.handle.mapped[start:]):
                self._unsent.append(Region(staging.handle.handle, target, start + sent, offset + sent, ready - sent))
                self._unsent_bytes += ready - sent
                sent = ready
                if self._unsent_bytes >= _SENT_BYTES:
                    self._submit()

    def finish(self, job: Job, recorded: Sequence[int] = ()) -> None:
        """Submit the uploads, some command buffers, and a job's copies and downloads. Then wait for it all."""
        direct = [transfer for transfer in job.downloads if transfer.buffer.handle.is_cached]
        staged = [x for t in job.downloads if not t.buffer.handle.is_cached for x in _pieces(t, _PIECE_BYTES)]
        offsets = offsets_of([piece for piece, _ in staged])
        if staged and (self._down is None or self._down.nbytes < offsets[-1]):
            self._down = None
            self._down = self._allocate(max(offsets[-1] // 64 * 80, _LEAST_STAGING))
        down: Any = self._down and self._down.handle
        copies = [
            Region(copy.source.handle, copy.target.handle, 0, 0, copy.nbytes) for copy in job.copies if copy.nbytes
        ]
        try:
            for commands in recorded[:-1]:
                self._submit(commands)
            last, submissions = recorded[-1] if recorded else None, list[int]()
            for n, (piece, offset) in enumerate(staged):
                copies.append(
                    Region(piece.buffer.handle.handle, down.handle, offset, offsets[n], transfer_bytes(piece))
                )
                if n + 1 == len(staged) or offsets[n + 1] - offsets[len(submissions)] >= _PIECE_BYTES // 2:
                    submissions += [self._submit(last, copies)] * (n + 1 - len(submissions))
                    last, copies = None, []
            if not staged:
                self._submit(last, copies)
            fault_in(job.downloads)
            for (piece, _), offset, submission in zip(staged, offsets, submissions, strict=False):
                self._queue.wait(submission)
                unstage(piece, down.mapped[offset:])
        finally:
            self._queue.wait()
        self._used, self._targets = 0, []
        for transfer in direct:
            unstage(transfer, transfer.buffer.handle.mapped)

    def trim(self) -> None:
        if self._targets:
            self.finish(Job())
        self._up = self._down = None

    def _submit(self, recorded: int | None = None, after: Sequence[Region] | None = None) -> int:
        # If it fails the uploads stay listed, since their buffers' owners take them to be written.
        submission = self._queue.submit(self._unsent, recorded, after)
        self._unsent, self._unsent_bytes = [], 0
        return submission

    def _room(self, nbytes: int) -> tuple[Resource, int]:
        """A place in the staging buffer for uploads, which grows until it holds all those of one run."""
        if self._up is None or self._used + nbytes > self._up.nbytes:
            wanted = min(max(2 * (self._used + nbytes), _LEAST_STAGING), _MOST_STAGING)
            if self._targets:
                self.finish(Job())
            if self._up is None or self._up.nbytes < wanted:
                self._up, self._used = None, 0
                self._up = self._allocate(wanted)
            self._used = 0
        start, self._used = self._used, self._used + aligned(nbytes)
        return self._up, start


def _pieces(transfer: Transfer, most: int) -> Iterator[tuple[Transfer, int]]:
    """A transfer in parts of at most so many bytes, each with its offset in the buffer. An empty one has none."""
    if transfer_bytes(transfer) <= most:
        if transfer.array.size:
            yield transfer, 0
        return
    flat, step = transfer.array.reshape(-1), most // transfer.stored.itemsize
    for start in range(0, flat.size, step):
        yield transfer._replace(array=flat[start : start + step]), start * transfer.stored.itemsize
