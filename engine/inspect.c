// What fits is found by loading the model, so that the figures are the ones `serve` would get.
#include <inttypes.h>
#include <stdlib.h>

#include "engine/engine.h"
#include "engine/load/hub.h"
#include "engine/runner.h"

static void describe_mix(const ModelShape *shape, Bytes *report) {
    for (int format = 0; format < FORMAT_COUNT; format++) {
        size_t bytes = shape->bytes_by_format[format];
        if (bytes > 0 && bytes < shape->weight_bytes) {
            bytes_format(report, "  in %-13s%.1f%% of the bytes\n", format_name((Format)format),
                         100 * (double)bytes / (double)shape->weight_bytes);
        }
    }
}

static void describe_model(const ModelShape *shape, Bytes *report) {
    bytes_format(report, "family            %s\n", shape->family);
    bytes_format(report, "parameters        %" PRId64 "\n", shape->parameters);
    bytes_format(report, "weights           %s, %.2f GiB\n", format_name(shape->format),
                 (double)shape->weight_bytes / RUNNER_GIB);
    describe_mix(shape, report);
    bytes_format(report, "layers            %d\n", shape->layers);
    bytes_format(report, "hidden size       %d\n", shape->hidden);
    bytes_format(report, "feed-forward      %d\n", shape->feed_forward);
    bytes_format(report, "heads             %d query and %d KV, of size %d\n", shape->query_heads,
                 shape->kv_heads, shape->head_size);
    bytes_format(report, "vocabulary        %d\n", shape->vocabulary);
    bytes_format(report, "context           %d tokens\n", shape->context);
}

static Status describe_fit(Runner *runner, const Settings *settings, Bytes *report, Error *error) {
    Status status = runner_load(runner, settings, error);
    bytes_format(report, "device            %s\n", runner->backend->description);
    bytes_format(report, "activations       %s\n", format_name(runner->backend->activation_format));
    bytes_format(report, "KV cache          %s, %zu bytes a token\n",
                 format_name(runner->limits.kv_format), runner_token_bytes(runner));
    if (status == STATUS_TOO_LARGE) {
        bytes_format(report, "fits              no: %s\n", error->message);
        return STATUS_OK;
    }
    TRY(status);
    bytes_format(report, "fits              yes, with a KV cache of %d tokens\n",
                 runner->block_count * runner->limits.block_size);
    bytes_format(report, "longest sequence  %d tokens\n", runner->max_model_len);
    return STATUS_OK;
}

Status engine_inspect(const Settings *settings, Bytes *report, Error *error) {
    char *path;
    TRY(hub_resolve(settings->model, &settings->hub, &settings->log, &path, error));
    Runner runner = {0};
    Status status = runner_open(&runner, path, settings, error);
    if (status == STATUS_OK) {
        describe_model(model_shape(runner.model), report);
        status = describe_fit(&runner, settings, report, error);
    }
    runner_close(&runner);
    free(path);
    return status;
}
