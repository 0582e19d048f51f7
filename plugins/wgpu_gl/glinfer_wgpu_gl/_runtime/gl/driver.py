"""Buffers, dispatches and transfers in OpenGL 4.3 and OpenGL ES 3.1, with faster calls where the driver has them."""

import ctypes
import functools
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from glinfer.backend import DiskCache, Worker
from glinfer.dtypes import Array
from glinfer.errors import BackendError, DeviceLostError
from glinfer_opengl import Context
from glinfer_wgpu_gl._program import ShaderCode
from glinfer_wgpu_gl._runtime.driver import Copy, Dispatch, Driver, Job, Range, Resource, Transfer
from glinfer_wgpu_gl._runtime.gl import api
from glinfer_wgpu_gl._runtime.gl.limits import limits_of
from glinfer_wgpu_gl._runtime.gl.programs import ProgramBuilder
from glinfer_wgpu_gl._runtime.staging import fault_in, offsets_of, stage, transfer_bytes, unstage

#: The device starts on the first dispatches while the rest are still being issued.
_DISPATCHES_PER_FLUSH = 24
_WAIT_NANOSECONDS = 10**9


class GlDriver(Driver):
    def __init__(self, context: Context, index: int, worker: Worker | None) -> None:
        super().__init__(worker)
        self.context, self.gl = context, context.gl
        is_es = context.version.is_es
        self.dialect = "essl" if is_es else "glsl"
        self.info = context.describe("gles" if is_es else "gl", index)
        self.limits = limits_of(context, self.info)
        self._has_storage = context.provides(["BufferStorage"], GL_ARB_buffer_storage="", GL_EXT_buffer_storage="EXT")
        self._has_multi_bind = context.provides(["BindBuffersBase"], GL_ARB_multi_bind="")
        timers = ["GenQueries", "DeleteQueries", "GetQueryiv", "QueryCounter", "GetQueryObjectui64v"]
        self._has_timers = not is_es or context.provides(timers, GL_EXT_disjoint_timer_query="EXT")
        self._staging: dict[int, tuple[Resource, Array]] = {}
        # A software renderer compiles at the first dispatch, and keeps that on disk itself.
        cache = None if self.info.kind == "software" else DiskCache(self.info, "programs")
        in_background = worker is not None and context.provides(
            ["MaxShaderCompilerThreads"], GL_ARB_parallel_shader_compile="ARB", GL_KHR_parallel_shader_compile="KHR"
        )
        if in_background:
            self.gl.MaxShaderCompilerThreads(16)
        self._builder = ProgramBuilder(self.gl, self.call, cache, in_background)
        if worker is not None:  # in the caller's context, a pending error would be the caller's
            self.check("opening")

    def check(self, doing: str) -> None:
        """Raise if the context was reset, or a GL call has failed, since the last check."""
        self.check_alive()
        try:
            self.context.check(doing)
        except DeviceLostError:
            self.lost = True
            raise

    def close(self) -> None:
        super().close()
        self._staging.clear()
        self.context.close()

    def trim(self) -> None:
        super().trim()
        self._staging.clear()

    def compile(self, shaders: Sequence[ShaderCode], meanwhile: Callable[[], None]) -> list[Resource]:
        gl = self.gl
        programs = self.call(lambda: [Resource(self, "program", gl.CreateProgram(), gl.DeleteProgram) for _ in shaders])
        try:
            self._builder.build([x.handle for x in programs], [shader.source for shader in shaders], meanwhile)
        finally:
            self.call(lambda: self.check("compiling"))
        return programs

    def allocate(self, nbytes: int, flags: int = api.DYNAMIC_STORAGE, address: int | None = None) -> Resource:
        gl = self.gl
        buffer = Resource(self, "buffer", gl.generate("Buffers"), functools.partial(gl.delete, "Buffers"), nbytes)
        gl.BindBuffer(api.COPY_WRITE_BUFFER, buffer.handle)
        if self._has_storage:
            gl.BufferStorage(api.COPY_WRITE_BUFFER, nbytes, address, flags)
        else:
            gl.BufferData(api.COPY_WRITE_BUFFER, nbytes, address, api.STATIC_DRAW)
        self.check(f"allocating {nbytes} bytes")
        return buffer

    def upload(self, data: Array) -> Resource:
        return self.allocate(data.nbytes, 0, data.ctypes.data)  # on NVIDIA, over twice as fast as writing afterwards

    def write(self, buffer: Resource, data: Array) -> None:
        self.gl.BindBuffer(api.COPY_WRITE_BUFFER, buffer.handle)
        self.gl.BufferSubData(api.COPY_WRITE_BUFFER, 0, data.nbytes, data.ctypes.data)
        self.check(f"uploading {data.nbytes} bytes")

    def bind(self, program: Resource, uniforms: Range, storage: Sequence[Range]) -> Any:
        gl = self.gl
        names, offsets, sizes = (
            [r.buffer.handle for r in storage],
            [r.offset for r in storage],
            [r.nbytes for r in storage],
        )
        if self._has_multi_bind and all(r.nbytes == r.buffer.nbytes for r in storage):
            array = (ctypes.c_uint * len(names))(*names)
            calls = [functools.partial(gl.BindBuffersBase, api.STORAGE_BUFFER, 0, len(names), array)]
        else:
            ranges = enumerate(zip(names, offsets, sizes, strict=True))
            calls = [functools.partial(gl.BindBufferRange, api.STORAGE_BUFFER, slot, *one) for slot, one in ranges]
        return calls, (uniforms.buffer.handle, uniforms.offset, uniforms.nbytes)

    def submit(self, job: Job) -> None:
        self.check_alive()
        self._upload(job.uploads)
        self.dispatch(job.dispatches)
        for copy in job.copies:
            self.copy(copy)
        self._download_and_wait(job.downloads)

    def dispatch(self, dispatches: Sequence[Dispatch]) -> None:
        gl = self.gl
        use, barrier, launch = gl.UseProgram, gl.MemoryBarrier, gl.DispatchCompute
        current, waiting = None, _DISPATCHES_PER_FLUSH * 3 // 4
        for program, (calls, uniforms), x, y, after_barrier, starts_submission in dispatches:
            waiting += 1
            if starts_submission or waiting > _DISPATCHES_PER_FLUSH:
                gl.Flush()
                waiting = 0
            use(program.handle)
            for call in calls:
                call()
            if uniforms != current:
                gl.BindBufferRange(api.UNIFORM_BUFFER, 0, *uniforms)
                current = uniforms
            if after_barrier:
                barrier(api.STORAGE_BARRIER)
            launch(x, y, 1)
        barrier(api.STORAGE_BARRIER | api.BUFFER_UPDATE_BARRIER)

    def time(self, dispatches: Sequence[Dispatch]) -> list[float]:
        gl, count = self.gl, len(dispatches) + 1
        if not self._has_timers or not gl.parameter("Query", api.TIMESTAMP, api.QUERY_COUNTER_BITS):
            return [self._time_on_the_host(dispatch) for dispatch in dispatches]
        queries, stamps = (ctypes.c_uint * count)(), (ctypes.c_uint64 * count)()
        gl.GenQueries(count, queries)
        # Untimed work ahead lets the timed dispatches queue up, so that the host's pace is not measured.
        self.dispatch(dispatches)
        gl.QueryCounter(queries[0], api.TIMESTAMP)
        for dispatch, query in zip(dispatches, queries[1:], strict=True):
            self.dispatch([dispatch._replace(after_barrier=False)])
            gl.QueryCounter(query, api.TIMESTAMP)
        for position, query in enumerate(queries):
            gl.GetQueryObjectui64v(query, api.QUERY_RESULT, ctypes.byref(stamps, 8 * position))
        gl.DeleteQueries(count, queries)
        self.check("profiling")
        return [(end - start) / 1e9 for start, end in itertools.pairwise(stamps)]

    def _time_on_the_host(self, dispatch: Dispatch) -> float:
        start = time.perf_counter()
        self.submit(Job(dispatches=[dispatch]))
        return time.perf_counter() - start

    def copy(self, copy: Copy, source_offset: int = 0, target_offset: int = 0) -> None:
        gl = self.gl
        gl.BindBuffer(api.COPY_READ_BUFFER, copy.source)
        gl.BindBuffer(api.COPY_WRITE_BUFFER, copy.target)
        gl.CopyBufferSubData(api.COPY_READ_BUFFER, api.COPY_WRITE_BUFFER, source_offset, target_offset, copy.nbytes)

    def _upload(self, uploads: Sequence[Transfer]) -> None:
        if not self._has_storage:
            for upload in uploads:
                self.write(upload.buffer, np.ascontiguousarray(upload.array, upload.stored))
        elif uploads:
            offsets = offsets_of(uploads)
            staging, mapped = self._mapped(api.MAP_WRITE, offsets[-1])
            for upload, offset in zip(uploads, offsets, strict=False):
                sent = 0
                for ready in stage(upload, mapped[offset:]):
                    self.copy(Copy(staging.handle, upload.buffer.handle, ready - sent), offset + sent, sent)
                    if ready < transfer_bytes(upload):
                        self.gl.Flush()
                    sent = ready

    def _download_and_wait(self, downloads: Sequence[Transfer]) -> None:
        if downloads and self._has_storage:
            offsets = offsets_of(downloads)
            staging, mapped = self._mapped(api.MAP_READ, offsets[-1])
            for download, offset in zip(downloads, offsets, strict=False):
                self.copy(Copy(download.buffer.handle, staging.handle, transfer_bytes(download)), 0, offset)
            self._wait(downloads)
            for download, offset in zip(downloads, offsets, strict=False):
                unstage(download, mapped[offset:])
        else:
            self._wait(downloads)
            for download in downloads:
                self._read(download)
        if downloads:
            self.check("reading the results")  # a reset during the copy may have wiped the mapped memory

    def _read(self, download: Transfer) -> None:
        """Download through a passing mapping, since OpenGL ES has no glGetBufferSubData."""
        if nbytes := transfer_bytes(download):
            self.gl.BindBuffer(api.COPY_READ_BUFFER, download.buffer.handle)
            mapped = self._map(api.COPY_READ_BUFFER, nbytes, api.MAP_READ)
            try:
                unstage(download, mapped)
            finally:
                is_intact = self.gl.UnmapBuffer(api.COPY_READ_BUFFER)
            if not is_intact:
                self.check("reading the results")
                raise BackendError(f"{self.info.name} lost the contents of a buffer while it was being read")

    def _wait(self, downloads: Sequence[Transfer]) -> None:
        gl = self.gl
        fence = gl.FenceSync(api.COMMANDS_COMPLETE, 0)
        gl.Flush()
        fault_in(downloads)
        while (status := gl.ClientWaitSync(fence, api.FLUSH_COMMANDS, _WAIT_NANOSECONDS)) == api.TIMEOUT_EXPIRED:
            self.check("running")
        gl.DeleteSync(fence)
        self.lost |= status == api.WAIT_FAILED
        self.check("running")

    def _mapped(self, direction: int, nbytes: int) -> tuple[Resource, Array]:
        """A staging buffer of at least some size, in host memory, and its persistent mapping."""
        if direction not in self._staging or self._staging[direction][0].nbytes < nbytes:
            nbytes = max(nbytes + nbytes // 4, 1 << 16)
            flags = direction | api.MAP_PERSISTENT | api.MAP_COHERENT
            buffer = self.allocate(nbytes, flags | api.CLIENT_STORAGE)
            self._staging[direction] = buffer, self._map(api.COPY_WRITE_BUFFER, nbytes, flags)
        return self._staging[direction]

    def _map(self, target: int, nbytes: int, flags: int) -> Array:
        address = self.gl.MapBufferRange(target, 0, nbytes, flags)
        if not address:
            self.check(f"mapping {nbytes} bytes")
            raise BackendError(f"{self.info.name} could not map {nbytes} bytes")
        return np.asarray((ctypes.c_uint8 * nbytes).from_address(address))
