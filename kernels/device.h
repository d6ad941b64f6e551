// A card or the host: the memory, the stream, the threads and the scratch memory that the instances
// on it share. One thread at a time may call a device and all of its instances.
#pragma once

#include "config/settings.h"

enum {
    BACKEND_ALIGNMENT = 256, // Of a view's offset, in bytes.
    BACKEND_ALLOCATION_UNIT = 4096,
    BACKEND_GRANULE = 2 << 20, // Divides every address and size that is reserved or committed.
    BACKEND_WIDTH_UNIT = 8,    // Divides every head size and every width of activations.
    BACKEND_MAX_HEAD_SIZE = 512,
    BACKEND_FP8_BLOCK_UNIT = 128,
    BACKEND_MAX_STEPS_IN_FLIGHT = 2,
    BACKEND_QUERY_ROWS = 64, // An encoder's step of up to so many may be recorded.
    BACKEND_NULL_BLOCK = 0,  // Belongs to no sequence: padding may be written there.
    BACKEND_NULL_STATE = 0,  // The slot of state that belongs to no sequence.
};

typedef struct Buffer Buffer; // Device memory.
typedef struct DeviceOperations DeviceOperations;
typedef struct MovableMemory MovableMemory;
typedef struct Scratch Scratch;

// Dense rows, somewhere in a buffer. A zeroed view means "absent".
typedef struct {
    Buffer *buffer;
    size_t offset;
} View;

static inline void *view_address(View view) {
    return view.buffer != NULL ? (char *)view.buffer + view.offset : NULL;
}

typedef struct {
    size_t total;
    size_t free;
} DeviceMemory;

// Rows of `width` bytes, which are `pitch` apart on the device and follow one another on the host.
typedef struct {
    char *host;
    char *device;
    size_t pitch;
    size_t width;
    size_t rows;
} StridedCopy;

typedef struct {
    int32_t index;
    int32_t threads;
    // A row's activations, KV, logits and result must then be the same bits whatever else is in its
    // batch, however its sequence was cut into chunks, whichever blocks and slot it has, and
    // whatever `rows`, `sequences` and `length` are in the StepLimits. They may still depend on the
    // device, the formats and the block size. The CPU's backends are always so.
    bool deterministic;
    KernelSet kernel_set;
    // For tests of the CPU: 0 uses its best kernels, and each step up rules out a newer family:
    // AVX-512, then AVX2.
    int32_t kernel_generations_back;
    bool poses_as_gpu;        // For tests of Vulkan: software then takes a GPU's tiles.
    size_t pool_buffer_bytes; // For tests of Vulkan: if not 0, the most in one buffer of a pool.
    int32_t rival_threads;    // Of the CPU against which DEVICE_AUTO times an integrated GPU.
    bool needs_hardware;      // A Vulkan device that is software counts as none.
    bool disables_fusion;     // Every operation is then composed of primitives.
    bool disables_cascade;    // Each decode then reads all its keys, even those that others share.
} DeviceOptions;

typedef struct {
    const DeviceOperations *operations;
    DeviceKind kind; // As device_open found it.
    DeviceOptions options;
    char description[128]; // For the log, as in "cuda:0 (NVIDIA H100 80GB HBM3)".
    bool is_accelerator;
    bool shares_host_memory; // It is an accelerator with none of its own, as an integrated GPU is.
    int32_t steps_in_flight; // 1 if the operations run as they are called.
    // If so, a matrix whose parts are all FP8, and whose inputs are a multiple of 16, rounds each
    // 16-bit row of its input as `to_fp8` rounds an output's weights. Its sums keep about 14 bits.
    // All its parts must have scales for blocks of a multiple of 8 outputs, or, outside a group, at
    // most one scale an output. Every other FP8 product takes its inputs as they are, and a GPU
    // then rounds the scale and the weight to 16 bits.
    bool rounds_inputs_to_fp8;
    // Bytes a second, and operations on 16-bit numbers a second; 0 if not known.
    double peak_bandwidth;
    double peak_arithmetic;

    // What suits it when the settings leave these open.
    int32_t default_block_size;
    int32_t default_sequences;
    int32_t default_rows;

    int32_t instance_count;
    bool is_released;
    size_t allocated_bytes; // By its instances, and as scratch memory.
    Scratch *scratch;       // The largest, or NULL.
    MovableMemory *movable; // Where all that is allocated lies, or NULL: see movable.h.
} Device;

// Opens the device that was chosen. For DEVICE_AUTO, logs which one it took and why.
Status device_open(DeviceKind kind, const DeviceOptions *options, const Log *log, Device **device,
                   Error *error);
// It closes once it has no instances.
void device_release(Device *device);
DeviceMemory device_memory(Device *device);
// Of the host's memory, within any limit on the process's group.
size_t device_host_total(void);

// If not, each model has a KV pool of its own, and its weights stay where they are.
bool device_can_reserve(const Device *device);
// A range of addresses, which has no memory until a part is committed. Each part is decommitted as
// it was committed, by any device of the same card, once no queued work touches it.
Status device_reserve(Device *device, size_t bytes, char **base, Error *error);
void device_unreserve(Device *device, char *base, size_t bytes);
Status device_commit(Device *device, char *address, size_t bytes, Error *error);
void device_decommit(Device *device, char *address, size_t bytes);

// Waits for the queued work.
Status device_finish(Device *device, Error *error);
// A card may be opened many times, so that several threads can use it. Those devices that have
// joined one `leader` queue their work in one order, and are then for one thread. The leader's own
// work stays apart. With NULL, it leaves again. Its work must have finished.
void device_join(Device *device, Device *leader);

Device *device_open_reference(void);
Device *device_open_cpu(const DeviceOptions *options);
// STATUS_NOT_FOUND means no driver or no card. Exists only when PAGODA_CUDA is defined.
Status device_open_cuda(const DeviceOptions *options, Device **device, Error *error);
// Likewise, with PAGODA_VULKAN.
Status device_open_vulkan(const DeviceOptions *options, Device **device, Error *error);
