#include "engine/runner.h"

#include <inttypes.h>

#include "config/base/numbers.h"
#include "kernels/profile/profile.h"

// The host's memory is shared with everything else, so by default the pool takes little of it.
#define HOST_POOL_BYTES ((size_t)2 << 30)

// Rows that take as long to compute as the weights take to read, on the low side. They decide how
// unlikely a guess may be and still get a row.
enum {
    GPU_WEIGHT_ROWS = 64,
    CPU_WEIGHT_ROWS = 6,
    QUANTIZED_WEIGHT_ROWS_DIVISOR = 2,
};

static Format choose_format(Precision precision, Format automatic) {
    switch (precision) {
    case PRECISION_FLOAT32:
        return FORMAT_F32;
    case PRECISION_FLOAT16:
        return FORMAT_F16;
    case PRECISION_BFLOAT16:
        return FORMAT_BF16;
    case PRECISION_FP8:
        return FORMAT_FP8;
    default:
        return automatic;
    }
}

static int32_t choose_number(int32_t setting, int32_t automatic) {
    return setting > 0 ? setting : automatic;
}

Status runner_open(Runner *runner, const char *path, const Settings *settings, Error *error) {
    TRY(model_open(path, &runner->model, error));
    if (settings->quantization == PRECISION_FP8) {
        TRY(error_wrap(error, model_choose_fp8(runner->model, error), "--quantization fp8"));
    }
    const ModelShape *shape = model_shape(runner->model);
    if (settings->max_model_len > shape->context) {
        return error_set(error, STATUS_INVALID,
                         "--max-model-len is %d, but the model's context is %d tokens",
                         settings->max_model_len, shape->context);
    }
    BackendOptions options = {
        .format = choose_format(settings->dtype, shape->plain_format),
        .device_index = settings->device.index,
        .threads = settings->threads,
        .deterministic = settings->deterministic,
    };
    TRY(backend_open(settings->device.kind, &options, &settings->log, &runner->backend, error));
    return settings->profile != NULL ? profile_wrap(settings->profile, &runner->backend, error)
                                     : STATUS_OK;
}

void runner_close(Runner *runner) {
    if (runner->model != NULL) {
        model_free(runner->model);
    }
    if (runner->backend != NULL) {
        runner->backend->operations->close(runner->backend);
    }
    *runner = (Runner){0};
}

static int32_t weight_rows(const Runner *runner) {
    int32_t rows = runner->backend->is_accelerator ? GPU_WEIGHT_ROWS : CPU_WEIGHT_ROWS;
    bool is_quantized = format_is_quantized(model_shape(runner->model)->format);
    return is_quantized ? rows / QUANTIZED_WEIGHT_ROWS_DIVISOR : rows;
}

static void choose_limits(Runner *runner, const Settings *settings) {
    const Backend *backend = runner->backend;
    int32_t sequences = choose_number(settings->max_num_seqs, backend->default_sequences);
    runner->step_rows =
        choose_number(settings->max_num_batched_tokens, MAX(backend->default_rows, sequences));
    runner->steps_in_flight = backend->steps_in_flight;
    runner->is_shared = settings->tenants != NULL;
    runner->weight_rows = settings->speculation == SPECULATION_NGRAM ? weight_rows(runner) : 0;
    sequences = MIN(sequences, runner->step_rows); // Each one that is decoding needs a row.
    runner->limits = (StepLimits){
        .rows = ROUND_UP(runner->step_rows, BACKEND_WIDTH_UNIT),
        .sequences = sequences,
        .length = choose_number(settings->max_model_len, model_shape(runner->model)->context),
        .bans = sequences * RUNNER_BANS_PER_SEQUENCE,
        .block_size = choose_number(settings->block_size, backend->default_block_size),
        .kv_format = choose_format(settings->kv_cache_dtype, backend->default_kv_format),
    };
}

size_t runner_token_bytes(const Runner *runner) {
    const ModelShape *shape = model_shape(runner->model);
    size_t numbers = (size_t)2 * shape->layers * shape->kv_heads * shape->head_size;
    return format_bytes(runner->limits.kv_format, numbers);
}

