"""Buffers, dispatches and transfers in OpenGL 4.3, with the faster calls of 4.4 where the driver has them."""

import ctypes
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from glinfer.backend import DeviceInfo, DiskCache, Worker
from glinfer.dtypes import Array
from glinfer.errors import BackendError
from glinfer_wgpu_gl._program import ShaderCode
from glinfer_wgpu_gl._runtime.driver import Copy, Dispatch, Driver, Job, Range, Resource, Transfer
from glinfer_wgpu_gl._runtime.gl import api
from glinfer_wgpu_gl._runtime.gl.programs import build_programs
from glinfer_wgpu_gl._runtime.gpus import typical_limits
from glinfer_wgpu_gl._runtime.staging import fault_in, offsets_of, stage, transfer_bytes, unstage
from glinfer_wgpu_gl._target import Limits

_SOFTWARE = ("llvmpipe", "softpipe", "swiftshader", "software", "basic render")
_DISCRETE = ("nvidia", "geforce", "radeon rx", "radeon pro", "instinct", "arc(tm) a", "arc(tm) b")
#: The device starts on the first dispatches while the rest are still being issued.
_DISPATCHES_PER_FLUSH = 24
_WAIT_NANOSECONDS = 10**9


def describe(context: Any, index: int) -> DeviceInfo:
    name = context.info["GL_RENDERER"]
    words = f"{context.info['GL_VENDOR']} {name}".lower()
    kind: Literal["discrete", "integrated", "software"] = "integrated"
    if any(word in words for word in _SOFTWARE):
        kind = "software"
    elif any(word in words for word in _DISCRETE):
        kind = "discrete"
    return DeviceInfo("gl", index, name, kind, f"OpenGL {context.info['GL_VERSION']}")


class GlDriver(Driver):
    dialect = "glsl"

    def __init__(self, context: Any, index: int, worker: Worker | None) -> None:
        super().__init__(worker)
        self.context, self.gl, self.info = context, api.Api(context), describe(context, index)
        gl, extensions = self.gl, context.extensions
        self._is_modern = {"GL_ARB_buffer_storage", "GL_ARB_multi_bind"} <= extensions
        self._reports_resets = "GL_KHR_robustness" in extensions
        self._staging: dict[int, tuple[Resource, Array]] = {}
        # A software renderer compiles at the first dispatch, and keeps that on disk itself.
        self._cache = None if self.info.kind == "software" else DiskCache(self.info, "programs")
        if "GL_ARB_parallel_shader_compile" in extensions and worker is not None:
            gl.MaxShaderCompilerThreadsARB(16)
        typical = typical_limits(context.info["GL_VENDOR"], self.info)
        if "GL_NV_shader_thread_group" in extensions:
            typical["cores"] = gl.integer(api.SM_COUNT_NV)
        self.limits = Limits(
            invocations=gl.integer(api.MAX_INVOCATIONS),
            shared_bytes=gl.integer(api.MAX_SHARED_BYTES),
            bindings=min(gl.integer(api.MAX_STORAGE_BLOCKS), 16),
            binding_bytes=min(gl.integer(api.MAX_BLOCK_BYTES), 2**31 - 1),
            buffer_bytes=2**31 - 1 if self.info.kind == "software" else 2**34,
            memory_bytes=("GL_NVX_gpu_memory_info" in extensions and gl.integer(api.TOTAL_MEMORY_KB_NVX) << 10)
            or 2**60,
            **typical,
        )

    def check(self, doing: str) -> None:
        error = self.gl.GetError()
        if error == api.CONTEXT_LOST or (self._reports_resets and self.gl.GetGraphicsResetStatus()):
            self.lost = True
        self.check_alive()
        if error:
            cause = "ran out of memory" if error == api.OUT_OF_MEMORY else f"gave the OpenGL error {error:#x}"
            raise BackendError(f"{self.info.name} {cause} while {doing}")

    def trim(self) -> None:
        super().trim()
        self._staging.clear()

    def compile(self, shaders: Sequence[ShaderCode], meanwhile: Callable[[], None]) -> list[Resource]:
        programs = [Resource(self, "program", self.gl.CreateProgram(), self.gl.DeleteProgram) for _ in shaders]
        try:
            build_programs(
                self.gl,
                [program.handle for program in programs],
                [shader.source for shader in shaders],
                self._cache,
                meanwhile,
            )
        finally:
            self.check("compiling")
        return programs

    def allocate(self, nbytes: int, flags: int = api.DYNAMIC_STORAGE, address: int | None = None) -> Resource:
        gl, name = self.gl, ctypes.c_uint()
        gl.GenBuffers(1, ctypes.byref(name))
        buffer = Resource(self, "buffer", name.value, lambda _: gl.DeleteBuffers(1, ctypes.byref(name)), nbytes)
        gl.BindBuffer(api.COPY_WRITE_BUFFER, name.value)
        if self._is_modern:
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
        if self._is_modern and all(r.nbytes == r.buffer.nbytes for r in storage):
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

    def copy(self, copy: Copy, source_offset: int = 0, target_offset: int = 0) -> None:
        gl = self.gl
        gl.BindBuffer(api.COPY_READ_BUFFER, copy.source)
        gl.BindBuffer(api.COPY_WRITE_BUFFER, copy.target)
        gl.CopyBufferSubData(api.COPY_READ_BUFFER, api.COPY_WRITE_BUFFER, source_offset, target_offset, copy.nbytes)

    def _upload(self, uploads: Sequence[Transfer]) -> None:
        if not self._is_modern:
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
        gl, offsets = self.gl, offsets_of(downloads)
        if downloads and self._is_modern:
            staging, mapped = self._mapped(api.MAP_READ, offsets[-1])
            for download, offset in zip(downloads, offsets, strict=False):
                self.copy(Copy(download.buffer.handle, staging.handle, transfer_bytes(download)), 0, offset)
        else:
            mapped = np.empty(offsets[-1], np.uint8)
            for download, offset in zip(downloads, offsets, strict=False):
                gl.BindBuffer(api.COPY_READ_BUFFER, download.buffer.handle)
                gl.GetBufferSubData(api.COPY_READ_BUFFER, 0, transfer_bytes(download), mapped.ctypes.data + offset)
        self._wait(downloads)
        for download, offset in zip(downloads, offsets, strict=False):
            unstage(download, mapped[offset:])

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
        """A buffer in host memory that stays mapped."""
        if direction not in self._staging or self._staging[direction][0].nbytes < nbytes:
            nbytes = max(nbytes + nbytes // 4, 1 << 16)
            flags = direction | api.MAP_PERSISTENT | api.MAP_COHERENT
            buffer = self.allocate(nbytes, flags | api.CLIENT_STORAGE)
            address = self.gl.MapBufferRange(api.COPY_WRITE_BUFFER, 0, nbytes, flags)
            self.check(f"mapping {nbytes} bytes")
            self._staging[direction] = buffer, np.asarray((ctypes.c_uint8 * nbytes).from_address(address))
        return self._staging[direction]
