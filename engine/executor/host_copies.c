#include "engine/executor/host_copies.h"

#include "config/base/numbers.h"
#include "engine/executor/arena_pages.h"

// Goes through an entry, a run of neighbouring units at a time.
typedef struct {
    const HostTier *tier;
    const HostMemory *memory;
    int32_t unit; // The first after the run.
    int32_t units_left;
    char *address;
    size_t bytes; // That are left of the run.
} EntryCursor;

static void begin_run(EntryCursor *cursor) {
    cursor->address = host_memory_unit(cursor->memory, cursor->unit);
    int32_t beside;
    do {
        cursor->bytes += HOST_UNIT_BYTES;
        beside = cursor->unit + 1;
        cursor->unit = cursor->tier->next[cursor->unit];
    } while (--cursor->units_left > 0 && cursor->unit == beside && beside % HOST_CHUNK_UNITS != 0);
}

// The stage's part, with no address.
static StridedCopy shape_of(const Stage *stage, bool is_state) {
    const Instance *instance = stage->instance;
    if (is_state) {
        size_t bytes = instance->limits.state_size * sizeof(float);
        return (StridedCopy){.pitch = bytes, .width = bytes, .rows = bytes > 0};
    }
    return (StridedCopy){.pitch = instance->page_bytes * instance->kv_blocks,
                         .width = instance->page_bytes,
                         .rows = stage->kv_rows};
}

size_t host_copies_bytes(const Runner *runner, bool is_state) {
    size_t bytes = 0;
    for (int32_t i = 0; i < runner->stage_count; i++) {
        StridedCopy part = shape_of(&runner->stages[i], is_state);
        bytes += part.width * part.rows;
    }
    return bytes;
}

// Each copy has as many whole rows as the run has room for, or else a piece of one.
static void list_part(EntryCursor *cursor, int32_t stage, StridedCopy part, StageCopyList *list) {
    for (size_t done = 0; done < part.width * part.rows;) {
        if (cursor->bytes == 0) {
            begin_run(cursor);
        }
        size_t row = done / part.width;
        size_t offset = done % part.width;
        StridedCopy copy = {
            .host = cursor->address,
            .device = part.device + row * part.pitch + offset,
            .pitch = part.pitch,
            .width = MIN(part.width - offset, cursor->bytes),
            .rows = offset > 0 ? 1 : MIN(MAX(cursor->bytes / part.width, 1), part.rows - row),
        };
        ARRAY_APPEND(list, (StageCopy){stage, copy});
        cursor->address += copy.width * copy.rows;
        cursor->bytes -= copy.width * copy.rows;
        done += copy.width * copy.rows;
    }
}

void host_copies_list(const Runner *runner, const HostTier *tier, const HostMemory *memory,
                      const HostCopy *what, StageCopyList *list) {
    EntryCursor cursor = {tier, memory, what->entry->first_unit,
                          .units_left = what->entry->unit_count};
    for (int32_t i = 0; i < runner->stage_count; i++) {
        const Stage *stage = &runner->stages[i];
        StridedCopy part = shape_of(stage, what->is_state);
        if (part.rows > 0) {
            const Instance *instance = stage->instance;
            size_t index =
                what->is_state ? what->number : arena_page_of(runner, stage, what->number);
            char *pool = what->is_state ? (char *)instance->state_pool : instance->kv_pool;
            part.device = pool + index * part.width;
            list_part(&cursor, i, part, list);
        }
    }
}