// What the pool may take when its size is not given.
static size_t default_pool_bytes(const Runner *runner, const Settings *settings,
                                 DeviceMemory memory) {
    if (runner->backend->is_accelerator) {
        size_t spare = (size_t)((1 - settings->gpu_memory_utilization) * (double)memory.total);
        return memory.free > spare ? memory.free - spare : 0;
    }
    // Room for a length that was asked for, with its last block and the null block.
    size_t tokens = (size_t)settings->max_model_len + (size_t)2 * runner->limits.block_size;
    size_t wanted = MAX(HOST_POOL_BYTES, tokens * runner_token_bytes(runner));
    return MIN(wanted, memory.free / 2);
}

static Status size_pool(Runner *runner, const Settings *settings, Error *error) {
    DeviceMemory memory = runner->backend->operations->memory(runner->backend);
    int64_t block_size = runner->limits.block_size;
    size_t block_bytes = block_size * runner_token_bytes(runner);
    bool is_given = settings->kv_cache_tokens > 0;
    size_t bytes = is_given ? memory.free : default_pool_bytes(runner, settings, memory);
    int64_t most = MIN((int64_t)(bytes / block_bytes) - 1, RUNNER_MAX_BLOCKS);
    if (most < 1) {
        return error_set(error, STATUS_TOO_LARGE,
                         "no memory is left for the KV cache: %.1f of %.1f GiB is free%s",
                         (double)memory.free / RUNNER_GIB, (double)memory.total / RUNNER_GIB,
                         runner->backend->is_accelerator ? "; see --gpu-memory-utilization" : "");
    }
    if (settings->kv_cache_tokens > most * block_size) {
        return error_set(error, STATUS_TOO_LARGE,
                         "--kv-cache-tokens is %" PRId64 ", but there is room for %" PRId64,
                         settings->kv_cache_tokens, most * block_size);
    }
    runner->block_count =
        (int32_t)(is_given ? DIVIDE_UP(settings->kv_cache_tokens, block_size) : most);
    return STATUS_OK;
}

static Status fit_length(Runner *runner, const Settings *settings, Error *error) {
    int32_t pool_tokens = runner->block_count * runner->limits.block_size;
    if (settings->max_model_len > pool_tokens) {
        return error_set(error, STATUS_TOO_LARGE,
                         "--max-model-len is %d, but the KV cache holds %d tokens",
                         settings->max_model_len, pool_tokens);
    }
    runner->max_model_len = MIN(runner->limits.length, pool_tokens);
    if (runner->max_model_len < runner->limits.length) {
        log_warning(&settings->log, "max-model-len is cut from %d to the KV cache's %d tokens",
                    runner->limits.length, pool_tokens);
    }
    return STATUS_OK;
}

Status runner_load(Runner *runner, const Settings *settings, Error *error) {
    Backend *backend = runner->backend;
    choose_limits(runner, settings);
    TRY(model_load(runner->model, backend, error));
    TRY(model_prepare(runner->model, &runner->limits, error));
    TRY(size_pool(runner, settings, error));
    TRY(fit_length(runner, settings, error));
    return backend->operations->create_kv_pool(backend, model_shape(runner->model)->layers,
                                               runner->block_count + 1, &runner->pool, error);
}

void runner_copy_state(Runner *runner, int32_t from_slot, int32_t to_slot) {
    runner->backend->operations->copy_state(runner->backend, from_slot, to_slot);
}

void runner_move_blocks(Runner *runner, const BlockMove *moves, int32_t count) {
    runner->backend->operations->move_blocks(runner->backend, model_rotation(runner->model), moves,
                                             count);
}

void runner_plan(Runner *runner, const StepBatch *batch) {
    runner->backend->operations->plan(runner->backend, batch);
}

void runner_set_history(Runner *runner, int32_t slot, const int32_t *tokens, int32_t prompt_count,
                        int32_t count) {
    runner->backend->operations->set_history(runner->backend, slot, tokens, prompt_count, count);
}

void runner_forward(Runner *runner) {
    model_forward(runner->model);
}

Status runner_wait(Runner *runner, const StepResult **results, Error *error) {
    return runner->backend->operations->wait(runner->backend, results, error);
}

void runner_sample(Runner *runner, int32_t sample_count, const uint32_t *masks,
                   int32_t mask_count) {
    if (mask_count > 0) {
        runner->backend->operations->set_masks(runner->backend, masks, mask_count);
    }
    model_sample(runner->model, sample_count);
    runner->backend->operations->fence(runner->backend);
}
