#include "kernels/host.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "config/base/clock.h"
#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "kernels/sampling.h"

enum {
    HUGE_PAGE = 2 << 20,
    WIDEST_VECTOR = 64,
};

// It is not cleared, so it costs nothing until used. A vector that begins in it may be loaded
// whole.
Status host_allocate(Device *device, size_t bytes, void **memory, Error *error) {
    (void)device;
    bool huge = bytes >= HUGE_PAGE;
    if (posix_memalign(memory, huge ? HUGE_PAGE : BACKEND_ALIGNMENT, bytes + WIDEST_VECTOR) != 0) {
        return error_set(error, STATUS_TOO_LARGE, "cannot allocate %zu MiB of memory", bytes >> 20);
    }
    if (huge) {
        madvise(*memory, bytes, MADV_HUGEPAGE); // Only a hint.
    }
    return STATUS_OK;
}

void host_free(Device *device, void *memory) {
    (void)device;
    free(memory);
}

void host_copy(Device *device, void *to, const void *from, size_t bytes, bool waits) {
    (void)device;
    (void)waits;
    memmove(to, from, bytes);
}

void host_copy_strided(Device *device, const StridedCopy *copy, bool to_host) {
    (void)device;
    for (size_t row = 0; row < copy->rows; row++) {
        char *packed = copy->host + row * copy->width;
        char *spread = copy->device + row * copy->pitch;
        memcpy(to_host ? packed : spread, to_host ? spread : packed, copy->width);
    }
}

// All of it can be read, so that a vector which begins in a committed part may be loaded whole.
Status host_reserve(Device *device, size_t bytes, char **base, Error *error) {
    (void)device;
    char *start = mmap(NULL, bytes + HUGE_PAGE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) {
        return error_set(error, STATUS_TOO_LARGE, "cannot reserve %zu MiB of addresses",
                         bytes >> 20);
    }
    size_t before = -(uintptr_t)start % HUGE_PAGE;
    *base = start + before;
    munmap(start, before);
    munmap(*base + bytes, HUGE_PAGE - before);
    madvise(*base, bytes, MADV_HUGEPAGE); // Only a hint.
    return STATUS_OK;
}

void host_unreserve(Device *device, char *base, size_t bytes) {
    (void)device;
    munmap(base, bytes);
}

Status host_commit(Device *device, char *address, size_t bytes, Error *error) {
    (void)device;
    return mprotect(address, bytes, PROT_READ | PROT_WRITE) == 0
               ? STATUS_OK
               : error_set(error, STATUS_TOO_LARGE, "cannot allocate %zu MiB of memory",
                           bytes >> 20);
}

void host_decommit(Device *device, char *address, size_t bytes) {
    (void)device;
    madvise(address, bytes, MADV_DONTNEED);
    mprotect(address, bytes, PROT_READ);
}

void host_close(Instance *instance) {
    Host *host = (Host *)instance;
    random_stocks_free(&host->stocks);
    free(host->steps);
    free(host->rows);
    free(host->sequences);
    free(host->blocks);
    free(host->samples);
    free(host->results);
    free(host->bans);
    free(host->biases);
    free(host->masks);
    free(host->pools);
    free(host->pooled);
    free(host->speculation);
    free(host->last_tokens);
    free(host->accepted);
    free(host->histories);
    free(host);
}

// Counts no other process: the system's own figure for free memory leaves out the page cache, which
// loading a model has just filled.
DeviceMemory host_memory(Device *device) {
    size_t total = device_host_total();
    size_t used = device->allocated_bytes;
    return (DeviceMemory){.total = total, .free = total - MIN(used, total)};
}

void *host_dummy_weights(Host *host, MatrixPart *part) {
    if (part->random_deviation <= 0) {
        return NULL;
    }
    RandomStock stock = random_stock_for(&host->stocks, part);
    size_t count = ROUND_UP((size_t)part->weights.rows * part->weights.columns, BACKEND_WIDTH_UNIT);
    char *weights = memory_allocate(format_bytes(stock.format, count), 1);
    random_stock_draw(&stock, 0, count, weights);
    part->weights.data = weights;
    return weights;
}

Status host_load_matrix_group(Instance *instance, MatrixKind kind, const MatrixPart *parts,
                              int32_t part_count, int32_t count, MatrixGroup **group,
                              Error *error) {
    HostGroup *own = NULL;
    TRY(instance_reserve(instance, sizeof *own + count * sizeof(Matrix *), &own, error));
    own->shape = (MatrixGroup){matrix_of_parts(parts, part_count), count};
    *group = &own->shape;
    for (int32_t i = 0; i < count; i++) {
        TRY(instance->operations->load_matrix(instance, kind, parts + i * part_count, part_count,
                                              &own->members[i], error));
    }
    return STATUS_OK;
}

