"""Reads what one of Vulkan's physical devices can do, and which features to open it with."""

import ctypes
from typing import Any, Literal

from glinfer.backend import DeviceInfo
from glinfer.errors import BackendError
from glinfer_wgpu_gl._runtime.driver import check_limits
from glinfer_wgpu_gl._runtime.gpus import typical_limits
from glinfer_wgpu_gl._runtime.vulkan import structures as vk
from glinfer_wgpu_gl._runtime.vulkan.api import instance, listed
from glinfer_wgpu_gl._target import Features, Limits, MatrixShape

_KINDS: dict[int, Literal["discrete", "software"]] = {2: "discrete", 4: "software"}
_VENDORS = {0x1002: "AMD", 0x8086: "Intel"}
_MATRICES = b"VK_KHR_cooperative_matrix"
#: The types of A, B, C and the result that the kernels use.
_MATRIX_TYPES: dict[tuple[int, ...], Literal["float16", "int8"]] = {
    (vk.FLOAT16, vk.FLOAT16, vk.FLOAT32, vk.FLOAT32): "float16",
    (vk.SINT8, vk.SINT8, vk.SINT32, vk.SINT32): "int8",
}
_SUBGROUP_OPERATIONS = vk.SUBGROUP_BASIC | vk.SUBGROUP_VOTE | vk.SUBGROUP_ARITHMETIC | vk.SUBGROUP_SHUFFLE


