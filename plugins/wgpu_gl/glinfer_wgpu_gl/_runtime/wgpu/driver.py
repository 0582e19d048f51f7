"""Buffers, dispatches and transfers in wgpu: one submission and one wait for a run that repeats, unless it is long."""

import contextlib
import itertools
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeVar

import numpy as np
import wgpu

from glinfer.backend import DeviceInfo, Worker
from glinfer.dtypes import Array, DType
from glinfer.errors import BackendError, InputError
from glinfer_opengl import gpu_kind
from glinfer_wgpu_gl._format import Format
from glinfer_wgpu_gl._program import ShaderCode
from glinfer_wgpu_gl._runtime.driver import (
    CompileError,
    Copy,
    Dispatch,
    Driver,
    Job,
    Range,
    Resource,
    Transfer,
    check_limits,
    check_shareable,
    shape_of_buffer,
)  # fmt: skip
from glinfer_wgpu_gl._runtime.gpus import typical_limits
from glinfer_wgpu_gl._runtime.staging import fault_in, offsets_of, stage, threads, transfer_bytes, unstage
from glinfer_wgpu_gl._runtime.wgpu import native
from glinfer_wgpu_gl._target import Limits, aligned

_Result = TypeVar("_Result")
_KINDS: dict[str, Literal["discrete", "integrated", "software"]] = {
    "DiscreteGPU": "discrete",
    "IntegratedGPU": "integrated",
    "CPU": "software",
}
_USAGE = wgpu.BufferUsage
_UPLOAD, _DOWNLOAD = _USAGE.MAP_WRITE | _USAGE.COPY_SRC, _USAGE.MAP_READ | _USAGE.COPY_DST
_TIMED_AT_ONCE = 1024
#: Where nothing was recorded ahead, the device starts on this many dispatches while the next are recorded.
_EAGER_DISPATCHES = 48
#: How many jobs may have commands recorded ahead. Some APIs limit the command buffers that are outstanding.
_SERIES_KEPT = 16


def describe(adapter: Any, index: int) -> DeviceInfo:
    info = adapter.info
    # wgpu knows no type for a discrete GPU that it reaches through OpenGL.
    kind = _KINDS.get(info["adapter_type"]) or gpu_kind(info["vendor"], info["device"])
    return DeviceInfo("wgpu", index, info["device"], kind, f"{info['backend_type']} {info['description']}")


def limits_of(adapter: Any, stated: Mapping[str, int]) -> Limits:
    """The `Limits` of an adapter, or of a device on it, from wgpu's. Raises a BackendError if they are too low."""
    info = describe(adapter, 0)
    limits = Limits(
        invocations=min(stated["max-compute-invocations-per-workgroup"], stated["max-compute-workgroup-size-x"]),
        shared_bytes=stated["max-compute-workgroup-storage-size"],
        bindings=min(stated["max-storage-buffers-per-shader-stage"], 16),
        binding_bytes=min(stated["max-storage-buffer-binding-size"], 2**31 - 1),
        buffer_bytes=stated["max-buffer-size"],
        groups=min(stated["max-compute-workgroups-per-dimension"], Limits.groups),
        **typical_limits(adapter.info["vendor"], info),
    )
    return check_limits(f"{info.name} on {adapter.info['backend_type']}", limits)


def request_device(adapter: Any) -> Any:
    try:
        return adapter.request_device_sync(required_features=sorted(adapter.features & {"timestamp-query"}))
    except (RuntimeError, wgpu.GPUError) as error:
        raise BackendError(f"{adapter.summary} will not open: {error}") from error


