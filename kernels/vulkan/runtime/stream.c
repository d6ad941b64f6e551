#include "kernels/vulkan/runtime/stream.h"

#include <stdlib.h>
#include <string.h>

#include "config/base/numbers.h"

enum {
    // The device starts on a long step while the rest is queued, and no submission is so long that
    // a desktop's driver takes it for a hang.
    BATCH_DISPATCHES = 64,
    QUERIES = 1 << 16,
    RESET_QUERIES = 1 << 10, // At a time.
    COMPUTE = VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT,
    TRANSFER = VK_PIPELINE_STAGE_TRANSFER_BIT,
    HOST = VK_PIPELINE_STAGE_HOST_BIT,
};

static void allocate_commands(Stream *stream, uint32_t count, VkCommandBuffer *commands) {
    VulkanDriver *driver = stream->driver;
    VkCommandBufferAllocateInfo info = {VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO,
                                        .commandPool = stream->pool, .commandBufferCount = count};
    if (driver->status == STATUS_OK) {
        driver_check(driver, driver->AllocateCommandBuffers(driver->device, &info, commands),
                     "make room for commands");
    }
}

Status stream_open(Stream *stream, VulkanHeap *heap, Error *error) {
    VulkanDriver *driver = heap->driver;
    *stream = (Stream){driver, heap, .last_stages = COMPUTE | TRANSFER};
    pipelines_open(&stream->pipelines, driver);
    VkCommandPoolCreateInfo pool = {VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO, NULL,
                                    VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT,
                                    driver->queue_family};
    driver_check(driver, driver->CreateCommandPool(driver->device, &pool, NULL, &stream->pool),
                 "start");
    allocate_commands(stream, STREAM_BATCHES, stream->batches);
    VkSemaphoreTypeCreateInfo type = {VK_STRUCTURE_TYPE_SEMAPHORE_TYPE_CREATE_INFO,
                                      .semaphoreType = VK_SEMAPHORE_TYPE_TIMELINE};
    VkSemaphoreCreateInfo timeline = {VK_STRUCTURE_TYPE_SEMAPHORE_CREATE_INFO, .pNext = &type};
    driver_check(driver,
                 driver->CreateSemaphore(driver->device, &timeline, NULL, &stream->timeline),
                 "start");
    TRY(driver_status(driver, error));
    return vulkan_heap_allocate_host(heap, (size_t)STREAM_STAGING_PARTS * STREAM_STAGING_BYTES,
                                     &stream->staging, error);
}

void stream_close(Stream *stream) {
    VulkanDriver *driver = stream->driver;
    if (driver != NULL) {
        driver->DeviceWaitIdle(driver->device);
        driver->DestroyQueryPool(driver->device, stream->queries, NULL);
        driver->DestroySemaphore(driver->device, stream->timeline, NULL);
        driver->DestroyCommandPool(driver->device, stream->pool, NULL);
        vulkan_heap_release(stream->heap, stream->staging);
        pipelines_close(&stream->pipelines);
    }
}

void stream_wait(Stream *stream, StreamMark mark) {
    VulkanDriver *driver = stream->driver;
    VkSemaphoreWaitInfo info = {VK_STRUCTURE_TYPE_SEMAPHORE_WAIT_INFO, .semaphoreCount = 1,
                                .pSemaphores = &stream->timeline, .pValues = &mark};
    // After a failure the mark may never come, but what was submitted may still use its memory.
    if (driver->status != STATUS_OK) {
        driver->DeviceWaitIdle(driver->device);
    } else if (mark > stream->finished) {
        driver_check(driver, driver->WaitSemaphores(driver->device, &info, UINT64_MAX),
                     "finish its work");
        stream->finished = mark;
    }
}

static void begin(Stream *stream, VkCommandBuffer commands, VkCommandBufferUsageFlags usage) {
    VulkanDriver *driver = stream->driver;
    VkCommandBufferBeginInfo info = {VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO, .flags = usage};
    if (driver->status == STATUS_OK) {
        driver_check(driver, driver->BeginCommandBuffer(commands, &info), "begin its commands");
        stream->open = commands;
    }
}

// Returns whether commands can be added to `open`.
static bool open_batch(Stream *stream) {
    if (stream->open == NULL && stream->driver->status == STATUS_OK) {
        StreamMark mark = stream->submitted + 1;
        stream_wait(stream, mark - MIN(mark, STREAM_BATCHES));
        begin(stream, stream->batches[mark % STREAM_BATCHES],
              VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT);
    }
    return stream->driver->status == STATUS_OK;
}

static VkAccessFlags accesses(VkPipelineStageFlags stages, bool reads) {
    VkAccessFlags writing = (stages & COMPUTE ? VK_ACCESS_SHADER_WRITE_BIT : 0) |
                            (stages & TRANSFER ? VK_ACCESS_TRANSFER_WRITE_BIT : 0);
    VkAccessFlags reading = (stages & COMPUTE ? VK_ACCESS_SHADER_READ_BIT : 0) |
                            (stages & TRANSFER ? VK_ACCESS_TRANSFER_READ_BIT : 0) |
                            (stages & HOST ? VK_ACCESS_HOST_READ_BIT : 0);
    return writing | (reads ? reading : 0);
}

