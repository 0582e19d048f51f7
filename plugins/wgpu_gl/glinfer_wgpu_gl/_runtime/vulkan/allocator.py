"""Suballocates buffers from large blocks of memory, since drivers allow few allocations and make them slowly."""

import bisect
import ctypes
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from glinfer.dtypes import Array
from glinfer.errors import BackendError
from glinfer_wgpu_gl._runtime.vulkan import structures as vk
from glinfer_wgpu_gl._runtime.vulkan.api import Device

#: A new block is a quarter of all that is allocated, within these bounds, so a small model takes little.
_LEAST_BLOCK, _LARGEST_BLOCK = 1 << 22, 1 << 28
_MAPPABLE = vk.HOST_VISIBLE | vk.HOST_COHERENT
#: Memory with any other property is lazily allocated, protected or uncached.
_ORDINARY = vk.DEVICE_LOCAL | _MAPPABLE | vk.HOST_CACHED
_USAGE = vk.USAGE_TRANSFER | vk.USAGE_UNIFORM | vk.USAGE_STORAGE | vk.USAGE_INDIRECT

#: For each use of memory, the properties that it needs, best first.
ON_DEVICE = (vk.DEVICE_LOCAL,)
UNIFIED = (vk.DEVICE_LOCAL | _MAPPABLE | vk.HOST_CACHED, vk.DEVICE_LOCAL | _MAPPABLE, vk.DEVICE_LOCAL, _MAPPABLE)
STAGING = (_MAPPABLE | vk.HOST_CACHED, _MAPPABLE)


@dataclass(eq=False)
class Block:
    """One allocation of memory. `gaps` are its unused ranges, in order, each a start and an end."""

    memory: int
    kind: int
    nbytes: int
    mapped: Array | None
    gaps: list[tuple[int, int]]

    def take(self, nbytes: int, alignment: int) -> int | None:
        """The offset of some bytes in the first gap that has room, if any has."""
        for n, (start, end) in enumerate(self.gaps):
            offset = -(-start // alignment) * alignment
            if offset + nbytes <= end:
                self.gaps[n : n + 1] = [gap for gap in ((start, offset), (offset + nbytes, end)) if gap[0] < gap[1]]
                return offset
        return None

    def release(self, start: int, end: int) -> None:
        first = last = bisect.bisect(self.gaps, (start, end))
        if first and self.gaps[first - 1][1] == start:
            first -= 1
            start = self.gaps[first][0]
        if last < len(self.gaps) and self.gaps[last][0] == end:
            end = self.gaps[last][1]
            last += 1
        self.gaps[first:last] = [(start, end)]


class Buffer(NamedTuple):
    handle: int
    block: Block
    start: int
    end: int
    #: Its bytes, if the host can write them. They are slow to read unless `is_cached`.
    mapped: Array | None
    is_cached: bool


class Allocator:
    def __init__(self, device: Device, memory: Any) -> None:
        self._device = device
        self._kinds: list[int] = [kind.propertyFlags for kind in memory.memoryTypes[: memory.memoryTypeCount]]
        self.blocks: list[Block] = []

    def allocate(self, nbytes: int, use: tuple[int, ...]) -> Buffer:
        device, doing, needs = self._device, f"allocating {nbytes} bytes", vk.MemoryRequirements()
        handle = device.create("Buffer", doing, vk.BufferCreateInfo(size=max(nbytes, 16), usage=_USAGE))
        device.GetBufferMemoryRequirements(device.handle, handle, needs)
        try:
            block, start = self._place(needs, use, doing)
        except BackendError:
            device.destroy("Buffer", handle)
            raise
        mapped = None if block.mapped is None or use is ON_DEVICE else block.mapped[start : start + nbytes]
        is_cached = mapped is not None and bool(self._kinds[block.kind] & vk.HOST_CACHED)
        buffer = Buffer(handle, block, start, start + needs.size, mapped, is_cached)
        if (result := device.BindBufferMemory(device.handle, handle, block.memory, start)) < 0:
            self.free(buffer)
            device.check(result, doing)
        return buffer

    def free(self, buffer: Buffer) -> None:
        block = buffer.block
        self._device.destroy("Buffer", buffer.handle)
        block.release(buffer.start, buffer.end)
        if block.gaps == [(0, block.nbytes)]:
            self.blocks.remove(block)
            self._device.destroy("Memory", block.memory)

    def _place(self, needs: Any, use: tuple[int, ...], doing: str) -> tuple[Block, int]:
        """Room in the best kind of memory that has any. Vulkan lists those with fewer properties first."""
        allowed = [(n, has) for n, has in enumerate(self._kinds) if needs.memoryTypeBits >> n & 1 and has <= _ORDINARY]
        failure = BackendError(f"{self._device.name} has no suitable memory")
        for kind in dict.fromkeys(n for wanted in use for n, has in allowed if has & wanted == wanted):
            for block in self.blocks:
                if block.kind == kind and (start := block.take(needs.size, needs.alignment)) is not None:
                    return block, start
            usual = min(max(sum(block.nbytes for block in self.blocks) // 4, _LEAST_BLOCK), _LARGEST_BLOCK)
            shares = use is not STAGING and 4 * needs.size <= usual
            for nbytes in [usual] * shares + [needs.size]:
                try:
                    block = self._new_block(kind, nbytes, doing)
                except BackendError as error:
                    if type(error) is not BackendError:
                        raise
                    failure = error
                else:
                    block.take(needs.size, needs.alignment)
                    return block, 0
        raise failure

    def _new_block(self, kind: int, nbytes: int, doing: str) -> Block:
        device, mapped = self._device, None
        memory = device.create("Memory", doing, vk.MemoryAllocateInfo(allocationSize=nbytes, memoryTypeIndex=kind))
        if self._kinds[kind] & _MAPPABLE == _MAPPABLE:
            address = ctypes.c_void_p()
            if (result := device.MapMemory(device.handle, memory, 0, nbytes, 0, ctypes.byref(address))) < 0:
                device.destroy("Memory", memory)
                device.check(result, doing)
            mapped = np.asarray((ctypes.c_uint8 * nbytes).from_address(address.value or 0))
        self.blocks.append(Block(memory, kind, nbytes, mapped, [(0, nbytes)]))
        return self.blocks[-1]
