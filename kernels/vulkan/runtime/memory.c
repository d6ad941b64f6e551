#include "kernels/vulkan/runtime/memory.h"

#include <stdlib.h>

#include "config/base/numbers.h"

enum {
    OFFSET_BITS = 40,
    // A driver may allow only 4,096 allocations, so those of ours that are small share one.
    SHARED_BYTES = 32 << 20,
    SMALL_BYTES = SHARED_BYTES / 8,
};

#define HANDLE_BIT ((uintptr_t)1 << 62)

// The first type that has all of `wanted`, or else of `needed`. Drivers list the fastest first.
static uint32_t choose_type(const VkPhysicalDeviceMemoryProperties *memory, uint32_t allowed,
                            bool is_host) {
    VkMemoryPropertyFlags needed =
        is_host ? VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
                : VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT;
    VkMemoryPropertyFlags wanted = needed | (is_host ? VK_MEMORY_PROPERTY_HOST_CACHED_BIT : 0);
    for (uint32_t i = 0; i < 2 * memory->memoryTypeCount; i++) {
        uint32_t type = i % memory->memoryTypeCount;
        VkMemoryPropertyFlags flags = i == type ? wanted : needed;
        if ((allowed >> type & 1) && (memory->memoryTypes[type].propertyFlags & flags) == flags) {
            return type;
        }
    }
    INVARIANT(!"Vulkan promises every buffer both kinds of memory");
    return 0;
}

DeviceMemory vulkan_heap_memory(const VulkanHeap *heap) {
    const VulkanDriver *driver = heap->driver;
    VkPhysicalDeviceMemoryBudgetPropertiesEXT budget = {
        .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT};
    VkPhysicalDeviceMemoryProperties2 both = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2,
                                              .pNext = driver->has_budget ? &budget : NULL};
    driver->GetPhysicalDeviceMemoryProperties2(driver->physical, &both);
    const VkPhysicalDeviceMemoryProperties *memory = &both.memoryProperties;
    uint32_t own = memory->memoryTypes[choose_type(memory, UINT32_MAX, false)].heapIndex;
    size_t total = memory->memoryHeaps[own].size;
    size_t room = driver->has_budget ? budget.heapBudget[own] : total;
    size_t used = driver->has_budget ? budget.heapUsage[own] : heap->device_bytes;
    return (DeviceMemory){total, room - MIN(used, room)};
}