class WgpuDriver(Driver):
    dialect = "wgsl"

    def __init__(self, device: Any, index: int, worker: Worker | None) -> None:
        if not isinstance(device, wgpu.GPUDevice):
            raise InputError(f"wgpu_device must be a wgpu.GPUDevice, not a {type(device).__name__}")
        super().__init__(worker)
        self.device: Any = device
        self.info, self.limits = describe(device.adapter, index), limits_of(device.adapter, device.limits)
        self._mapper = native.Mapper(device, spins=self.info.kind == "discrete")
        self._staging: dict[int, Resource] = {}  # between runs the upload buffer is mapped, and the download one is not
        #: For each series of jobs, the transfers of its last job, and the commands recorded ahead for its next.
        self._series: dict[object, tuple[object, list[Any]]] = {}
        self._shares_device = worker is None
        self._lock = threading.RLock()

    def call(self, function: Callable[[], _Result]) -> _Result:
        if not self._shares_device:
            return super().call(function)
        with self._lock:
            return super().call(function)

    @contextlib.contextmanager
    def _reporting(self, doing: str) -> Iterator[None]:
        self.check_alive()
        try:
            yield
        except (wgpu.GPUError, RuntimeError) as error:
            message = " ".join(str(error).split())
            self.lost |= "device is lost" in message.lower() or "devicelost" in message.lower()
            self._probe()
            cause = "ran out of memory" if isinstance(error, wgpu.GPUOutOfMemoryError) else "failed"
            raise BackendError(f"{self.info.name} {cause} while {doing}: {message}") from error

    def trim(self) -> None:
        super().trim()
        self._series.clear()
        self._staging.clear()

    def compile(self, shaders: Sequence[ShaderCode], meanwhile: Callable[[], None]) -> list[Resource]:
        compiling = [threads("compile").submit(self._pipeline, shader) for shader in shaders]
        meanwhile()
        return [Resource(self, "program", job.result(), lambda _: None) for job in compiling]

    def _pipeline(self, shader: ShaderCode) -> tuple[Any, Any]:
        kinds = ["uniform", *("storage" if writable else "read-only-storage" for writable in shader.writable)]
        entries = [
            {"binding": n, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": k}} for n, k in enumerate(kinds)
        ]
        try:
            layout = self.device.create_bind_group_layout(entries=entries)
            stage = {"module": native.trusted_module(self.device, shader.source), "entry_point": "main"}
            pipeline_layout = self.device.create_pipeline_layout(bind_group_layouts=[layout])
            return self.device.create_compute_pipeline(layout=pipeline_layout, compute=stage), layout
        except wgpu.GPUError as error:
            self._probe()
            raise CompileError(shader.source, str(error)) from error

    def _probe(self) -> None:
        """Raise if the device is lost. It precedes each call that would then abort the process."""
        self.lost |= not self._mapper.device_works()
        self.check_alive()

    def allocate(
        self, nbytes: int, usage: int = _USAGE.STORAGE | _USAGE.UNIFORM | _USAGE.COPY_SRC | _USAGE.COPY_DST
    ) -> Resource:
        with self._reporting(f"allocating {nbytes} bytes"):
            buffer = self.device.create_buffer(size=nbytes, usage=usage)
        return Resource(self, "buffer", buffer, lambda handle: handle.destroy(), nbytes)

    def write(self, buffer: Resource, data: Array) -> None:
        with self._reporting("uploading"):
            if data.size:
                self.device.queue.write_buffer(buffer.handle, 0, data)

    def bind(self, program: Resource, uniforms: Range, storage: Sequence[Range]) -> Any:
        entries = [
            {"binding": slot, "resource": {"buffer": buffer.handle, "offset": offset, "size": nbytes}}
            for slot, (buffer, offset, nbytes) in enumerate([uniforms, *storage])
        ]
        with self._reporting("binding"):
            return self.device.create_bind_group(layout=program.handle[1], entries=entries)

    def submit(self, job: Job) -> None:
        try:
            with self._reporting("running"):
                self._submit(job)
        except BaseException:
            self._staging.clear()  # whether they are mapped is no longer known
            raise

    def _submit(self, job: Job) -> None:
        self._mapper.poll()
        self._probe()
        upload = self._stage_uploads(job.uploads) if job.uploads else None
        offsets = offsets_of(job.downloads)
        download = self._staging_buffer(_DOWNLOAD, offsets[-1]) if job.downloads else None
        staging = [buffer and buffer.serial for buffer in (upload, download)]
        moved = staging, [[(t.buffer.serial, _padded(t)) for t in way] for way in (job.uploads, job.downloads)]
        before, ahead = self._series.pop(job.series, (None, []))
        for commands in ahead if ahead and moved == before else self._record(job, upload, download, _EAGER_DISPATCHES):
            self._send(commands)
        fault_in(job.downloads)
        if job.series is not None:
            # Commands can be submitted only once, so those of a job that repeats are recorded while the device is busy.
            self._series[job.series] = moved, list(self._record(job, upload, download)) if moved == before else []
            if len(self._series) > _SERIES_KEPT:
                del self._series[next(iter(self._series))]
        self._wait(download and download.handle, offsets[-1], upload and upload.handle)
        if download is not None:
            mapped = self._mapper.view(download.handle, offsets[-1])
            for transfer, offset in zip(job.downloads, offsets, strict=False):
                unstage(transfer, mapped[offset:])
            self._mapper.unmap(download.handle)

    def _send(self, commands: Any) -> None:
        self._probe()
        self.device.queue.submit([commands])

    def _record(
        self, job: Job, upload: Resource | None, download: Resource | None, most: int | None = None
    ) -> Iterator[Any]:
        """Record a job as a command buffer for each submission, with at most `most` dispatches in each."""
        encoder = self.device.create_command_encoder()
        if upload is not None:
            for transfer, offset in zip(job.uploads, offsets_of(job.uploads), strict=False):
                encoder.copy_buffer_to_buffer(upload.handle, offset, transfer.buffer.handle, 0, _padded(transfer))
        starts = {n for n, dispatch in enumerate(job.dispatches) if dispatch.starts_submission}
        if most is not None:
            starts.update(range(most, len(job.dispatches), most))
        for start, end in itertools.pairwise([0, *sorted(starts), len(job.dispatches)]):
            if start:
                yield encoder.finish()
                encoder = self.device.create_command_encoder()
            if end > start:
                native.encode(encoder.begin_compute_pass(), job.dispatches[start:end])
        for copy in job.copies:
            encoder.copy_buffer_to_buffer(copy.source, 0, copy.target, 0, copy.nbytes)
        if download is not None:
            for transfer, offset in zip(job.downloads, offsets_of(job.downloads), strict=False):
                encoder.copy_buffer_to_buffer(transfer.buffer.handle, 0, download.handle, offset, _padded(transfer))
        yield encoder.finish()

    def _stage_uploads(self, uploads: Sequence[Transfer]) -> Resource:
        offsets = offsets_of(uploads)
        staging = self._staging_buffer(_UPLOAD, offsets[-1])
        mapped = self._mapper.view(staging.handle, offsets[-1])
        for transfer, offset in zip(uploads, offsets, strict=False):
            for _ in stage(transfer, mapped[offset:]):
                pass
        self._mapper.unmap(staging.handle)
        return staging

    def _staging_buffer(self, usage: int, nbytes: int) -> Resource:
        if usage not in self._staging or self._staging[usage].nbytes < nbytes:
            self._staging[usage] = self.allocate(
                min(max(nbytes // 64 * 80, 1 << 16), self.limits.buffer_bytes // 16 * 16), usage
            )
            if usage == _UPLOAD:
                self._wait(None, 0, self._staging[usage].handle)
        return self._staging[usage]

    def _wait(self, readable: Any, read_bytes: int, writable: Any) -> None:
        self.lost |= not self._mapper.wait(readable, read_bytes, writable)
        self.check_alive()

    def time(self, dispatches: Sequence[Dispatch]) -> list[float]:
        if "timestamp-query" not in self.device.features:
            raise BackendError(f"{self.info.name} has no timestamp-query feature, so it cannot be profiled")
        starts = range(0, len(dispatches), _TIMED_AT_ONCE)
        return [seconds for start in starts for seconds in self._time(dispatches[start : start + _TIMED_AT_ONCE])]

    def _time(self, dispatches: Sequence[Dispatch]) -> list[float]:
        stamps = np.empty((len(dispatches), 2), np.int64)
        resolved = self.allocate(stamps.nbytes, _USAGE.QUERY_RESOLVE | _USAGE.COPY_SRC)
        with self._reporting("profiling"):
            queries = self.device.create_query_set(type="timestamp", count=stamps.size)
            encoder = self.device.create_command_encoder()
            for n, dispatch in enumerate(dispatches):
                writes = {
                    "query_set": queries,
                    "beginning_of_pass_write_index": 2 * n,
                    "end_of_pass_write_index": 2 * n + 1,
                }
                native.encode(encoder.begin_compute_pass(timestamp_writes=writes), [dispatch])
            encoder.resolve_query_set(queries, 0, stamps.size, resolved.handle, 0)
            self._send(encoder.finish())
        self.submit(Job(downloads=[Transfer(resolved, stamps, stamps.dtype)]))
        return [float(end - start) * native.tick_seconds(self.device) for start, end in stamps]

    def import_from(
        self, foreign: Any, dtype: DType, shape: Sequence[int | None]
    ) -> tuple[Resource, tuple[int, ...]] | None:
        if not isinstance(foreign, wgpu.GPUBuffer):
            return None
        self._check_foreign(foreign, "COPY_SRC")
        actual = shape_of_buffer(foreign.size, dtype, shape)
        buffer = self.allocate(Format.wide(dtype).nbytes(math.prod(actual)))
        self.submit(Job(copies=[Copy(foreign, buffer.handle, foreign.size)]))
        return buffer, actual

    def export_to(self, foreign: Any, buffer: Resource, dtype: DType, shape: tuple[int, ...]) -> None:
        self._check_foreign(foreign, "COPY_DST")
        check_shareable(dtype)
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes > foreign.size:
            raise InputError(f"the output has {nbytes} bytes, and the buffer only {foreign.size}")
        self.submit(Job(copies=[Copy(buffer.handle, foreign, nbytes)]))

    def _check_foreign(self, foreign: Any, usage: str) -> None:
        if not isinstance(foreign, wgpu.GPUBuffer) or foreign._device is not self.device:  # noqa: SLF001
            raise InputError("expected a buffer of the device that the session was given as wgpu_device")
        if not foreign.usage & getattr(_USAGE, usage):
            raise InputError(f"the buffer must have the usage {usage}")


def _padded(transfer: Transfer) -> int:
    """The bytes to copy: whole words, as WebGPU needs, and so many that the commands also serve a mask that grows."""
    return min(aligned(transfer_bytes(transfer)), transfer.buffer.nbytes // 4 * 4)
