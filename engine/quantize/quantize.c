#include "engine/quantize/quantize.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "config/base/clock.h"
#include "config/base/memory.h"
#include "engine/architecture/quant_recipe.h"
#include "engine/core/open.h"
#include "engine/load/gguf/sampling.h"
#include "engine/load/gguf/split.h"
#include "engine/load/gguf_tensors.h"
#include "engine/load/hub/hub.h"
#include "engine/models/config.h"
#include "engine/models/gguf_config.h"
#include "engine/quantize/arrange.h"
#include "engine/quantize/describe.h"

enum {
    QUANTIZATION_VERSION = 2, // Of the blocks' layouts.
};

typedef struct {
    const Settings *settings;
    const QuantRecipe *recipe;
    char *source_path;
    Model *source;

    GgufHeader header;
    float rope_divisors[BACKEND_MAX_HEAD_SIZE / 2];
    Arrangement arrangement;
} QuantizeJob;

static Status check_output_name(const char *path, Error *error) {
    GgufSplit split;
    struct stat entry;
    if (!gguf_split_read(path, &split) || split.count > 0) {
        return error_set(error, STATUS_INVALID,
                         "%s: the output's name must end in .gguf, and not be a part's", path);
    }
    if (stat(path, &entry) == 0 && !S_ISREG(entry.st_mode)) {
        return error_set(error, STATUS_INVALID, "%s: exists, and is not a file", path);
    }
    return STATUS_OK;
}

static Status check_distinct(const char *source_path, const char *output_path, Error *error) {
    struct stat source;
    struct stat output;
    if (stat(source_path, &source) == 0 && stat(output_path, &output) == 0 &&
        source.st_dev == output.st_dev && source.st_ino == output.st_ino) {
        return error_set(error, STATUS_INVALID, "%s: is the model itself", output_path);
    }
    return STATUS_OK;
}

// Whether an entry describes the source's file rather than its model, or is written afresh.
static bool is_left_out(const char *key) {
    static const char *const patterns[] = {
        "general.file_type",
        "general.quantization_version",
        "general.alignment",
        "split.*",
        "quantize.*",
        "*.rope.scaling.attn_factor",
        "*.rope.scaling.yarn_attn_factor",
    };
    for (size_t i = 0; i < COUNT_OF(patterns); i++) {
        if (fnmatch(patterns[i], key, 0) == 0) {
            return true;
        }
    }
    return false;
}

static Status plan_from_gguf(QuantizeJob *job, Error *error) {
    const Checkpoint *checkpoint = &job->source->checkpoint;
    const Architecture *architecture = &job->source->architecture;
    if (job->settings->chat_template != NULL) {
        return error_set(error, STATUS_UNSUPPORTED,
                         "--chat-template needs a folder: a GGUF file keeps its own");
    }
    if (format_is_quantized(architecture->shape.format)) {
        log_warning(&job->settings->log, "the model is already in %s: the two errors will add up",
                    format_name(architecture->shape.format));
    }
    TRY(gguf_header_copy(&job->header, mapping_bytes(checkpoint->files[0]), is_left_out, error));
    gguf_config_write_rope_gain(checkpoint->metadata, describe_rope_gain(architecture),
                                &job->header);
    if (checkpoint_has(checkpoint, GGUF_ROPE_DIVISORS)) {
        HostTensor divisors;
        TRY(checkpoint_tensor(checkpoint, GGUF_ROPE_DIVISORS, 1, architecture->rope.pairs,
                              &divisors, error));
        arrange_vector(&job->arrangement, &divisors);
    }
    return STATUS_OK;
}

static Status plan_from_folder(QuantizeJob *job, Error *error) {
    const Architecture *architecture = &job->source->architecture;
    Format format = architecture->shape.format;
    if (format == FORMAT_FP8 || format_is_quantized(format)) {
        return error_set(error, STATUS_UNSUPPORTED, "the model is in %s: use the unquantised one",
                         format == FORMAT_FP8 ? "FP8" : format_name(format));
    }
    if (architecture->wrapper != NULL && architecture->wrapper->vision != NULL) {
        log_warning(&job->settings->log,
                    "only the text model is written: for pictures, serve it with --mmproj");
    }
    architecture_log_limits(architecture, &job->settings->log);
    TRY(describe_architecture(architecture, &job->settings->log, &job->header, error));
    gguf_sampling_write(job->source->checkpoint.generation_config, &job->settings->log,
                        &job->header);
    if (describe_rope_divisors(architecture, job->rope_divisors)) {
        HostTensor divisors = {GGUF_ROPE_DIVISORS, FORMAT_F32, 1, architecture->rope.pairs,
                               job->rope_divisors};
        arrange_vector(&job->arrangement, &divisors);
    }
    return describe_text(job->source_path, job->settings, &architecture->shape, &job->header,
                         error);
}