static VkResult back_buffer(const VulkanDriver *driver, bool is_host, VulkanBuffer *buffer) {
    VkMemoryRequirements needs;
    driver->GetBufferMemoryRequirements(driver->device, buffer->buffer, &needs);
    VkPhysicalDeviceMemoryProperties2 memory = {
        .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2};
    driver->GetPhysicalDeviceMemoryProperties2(driver->physical, &memory);
    VkMemoryAllocateFlagsInfo flags = {VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO,
                                       .flags = VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
    VkMemoryAllocateInfo info = {
        VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, &flags, needs.size,
        choose_type(&memory.memoryProperties, needs.memoryTypeBits, is_host)};
    VkDeviceMemory backing = VK_NULL_HANDLE;
    VkResult result = driver->AllocateMemory(driver->device, &info, NULL, &backing);
    if (result == VK_SUCCESS) {
        buffer->memory = backing;
        result = driver->BindBufferMemory(driver->device, buffer->buffer, backing, 0);
    }
    return result == VK_SUCCESS && is_host
               ? driver->MapMemory(driver->device, backing, 0, VK_WHOLE_SIZE, 0,
                                   (void **)&buffer->mapped)
               : result;
}

static Status create_buffer(VulkanHeap *heap, size_t bytes, bool is_host, VulkanBuffer **created,
                            Error *error) {
    VulkanDriver *driver = heap->driver;
    VkBufferCreateInfo info = {
        VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO, .size = bytes,
        .usage = VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT |
                 VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT};
    VulkanBuffer buffer = {.bytes = bytes, .users = 1};
    driver_check(driver, driver->CreateBuffer(driver->device, &info, NULL, &buffer.buffer),
                 "make a buffer");
    if (buffer.buffer == VK_NULL_HANDLE) {
        return driver_status(driver, error);
    }
    if (back_buffer(driver, is_host, &buffer) != VK_SUCCESS) {
        driver->DestroyBuffer(driver->device, buffer.buffer, NULL);
        driver->FreeMemory(driver->device, buffer.memory, NULL);
        return error_set(error, STATUS_TOO_LARGE,
                         "%s cannot allocate %zu MiB of %s memory, and has %zu MiB free",
                         driver->properties.deviceName, DIVIDE_UP(bytes, 1 << 20),
                         is_host ? "the host's" : "its", vulkan_heap_memory(heap).free >> 20);
    }
    buffer.address = driver->GetBufferDeviceAddress(
        driver->device, &(VkBufferDeviceAddressInfo){VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO,
                                                     .buffer = buffer.buffer});
    heap->device_bytes += is_host ? 0 : bytes;
    *created = memory_copy(&buffer, 1, sizeof buffer);
    return STATUS_OK;
}

Status vulkan_heap_allocate_host(VulkanHeap *heap, size_t bytes, VulkanBuffer **buffer,
                                 Error *error) {
    return create_buffer(heap, bytes, true, buffer, error);
}

void vulkan_heap_release(VulkanHeap *heap, VulkanBuffer *buffer) {
    if (buffer != NULL && --buffer->users == 0) {
        heap->driver->DestroyBuffer(heap->driver->device, buffer->buffer, NULL);
        heap->driver->FreeMemory(heap->driver->device, buffer->memory, NULL);
        heap->device_bytes -= buffer->mapped != NULL ? 0 : buffer->bytes;
        heap->shared = heap->shared != buffer ? heap->shared : NULL;
        free(buffer);
    }
}

static Status take_span(VulkanHeap *heap, size_t bytes, VulkanSpan *span, Error *error) {
    *span = (VulkanSpan){.bytes = bytes};
    if (bytes > SMALL_BYTES) {
        return create_buffer(heap, bytes, false, &span->buffer, error);
    }
    if (heap->shared != NULL && heap->shared->used + bytes <= SHARED_BYTES) {
        heap->shared->users++;
    } else {
        TRY(create_buffer(heap, SHARED_BYTES, false, &heap->shared, error));
    }
    span->buffer = heap->shared;
    span->offset = heap->shared->used;
    heap->shared->used += ROUND_UP(bytes, BACKEND_ALIGNMENT);
    return STATUS_OK;
}

static void release_spans(VulkanHeap *heap, VulkanAllocation *allocation) {
    for (size_t i = 0; i < allocation->span_count; i++) {
        vulkan_heap_release(heap, allocation->spans[i].buffer);
    }
    vulkan_heap_release(heap, allocation->table.buffer);
    free(allocation->spans);
    *allocation = (VulkanAllocation){0};
}

static Status take_spans(VulkanHeap *heap, size_t item_bytes, size_t count,
                         VulkanAllocation *allocation, Error *error) {
    size_t span_items = MIN(MAX(heap->span_limit / item_bytes, 1), count);
    allocation->span_count = DIVIDE_UP(count, span_items);
    allocation->spans = memory_allocate(allocation->span_count, sizeof(VulkanSpan));
    for (size_t i = 0; i < allocation->span_count; i++) {
        size_t items = MIN(span_items, count - i * span_items);
        TRY(take_span(heap, items * item_bytes, &allocation->spans[i], error));
    }
    bool has_table = allocation->span_count > 1;
    if (has_table) {
        TRY(take_span(heap, allocation->span_count * sizeof(Address), &allocation->table, error));
    }
    VulkanSpan base = has_table ? allocation->table : allocation->spans[0];
    allocation->pool = (ShaderPool){base.buffer->address + base.offset, (uint32_t)item_bytes,
                                    has_table ? (uint32_t)span_items : 0};
    return STATUS_OK;
}

Status vulkan_heap_allocate(VulkanHeap *heap, size_t item_bytes, size_t count, void **handle,
                            Error *error) {
    const VulkanDriver *driver = heap->driver;
    if (item_bytes > driver->buffer_limit) {
        return error_set(error, STATUS_TOO_LARGE,
                         "%zu MiB are needed in one buffer, and %s allows %zu: lower "
                         "--max-num-batched-tokens or --max-num-seqs",
                         DIVIDE_UP(item_bytes, 1 << 20), driver->properties.deviceName,
                         driver->buffer_limit >> 20);
    }
    VulkanAllocation allocation = {0};
    Status status = take_spans(heap, item_bytes, count, &allocation, error);
    if (status != STATUS_OK) {
        release_spans(heap, &allocation);
        return status;
    }
    size_t index = 0;
    while (index < heap->allocations.count && heap->allocations.items[index].spans != NULL) {
        index++;
    }
    if (index == heap->allocations.count) {
        ARRAY_APPEND(&heap->allocations, allocation);
    }
    heap->allocations.items[index] = allocation;
    *handle = (void *)(HANDLE_BIT | index << OFFSET_BITS); // NOLINT(performance-no-int-to-ptr)
    return STATUS_OK;
}

bool vulkan_heap_is_handle(const void *pointer) {
    return ((uintptr_t)pointer & HANDLE_BIT) != 0;
}

const VulkanAllocation *vulkan_heap_allocation(const VulkanHeap *heap, const void *handle) {
    return &heap->allocations.items[((uintptr_t)handle ^ HANDLE_BIT) >> OFFSET_BITS];
}

void vulkan_heap_free(VulkanHeap *heap, void *handle) {
    release_spans(heap, (VulkanAllocation *)vulkan_heap_allocation(heap, handle));
}

VulkanSpan vulkan_heap_span(const VulkanHeap *heap, const void *handle) {
    const VulkanAllocation *allocation = vulkan_heap_allocation(heap, handle);
    size_t offset = (uintptr_t)handle & (((uintptr_t)1 << OFFSET_BITS) - 1);
    size_t index = MIN(offset / allocation->spans[0].bytes, allocation->span_count - 1);
    VulkanSpan span = allocation->spans[index];
    offset -= index * allocation->spans[0].bytes;
    INVARIANT(offset <= span.bytes);
    return (VulkanSpan){span.buffer, span.offset + offset, span.bytes - offset};
}

Address vulkan_heap_address(const VulkanHeap *heap, const void *handle) {
    if (handle == NULL) {
        return 0;
    }
    VulkanSpan span = vulkan_heap_span(heap, handle);
    return span.buffer->address + span.offset;
}
