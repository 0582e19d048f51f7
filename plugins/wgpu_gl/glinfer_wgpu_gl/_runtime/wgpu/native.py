"""Calls into wgpu-native where wgpu-py's wrappers are too slow or lack an option. They need its exact minor version."""

import itertools
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import wgpu
from wgpu.backends.wgpu_native import _api

from glinfer.dtypes import Array
from glinfer_wgpu_gl._runtime.driver import Dispatch

_native: Any = _api
_lib, _checked, _ffi = _native.lib, _native.libf, _native.ffi
#: A thread that sleeps on a discrete GPU wakes up to 0.3 ms late, which shows only in a short run.
_SPIN_SECONDS = 0.005
#: After the spin, each sleep between two polls is this share of the wait so far, up to the longest sleep.
_SLEEP_SHARE, _LONGEST_SLEEP_SECONDS = 0.01, 0.001

#: For each wait in progress, by its token, whether each of the requests that have ended succeeded.
_outcomes: dict[int, list[bool]] = {}
_tokens = itertools.count(1)


def _callback(status_type: str, success: int) -> Any:
    def record(status: int, message: Any, token: Any, unused: Any) -> None:
        _outcomes.get(int(_ffi.cast("uintptr_t", token)), []).append(status == success)

    return _ffi.callback(f"void({status_type}, WGPUStringView, void *, void *)", record)


# These outlive any device, since a request that is left pending on a lost one may end much later.
_ON_MAPPED = _callback("WGPUMapAsyncStatus", _lib.WGPUMapAsyncStatus_Success)
_ON_DONE = _callback("WGPUQueueWorkDoneStatus", _lib.WGPUQueueWorkDoneStatus_Success)


def trusted_module(device: Any, source: str) -> Any:
    """A shader module without added loop counters and bounds checks: our loops end, and our loads are confined."""
    chain = _native.new_struct("WGPUChainedStruct", sType=_lib.WGPUSType_ShaderSourceWGSL)
    code = _native.new_struct_p("WGPUShaderSourceWGSL *", code=_native.to_c_string_view(source), chain=chain)
    descriptor = _native.new_struct_p(
        "WGPUShaderModuleDescriptor *",
        nextInChain=_ffi.cast("WGPUChainedStruct *", code),
        label=_native.to_c_string_view(""),
    )
    return _native.GPUShaderModule(
        "", _checked.wgpuDeviceCreateShaderModuleTrusted(device._internal, descriptor, 0), device
    )


def encode(compute_pass: Any, dispatches: Sequence[Dispatch]) -> None:
    """Record dispatches. wgpu validates them, and places their barriers, when the encoder is finished."""
    handle, nothing = compute_pass._internal, _ffi.NULL
    use, bind = _lib.wgpuComputePassEncoderSetPipeline, _lib.wgpuComputePassEncoderSetBindGroup
    launch = _lib.wgpuComputePassEncoderDispatchWorkgroups
    for program, group, x, y, _, _ in dispatches:
        use(handle, program.handle[0]._internal)
        bind(handle, 0, group._internal, 0, nothing)
        launch(handle, x, y, 1)
    compute_pass.end()


class Mapper:
    """Maps buffers and waits for the queue on the calling thread, where wgpu-py would hand the wait to another."""

    def __init__(self, device: Any, *, spins: bool) -> None:
        self._device, self._instance = device, _native.get_wgpu_instance()
        self._spin_seconds = _SPIN_SECONDS if spins else 0
        self._empty_layout = _ffi.new("WGPUBindGroupLayoutDescriptor *")
        mode = _lib.WGPUCallbackMode_AllowProcessEvents
        self._mapped = _ffi.new("WGPUBufferMapCallbackInfo *", {"mode": mode, "callback": _ON_MAPPED})
        self._done = _ffi.new("WGPUQueueWorkDoneCallbackInfo *", {"mode": mode, "callback": _ON_DONE})

    def poll(self) -> None:
        """Have wgpu ask the driver what has finished, which is also how it learns of a loss.

        wgpuDevicePoll could block until then, but it aborts the process if the driver reports a loss. This does not.
        """
        _lib.wgpuInstanceProcessEvents(self._instance)

    def device_works(self) -> bool:
        """False if wgpu knows the device to be lost. It has no query for that, so this makes its cheapest object."""
        try:
            layout = _checked.wgpuDeviceCreateBindGroupLayout(self._device._internal, self._empty_layout)
        except wgpu.GPUError:
            return False
        _lib.wgpuBindGroupLayoutRelease(layout)
        return True

    def wait(self, readable: Any, read_bytes: int, writable: Any) -> bool:
        """Wait for all that was submitted, and map the staging buffers that are given. False if the device is gone."""
        requests = [(readable, _lib.WGPUMapMode_Read, read_bytes)] if readable else []
        requests += [(writable, _lib.WGPUMapMode_Write, writable.size)] if writable else []
        token, start = next(_tokens), time.perf_counter()
        self._mapped.userdata1 = self._done.userdata1 = _ffi.cast("void *", token)
        outcomes = _outcomes[token] = []
        try:
            for buffer, mode, nbytes in requests:
                _checked.wgpuBufferMapAsync(buffer._internal, mode, 0, nbytes, self._mapped[0])
            _checked.wgpuQueueOnSubmittedWorkDone(self._device.queue._internal, self._done[0])
            self.poll()
            while len(outcomes) <= len(requests):
                if (waited := time.perf_counter() - start) > self._spin_seconds:
                    if not self.device_works():
                        return False
                    time.sleep(min(waited * _SLEEP_SHARE, _LONGEST_SLEEP_SECONDS))
                self.poll()
        finally:
            del _outcomes[token]
        return all(outcomes) and self.device_works()

    @staticmethod
    def view(buffer: Any, nbytes: int) -> Array:
        return np.frombuffer(
            _ffi.buffer(_checked.wgpuBufferGetMappedRange(buffer._internal, 0, nbytes), nbytes), np.uint8
        )

    @staticmethod
    def unmap(buffer: Any) -> None:
        _checked.wgpuBufferUnmap(buffer._internal)


def tick_seconds(device: Any) -> float:
    """The length of one tick of a timestamp."""
    return float(_lib.wgpuQueueGetTimestampPeriod(device.queue._internal)) / 1e9
