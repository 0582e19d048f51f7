"""Vulkan's functions through ctypes: those of the process's instance, and those of a device, with its objects."""

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any

from glinfer.errors import BackendError, DeviceLostError
from glinfer_wgpu_gl._runtime.vulkan import structures as vk

#: Each function's parameters, in the codes of `structures.TYPES`. Those that create and destroy follow a pattern.
_PARAMETERS = {
    "CreateInstance": "PPP",
    "EnumeratePhysicalDevices": "PPP",
    "EnumerateDeviceExtensionProperties": "PPPP",
    "GetPhysicalDeviceProperties": "PP",
    "GetPhysicalDeviceProperties2": "PP",
    "GetPhysicalDeviceFeatures2": "PP",
    "GetPhysicalDeviceMemoryProperties": "PP",
    "GetPhysicalDeviceQueueFamilyProperties": "PPP",
    "GetPhysicalDeviceCooperativeMatrixPropertiesKHR": "PPP",
    "DestroyDevice": "PP",
    "GetDeviceQueue": "PIIP",
    "DeviceWaitIdle": "P",
    "GetBufferMemoryRequirements": "PPP",
    "AllocateMemory": "PPPP",
    "FreeMemory": "PPP",
    "BindBufferMemory": "PPPQ",
    "MapMemory": "PPQQIP",
    "CreateComputePipelines": "PPIPPP",
    "GetPipelineCacheData": "PPPP",
    "AllocateDescriptorSets": "PPP",
    "UpdateDescriptorSets": "PIPIP",
    "AllocateCommandBuffers": "PPP",
    "BeginCommandBuffer": "PP",
    "EndCommandBuffer": "P",
    "CmdBindPipeline": "PIP",
    "CmdBindDescriptorSets": "PIPIIPIP",
    "CmdDispatch": "PIII",
    "CmdDispatchIndirect": "PPQ",
    "CmdPipelineBarrier": "PIIIIPIPIP",
    "CmdCopyBuffer": "PPPIP",
    "CmdResetQueryPool": "PPII",
    "CmdWriteTimestamp": "PIPI",
    "GetQueryPoolResults": "PPIIQPQI",
    "QueueSubmit": "PIPP",
    "WaitForFences": "PIPIQ",
    "ResetFences": "PIP",
}
_Lookup = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p)


class Functions:
    """Finds `vkName` when `Name` is first used. Each returns its VkResult, which means nothing if it has none."""

    def __init__(self, lookup: Callable[[int | None, bytes], int | None], handle: int | None) -> None:
        self._lookup, self.handle = lookup, handle

    def __getattr__(self, name: str) -> Any:
        if not name[0].isupper():
            raise AttributeError(name)
        parameters = _PARAMETERS.get(name) or ("PPPP" if name.startswith("Create") else "PPP")
        function = ctypes.CFUNCTYPE(ctypes.c_int32, *(vk.TYPES[code] for code in parameters))(self.address(name))
        setattr(self, name, function)
        return function

    def address(self, name: str) -> int:
        if address := self._lookup(self.handle, f"vk{name}".encode()):
            return address
        raise BackendError(f"the Vulkan driver has no vk{name}")


@functools.cache
def instance() -> Functions:
    """The process's Vulkan instance. It lasts until the process ends."""
    try:
        loader = ctypes.CDLL("vulkan-1.dll" if sys.platform == "win32" else "libvulkan.so.1")
    except OSError as error:
        raise BackendError(f"there is no Vulkan loader ({error})") from None
    lookup, handle = _Lookup(("vkGetInstanceProcAddr", loader)), ctypes.c_void_p()
    application = vk.ApplicationInfo(pEngineName=b"glinfer", apiVersion=vk.VERSION_1_3)
    settings = vk.InstanceCreateInfo(pApplicationInfo=application)
    if (result := Functions(lookup, None).CreateInstance(settings, None, ctypes.byref(handle))) < 0:
        raise BackendError(f"it found no Vulkan driver (error {result})")
    return Functions(lookup, handle.value)


def listed(function: Callable[..., int], kind: Any, *arguments: Any) -> list[Any]:
    """The results of a function that first gives a count, and then fills an array."""
    count = ctypes.c_uint32()
    function(*arguments, ctypes.byref(count), None)
    results = vk.array(kind, [kind() for _ in range(count.value)])
    function(*arguments, ctypes.byref(count), results)
    return list(results[: count.value])


class Device(Functions):
    """A logical device. It knows the objects that are alive, since they must be destroyed before it is."""

    def __init__(self, physical: int, settings: Any, name: str, on_loss: Callable[[], None]) -> None:
        self.name, self._on_loss = name, on_loss
        self._objects: dict[tuple[str, int], None] = {}
        handle = ctypes.c_void_p()
        if (result := instance().CreateDevice(physical, settings, None, ctypes.byref(handle))) < 0:
            raise BackendError(f"{name} will not open (Vulkan error {result})")
        super().__init__(_Lookup(instance().address("GetDeviceProcAddr")), handle.value)

    def check(self, result: int, doing: str) -> None:
        if result == vk.DEVICE_LOST:
            self._on_loss()
            raise DeviceLostError(f"{self.name} was lost while {doing}, and this session with it: open a new session")
        if result in (vk.OUT_OF_HOST_MEMORY, vk.OUT_OF_DEVICE_MEMORY):
            raise BackendError(f"{self.name} ran out of memory while {doing}")
        if result < 0:
            raise BackendError(f"{self.name} failed while {doing}: Vulkan error {result}")

    def create(self, kind: str, doing: str, *settings: Any) -> int:
        """Call vkCreate<kind>, or its like. Any thread may."""
        name = {"Memory": "AllocateMemory", "Pipeline": "CreateComputePipelines"}.get(kind, f"Create{kind}")
        handle = ctypes.c_void_p()
        self.check(getattr(self, name)(self.handle, *settings, None, ctypes.byref(handle)), doing)
        assert handle.value is not None
        self._objects[kind, handle.value] = None
        return handle.value

    def destroy(self, kind: str, handle: int) -> None:
        del self._objects[kind, handle]
        getattr(self, "FreeMemory" if kind == "Memory" else f"Destroy{kind}")(self.handle, handle, None)

    def close(self) -> None:
        self.DeviceWaitIdle(self.handle)
        for kind, handle in reversed(list(self._objects)):
            self.destroy(kind, handle)
        self.DestroyDevice(self.handle, None)
