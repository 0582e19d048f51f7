"""Buffers, dispatches and transfers in Vulkan: a warm run is one submission of commands that were recorded before."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from glinfer.backend import Worker
from glinfer.dtypes import Array
from glinfer.errors import BackendError
from glinfer_wgpu_gl._program import ShaderCode
from glinfer_wgpu_gl._runtime.driver import Dispatch, Driver, Job, Range, Resource, Transfer
from glinfer_wgpu_gl._runtime.vulkan import allocator
from glinfer_wgpu_gl._runtime.vulkan import structures as vk
from glinfer_wgpu_gl._runtime.vulkan.api import Device
from glinfer_wgpu_gl._runtime.vulkan.capabilities import Adapter
from glinfer_wgpu_gl._runtime.vulkan.commands import Queue
from glinfer_wgpu_gl._runtime.vulkan.pipelines import Pipelines
from glinfer_wgpu_gl._runtime.vulkan.recordings import Bound, Recording, identity_of
from glinfer_wgpu_gl._runtime.vulkan.transfers import Transfers

#: For each executable. It needs one for each choice of its kernels' variants, and of places to cut long work.
_RECORDINGS_KEPT = 8
#: Only for a discrete GPU. On any other, a busy core takes power or time from the device.
_POLLING_SECONDS = 0.01


class VulkanDriver(Driver):
    dialect = "vulkan"

    def __init__(self, adapter: Adapter, worker: Worker) -> None:
        super().__init__(worker)
        self.info, self.limits, self.features, self._adapter = adapter.info, adapter.limits, adapter.features, adapter
        self.device = Device(adapter.handle, adapter.settings(), self.info.name, super().close)
        self._allocator = allocator.Allocator(self.device, adapter.memory)
        self._home = allocator.ON_DEVICE if self.info.kind == "discrete" else allocator.UNIFIED
        self._pipelines = Pipelines(self, self.device, adapter.rebinds)
        self.start_compiling = lambda shader: shader in self._programs or self._pipelines.start(shader)
        queue = Queue(self.device, adapter.family, _POLLING_SECONDS * (self.info.kind == "discrete"))
        self._transfers = Transfers(queue, lambda nbytes: self._allocate(nbytes, allocator.STAGING))
        #: By the serial of a buffer of uniforms, and then by their identities, the latest last.
        self._recordings: dict[int, dict[Any, Recording]] = {}

    def close(self) -> None:
        super().close()
        self._pipelines.close()
        self.device.close()

    def trim(self) -> None:
        if not self.lost:
            self._transfers.trim()

    def compile(self, shaders: Sequence[ShaderCode], meanwhile: Callable[[], None]) -> list[Resource]:
        self.check_alive()
        return self._pipelines.make(shaders, meanwhile)

    def allocate(self, nbytes: int) -> Resource:
        return self._allocate(nbytes, self._home)

    def _allocate(self, nbytes: int, use: tuple[int, ...]) -> Resource:
        self.check_alive()
        return Resource(self, "buffer", self._allocator.allocate(nbytes, use), self._allocator.free, nbytes)

    def write(self, buffer: Resource, data: Array) -> None:
        self.check_alive()
        self._transfers.upload(Transfer(buffer, data, data.dtype))

    def bind(self, program: Resource, uniforms: Range, storage: Sequence[Range]) -> Bound:
        if (owner := uniforms.buffer.serial) not in self._recordings:
            self._recordings[owner] = {}
            weakref.finalize(uniforms.buffer, self._recordings.pop, owner).atexit = False
        return Bound(program, uniforms, storage)

    def submit(self, job: Job) -> None:
        self.check_alive()
        for upload in job.uploads:
            self._transfers.upload(upload)
        self._transfers.finish(job, self._recording(list(job.dispatches)).commands if job.dispatches else ())

    def _recording(self, dispatches: list[Dispatch]) -> Recording:
        kept = self._recordings[dispatches[0].bound.owner]
        if kept and (latest := next(reversed(kept.values()))).dispatches == dispatches:
            return latest
        identity = identity_of(dispatches)
        if recording := kept.pop(identity, None):
            recording.adapt(dispatches)
        else:
            recording = Recording(self, self.device, self._adapter.family, dispatches, self._adapter.rebinds)
        kept[identity] = recording
        if len(kept) > _RECORDINGS_KEPT:
            del kept[next(iter(kept))]
        return recording

    def time(self, dispatches: Sequence[Dispatch]) -> list[float]:
        self.check_alive()
        adapter, device, stamps = self._adapter, self.device, np.zeros((len(dispatches), 2), np.uint64)
        if not adapter.timestamp_bits:
            raise BackendError(f"{self.info.name} has no timestamps, so it cannot be profiled")
        if not dispatches:
            return []
        settings = vk.QueryPoolCreateInfo(queryType=vk.QUERY_TIMESTAMP, queryCount=stamps.size)
        queries = device.create("QueryPool", "profiling", settings)
        try:
            recording = Recording(self, device, adapter.family, dispatches, adapter.rebinds, queries)
            self._transfers.finish(Job(), recording.commands)
            into = stamps.nbytes, stamps.ctypes.data, stamps.itemsize, vk.QUERY_64_BIT | vk.QUERY_WAIT
            device.check(device.GetQueryPoolResults(device.handle, queries, 0, stamps.size, *into), "profiling")
        finally:
            device.destroy("QueryPool", queries)
        return [(end - start) % 2**adapter.timestamp_bits * adapter.tick_seconds for start, end in stamps.tolist()]
