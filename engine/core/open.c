// From a model's name to a model that the engine serves.
#include "engine/core/open.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "config/base/clock.h"
#include "config/base/memory.h"
#include "engine/core/parts.h"
#include "engine/executor/adapters.h"
#include "engine/executor/speculation.h"
#include "engine/models/config.h"
#include "engine/models/pooling.h"
#include "engine/models/registry.h"
#include "engine/spec_decode/draft.h"
#include "kernels/profile.h"

enum {
    // Warming up slows the steps of models that are serving, so beside them it takes small ones.
    WARM_UP_ROWS_IN_COMPANY = 512,
};

// The tokenizer and the template load on a thread of their own while the weights upload.
typedef struct {
    const char *path;
    const Settings *settings;
    EngineParts *parts;
    Status status;
    Error error;
} TextLoad;

static Status load_text(const char *path, const Settings *settings, EngineParts *parts,
                        Error *error) {
    TRY(tokenizer_load(path, &parts->tokenizer, error));
    Status status =
        chat_template_load(path, settings->chat_template, tokenizer_named_tokens(parts->tokenizer),
                           &parts->chat_template, error);
    // A model with no template that we can use still completes text. `error` then says why.
    bool is_lacking = status == STATUS_NOT_FOUND || status == STATUS_UNSUPPORTED;
    return settings->chat_template == NULL && is_lacking ? STATUS_OK : status;
}

static Status check_folder(const char *folder, const Settings *settings, Error *error) {
    EngineParts parts = {0};
    Status status = model_open_with(folder, "BF16", settings, &parts.runner.model, error);
    if (status == STATUS_OK) {
        status = runner_check_settings(model_shape(parts.runner.model), settings, error);
    }
    if (status == STATUS_OK) {
        status = load_text(folder, settings, &parts, error);
    }
    engine_parts_free(&parts);
    return status;
}

const HubCheck engine_hub_check = {check_folder, family_check_gguf};

Status engine_fetch_drafter(const Settings *settings, char **path, Error *error) {
    Speculation method = settings->speculation;
    bool is_named = method == SPECULATION_DRAFT_MODEL || method == SPECULATION_EAGLE3;
    Status status = is_named ? draft_fetch(settings, path, error) : STATUS_OK;
    return status == STATUS_UNSUPPORTED ? STATUS_OK : status; // The model is served without.
}

static void *run_text_load(void *argument) {
    TextLoad *load = argument;
    load->status = load_text(load->path, load->settings, load->parts, &load->error);
    return NULL;
}

// Warming up would take minutes with layers on the CPU, whose time then hides what it saves.
static bool is_all_on_cards(const Runner *runner) {
    bool all = true;
    for (int32_t i = 0; i < runner->stage_count; i++) {
        all = all && runner->stages[i].instance->device->is_accelerator;
    }
    return all;
}

static Status load_runner(const char *path, const Settings *settings, bool has_company,
                          Runner *runner, Error *error) {
    TRY(runner_open(runner, path, settings, error));
    architecture_log_limits(&runner->model->architecture, &settings->log);
    TRY(runner_load(runner, settings, error));
    if (is_all_on_cards(runner)) {
        TRY(runner_warm_up(runner, has_company ? WARM_UP_ROWS_IN_COMPANY : INT32_MAX, error));
    }
    if (settings->profile != NULL) {
        profile_restart(runner->instance);
    }
    return STATUS_OK;
}

static Status load_parts(const char *path, const Settings *settings, bool has_company,
                         EngineParts *parts, Error *error) {
    TextLoad text = {.path = path, .settings = settings, .parts = parts};
    pthread_t thread;
    INVARIANT(pthread_create(&thread, NULL, run_text_load, &text) == 0);
    Status status = load_runner(path, settings, has_company, &parts->runner, error);
    pthread_join(thread, NULL);
    if (status == STATUS_OK && text.status != STATUS_OK) {
        *error = text.error;
        return text.status;
    }
    TRY(status);
    const Pooler *pooler = runner_pooler(&parts->runner);
    if (parts->chat_template == NULL && pooler == NULL) {
        log_warning(&settings->log, "chat needs --chat-template: %s", text.error.message);
    }
    if (pooler == NULL || pooler->pair_template == NULL || settings->chat_template != NULL) {
        return STATUS_OK;
    }
    chat_template_free(parts->chat_template);
    parts->chat_template = NULL;
    return chat_template_compile(slice_of(pooler->pair_template),
                                 tokenizer_named_tokens(parts->tokenizer), &parts->chat_template,
                                 error);
}

static void log_ready(const Log *log, const Runner *runner, double seconds) {
    const ModelShape *shape = model_shape(runner->model);
    int32_t tokens = runner->block_count * runner->limits.block_size;
    for (int32_t i = 0; i < runner->stage_count; i++) {
        const Stage *stage = &runner->stages[i];
        char part[48] = "";
        if (runner->stage_count > 1) {
            snprintf(part, sizeof part, ", layers %d to %d,", stage->weights.first_layer,
                     stage->weights.first_layer + stage->weights.layer_count - 1);
        }
        log_info(log, "%s%s on %s: weights in %s, activations in %s", shape->family, part,
                 stage->instance->description, format_name(shape->format),
                 format_name(stage->instance->activation_format));
    }
    if (runner->model->architecture.dummy_recipe != NULL) {
        log_warning(log, "the weights are random: replies mean nothing");
    }
    if (shape->bytes_by_format[FORMAT_FP8] > 0 && !is_all_on_cards(runner)) {
        log_warning(log, "the CPU widens FP8 weights as they load: they save no memory or time");
    }
    if (runner->vision != NULL) {
        log_info(log, "pictures: %s", vision_description(runner->vision));
    }
    speculation_log(runner, log);
    if (runner->state_slots > 0) {
        log_info(log, "state: %d sequences and %d snapshots (%.2f GiB)", runner->limits.sequences,
                 runner->state_slots - runner->limits.sequences,
                 runner->state_slots * (double)runner->state_bytes / RUNNER_GIB);
    }
    if (runner->limits.adapters > 0) {
        log_info(log, "adapters: %d slots of rank %d (%.2f GiB)", runner->limits.adapters,
                 runner->limits.adapter_rank, (double)runner_adapter_bytes(runner) / RUNNER_GIB);
    }
    if (runner_pooler(runner) != NULL) {
        AUTO_FREE Bytes pooling = {0};
        pooling_describe(runner_pooler(runner), &pooling);
        log_info(log, "pooling: %s", pooling.data);
    }
    if (!shape_is_encoder(shape)) {
        log_info(log, "KV cache: %d tokens in %s (%.2f GiB), in blocks of %d", tokens,
                 format_name(runner->limits.kv_format),
                 tokens * (double)runner_token_bytes(runner) / RUNNER_GIB,
                 runner->limits.block_size);
    }
    log_info(log, "up to %d sequences of %d tokens, and %d tokens a step; loaded in %.1f s",
             runner->limits.sequences, runner->max_model_len, runner->step_rows, seconds);
}

Status engine_load(Engine *engine, const Settings *settings, EngineModel **model, Error *error) {
    char *path;
    TRY(hub_resolve(settings, settings->load_format, &engine_hub_check, &path, error));
    EngineParts parts = {.runner.shared = engine_begin_load(engine)};
    double started = clock_seconds();
    Status status = load_parts(path, settings, engine_has_models(engine), &parts, error);
    free(path);
    if (status != STATUS_OK) {
        engine_abandon_load(engine, &parts);
        return status;
    }
    log_ready(&settings->log, &parts.runner, clock_seconds() - started);
    return engine_end_load(engine, &parts, settings, model, error);
}
