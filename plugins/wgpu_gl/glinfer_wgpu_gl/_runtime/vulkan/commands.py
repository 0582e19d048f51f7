"""Command buffers, barriers, and the queue that they are submitted to."""

import ctypes
import struct
import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from glinfer_wgpu_gl._runtime.vulkan import structures as vk
from glinfer_wgpu_gl._runtime.vulkan.api import Device

_DOING = "running"
_WAIT_NANOSECONDS = 10**9
_REGION = struct.Struct("3Q")
_WORK, _WRITES = vk.STAGE_COMPUTE | vk.STAGE_TRANSFER, vk.SHADER_WRITE | vk.TRANSFER_WRITE
_IN_SHADERS = vk.SHADER_READ | vk.SHADER_WRITE


class Barrier(NamedTuple):
    before: int
    after: int
    memory: vk.Structure

    def record(self, device: Device, commands: int) -> None:
        device.CmdPipelineBarrier(commands, self.before, self.after, 0, 1, self.memory, 0, None, 0, None)


def _barrier(before: int, writes: int, after: int, accesses: int) -> Barrier:
    return Barrier(before, after, vk.MemoryBarrier(srcAccessMask=writes, dstAccessMask=accesses))


BETWEEN_DISPATCHES = _barrier(vk.STAGE_COMPUTE, vk.SHADER_WRITE, vk.STAGE_COMPUTE, _IN_SHADERS)
BEFORE_DISPATCHES = _barrier(
    _WORK, _WRITES, vk.STAGE_COMPUTE | vk.STAGE_INDIRECT, _IN_SHADERS | vk.UNIFORM_READ | vk.INDIRECT_READ
)
BEFORE_COPIES = _barrier(_WORK | vk.STAGE_INDIRECT, _WRITES, vk.STAGE_TRANSFER, vk.TRANSFER_READ | vk.TRANSFER_WRITE)
BEFORE_THE_HOST = _barrier(_WORK, _WRITES, vk.STAGE_HOST, vk.HOST_READ | vk.HOST_WRITE)


class Region(NamedTuple):
    """A copy between two VkBuffers."""

    source: int
    target: int
    source_offset: int
    target_offset: int
    nbytes: int


def new_command_buffer(device: Device, pool: int) -> int:
    handle, settings = ctypes.c_void_p(), vk.CommandBufferAllocateInfo(commandPool=pool, commandBufferCount=1)
    device.check(device.AllocateCommandBuffers(device.handle, settings, ctypes.byref(handle)), _DOING)
    return handle.value or 0


class Queue:
    """The device's one queue. Submissions are numbered from 1, and are waited for in order.

    A wait polls for `polling_seconds` before it sleeps, since a thread takes a tenth of a millisecond or more to wake.
    """

    def __init__(self, device: Device, family: int, polling_seconds: float) -> None:
        self._polling_seconds = polling_seconds
        self._device, self._handle, self.family = device, ctypes.c_void_p(), family
        device.GetDeviceQueue(device.handle, family, 0, ctypes.byref(self._handle))
        settings = vk.CommandPoolCreateInfo(flags=vk.POOL_RESET_COMMAND_BUFFER, queueFamilyIndex=family)
        self._pool = device.create("CommandPool", "opening", settings)
        self._once, self._submission = vk.CommandBufferBeginInfo(flags=vk.ONE_TIME_SUBMIT), vk.SubmitInfo()
        self._spare_commands: list[int] = []
        self._spare_fences: list[ctypes.c_void_p] = []
        #: For each unfinished submission, its fence and its command buffers of copies.
        self._running: deque[tuple[ctypes.c_void_p, list[int]]] = deque()
        self._count = 0

    def submit(
        self, before: Sequence[Region], recorded: int | None = None, after: Sequence[Region] | None = None
    ) -> int:
        """Submit copies, a recorded command buffer, and more copies. If `after` is given, the host may then read."""
        device, own = self._device, list[int]()
        if not self._spare_fences:
            self._spare_fences.append(ctypes.c_void_p(device.create("Fence", _DOING, vk.FenceCreateInfo())))
        try:
            commands = [self._copies(before, own, False)] if before else []
            commands += [] if recorded is None else [recorded]
            commands += [] if after is None else [self._copies(after, own, True)]
            listed = vk.array(ctypes.c_void_p, commands)
            self._submission.commandBufferCount, self._submission.pCommandBuffers = len(listed), vk.address_of(listed)
            device.check(device.QueueSubmit(self._handle, 1, self._submission, self._spare_fences[-1]), _DOING)
        except BaseException:
            self._spare_commands += own
            raise
        self._running.append((self._spare_fences.pop(), own))
        self._count += 1
        return self._count

    def wait(self, submission: int | None = None) -> None:
        """Wait for the submissions up to one, or for all."""
        device, polls_until = self._device, time.perf_counter() + self._polling_seconds
        while len(self._running) > (0 if submission is None else self._count - submission):
            fence = ctypes.byref(self._running[0][0])
            timeout = 0
            while (result := device.WaitForFences(device.handle, 1, fence, 1, timeout)) == vk.TIMEOUT:
                timeout = _WAIT_NANOSECONDS * (time.perf_counter() >= polls_until)
            device.check(result, _DOING)
            device.check(device.ResetFences(device.handle, 1, fence), _DOING)
            finished, own = self._running.popleft()
            self._spare_fences.append(finished)
            self._spare_commands += own

    def _copies(self, regions: Sequence[Region], own: list[int], for_the_host: bool) -> int:
        device = self._device
        own.append(
            commands := self._spare_commands.pop() if self._spare_commands else new_command_buffer(device, self._pool)
        )
        device.check(device.BeginCommandBuffer(commands, self._once), _DOING)
        written: dict[int, int] = {}  # how far into each buffer, since the last barrier
        for source, target, source_offset, target_offset, nbytes in regions:
            if not written or source in written or written.get(target, 0) > target_offset:
                BEFORE_COPIES.record(device, commands)
                written.clear()
            written[target] = target_offset + nbytes
            device.CmdCopyBuffer(commands, source, target, 1, _REGION.pack(source_offset, target_offset, nbytes))
        if for_the_host:
            BEFORE_THE_HOST.record(device, commands)
        device.check(device.EndCommandBuffer(commands), _DOING)
        return commands
