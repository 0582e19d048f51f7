// Compiles SPIR-V files on the first Vulkan device, and prints the driver's statistics for each as a line of JSON.
// Nothing is run. A shader's uniforms are at binding 0 of set 0, and its storage buffers follow.
// If SUBGROUP_SIZE is set, that size is required.
#include <stdio.h>
#include <stdlib.h>
#include <vulkan/vulkan.h>

#define TYPE(name) .sType = VK_STRUCTURE_TYPE_##name
#define FUNCTION(name) ((PFN_##name)vkGetDeviceProcAddr(device, #name))
#define REQUIRE(condition) \
    if (!(condition)) exit((fprintf(stderr, "failed: %s\n", #condition), 1))
#define CALL(call) REQUIRE((call) >= VK_SUCCESS)

enum { STORAGE_BUFFERS = 16, MOST_STATISTICS = 64, MOST_WORDS = 1 << 22 };

static VkDevice open_device(void) {
    VkApplicationInfo application = {TYPE(APPLICATION_INFO), .apiVersion = VK_API_VERSION_1_3};
    VkInstanceCreateInfo instance_info = {TYPE(INSTANCE_CREATE_INFO), .pApplicationInfo = &application};
    VkInstance instance;
    CALL(vkCreateInstance(&instance_info, NULL, &instance));

    VkPhysicalDevice gpu;
    uint32_t count = 1;
    CALL(vkEnumeratePhysicalDevices(instance, &count, &gpu));
    REQUIRE(count == 1);

    VkPhysicalDevicePipelineExecutablePropertiesFeaturesKHR feature = {
        TYPE(PHYSICAL_DEVICE_PIPELINE_EXECUTABLE_PROPERTIES_FEATURES_KHR), .pipelineExecutableInfo = VK_TRUE};
    VkDeviceQueueCreateInfo queue = {TYPE(DEVICE_QUEUE_CREATE_INFO), .queueCount = 1, .pQueuePriorities = &(float){1}};
    const char *extension = VK_KHR_PIPELINE_EXECUTABLE_PROPERTIES_EXTENSION_NAME;
    VkDeviceCreateInfo info = {
        TYPE(DEVICE_CREATE_INFO), .pNext = &feature, .queueCreateInfoCount = 1, .pQueueCreateInfos = &queue,
        .enabledExtensionCount = 1, .ppEnabledExtensionNames = &extension};
    VkDevice device;
    CALL(vkCreateDevice(gpu, &info, NULL, &device));
    return device;
}

static VkPipelineLayout make_layout(VkDevice device) {
    VkDescriptorSetLayoutBinding bindings[STORAGE_BUFFERS + 1];
    for (uint32_t i = 0; i <= STORAGE_BUFFERS; i++) {
        VkDescriptorType type = i ? VK_DESCRIPTOR_TYPE_STORAGE_BUFFER : VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER;
        bindings[i] = (VkDescriptorSetLayoutBinding){i, type, 1, VK_SHADER_STAGE_COMPUTE_BIT, NULL};
    }
    VkDescriptorSetLayoutCreateInfo set_info = {
        TYPE(DESCRIPTOR_SET_LAYOUT_CREATE_INFO), .bindingCount = STORAGE_BUFFERS + 1, .pBindings = bindings};
    VkDescriptorSetLayout set;
    CALL(vkCreateDescriptorSetLayout(device, &set_info, NULL, &set));

    VkPipelineLayoutCreateInfo info = {TYPE(PIPELINE_LAYOUT_CREATE_INFO), .setLayoutCount = 1, .pSetLayouts = &set};
    VkPipelineLayout layout;
    CALL(vkCreatePipelineLayout(device, &info, NULL, &layout));
    return layout;
}

static VkPipeline compile(VkDevice device, VkPipelineLayout layout, const char *path) {
    static uint32_t code[MOST_WORDS];
    FILE *file = fopen(path, "rb");
    REQUIRE(file);
    VkShaderModuleCreateInfo module_info = {
        TYPE(SHADER_MODULE_CREATE_INFO), .codeSize = fread(code, 1, sizeof code, file), .pCode = code};
    fclose(file);
    VkShaderModule module;
    CALL(vkCreateShaderModule(device, &module_info, NULL, &module));

    VkComputePipelineCreateInfo info = {
        TYPE(COMPUTE_PIPELINE_CREATE_INFO), .flags = VK_PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR, .layout = layout,
        .stage = {TYPE(PIPELINE_SHADER_STAGE_CREATE_INFO), .stage = VK_SHADER_STAGE_COMPUTE_BIT, .module = module, .pName = "main"}};
    VkPipelineShaderStageRequiredSubgroupSizeCreateInfo size = {TYPE(PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO)};
    if (getenv("SUBGROUP_SIZE")) {
        size.requiredSubgroupSize = atoi(getenv("SUBGROUP_SIZE"));
        info.stage.pNext = &size;
    }
    VkPipeline pipeline;
    CALL(vkCreateComputePipelines(device, VK_NULL_HANDLE, 1, &info, NULL, &pipeline));
    vkDestroyShaderModule(device, module, NULL);
    return pipeline;
}

static void print_statistics(VkDevice device, VkPipeline pipeline) {
    VkPipelineInfoKHR pipeline_info = {TYPE(PIPELINE_INFO_KHR), .pipeline = pipeline};
    VkPipelineExecutablePropertiesKHR properties = {TYPE(PIPELINE_EXECUTABLE_PROPERTIES_KHR)};
    uint32_t count = 1;
    CALL(FUNCTION(vkGetPipelineExecutablePropertiesKHR)(device, &pipeline_info, &count, &properties));

    VkPipelineExecutableInfoKHR info = {TYPE(PIPELINE_EXECUTABLE_INFO_KHR), .pipeline = pipeline};
    VkPipelineExecutableStatisticKHR statistics[MOST_STATISTICS];
    for (count = 0; count < MOST_STATISTICS; count++)
        statistics[count] = (VkPipelineExecutableStatisticKHR){TYPE(PIPELINE_EXECUTABLE_STATISTIC_KHR)};
    CALL(FUNCTION(vkGetPipelineExecutableStatisticsKHR)(device, &info, &count, statistics));

    printf("{\"Subgroup size\": %u", properties.subgroupSize);
    for (uint32_t i = 0; i < count; i++)
        printf(", \"%s\": %llu", statistics[i].name, (unsigned long long)statistics[i].value.u64);
    puts("}");
}

int main(int count, char **paths) {
    VkDevice device = open_device();
    VkPipelineLayout layout = make_layout(device);
    for (int i = 1; i < count; i++) {
        VkPipeline pipeline = compile(device, layout, paths[i]);
        print_statistics(device, pipeline);
        vkDestroyPipeline(device, pipeline, NULL);
    }
}
