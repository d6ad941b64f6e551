#include "engine/executor/runner.h"

#include <stdlib.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "engine/adapters/fit.h"
#include "engine/executor/arena_pages.h"
#include "engine/executor/memory.h"
#include "engine/executor/speculation.h"
#include "engine/image/processor.h"
#include "engine/models/registry.h"
#include "kernels/profile.h"
#include "scheduler/sequence.h"

enum {
    DEFAULT_ADAPTERS = 32,
    DEFAULT_ADAPTER_RANK = 16,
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

static bool sees_ahead(const Architecture *architecture) {
    bool sees = false;
    for (int32_t i = 0; i < architecture->shape.layers; i++) {
        sees |= architecture->layers[i].sees_ahead;
    }
    return sees;
}

static Status open_model(Runner *runner, const char *path, const Settings *settings, Error *error) {
    bool is_dummy = settings->load_format == LOAD_FORMAT_DUMMY;
    const char *type = settings->weight_type != NULL ? settings->weight_type : "BF16";
    TRY(model_open_with(path, is_dummy ? type : NULL, settings, &runner->model, error));
    runner->model->architecture.takes_adapters = settings->enable_lora;
    if (settings->quantization == PRECISION_FP8) {
        TRY(error_wrap(error, model_choose_fp8(runner->model, error), "--quantization fp8"));
    }
    const ModelShape *shape = model_shape(runner->model);
    rope_fit(&runner->model->architecture.rope,
             choose_number(settings->max_model_len, shape->context));
    VisionReader reader = {path,
                           settings->mmproj,
                           shape->hidden,
                           shape->active_parameters,
                           sees_ahead(&runner->model->architecture),
                           FAMILIES};
    return is_dummy || settings->language_model_only
               ? STATUS_OK
               : vision_open(&reader, &settings->log, &runner->vision, error);
}

Status runner_check_settings(const ModelShape *shape, const Settings *settings, Error *error) {
    if (settings->max_model_len > shape->context && !settings->allow_long_max_model_len) {
        return error_set(error, STATUS_INVALID,
                         "--max-model-len is %d, but the model's context is %d tokens",
                         settings->max_model_len, shape->context);
    }
    int64_t placed = 0;
    for (int32_t i = 0; i < settings->layer_split_count; i++) {
        placed += settings->layer_split[i];
    }
    if (placed > 0 && placed != shape->layers) {
        return error_set(error, STATUS_INVALID,
                         "--layer-split places %lld layers, but the model has %d",
                         (long long)placed, shape->layers);
    }
    if (settings->device_count > shape->layers) {
        return error_set(error, STATUS_INVALID,
                         "--device names %d devices, which is more than the model's layers, %d",
                         settings->device_count, shape->layers);
    }
    if (settings->device_count > 1 && shape->shared_kv_layers + shape->layer_embedding_size > 0) {
        return error_set(error, STATUS_UNSUPPORTED,
                         "--device must name one device for a model whose layers share KV or have "
                         "embeddings of their own");
    }
    if (settings->device_count > 1 && settings->profile != NULL) {
        return error_set(error, STATUS_UNSUPPORTED, "--profile times one device, not several");
    }
    return STATUS_OK;
}

static Format compute_format(const Runner *runner, const Device *device, const Settings *settings) {
    const ModelShape *shape = model_shape(runner->model);
    // Post norms keep activations within float16's range, and it is the more exact of the two.
    if (runner->model->architecture.layers[0].has_post_norms && shape->format == FORMAT_F32 &&
        device->is_accelerator) {
        return choose_format(settings->dtype, FORMAT_F16);
    }
    bool is_too_narrow = shape->outgrows_f16 && shape->plain_format == FORMAT_F16;
    return choose_format(settings->dtype, is_too_narrow ? FORMAT_BF16 : shape->plain_format);
}

// Stages that name one device share it.
static Status open_stage(Runner *runner, const Settings *settings, int32_t stage, Error *error) {
    const DeviceChoice *choice = &settings->devices[stage];
    Device *device = NULL;
    for (int32_t i = 0; i < stage; i++) {
        if (settings->devices[i].kind == choice->kind &&
            settings->devices[i].index == choice->index) {
            device = runner->stages[i].instance->device;
        }
    }
    if (device == NULL) {
        DeviceOptions options = shared_device_options(settings, stage);
        DeviceKind kind =
            runner->shared != NULL ? runner->shared->stages[stage].device->kind : choice->kind;
        TRY(device_open(kind, &options, &settings->log, &device, error));
    }
    runner->stages[stage].architecture = &runner->model->architecture;
    runner->stages[stage].instance =
        instance_open(device, compute_format(runner, device, settings));
    device_release(device);
    return STATUS_OK;
}

Status runner_open(Runner *runner, const char *path, const Settings *settings, Error *error) {
    TRY(open_model(runner, path, settings, error));
    TRY(runner_check_settings(model_shape(runner->model), settings, error));
    int32_t count = MAX(settings->device_count, 1);
    runner->stages = memory_allocate(count, sizeof *runner->stages);
    for (; runner->stage_count < count; runner->stage_count++) {
        TRY(open_stage(runner, settings, runner->stage_count, error));
    }
    runner->instance = runner->stages[0].instance;
    TRY(speculation_open(runner, settings, error));
    const SharedDevices *shared = runner->shared;
    if (shared != NULL && shared->moves_weights) {
        TRY(movable_open(runner->instance->device, shared->grant, shared->context, error));
    }
    return settings->profile != NULL ? profile_open(runner->instance, settings->profile, error)
                                     : STATUS_OK;
}

void runner_close(Runner *runner) {
    vision_close(runner->vision);
    drafter_close(runner->drafter);
    for (int32_t i = 0; i < runner->stage_count; i++) {
        Stage *stage = &runner->stages[i];
        instance_close(stage->instance);
        free(stage->weights.layers);
        free(stage->weights.named.items);
        free(stage->specs);
        free(stage->first_pages);
    }
    model_free(runner->model);
    free(runner->stages);
    if (runner->shared != NULL) {
        runner->shared->host_bytes -= runner->host_bytes;
    }
    free(runner->paged.pages);
    free(runner->paged.sequences);
    free(runner->kv_places);
    free(runner->slot_adapters);
    free(runner->handover.rows);
    free(runner->handover.tokens);
    *runner = (Runner){0};
}

// A step's size must suit it.
static const Device *slowest_device(const Runner *runner) {
    const Device *slowest = runner->instance->device;
    for (int32_t i = 1; i < runner->stage_count; i++) {
        const Device *device = runner->stages[i].instance->device;
        slowest = device->default_rows < slowest->default_rows ? device : slowest;
    }
    return slowest;
}

// A picture that is computed in one step must find room however many sequences are decoding.
static void make_room_for_pictures(Runner *runner, const Settings *settings, int32_t sequences) {
    const Processor *processor = runner->vision != NULL ? vision_processor(runner->vision) : NULL;
    if (processor == NULL || !processor->is_whole) {
        return;
    }
    int32_t least = processor_most_tile_rows(processor) + sequences - 1;
    if (runner->step_rows < least && settings->max_num_batched_tokens > 0) {
        log_info(&settings->log, "a step may have %d tokens, since a picture must fit in one",
                 least);
    }
    runner->step_rows = MAX(runner->step_rows, least);
}

static void choose_limits(Runner *runner, const Settings *settings) {
    const Device *device = slowest_device(runner);
    int32_t sequences = choose_number(settings->max_num_seqs, device->default_sequences);
    runner->step_rows =
        choose_number(settings->max_num_batched_tokens, MAX(device->default_rows, sequences));
    runner->steps_in_flight = runner->stage_count > 1 ? 1 : device->steps_in_flight;
    runner->is_shared = settings->tenants != NULL;
    sequences = MIN(sequences, runner->step_rows); // Each one that is decoding needs a row.
    make_room_for_pictures(runner, settings, sequences);
    runner->limits = (StepLimits){
        .rows = ROUND_UP(runner->step_rows, BACKEND_WIDTH_UNIT),
        .sequences = sequences,
        .length = choose_number(settings->max_model_len, model_shape(runner->model)->context),
        .block_size = choose_number(settings->block_size, device->default_block_size),
    };
    if (shape_is_encoder(model_shape(runner->model))) { // A step must hold the longest input.
        runner->limits.rows =
            MAX(runner->limits.rows, ROUND_UP(runner->limits.length, BACKEND_WIDTH_UNIT));
    }
    if (settings->enable_lora) {
        runner->limits.adapters =
            MIN(choose_number(settings->max_loras, DEFAULT_ADAPTERS), sequences);
        runner->limits.adapter_rank = choose_number(settings->max_lora_rank, DEFAULT_ADAPTER_RANK);
        runner->slot_adapters = memory_allocate(1 + runner->limits.adapters, sizeof(uint64_t));
    }
    runner->state_bytes = format_bytes(FORMAT_F32, model_shape(runner->model)->state_size);
    for (int32_t i = 0; i < runner->stage_count; i++) {
        Stage *stage = &runner->stages[i];
        stage->limits.kv_format =
            choose_format(settings->kv_cache_dtype, stage->instance->default_kv_format);
    }
    runner->limits.kv_format = runner->stages[0].limits.kv_format;
}

size_t runner_token_bytes(const Runner *runner) {
    size_t bytes = 0;
    for (int32_t i = 0; i < runner->stage_count; i++) {
        bytes += stage_token_bytes(&runner->stages[i]);
    }
    return bytes;
}

static Status load_weights(Runner *runner, const Settings *settings, Error *error) {
    if (runner->vision != NULL) {
        TRY(vision_load(runner->vision, runner->instance->device,
                        compute_format(runner, runner->instance->device, settings), error));
    }
    runner_place_layers(runner, settings);
    runner_choose_groups(runner, settings);
    TRY(runner_check_weights(runner, settings, error));
    TRY(runner_expect_weights(runner, error));
    for (int32_t i = 0; i < runner->stage_count; i++) {
        Stage *stage = &runner->stages[i];
        TRY(model_load(runner->model, stage->instance, &stage->weights, error));
    }
    return runner->drafter != NULL ? drafter_load(runner->drafter, error) : STATUS_OK;
}

static Status prepare_stage(Runner *runner, Stage *stage, Error *error) {
    StepLimits limits = runner->limits;
    limits.speculates = runner->speculates;
    limits.sequences = MAX(limits.sequences, runner->drafts.rows);
    limits.bans = limits.sequences * RUNNER_BANS_PER_SEQUENCE;
    limits.kv_format = stage->limits.kv_format;
    bool sees = stage == runner->stages && runner->vision != NULL;
    stage->inner_rows = sees ? vision_processor(runner->vision)->inner_rows : 0;
    if (stage->inner_rows > 0 && stage->inner_rows >= stage->weights.layer_count) {
        return error_set(error, STATUS_UNSUPPORTED,
                         "for its pictures, the model must have over %d layers on its first device",
                         stage->inner_rows);
    }
    limits.given_rows = stage > runner->stages || sees ? limits.rows : 0;
    AdapterBase base = {stage->architecture, stage->instance, &stage->weights};
    limits.adapter_bytes = fit_slot_bytes(&base, limits.adapter_rank);
    stage->limits = limits;
    TRY(stage_prepare(stage, error));
    TRY(runner->drafter != NULL ? drafter_prepare(runner->drafter, error) : STATUS_OK);
    if (stage->limits.state_size == 0) {
        return STATUS_OK;
    }
    View pool;
    return instance_create_state_pool(
        stage->instance, 1 + runner->state_slots + runner->drafts.tokens, &pool, error);
}

static void prepare_handover(Handover *handover, const StepLimits *limits) {
    handover->rows = memory_allocate((size_t)limits->rows * limits->hidden, sizeof(float));
    handover->tokens = memory_allocate(limits->rows, sizeof(int32_t));
    for (int32_t row = 0; row < limits->rows; row++) {
        handover->tokens[row] = STEP_GIVEN_ROW(row);
    }
}

// Refuses a context that --keep leaves no room in, once the pool is sized.
static Status check_context_shift(const Settings *settings, const Runner *runner, Error *error) {
    int32_t block_size = runner->limits.block_size;
    int32_t least =
        ROUND_UP(MAX(settings->keep, 0), block_size) + SEQUENCE_SHIFT_BLOCKS * block_size;
    if (settings->context_shift && runner->max_model_len < least) {
        return error_set(error, STATUS_INVALID,
                         "--context-shift with --keep %d and blocks of %d needs a context of %d "
                         "tokens, but max-model-len is %d",
                         settings->keep, block_size, least, runner->max_model_len);
    }
    return STATUS_OK;
}

static Status create_kv_pools(Runner *runner, Error *error) {
    if (runner->slab_blocks > 0) {
        arena_pages_give(runner);
        return STATUS_OK;
    }
    for (int32_t i = 0; i < runner->stage_count; i++) {
        Instance *instance = runner->stages[i].instance;
        View pool;
        TRY(instance_create_kv_pool(instance, runner->stages[i].kv_rows,
                                    runner_pool_blocks(runner) + 1, &pool, error));
    }
    return STATUS_OK;
}

Status runner_load(Runner *runner, const Settings *settings, Error *error) {
    choose_limits(runner, settings);
    TRY(load_weights(runner, settings, error));
    TRY(runner_size_state(runner, settings, error));
    speculation_choose_limits(runner, settings, slowest_device(runner)->is_accelerator);
    for (int32_t i = 0; i < runner->stage_count; i++) {
        TRY(prepare_stage(runner, &runner->stages[i], error));
    }
    int32_t sequences = runner->limits.sequences;
    runner->limits = runner->stages[0].limits;
    runner->limits.sequences = sequences;
    if (runner->stage_count > 1) {
        prepare_handover(&runner->handover, &runner->limits);
    }
    TRY(arena_pages_fit(runner, error));
    TRY(runner_size_kv(runner, settings, error));
    TRY(create_kv_pools(runner, error));
    runner_count_host_bytes(runner);
    return check_context_shift(settings, runner, error);
}