// Each barrier names only the stage before it, and those before that are chained to it.
static void barrier(Stream *stream, VkPipelineStageFlags stage) {
    VkMemoryBarrier memory = {VK_STRUCTURE_TYPE_MEMORY_BARRIER, NULL,
                              accesses(stream->last_stages, false), accesses(stage, true)};
    stream->driver->CmdPipelineBarrier(stream->open, stream->last_stages, stage, 0, 1, &memory, 0,
                                       NULL, 0, NULL);
    stream->last_stages = stage != HOST ? stage : stream->last_stages;
}

// The open batch, and then any recording.
static void submit(Stream *stream, VkCommandBuffer recording) {
    VulkanDriver *driver = stream->driver;
    if (open_batch(stream) &&
        driver_check(driver, driver->EndCommandBuffer(stream->open), "end its commands")) {
        VkTimelineSemaphoreSubmitInfo mark = {
            VK_STRUCTURE_TYPE_TIMELINE_SEMAPHORE_SUBMIT_INFO, .signalSemaphoreValueCount = 1,
            .pSignalSemaphoreValues = &(StreamMark){stream->submitted + 1}};
        VkSubmitInfo info = {VK_STRUCTURE_TYPE_SUBMIT_INFO,
                             &mark,
                             .commandBufferCount = recording != NULL ? 2 : 1,
                             .pCommandBuffers = (VkCommandBuffer[]){stream->open, recording},
                             .signalSemaphoreCount = 1,
                             .pSignalSemaphores = &stream->timeline};
        driver_check(driver, driver->QueueSubmit(driver->queue, 1, &info, VK_NULL_HANDLE),
                     "take its work");
    }
    stream->submitted++;
    stream->open = NULL;
    stream->open_dispatches = 0;
}

StreamMark stream_fence(Stream *stream) {
    if (open_batch(stream)) {
        barrier(stream, HOST);
    }
    submit(stream, NULL);
    return stream->submitted;
}

void stream_dispatch(Stream *stream, const Kernel *kernel, DispatchGrid grid, const void *arguments,
                     size_t bytes) {
    const VulkanDriver *driver = stream->driver;
    VkPipeline pipeline = pipelines_get(&stream->pipelines, kernel);
    if (!open_batch(stream)) {
        return;
    }
    if (!grid.is_beside) {
        barrier(stream, COMPUTE);
    }
    driver->CmdBindPipeline(stream->open, VK_PIPELINE_BIND_POINT_COMPUTE, pipeline);
    driver->CmdPushConstants(stream->open, stream->pipelines.layout, VK_SHADER_STAGE_COMPUTE_BIT, 0,
                             (uint32_t)bytes, arguments);
    driver->CmdDispatch(stream->open, grid.x, MAX(grid.y, 1), MAX(grid.z, 1));
    if (!stream->is_recording && ++stream->open_dispatches == BATCH_DISPATCHES) {
        submit(stream, NULL);
    }
}

static void copy_span(Stream *stream, VulkanSpan to, VulkanSpan from, size_t bytes,
                      bool is_beside) {
    if (open_batch(stream)) {
        if (!is_beside) {
            barrier(stream, TRANSFER);
        }
        stream->driver->CmdCopyBuffer(stream->open, from.buffer->buffer, to.buffer->buffer, 1,
                                      &(VkBufferCopy){from.offset, to.offset, bytes});
    }
}

static VulkanSpan take_staging(Stream *stream, size_t bytes) {
    INVARIANT(bytes > 0 && bytes <= STREAM_STAGING_BYTES && !stream->is_recording);
    if (stream->staging_used + bytes > STREAM_STAGING_BYTES) {
        submit(stream, NULL);
        stream->staging_marks[stream->staging_part] = stream->submitted;
        stream->staging_part = (stream->staging_part + 1) % STREAM_STAGING_PARTS;
        stream->staging_used = 0;
        stream_wait(stream, stream->staging_marks[stream->staging_part]);
    }
    size_t offset = (size_t)stream->staging_part * STREAM_STAGING_BYTES + stream->staging_used;
    stream->staging_used += ROUND_UP(bytes, BACKEND_ALIGNMENT);
    return (VulkanSpan){stream->staging, offset, bytes};
}

char *stream_stage(Stream *stream, VulkanSpan to) {
    VulkanSpan staged = take_staging(stream, to.bytes);
    copy_span(stream, to, staged, to.bytes, false);
    return staged.buffer->mapped + staged.offset;
}

void stream_move(Stream *stream, const void *to, const void *from, size_t bytes, bool is_beside) {
    for (size_t done = 0, piece; done < bytes; done += piece, is_beside = true) {
        VulkanSpan target = vulkan_heap_span(stream->heap, (const char *)to + done);
        VulkanSpan source = vulkan_heap_span(stream->heap, (const char *)from + done);
        piece = MIN(bytes - done, MIN(target.bytes, source.bytes));
        INVARIANT(piece > 0);
        copy_span(stream, target, source, piece, is_beside);
    }
}

