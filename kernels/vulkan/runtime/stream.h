// The device's work, in one order: each dispatch or copy sees all that was queued before it. Once
// the driver has failed, nothing is queued and nothing is waited for.
#pragma once

#include "kernels/vulkan/runtime/memory.h"
#include "kernels/vulkan/runtime/pipelines.h"

enum {
    STREAM_BATCHES = 32,             // Command buffers that may be on their way.
    STREAM_STAGING_BYTES = 16 << 20, // The most that one stream_stage gives.
    STREAM_STAGING_PARTS = 4,
};

// How far the stream has come: the count of its submissions.
typedef uint64_t StreamMark;

typedef struct {
    VulkanDriver *driver;
    VulkanHeap *heap;
    Pipelines pipelines;

    VkCommandPool pool;
    VkCommandBuffer batches[STREAM_BATCHES];
    VkCommandBuffer open;   // The batch or the recording that work is added to, or NULL.
    VkCommandBuffer paused; // The batch that was open when a recording began.
    bool is_recording;
    int32_t open_dispatches;
    VkPipelineStageFlags last_stages; // That the next command must wait for.
    VkSemaphore timeline;
    StreamMark submitted;
    StreamMark finished;

    // Host memory that copies pass through. Its parts are filled in turn.
    VulkanBuffer *staging;
    StreamMark staging_marks[STREAM_STAGING_PARTS]; // Each part is free again at its mark.
    int32_t staging_part;
    size_t staging_used;

    // Readings of the clock that are still to be put in a run of device memory.
    VkQueryPool queries;
    uint64_t *readings;
    uint32_t reading_count;
} Stream;

// Close it whatever this returns.
Status stream_open(Stream *stream, VulkanHeap *heap, Error *error);
void stream_close(Stream *stream);

typedef struct {
    int32_t x;
    int32_t y; // 0 is taken for 1, as it is for z.
    int32_t z;
    bool is_beside; // It needs nothing of the dispatch before, so the two may run at once.
} DispatchGrid;

void stream_dispatch(Stream *stream, const Kernel *kernel, DispatchGrid grid, const void *arguments,
                     size_t bytes);

// Either end may be the host's. A copy to the host waits.
void stream_copy(Stream *stream, void *to, const void *from, size_t bytes);
// Queues a copy to a span, and returns what it will copy. Fill that before the next call.
char *stream_stage(Stream *stream, VulkanSpan to);
// Copies between two runs of device memory, at once with the copy before if `is_beside`.
void stream_move(Stream *stream, const void *to, const void *from, size_t bytes, bool is_beside);
// As InstanceOperations.read_clock. The device has it by the next copy to the host.
void stream_read_clock(Stream *stream, uint64_t *nanoseconds);

// Dispatches between these two are kept, and not queued.
void stream_begin_recording(Stream *stream);
VkCommandBuffer stream_end_recording(Stream *stream);
void stream_replay(Stream *stream, VkCommandBuffer recording);
void stream_discard(Stream *stream, VkCommandBuffer recording);

// Submits what is queued. Once its mark has been waited for, the host sees what it wrote.
StreamMark stream_fence(Stream *stream);
void stream_wait(Stream *stream, StreamMark mark);