Status host_prepare(Instance *instance, Error *error) {
    const StepLimits *limits = &instance->limits;
    Host *host = (Host *)instance;
    size_t rows = (size_t)limits->rows;
    size_t slots = (size_t)limits->sequences;
    host->rows = memory_allocate(rows, sizeof *host->rows);
    host->steps = memory_allocate(rows * 2 * limits->linear.heads, sizeof *host->steps);
    host->results = memory_allocate(rows, sizeof *host->results);
    instance->pooled = host->pooled = memory_allocate(slots * limits->pooled_width, sizeof(float));
    host->last_tokens =
        memory_allocate(slots * (1 + STEP_MAX_DRAFT_TOKENS), sizeof *host->last_tokens);
    host->accepted = memory_allocate(slots, sizeof *host->accepted);
    host->histories = calloc(slots * (size_t)limits->vocabulary, sizeof *host->histories);
    if (host->histories == NULL) {
        return error_set(error, STATUS_TOO_LARGE, "not enough memory for %zu sequences", slots);
    }
    size_t given = (size_t)limits->given_rows * limits->hidden;
    return instance_reserve(instance, given * sizeof(float), &host->given, error);
}

static char *page_of(const Host *host, int32_t row, int32_t block) {
    return host->base.kv_pool +
           ((size_t)row * host->base.kv_blocks + block) * host->base.page_bytes;
}

char *host_kv_tile(const Host *host, const AttentionSpec *spec, const int32_t *blocks,
                   int32_t position, HostKvPart part, int32_t head) {
    const StepLimits *limits = &host->base.limits;
    size_t tile = (size_t)part * spec->kv_heads + head;
    return page_of(host, spec->row, blocks[position / limits->block_size]) +
           format_bytes(limits->kv_format,
                        (spec->offset + tile * spec->head_size) * limits->block_size);
}

const AttentionSpec *host_copy_block(const Host *host, int32_t row, const BlockMove *move) {
    INVARIANT(move->distance == 0 || host->base.group_count == 1);
    if (move->to != move->from) {
        memcpy(page_of(host, row, move->to), page_of(host, row, move->from), host->base.page_bytes);
    }
    for (int32_t i = 0; i < host->base.limits.attention_count && move->distance != 0; i++) {
        const AttentionSpec *spec = host_spec(host, i);
        if (spec->row == row && spec->rope.frequencies.buffer != NULL) {
            return spec;
        }
    }
    return NULL;
}

// Frees `old`, and returns a copy of the items.
static void *replace(void *old, const void *items, size_t count, size_t size) {
    free(old);
    return memory_copy(items, count, size);
}

static size_t block_count(const Host *host, const StepSequence *sequence) {
    return (size_t)step_table_length(sequence, host->base.limits.block_size);
}

static void plan_rows(Host *host, const StepBatch *batch) {
    size_t total = 0;
    for (int32_t i = 0; i < batch->sequence_count; i++) {
        total += host->base.group_count * block_count(host, &batch->sequences[i]);
    }
    host->blocks = memory_grow(host->blocks, &host->block_capacity, total, sizeof *host->blocks);

    host->sequences =
        replace(host->sequences, batch->sequences, batch->sequence_count, sizeof(StepSequence));
    int32_t *blocks = host->blocks;
    for (int32_t i = 0; i < batch->sequence_count; i++) {
        const StepSequence *sequence = &batch->sequences[i];
        size_t count = block_count(host, sequence);
        for (int32_t group = 0; group < host->base.group_count; group++, blocks += count) {
            host->sequences[i].blocks[group] =
                memcpy(blocks, sequence->blocks[group], count * sizeof *blocks);
        }
        for (int32_t j = 0; j < sequence->row_count; j++) {
            int32_t token = batch->tokens[sequence->first_row + j];
            int32_t position = sequence->length - sequence->row_count + j;
            host->rows[sequence->first_row + j] = (HostRow){
                .token = token < 0 ? host->last_tokens[STEP_LAST_SAMPLED(token)] : token,
                .position = position,
                .place = step_place(batch, sequence->first_row + j, position),
                .sequence = &host->sequences[i],
            };
        }
    }
    host->row_count = batch->row_count;
    host->sequence_count = batch->sequence_count;
}

const float *host_given_row(const Host *host, int32_t row) {
    int32_t index = host->rows[row].token - STEP_FIRST_GIVEN;
    return index >= 0 ? host->given + (size_t)index * host->base.limits.hidden : NULL;
}

int32_t host_row_token(const Host *host, int32_t row) {
    return host->rows[row].token < STEP_FIRST_GIVEN ? host->rows[row].token : 0;
}

HostKeys host_visible(const Host *host, const Attention *attention, int32_t row) {
    const HostRow *own = &host->rows[row];
    int32_t window = host_spec(host, attention->layer)->window;
    int32_t end = attention->is_bidirectional ? own->sequence->length : own->position + 1;
    return (HostKeys){window > 0 ? MAX(end - window, 0) : 0,
                      end + (attention->sees_ahead ? own->place.ahead : 0)};
}