static Status plan_file(QuantizeJob *job, Error *error) {
    TRY(job->source->checkpoint.metadata != NULL ? plan_from_gguf(job, error)
                                                 : plan_from_folder(job, error));
    gguf_header_add(&job->header, "general.file_type", GGUF_U32,
                    json_integer(job->recipe->file_type));
    gguf_header_add(&job->header, "general.quantization_version", GGUF_U32,
                    json_integer(QUANTIZATION_VERSION));
    const Rope *rope = &job->source->architecture.rope;
    for (int32_t i = 0; i < ROPE_LENGTH_COUNT && rope_has_type(rope, "longrope"); i++) {
        const char *name = i == ROPE_LONG ? GGUF_LONG_DIVISORS : GGUF_SHORT_DIVISORS;
        arrange_vector(&job->arrangement,
                       &(HostTensor){name, FORMAT_F32, 1, rope->pairs, rope->recipe.divisors[i]});
    }
    arrange_model(&job->arrangement, job->source, job->recipe);
    for (size_t i = 0; i < job->arrangement.count; i++) {
        const PackedTensor *tensor = &job->arrangement.tensors[i];
        HostTensor listing = packed_listing(tensor);
        gguf_header_add_tensor(&job->header, &listing, tensor->matrices);
    }
    return STATUS_OK;
}

static Status fill_file(const QuantizeJob *job, Slice header, Output *output, Error *error) {
    const Settings *settings = job->settings;
    double started = clock_seconds();
    TRY(output_append(output, header.data, header.length, error));
    TRY(output_pad(output, error));
    Status status = pack_tensors(job->arrangement.tensors, job->arrangement.count,
                                 settings->threads, &settings->log, output, error);
    TRY(checkpoint_confirm(&job->source->checkpoint, status, error));
    TRY(output_finish(output, error));
    log_info(&settings->log, "wrote %s in %.1f s: %s, %.1f MB, %.2f bits a weight", output->path,
             clock_seconds() - started, job->recipe->name, (double)output->length / 1e6,
             8 * (double)job->header.data_bytes /
                 (double)job->source->architecture.shape.parameters);
    return STATUS_OK;
}

static Status write_file(const QuantizeJob *job, const char *path, Error *error) {
    Bytes header = {0};
    gguf_header_write(&job->header, &header);
    Output output;
    Status status = output_open(&output, path, header.length + job->header.data_bytes, error);
    if (status == STATUS_OK) {
        status = fill_file(job, bytes_slice(&header), &output, error);
    }
    output_close(&output);
    bytes_free(&header);
    return status;
}

static Status run(QuantizeJob *job, const char *output_path, const char *type, Error *error) {
    const Settings *settings = job->settings;
    TRY(check_output_name(output_path, error));
    TRY(quant_recipe_find(type, &job->recipe, error));
    TRY(hub_resolve(settings, LOAD_FORMAT_AUTO, &engine_hub_check, &job->source_path, error));
    TRY(check_distinct(job->source_path, output_path, error));
    Settings generating = {.hf_overrides = settings->hf_overrides, .runner = RUNNER_GENERATE};
    TRY(model_open_with(job->source_path, NULL, &generating, &job->source, error));
    TRY(checkpoint_confirm(&job->source->checkpoint, plan_file(job, error), error));
    return write_file(job, output_path, error);
}

Status quantize_model(const Settings *settings, const char *output_path, const char *type,
                      Error *error) {
    QuantizeJob job = {.settings = settings};
    Status status = run(&job, output_path, type, error);
    model_free(job.source);
    gguf_header_free(&job.header);
    arrangement_free(&job.arrangement);
    free(job.source_path);
    return status;
}
