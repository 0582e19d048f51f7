"""The structures and constants of Vulkan 1.3 that the driver uses, with the specification's names, for 64-bit hosts."""

import ctypes
from typing import Any, ClassVar

#: The codes of the types of fields and parameters. Handles are pointers.
TYPES: dict[str, Any] = {
    "I": ctypes.c_uint32,
    "Q": ctypes.c_uint64,
    "P": ctypes.c_void_p,
    "f": ctypes.c_float,
    "c": ctypes.c_char,
}

VERSION_1_3 = 1 << 22 | 3 << 12
TIMEOUT, OUT_OF_HOST_MEMORY, OUT_OF_DEVICE_MEMORY, DEVICE_LOST = 2, -1, -2, -4
QUEUE_COMPUTE, SHADER_STAGE_COMPUTE, BIND_POINT_COMPUTE = 0x2, 0x20, 1
DEVICE_LOCAL, HOST_VISIBLE, HOST_COHERENT, HOST_CACHED = 0x1, 0x2, 0x4, 0x8
USAGE_TRANSFER, USAGE_UNIFORM, USAGE_STORAGE, USAGE_INDIRECT = 0x3, 0x10, 0x20, 0x100
STAGE_INDIRECT, STAGE_COMPUTE, STAGE_TRANSFER, STAGE_BOTTOM, STAGE_HOST = 0x2, 0x800, 0x1000, 0x2000, 0x4000
INDIRECT_READ, UNIFORM_READ, SHADER_READ, SHADER_WRITE = 0x1, 0x8, 0x20, 0x40
TRANSFER_READ, TRANSFER_WRITE, HOST_READ, HOST_WRITE = 0x800, 0x1000, 0x2000, 0x4000
UNIFORM_BUFFER, STORAGE_BUFFER = 6, 7
BINDING_UPDATE_AFTER_BIND, POOL_UPDATE_AFTER_BIND, LAYOUT_UPDATE_AFTER_BIND = 0x1, 0x2, 0x2
POOL_RESET_COMMAND_BUFFER, ONE_TIME_SUBMIT, REQUIRE_FULL_SUBGROUPS = 0x2, 0x1, 0x2
QUERY_TIMESTAMP, QUERY_64_BIT, QUERY_WAIT = 2, 0x1, 0x2
SUBGROUP_BASIC, SUBGROUP_VOTE, SUBGROUP_ARITHMETIC, SUBGROUP_SHUFFLE, SUBGROUP_CLUSTERED = 0x1, 0x2, 0x4, 0x10, 0x40
SCOPE_SUBGROUP, FLOAT16, FLOAT32, SINT8, SINT32 = 3, 0, 1, 3, 5


class Structure(ctypes.Structure):
    """A pointer field may be given a ctypes object or bytes, which then lives as long as the structure."""

    structure_type: ClassVar[int | None] = None

    def __init__(self, **values: Any) -> None:
        self._pointees = values
        if self.structure_type is not None:
            self.sType = self.structure_type
        for name, value in values.items():
            is_pointer = getattr(self, name) is None and not isinstance(value, int | None)
            setattr(self, name, address_of(value) if is_pointer else value)

    @property
    def _as_parameter_(self) -> Any:
        return ctypes.byref(self)


def address_of(value: Any) -> int | None:
    if isinstance(value, bytes):
        return ctypes.cast(ctypes.c_char_p(value), ctypes.c_void_p).value
    return ctypes.addressof(value)


def array(kind: Any, values: Any) -> Any:
    return (kind * len(values))(*values)


def _define(structure_type: int | None, fields: str, **nested: Any) -> Any:
    """A field is `name`, for 32 bits, or `name:type` or `name:type*count`. Those named `_` are not used."""
    members = []
    for field in (fields if structure_type is None else f"sType pNext:P {fields}").split():
        name, _, kind = field.partition(":")
        kind, _, count = kind.partition("*")
        element = (TYPES | nested)[kind or "I"]
        members.append((name, element * int(count) if count else element))
    return type("Structure", (Structure,), {"_fields_": members, "structure_type": structure_type})


