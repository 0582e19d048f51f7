"""The few calls for which wgpu-py's own wrappers are too slow, or have no option. They tie us to its version."""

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
    """Maps buffers and waits on the calling thread, where wgpu-py would hand the wait to another."""

    def __init__(self, device: Any, *, spins: bool) -> None:
        self._device = device
        self._spin_seconds = _SPIN_SECONDS if spins else 0
        outcomes: list[int] = []  # wgpu keeps the callback alive, so that must not refer to the device
        self._outcomes = outcomes
        self._empty_layout = _ffi.new("WGPUBindGroupLayoutDescriptor *")
        self._callback = _ffi.callback(
            "void(WGPUMapAsyncStatus, WGPUStringView, void *, void *)", lambda status, *_: outcomes.append(status)
        )
        self._info = _native.new_struct(
            "WGPUBufferMapCallbackInfo", mode=_lib.WGPUCallbackMode_AllowProcessEvents, callback=self._callback
        )

    def device_works(self) -> bool:
        """Make the cheapest object that a lost device refuses."""
        try:
            layout = _checked.wgpuDeviceCreateBindGroupLayout(self._device._internal, self._empty_layout)
        except wgpu.GPUError:
            return False
        _lib.wgpuBindGroupLayoutRelease(layout)
        return True

    def wait(self, readable: Any, read_bytes: int, writable: Any) -> bool:
        """Wait for all that was submitted, and map the staging buffers that are given. False if the device is gone."""
        self._outcomes.clear()
        requests = [(readable, _lib.WGPUMapMode_Read, read_bytes)] if readable else []
        requests += [(writable, _lib.WGPUMapMode_Write, writable.size)] if writable else []
        for buffer, mode, nbytes in requests:
            _checked.wgpuBufferMapAsync(buffer._internal, mode, 0, nbytes, self._info)
        deadline = time.perf_counter() + self._spin_seconds
        while time.perf_counter() < deadline and not _checked.wgpuDevicePoll(self._device._internal, False, _ffi.NULL):
            pass
        _checked.wgpuDevicePoll(self._device._internal, True, _ffi.NULL)
        while len(self._outcomes) < len(requests):
            _checked.wgpuDevicePoll(self._device._internal, True, _ffi.NULL)
        return all(status == _lib.WGPUMapAsyncStatus_Success for status in self._outcomes)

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