class Adapter:
    """A physical device. Making one raises a BackendError if it cannot run the kernels."""

    def __init__(self, handle: int, index: int) -> None:
        api, self.handle, basic = instance(), handle, vk.PhysicalDeviceProperties()
        api.GetPhysicalDeviceProperties(handle, basic)
        name = basic.deviceName.decode(errors="replace")
        version = f"{basic.apiVersion >> 22 & 0x7F}.{basic.apiVersion >> 12 & 0x3FF}"
        if basic.apiVersion < vk.VERSION_1_3:
            raise BackendError(f"{name} has only Vulkan {version}")
        families = listed(api.GetPhysicalDeviceQueueFamilyProperties, vk.QueueFamilyProperties, handle)
        computing = [n for n, family in enumerate(families) if family.queueFlags & vk.QUEUE_COMPUTE]
        if not computing:
            raise BackendError(f"{name} has no queue for compute shaders")
        self.family, self.timestamp_bits = computing[0], families[computing[0]].timestampValidBits
        self.tick_seconds = basic.limits.timestampPeriod * 1e-9
        extensions = listed(api.EnumerateDeviceExtensionProperties, vk.ExtensionProperties, handle, None)
        self._extensions = {extension.extensionName for extension in extensions}
        driver = self._properties(vk.PhysicalDeviceDriverProperties)
        described = f"Vulkan {version} {(driver.driverName + b' ' + driver.driverInfo).decode(errors='replace')}"
        self.info = DeviceInfo("vulkan", index, name, _KINDS.get(basic.deviceType, "integrated"), described)
        self.limits = check_limits(name, self._limits(basic))
        self.memory = vk.PhysicalDeviceMemoryProperties()
        api.GetPhysicalDeviceMemoryProperties(handle, self.memory)
        #: The chain of the features to enable.
        self._enabled: Any = None
        self._enable(vk.PhysicalDeviceMaintenance4Features, "maintenance4")
        #: Whether a recorded command buffer stays valid when its dispatches are given other buffers.
        self.rebinds = self._enable(
            vk.PhysicalDeviceDescriptorIndexingFeatures, "descriptorBindingStorageBufferUpdateAfterBind"
        )
        subgroup_size = self._subgroup_size()
        self.features = Features(subgroup_size, self._has_dot_products(), self._matrices() if subgroup_size else ())

    def settings(self) -> Any:
        """The VkDeviceCreateInfo of a device with one queue, and with the features that the kernels use."""
        queue = vk.DeviceQueueCreateInfo(queueFamilyIndex=self.family, queueCount=1, pQueuePriorities=ctypes.c_float(1))
        names = [_MATRICES] * (_MATRICES in self._extensions)
        return vk.DeviceCreateInfo(
            pNext=self._enabled,
            queueCreateInfoCount=1,
            pQueueCreateInfos=queue,
            enabledExtensionCount=len(names),
            ppEnabledExtensionNames=vk.array(ctypes.c_char_p, names),
        )

    def _properties(self, kind: Any) -> Any:
        properties = kind()
        instance().GetPhysicalDeviceProperties2(self.handle, vk.PhysicalDeviceProperties2(pNext=properties))
        return properties

    def _enable(self, kind: Any, *names: str) -> bool:
        """Whether the device has all of some features of one structure. If so, it will be opened with them."""
        present = kind()
        instance().GetPhysicalDeviceFeatures2(self.handle, vk.PhysicalDeviceFeatures2(pNext=present))
        if not all(getattr(present, name) for name in names):
            return False
        self._enabled = kind(pNext=self._enabled, **dict.fromkeys(names, 1))
        return True

    def _limits(self, basic: Any) -> Limits:
        stated, typical = basic.limits, typical_limits(_VENDORS.get(basic.vendorID, ""), self.info)
        if b"VK_NV_shader_sm_builtins" in self._extensions:
            cores = self._properties(vk.PhysicalDeviceShaderSMBuiltinsPropertiesNV).shaderSMCount
            typical["cores"] = cores or typical["cores"]
        allocation = self._properties(vk.PhysicalDeviceMaintenance3Properties).maxMemoryAllocationSize
        return Limits(
            invocations=min(stated.maxComputeWorkGroupInvocations, stated.maxComputeWorkGroupSize[0]),
            shared_bytes=stated.maxComputeSharedMemorySize,
            bindings=min(stated.maxPerStageDescriptorStorageBuffers, 16),
            binding_bytes=min(stated.maxStorageBufferRange, 2**31 - 1),
            buffer_bytes=min(
                allocation, self._properties(vk.PhysicalDeviceMaintenance4Properties).maxBufferSize, 2**34
            ),
            groups=min(*stated.maxComputeWorkGroupCount[:2], Limits.groups),
            **typical,
        )

    def _subgroup_size(self) -> int:
        """The size that shaders with subgroup operations are compiled for, or 0 if none can be required."""
        subgroups = self._properties(vk.PhysicalDeviceSubgroupProperties)
        control = self._properties(vk.PhysicalDeviceSubgroupSizeControlProperties)
        if (
            subgroups.supportedOperations & _SUBGROUP_OPERATIONS != _SUBGROUP_OPERATIONS
            or not subgroups.supportedStages & control.requiredSubgroupSizeStages & vk.SHADER_STAGE_COMPUTE
            or not self._enable(
                vk.PhysicalDeviceSubgroupSizeControlFeatures, "subgroupSizeControl", "computeFullSubgroups"
            )
        ):
            return 0
        size: int = min(max(control.minSubgroupSize, 32), control.maxSubgroupSize)
        return size if size * control.maxComputeWorkgroupSubgroups >= min(self.limits.invocations, 256) else 0

    def _has_dot_products(self) -> bool:
        speeds = self._properties(vk.PhysicalDeviceShaderIntegerDotProductProperties)
        is_worthwhile = speeds.integerDotProduct4x8BitPackedSignedAccelerated or self.info.kind == "software"
        return bool(is_worthwhile) and self._enable(
            vk.PhysicalDeviceShaderIntegerDotProductFeatures, "shaderIntegerDotProduct"
        )

    def _matrices(self) -> tuple[MatrixShape, ...]:
        """For each type of operand, the largest shape of cooperative matrix."""
        if not (
            _MATRICES in self._extensions
            and self._enable(vk.PhysicalDeviceCooperativeMatrixFeaturesKHR, "cooperativeMatrix")
            and self._enable(vk.PhysicalDeviceVulkanMemoryModelFeatures, "vulkanMemoryModel")
            and self._enable(vk.PhysicalDeviceShaderFloat16Int8Features, "shaderFloat16", "shaderInt8")
        ):
            return ()
        query = instance().GetPhysicalDeviceCooperativeMatrixPropertiesKHR
        shapes = [
            MatrixShape(operands, x.MSize, x.NSize, x.KSize)
            for x in listed(query, vk.CooperativeMatrixPropertiesKHR, self.handle)
            if (operands := _MATRIX_TYPES.get((x.AType, x.BType, x.CType, x.ResultType)))
            and x.scope == vk.SCOPE_SUBGROUP
            and not x.saturatingAccumulation
            and {x.MSize, x.NSize} <= {8, 16}
            and x.KSize in (8, 16, 32)
        ]
        return tuple({shape.operands: shape for shape in sorted(shapes)}.values())
