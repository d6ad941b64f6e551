// A Vulkan device as its driver gives it: its functions, its limits and its one queue.
#pragma once

#define VK_NO_PROTOTYPES
#include <vulkan/vulkan_core.h>

#include "kernels/device.h"
#include "kernels/quant/format.h"

// clang-format off
#define VULKAN_INSTANCE_FUNCTIONS(X)                                                               \
    X(CreateDevice) X(EnumerateDeviceExtensionProperties)                                          \
    X(EnumeratePhysicalDevices) X(GetDeviceProcAddr) X(GetPhysicalDeviceFeatures2)                 \
    X(GetPhysicalDeviceMemoryProperties2) X(GetPhysicalDeviceProperties)                           \
    X(GetPhysicalDeviceProperties2) X(GetPhysicalDeviceQueueFamilyProperties)
#define VULKAN_DEVICE_FUNCTIONS(X)                                                                 \
    X(AllocateCommandBuffers) X(AllocateMemory) X(BeginCommandBuffer) X(BindBufferMemory)          \
    X(CmdBindPipeline) X(CmdCopyBuffer) X(CmdDispatch) X(CmdPipelineBarrier) X(CmdPushConstants)   \
    X(CmdResetQueryPool) X(CmdWriteTimestamp) X(CreateBuffer) X(CreateCommandPool)                 \
    X(CreateComputePipelines) X(CreatePipelineCache) X(CreatePipelineLayout) X(CreateQueryPool)    \
    X(CreateSemaphore) X(CreateShaderModule) X(DestroyBuffer) X(DestroyCommandPool)                \
    X(DestroyDevice) X(DestroyPipeline) X(DestroyPipelineCache) X(DestroyPipelineLayout)           \
    X(DestroyQueryPool) X(DestroySemaphore) X(DestroyShaderModule) X(DeviceWaitIdle)               \
    X(EndCommandBuffer) X(FreeCommandBuffers) X(FreeMemory) X(GetBufferDeviceAddress)              \
    X(GetBufferMemoryRequirements) X(GetDeviceQueue) X(GetPipelineCacheData)                       \
    X(GetQueryPoolResults) X(MapMemory) X(QueueSubmit) X(WaitSemaphores)
// clang-format on

enum {
    VULKAN_ARGUMENT_BYTES = 256, // Of push constants.
};

// Of a cooperative multiplication. Zeros if there is none.
typedef struct {
    int32_t m;
    int32_t n;
    int32_t k;
} MmaShape;

typedef struct {
#define DECLARE_FUNCTION(name) PFN_vk##name name;
    VULKAN_INSTANCE_FUNCTIONS(DECLARE_FUNCTION)
    VULKAN_DEVICE_FUNCTIONS(DECLARE_FUNCTION)
#undef DECLARE_FUNCTION

    VkInstance instance;
    VkPhysicalDevice physical;
    VkDevice device;
    VkQueue queue;
    uint32_t queue_family;

    VkPhysicalDeviceProperties properties;
    size_t buffer_limit; // Of one buffer, and of one allocation.
    int32_t subgroup_size;
    bool sets_subgroup_size; // It has several, so each pipeline must ask for that one.
    bool has_budget;         // It says how much memory is free.
    uint32_t timestamp_bits;
    MmaShape mma[FORMAT_BF16 + 1]; // For each format of activations.

    // The first failure. The device is then given no more work.
    Status status;
    Error error;
} VulkanDriver;

// Devices count from the discrete GPUs, through the integrated ones, to those that are software.
// STATUS_NOT_FOUND means no loader or no device. Close it whatever this returns.
Status driver_open(VulkanDriver *driver, const DeviceOptions *options, Error *error);
void driver_close(VulkanDriver *driver);

// Notes a failure, and returns whether the device is still sound.
bool driver_check(VulkanDriver *driver, VkResult result, const char *action);
Status driver_status(const VulkanDriver *driver, Error *error);
