// What fits is found by loading the model, so that the figures are the ones `serve` would get.
// Dummy weights stand in for those that have not been downloaded.
#include <inttypes.h>
#include <stdlib.h>

#include "engine/core/advice.h"
#include "engine/core/open.h"
#include "engine/engine.h"
#include "engine/executor/runner.h"
#include "engine/load/hub/hub.h"
#include "engine/models/config.h"
#include "engine/models/pooling.h"

#define NOTABLE_GROWTH 1.05

static void describe_recipe(const ModelShape *shape, Bytes *report) {
    for (int format = 0; format < FORMAT_COUNT; format++) {
        size_t bytes = shape->bytes_by_format[format];
        if (bytes > 0 && bytes < shape->weight_bytes) {
            bytes_format(report, "  in %-13s%.1f%% of the bytes\n", format_name((Format)format),
                         100 * (double)bytes / (double)shape->weight_bytes);
        }
    }
}

static void describe_layers(const ModelShape *shape, Bytes *report) {
    static const char *const names[MIXER_COUNT] = {
        [MIXER_ATTENTION] = "attention",     [MIXER_MLA] = "latent",
        [MIXER_CONVOLUTION] = "convolution", [MIXER_KDA] = "delta",
        [MIXER_GATED_DELTA] = "gated delta", [MIXER_MAMBA2] = "Mamba-2",
        [MIXER_ENCODER] = "encoder",         [MIXER_NONE] = "no mixer",
    };
    bytes_format(report, "layers            %d\n", shape->layers);
    for (int kind = 0; kind < MIXER_COUNT; kind++) {
        if (shape->mixer_layers[kind] > 0 && shape->mixer_layers[kind] < shape->layers) {
            bytes_format(report, "  %-16s%d\n", names[kind], shape->mixer_layers[kind]);
        }
    }
    bytes_format(report, "hidden size       %d\n", shape->hidden);
    if (shape->expert_layers < shape->layers) {
        bytes_format(report, "feed-forward      %d\n", shape->feed_forward);
    }
    if (shape->expert_layers > 0) {
        bytes_format(report,
                     "experts           %d of width %d in %d layers: %d chosen, %d shared\n",
                     shape->experts, shape->expert_width, shape->expert_layers,
                     shape->experts_per_token, shape->shared_experts);
    }
    if (shape->latent_size > 0) {
        bytes_format(report, "heads             %d, over a latent of %d and a shared key of %d\n",
                     shape->query_heads, shape->latent_size, shape->head_size - shape->latent_size);
    } else {
        bytes_format(report, "heads             %d query and %d KV, of size %d\n",
                     shape->query_heads, shape->kv_heads, shape->head_size);
    }
    if (shape->full_head_size > 0) {
        bytes_format(report, "  with no window  %d KV, of size %d\n", shape->full_kv_heads,
                     shape->full_head_size);
    }
    if (shape->mixer_layers[MIXER_GATED_DELTA] + shape->mixer_layers[MIXER_MAMBA2] > 0) {
        bytes_format(report,
                     "linear heads      %d in %d groups, with keys of %d and values of %d\n",
                     shape->linear.heads, shape->linear.groups, shape->linear.key_size,
                     shape->linear.value_size);
    }
    if (shape->delta_heads > 0) {
        bytes_format(report, "delta heads       %d, of size %d\n", shape->delta_heads,
                     shape->delta_size);
    }
}

static void describe_model(const ModelShape *shape, Bytes *report) {
    bytes_format(report, "family            %s\n", shape->family);
    bytes_format(report, "parameters        %" PRId64 "\n", shape->parameters);
    bytes_format(report, "weights           %s, %.2f GiB\n", format_name(shape->format),
                 (double)shape->weight_bytes / RUNNER_GIB);
    describe_recipe(shape, report);
    bytes_format(report, "used for a token  %" PRId64 " parameters, in %zu bytes\n",
                 shape->active_parameters, shape->active_bytes);
    describe_layers(shape, report);
    bytes_format(report, "vocabulary        %d\n", shape->vocabulary);
    bytes_format(report, "context           %d tokens\n", shape->context);
}

static void describe_pooler(const Pooler *pooler, Bytes *report) {
    if (pooler != NULL) {
        bytes_format(report, "pooling           ");
        pooling_describe(pooler, report);
        bytes_format(report, "\n");
    }
}

