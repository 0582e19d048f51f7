"""Records a list of dispatches once, and replays it as its sizes and its buffers change.

Sizes reach the shaders through a buffer of uniforms. A dispatch whose workgroups have been seen to change reads them
from a buffer too; the others stay direct, which is faster. Other buffers, such as a decoder's new cache, only update
descriptor sets, on a device that allows that after recording.
"""

import ctypes
import itertools
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from glinfer_wgpu_gl._runtime.driver import Dispatch, Driver, Range, Resource
from glinfer_wgpu_gl._runtime.vulkan import structures as vk
from glinfer_wgpu_gl._runtime.vulkan.api import Device
from glinfer_wgpu_gl._runtime.vulkan.commands import BEFORE_DISPATCHES, BETWEEN_DISPATCHES, new_command_buffer

_DOING = "recording commands"
_BUFFER_INFO = struct.Struct("3Q")


class Bound:
    """A dispatch's buffers, as arrays of VkDescriptorBufferInfo."""

    __slots__ = ("count", "identity", "owner", "storage", "uniforms")

    def __init__(self, program: Resource, uniforms: Range, storage: Sequence[Range]) -> None:
        #: What a recording cannot change, and the buffer whose life its own depends on.
        self.identity, self.owner = (program.serial, uniforms.offset), uniforms.buffer.serial
        self.uniforms, self.storage, self.count = _described([uniforms]), _described(storage), len(storage)


def _described(ranges: Sequence[Range]) -> Any:
    data = b"".join(
        _BUFFER_INFO.pack(buffer.handle.handle, offset, max(nbytes, 16)) for buffer, offset, nbytes in ranges
    )
    return ctypes.create_string_buffer(data, len(data))


def identity_of(dispatches: Sequence[Dispatch]) -> tuple[Any, ...]:
    """A key that is equal for the lists that one Recording can replay."""
    return tuple([(d.bound.identity, d.after_barrier, d.starts_submission) for d in dispatches])