ApplicationInfo = _define(0, "_:P _ pEngineName:P _ apiVersion")
InstanceCreateInfo = _define(1, "_ pApplicationInfo:P _ _:P _ _:P")
DeviceQueueCreateInfo = _define(2, "_ queueFamilyIndex queueCount pQueuePriorities:P")
DeviceCreateInfo = _define(
    3, "_ queueCreateInfoCount pQueueCreateInfos:P _ _:P enabledExtensionCount ppEnabledExtensionNames:P _:P"
)
ExtensionProperties = _define(None, "extensionName:c*256 _")
QueueFamilyProperties = _define(None, "queueFlags _ timestampValidBits _:I*3")
MemoryType = _define(None, "propertyFlags heapIndex")
MemoryHeap = _define(None, "size:Q _")
PhysicalDeviceMemoryProperties = _define(
    None, "memoryTypeCount memoryTypes:T*32 memoryHeapCount memoryHeaps:H*16", T=MemoryType, H=MemoryHeap
)
PhysicalDeviceLimits = _define(
    None,
    "_:I*7 maxStorageBufferRange _:Q*5 _ maxPerStageDescriptorStorageBuffers _:I*34 maxComputeSharedMemorySize "
    "maxComputeWorkGroupCount:I*3 maxComputeWorkGroupInvocations maxComputeWorkGroupSize:I*3 _:I*44 timestampPeriod:f "
    "_:I*19",
)
PhysicalDeviceProperties = _define(
    None,
    "apiVersion driverVersion vendorID _ deviceType deviceName:c*256 _:c*16 limits:L _:I*5",
    L=PhysicalDeviceLimits,
)
PhysicalDeviceProperties2 = _define(1000059001, "properties:S", S=PhysicalDeviceProperties)
PhysicalDeviceDriverProperties = _define(1000196000, "_ driverName:c*256 driverInfo:c*256 _")
PhysicalDeviceSubgroupProperties = _define(1000094000, "subgroupSize supportedStages supportedOperations _")
PhysicalDeviceSubgroupSizeControlProperties = _define(
    1000225000, "minSubgroupSize maxSubgroupSize maxComputeWorkgroupSubgroups requiredSubgroupSizeStages"
)
PhysicalDeviceMaintenance3Properties = _define(1000168000, "_ maxMemoryAllocationSize:Q")
PhysicalDeviceMaintenance4Properties = _define(1000413001, "maxBufferSize:Q")
PhysicalDeviceShaderIntegerDotProductProperties = _define(
    1000280001, "_:I*4 integerDotProduct4x8BitPackedSignedAccelerated _:I*25"
)
PhysicalDeviceShaderSMBuiltinsPropertiesNV = _define(1000154001, "shaderSMCount _")
CooperativeMatrixPropertiesKHR = _define(
    1000506001, "MSize NSize KSize AType BType CType ResultType saturatingAccumulation scope"
)

PhysicalDeviceFeatures2 = _define(1000059000, "_:I*55")
PhysicalDeviceDescriptorIndexingFeatures = _define(
    1000161001, "_:I*13 descriptorBindingStorageBufferUpdateAfterBind _:I*6"
)
PhysicalDeviceShaderFloat16Int8Features = _define(1000082000, "shaderFloat16 shaderInt8")
PhysicalDeviceVulkanMemoryModelFeatures = _define(1000211000, "vulkanMemoryModel vulkanMemoryModelDeviceScope _")
PhysicalDeviceSubgroupSizeControlFeatures = _define(1000225002, "subgroupSizeControl computeFullSubgroups")
PhysicalDeviceShaderIntegerDotProductFeatures = _define(1000280000, "shaderIntegerDotProduct")
PhysicalDeviceMaintenance4Features = _define(1000413000, "maintenance4")
PhysicalDeviceCooperativeMatrixFeaturesKHR = _define(1000506000, "cooperativeMatrix _")

BufferCreateInfo = _define(12, "_ size:Q usage _ _ _:P")
MemoryRequirements = _define(None, "size:Q alignment:Q memoryTypeBits")
MemoryAllocateInfo = _define(5, "allocationSize:Q memoryTypeIndex")

ShaderModuleCreateInfo = _define(16, "_ codeSize:Q pCode:P")
PipelineCacheCreateInfo = _define(17, "_ initialDataSize:Q pInitialData:P")
PipelineShaderStageCreateInfo = _define(18, "flags stage module:P pName:P _:P")
PipelineShaderStageRequiredSubgroupSizeCreateInfo = _define(1000225001, "requiredSubgroupSize")
ComputePipelineCreateInfo = _define(29, "_ stage:S layout:P _:P _", S=PipelineShaderStageCreateInfo)
PipelineLayoutCreateInfo = _define(30, "_ setLayoutCount pSetLayouts:P _ _:P")
DescriptorSetLayoutBinding = _define(None, "binding descriptorType descriptorCount stageFlags _:P")
DescriptorSetLayoutBindingFlagsCreateInfo = _define(1000161000, "bindingCount pBindingFlags:P")
DescriptorSetLayoutCreateInfo = _define(32, "flags bindingCount pBindings:P")
DescriptorPoolSize = _define(None, "type descriptorCount")
DescriptorPoolCreateInfo = _define(33, "flags maxSets poolSizeCount pPoolSizes:P")
DescriptorSetAllocateInfo = _define(34, "descriptorPool:P descriptorSetCount pSetLayouts:P")
WriteDescriptorSet = _define(35, "dstSet:P dstBinding _ descriptorCount descriptorType _:P pBufferInfo:P _:P")

CommandPoolCreateInfo = _define(39, "flags queueFamilyIndex")
CommandBufferAllocateInfo = _define(40, "commandPool:P _ commandBufferCount")
CommandBufferBeginInfo = _define(42, "flags _:P")
MemoryBarrier = _define(46, "srcAccessMask dstAccessMask")
FenceCreateInfo = _define(8, "flags")
SubmitInfo = _define(4, "_ _:P _:P commandBufferCount pCommandBuffers:P _ _:P")
QueryPoolCreateInfo = _define(11, "_ queryType queryCount _")