// Of the longest sequence, once its prompt is read.
static int32_t blocks_to_decode(const Runner *runner) {
    CacheGroups groups = runner->groups;
    groups.lookahead = 1;
    return groups_blocks_for(&groups, runner->max_model_len);
}

static Status describe_fit(Runner *runner, const char *path, const Settings *settings,
                           Bytes *report, Error *error) {
    size_t room = device_memory(runner->instance->device).free;
    Status status = runner_load(runner, settings, error);
    if (runner->vision != NULL) {
        bytes_format(report, "pictures          %s\n", vision_description(runner->vision));
    }
    for (int32_t i = 0; i < runner->stage_count; i++) {
        const Stage *stage = &runner->stages[i];
        bytes_format(report, "device            %s\n", stage->instance->description);
        if (runner->stage_count > 1) {
            bytes_format(report, "  its layers      %d\n", stage->weights.layer_count);
        }
        if (stage_weight_growth(stage) > NOTABLE_GROWTH) {
            bytes_format(report, "  its weights     %.2f GiB, unpacked to %.2f times their size\n",
                         (double)stage_weight_bytes(stage) / RUNNER_GIB,
                         stage_weight_growth(stage));
        }
        bytes_format(report, "activations       %s\n",
                     format_name(stage->instance->activation_format));
    }
    bool has_kv = !shape_is_encoder(model_shape(runner->model));
    if (has_kv) {
        bytes_format(report, "KV cache          %s, %zu bytes a token\n",
                     format_name(runner->limits.kv_format), runner_token_bytes(runner));
    }
    if (runner->state_bytes > 0) {
        bytes_format(report, "state             %zu bytes a sequence\n", runner->state_bytes);
    }
    if (status == STATUS_TOO_LARGE) {
        bytes_format(report, "fits              no: %s\n", error->message);
        if (runner->stage_count == 1 && stage_weight_bytes(runner->stages) > room) {
            advice_on_size(path, settings, room, report);
        }
        return STATUS_OK;
    }
    TRY(status);
    if (has_kv) {
        bytes_format(report, "fits              yes, with a KV cache of %d tokens\n",
                     runner->block_count * runner->limits.block_size);
    } else {
        bytes_format(report, "fits              yes, and it needs no KV cache\n");
    }
    if (runner->state_slots > 0) {
        bytes_format(report, "slots of state    %d for sequences, %d for snapshots\n",
                     runner->limits.sequences, runner->state_slots - runner->limits.sequences);
    }
    if (runner->groups.windows[runner->groups.count - 1] > 0) {
        bytes_format(report, "with its windows  %d sequences of the longest\n",
                     runner_pool_blocks(runner) / blocks_to_decode(runner));
    }
    bytes_format(report, "longest sequence  %d tokens\n", runner->max_model_len);
    return STATUS_OK;
}

static Status describe(const char *path, const Settings *settings, Bytes *report, Error *error) {
    Runner runner = {0};
    Status status = runner_open(&runner, path, settings, error);
    if (status == STATUS_OK) {
        architecture_log_limits(&runner.model->architecture, &settings->log);
        describe_model(model_shape(runner.model), report);
        describe_pooler(runner_pooler(&runner), report);
        status = describe_fit(&runner, path, settings, report, error);
    }
    runner_close(&runner);
    return status;
}

static Status describe_unfetched(const char *path, const Settings *settings, Bytes *report,
                                 Error *error) {
    Settings stand_in = *settings;
    stand_in.load_format = LOAD_FORMAT_DUMMY;
    TRY(engine_hub_check.folder(path, settings, error));
    TRY(describe(path, &stand_in, report, error));
    bytes_format(report, "judged by         its small files, leaving out any picture encoder\n");
    return STATUS_OK;
}

Status engine_inspect(const Settings *settings, Bytes *report, Error *error) {
    char *path;
    bool lacks_weights = false;
    TRY(hub_survey(settings, &engine_hub_check, &path, &lacks_weights, error));
    Status status = lacks_weights && settings->load_format != LOAD_FORMAT_DUMMY
                        ? describe_unfetched(path, settings, report, error)
                        : describe(path, settings, report, error);
    if (status == STATUS_UNSUPPORTED) {
        advice_on_model(path, settings, report);
    }
    free(path);
    return status;
}