class Recording:
    """`commands` has a command buffer for each submission. With `queries`, each dispatch ends with a timestamp."""

    def __init__(
        self,
        driver: Driver,
        device: Device,
        family: int,
        dispatches: Sequence[Dispatch],
        rebinds: bool,
        queries: int = 0,
    ) -> None:
        self._driver, self._device, self._rebinds, self._queries = driver, device, rebinds, queries
        self._pool = self._own(
            "CommandPool", vk.CommandPoolCreateInfo(flags=vk.POOL_RESET_COMMAND_BUFFER, queueFamilyIndex=family)
        )
        self._write = vk.WriteDescriptorSet()
        self._sets = self._allocate_sets(dispatches)
        for descriptors, dispatch in zip(self._sets, dispatches, strict=True):
            self._update(descriptors, 0, vk.UNIFORM_BUFFER, 1, dispatch.bound.uniforms)
            self._update(descriptors, 1, vk.STORAGE_BUFFER, dispatch.bound.count, dispatch.bound.storage)
        starts = [n for n, dispatch in enumerate(dispatches) if dispatch.starts_submission or not n]
        self._spans = list(itertools.pairwise([*starts, len(dispatches)]))
        self.commands = [new_command_buffer(device, self._pool.handle) for _ in starts]
        #: For each indirect dispatch, its row in the buffer of workgroups.
        self._rows: dict[int, int] = {}
        self._grids: Resource | None = None
        self.dispatches = list(dispatches)
        self._record()

    def adapt(self, dispatches: list[Dispatch]) -> None:
        """Make the commands run another list of the same identity. If this fails, the recording is of no more use."""
        is_stale = moved = False
        for n, (old, new) in enumerate(zip(self.dispatches, dispatches, strict=True)):
            if old is new:
                continue
            if old.bound is not new.bound:
                self._update(self._sets[n], 1, vk.STORAGE_BUFFER, new.bound.count, new.bound.storage)
                is_stale |= not self._rebinds
            if old.x != new.x or old.y != new.y:
                moved, is_stale = True, is_stale or n not in self._rows
                self._rows.setdefault(n, len(self._rows))
        self.dispatches = dispatches
        if moved:
            self._grids = self._grids or self._driver.allocate(16 * len(dispatches))
            grids = [count for n in self._rows for count in (dispatches[n].x, dispatches[n].y, 1, 0)]
            self._driver.write(self._grids, np.array(grids, np.uint32))
        if is_stale:
            self._record()

    def _own(self, kind: str, settings: Any) -> Resource:
        device = self._device
        return Resource(self._driver, "pool", device.create(kind, _DOING, settings), lambda x: device.destroy(kind, x))

    def _allocate_sets(self, dispatches: Sequence[Dispatch]) -> list[int]:
        device, count = self._device, len(dispatches)
        sizes = [
            vk.DescriptorPoolSize(type=vk.UNIFORM_BUFFER, descriptorCount=count),
            vk.DescriptorPoolSize(type=vk.STORAGE_BUFFER, descriptorCount=sum(d.bound.count for d in dispatches)),
        ]
        settings = vk.DescriptorPoolCreateInfo(
            flags=vk.POOL_UPDATE_AFTER_BIND * self._rebinds,
            maxSets=count,
            poolSizeCount=len(sizes),
            pPoolSizes=vk.array(vk.DescriptorPoolSize, sizes),
        )
        self._descriptors, sets = self._own("DescriptorPool", settings), (ctypes.c_void_p * count)()
        layouts = vk.array(ctypes.c_void_p, [dispatch.program.handle.set_layout for dispatch in dispatches])
        settings = vk.DescriptorSetAllocateInfo(
            descriptorPool=self._descriptors.handle, descriptorSetCount=count, pSetLayouts=layouts
        )
        device.check(device.AllocateDescriptorSets(device.handle, settings, sets), _DOING)
        return list(sets)

    def _update(self, descriptors: int, first: int, kind: int, count: int, buffers: Any) -> None:
        write = self._write  # one write runs on over consecutive bindings of the same type
        write.dstSet, write.dstBinding, write.descriptorType, write.descriptorCount = descriptors, first, kind, count
        write.pBufferInfo = ctypes.addressof(buffers)
        self._device.UpdateDescriptorSets(self._device.handle, 1, write, 0, None)

    def _record(self) -> None:
        device, queries, descriptors = self._device, self._queries, ctypes.c_void_p()
        for commands, (start, end) in zip(self.commands, self._spans, strict=True):
            device.check(device.BeginCommandBuffer(commands, vk.CommandBufferBeginInfo()), _DOING)
            BEFORE_DISPATCHES.record(device, commands)
            if queries:
                device.CmdResetQueryPool(commands, queries, 2 * start, 2 * (end - start))
            for n in range(start, end):
                program, _, x, y, after_barrier, _ = self.dispatches[n]
                if (after_barrier or queries) and n > start:
                    BETWEEN_DISPATCHES.record(device, commands)
                descriptors.value = self._sets[n]
                device.CmdBindPipeline(commands, vk.BIND_POINT_COMPUTE, program.handle.handle)
                device.CmdBindDescriptorSets(
                    commands, vk.BIND_POINT_COMPUTE, program.handle.layout, 0, 1, ctypes.byref(descriptors), 0, None
                )
                if queries:
                    device.CmdWriteTimestamp(commands, vk.STAGE_BOTTOM, queries, 2 * n)
                if self._grids is not None and n in self._rows:
                    device.CmdDispatchIndirect(commands, self._grids.handle.handle, 16 * self._rows[n])
                else:
                    device.CmdDispatch(commands, x, y, 1)
                if queries:
                    device.CmdWriteTimestamp(commands, vk.STAGE_BOTTOM, queries, 2 * n + 1)
            device.check(device.EndCommandBuffer(commands), _DOING)
