// Device memory. A pointer to it is a handle: an allocation's number above an offset, under a bit
// that no address of the host has. So it can be added to, and a copy can tell which end is which.
#pragma once

#include "config/base/memory.h"
#include "kernels/vulkan/runtime/driver.h"
#include "kernels/vulkan/shaders/arguments.h"

// One of Vulkan's allocations, and a buffer over all of it. Small allocations of ours share one.
typedef struct {
    VkBuffer buffer;
    VkDeviceMemory memory;
    Address address;
    char *mapped; // If it is the host's.
    size_t bytes;
    size_t used;
    int32_t users;
} VulkanBuffer;

// Bytes that lie together.
typedef struct {
    VulkanBuffer *buffer;
    size_t offset;
    size_t bytes;
} VulkanSpan;

typedef struct {
    VulkanSpan *spans; // NULL once it is freed. All but the last are of one size.
    size_t span_count;
    ShaderPool pool;
    VulkanSpan table; // Of the spans' addresses, if there are several.
} VulkanAllocation;

typedef struct {
    VulkanDriver *driver;
    size_t span_limit;
    ARRAY_OF(VulkanAllocation) allocations;
    VulkanBuffer *shared; // Where the next small allocation goes, or NULL.
    size_t device_bytes;
} VulkanHeap;

// `count` items, none of which spans two buffers. With several, the caller fills the table.
Status vulkan_heap_allocate(VulkanHeap *heap, size_t item_bytes, size_t count, void **handle,
                            Error *error);
// No queued work may touch it.
void vulkan_heap_free(VulkanHeap *heap, void *handle);
DeviceMemory vulkan_heap_memory(const VulkanHeap *heap);

bool vulkan_heap_is_handle(const void *pointer);
const VulkanAllocation *vulkan_heap_allocation(const VulkanHeap *heap, const void *handle);
// From there to the end of its span.
VulkanSpan vulkan_heap_span(const VulkanHeap *heap, const void *handle);
// 0 for NULL.
Address vulkan_heap_address(const VulkanHeap *heap, const void *handle);

// Host memory that the device can reach, which is mapped and coherent.
Status vulkan_heap_allocate_host(VulkanHeap *heap, size_t bytes, VulkanBuffer **buffer,
                                 Error *error);
// Takes NULL too.
void vulkan_heap_release(VulkanHeap *heap, VulkanBuffer *buffer);