// As much from there as one copy through the staging memory can take.
static VulkanSpan next_piece(const Stream *stream, const char *handle, size_t bytes) {
    VulkanSpan span = vulkan_heap_span(stream->heap, handle);
    span.bytes = MIN(MIN(span.bytes, bytes), STREAM_STAGING_BYTES);
    return span;
}

static void upload(Stream *stream, const char *to, const char *from, size_t bytes) {
    for (size_t done = 0; done < bytes;) {
        VulkanSpan span = next_piece(stream, to + done, bytes - done);
        memcpy(stream_stage(stream, span), from + done, span.bytes);
        done += span.bytes;
    }
}

static void download(Stream *stream, char *to, const char *from, size_t bytes) {
    for (size_t done = 0; done < bytes;) {
        VulkanSpan span = next_piece(stream, from + done, bytes - done);
        VulkanSpan staged = take_staging(stream, span.bytes);
        copy_span(stream, staged, span, span.bytes, false);
        stream_wait(stream, stream_fence(stream));
        memcpy(to + done, staged.buffer->mapped + staged.offset, span.bytes);
        done += span.bytes;
    }
}

// Only the host can turn ticks into nanoseconds without a dispatch, which would itself take time.
static void settle_readings(Stream *stream) {
    VulkanDriver *driver = stream->driver;
    uint32_t count = stream->reading_count;
    if (count == 0) {
        return;
    }
    stream->reading_count = 0;
    stream_wait(stream, stream_fence(stream));
    AUTO_FREE uint64_t *times = memory_allocate(count, sizeof *times);
    if (driver->status == STATUS_OK) {
        driver_check(driver,
                     driver->GetQueryPoolResults(driver->device, stream->queries, 0, count,
                                                 count * sizeof *times, times, sizeof *times,
                                                 VK_QUERY_RESULT_64_BIT | VK_QUERY_RESULT_WAIT_BIT),
                     "read its clock");
    }
    for (uint32_t i = 0; i < count; i++) {
        times[i] = (uint64_t)((long double)times[i] * driver->properties.limits.timestampPeriod);
    }
    upload(stream, (char *)stream->readings, (char *)times, count * sizeof *times);
}

void stream_read_clock(Stream *stream, uint64_t *nanoseconds) {
    VulkanDriver *driver = stream->driver;
    if (stream->queries == VK_NULL_HANDLE) {
        VkQueryPoolCreateInfo info = {VK_STRUCTURE_TYPE_QUERY_POOL_CREATE_INFO,
                                      .queryType = VK_QUERY_TYPE_TIMESTAMP, .queryCount = QUERIES};
        driver_check(driver,
                     driver->timestamp_bits > 0
                         ? driver->CreateQueryPool(driver->device, &info, NULL, &stream->queries)
                         : VK_ERROR_FEATURE_NOT_PRESENT,
                     "give --profile a clock");
    }
    if (stream->reading_count == QUERIES ||
        (stream->reading_count > 0 && nanoseconds != stream->readings + stream->reading_count)) {
        settle_readings(stream);
    }
    if (!open_batch(stream)) {
        return;
    }
    stream->readings = nanoseconds - stream->reading_count;
    if (stream->reading_count % RESET_QUERIES == 0) {
        driver->CmdResetQueryPool(stream->open, stream->queries, stream->reading_count,
                                  RESET_QUERIES);
    }
    driver->CmdWriteTimestamp(stream->open, VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, stream->queries,
                              stream->reading_count++);
}

void stream_copy(Stream *stream, void *to, const void *from, size_t bytes) {
    if (!vulkan_heap_is_handle(from)) {
        upload(stream, to, from, bytes);
    } else if (!vulkan_heap_is_handle(to)) {
        settle_readings(stream);
        download(stream, to, from, bytes);
    } else if (to != from) {
        stream_move(stream, to, from, bytes, false);
    }
}

void stream_begin_recording(Stream *stream) {
    VkCommandBuffer recording = NULL;
    allocate_commands(stream, 1, &recording);
    stream->paused = stream->open;
    stream->open = NULL;
    stream->is_recording = true;
    stream->last_stages = COMPUTE | TRANSFER;
    begin(stream, recording, VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT);
}

VkCommandBuffer stream_end_recording(Stream *stream) {
    VulkanDriver *driver = stream->driver;
    VkCommandBuffer recording = stream->open;
    if (driver->status == STATUS_OK) {
        driver_check(driver, driver->EndCommandBuffer(recording), "record a step");
    }
    stream->open = stream->paused;
    stream->is_recording = false;
    stream->last_stages = COMPUTE | TRANSFER;
    return recording;
}

void stream_replay(Stream *stream, VkCommandBuffer recording) {
    submit(stream, recording);
    stream->last_stages = COMPUTE | TRANSFER;
}

void stream_discard(Stream *stream, VkCommandBuffer recording) {
    stream->driver->FreeCommandBuffers(stream->driver->device, stream->pool, 1, &recording);
}