static void clip(Bounds bounds, float *values, int32_t count) {
    for (int32_t i = 0; i < count; i++) {
        values[i] = BOUNDS_CLIP(bounds, values[i]);
    }
}

void host_clip_input(Instance *instance, View input, const Matrix *matrix) {
    Format format = instance->activation_format;
    AUTO_FREE float *values = memory_allocate(matrix->inputs, sizeof *values);
    char *stored = view_address(input);
    for (int32_t row = 0; row < ((Host *)instance)->row_count; row++) {
        format_unpack(format, stored, matrix->inputs, values);
        clip(matrix->clipping.input, values, matrix->inputs);
        format_pack(format, values, matrix->inputs, stored);
        stored += format_bytes(format, matrix->inputs);
    }
}

void host_clip_product(Instance *instance, const Matrix *matrix) {
    const Host *host = (Host *)instance;
    const Clipping *clipping = &matrix->clipping;
    int32_t width = matrix->outputs / clipping->parts;
    for (int32_t i = 0; i < host->row_count * clipping->parts; i++) {
        clip(clipping->outputs[i % clipping->parts], host->product + (size_t)i * width, width);
    }
}

void host_add_given(Instance *instance, int32_t offset, View residual) {
    const Host *host = (Host *)instance;
    size_t hidden = instance->limits.hidden;
    float *sums = view_address(residual);
    for (int32_t row = 0; row < host->row_count; row++, sums += hidden) {
        const float *given = host_given_row(host, row);
        for (size_t i = 0; given != NULL && i < hidden; i++) {
            sums[i] += given[offset * hidden + i];
        }
    }
}

void host_add_positions(Instance *instance, View positions, View residual) {
    const Host *host = (Host *)instance;
    size_t hidden = instance->limits.hidden;
    float *sums = view_address(residual);
    for (int32_t row = 0; row < host->row_count; row++, sums += hidden) {
        const float *added = (float *)view_address(positions) + host->rows[row].place.time * hidden;
        for (size_t i = 0; i < hidden; i++) {
            sums[i] += added[i];
        }
    }
}

void host_plan(Instance *instance, const StepBatch *batch) {
    Host *host = (Host *)instance;
    plan_rows(host, batch);
    if (batch->given_count > 0) {
        size_t floats = (size_t)batch->given_count * host->base.limits.hidden;
        memcpy(host->given, batch->given, floats * sizeof(float));
    }
    host->samples = replace(host->samples, batch->samples, batch->sample_count, sizeof(StepSample));
    host->bans = replace(host->bans, batch->bans, batch->ban_count, sizeof(int32_t));
    host->biases = replace(host->biases, batch->biases, batch->bias_count, sizeof(TokenBias));
    host->pools = replace(host->pools, batch->pools, batch->pool_count, sizeof(StepPool));
    host->pool_count = batch->pool_count;
    host_plan_speculation(host, batch);
}

void host_run(Instance *instance, ForwardPass *pass, void *context) {
    (void)instance;
    pass(context);
}

void host_fence(Instance *instance) {
    (void)instance;
}

Status host_wait(Instance *instance, const StepResult **results, Error *error) {
    (void)error;
    *results = ((Host *)instance)->results;
    return STATUS_OK;
}

uint32_t *host_history(const Host *host, int32_t slot) {
    return host->histories + (size_t)slot * (size_t)host->base.limits.vocabulary;
}

void host_project_steps(Instance *instance, View input, const Matrix *matrix) {
    const Host *host = (Host *)instance;
    instance->operations->gemm(instance, input, matrix);
    memcpy(host->steps, host->product, (size_t)host->row_count * matrix->outputs * sizeof(float));
}

void host_read_clock(Instance *instance, uint64_t *nanoseconds) {
    (void)instance;
    *nanoseconds = (uint64_t)(1e9 * clock_seconds());
}

void host_set_history(Instance *instance, int32_t slot, const int32_t *tokens, int32_t prompt_count,
                      int32_t count) {
    Host *host = (Host *)instance;
    uint32_t *history = host_history(host, slot);
    memset(history, 0, (size_t)host->base.limits.vocabulary * sizeof *history);
    sampling_count_history(tokens, prompt_count, count, history);
}

void host_set_masks(Instance *instance, const uint32_t *masks, int32_t count) {
    Host *host = (Host *)instance;
    size_t words = count * STEP_MASK_WORDS(host->base.limits.vocabulary);
    host->masks = replace(host->masks, masks, words, sizeof *masks);
}

const uint32_t *host_mask(const Host *host, const StepSample *sample) {
    return host->masks + sample->mask_index * STEP_MASK_WORDS(host->base.limits.vocabulary);
}

void host_record_choice(const Host *host, const StepSample *sample, int32_t token) {
    host->last_tokens[sample->slot] = token;
    if (sampling_has_penalties(&sample->sampling)) {
        host_history(host, sample->slot)[token]++;
    }
}
