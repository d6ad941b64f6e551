#include "engine/load/gguf/sampling.h"

#include <math.h>

#include "config/base/field.h"
#include "config/base/memory.h"

#define KEY(name) "general.sampling." name
#define SUPPRESSED_KEY "tokenizer.ggml.suppress_tokens"

static const struct {
    const char *key;
    const char *field;
    GgufType type;
} DEFAULTS[] = {
    {KEY("temp"), "temperature", GGUF_F32},
    {KEY("top_k"), "top_k", GGUF_I32},
    {KEY("top_p"), "top_p", GGUF_F32},
    {KEY("min_p"), "min_p", GGUF_F32},
    {KEY("penalty_repeat"), "repetition_penalty", GGUF_F32},
    // llama.cpp has no entries for the presence and frequency penalties, and passes over them.
    {KEY("penalty_present"), "presence_penalty", GGUF_F32},
    {KEY("penalty_freq"), "frequency_penalty", GGUF_F32},
};

json_t *gguf_sampling_read(const json_t *metadata) {
    json_t *fields = json_object();
    for (size_t i = 0; i < COUNT_OF(DEFAULTS); i++) {
        json_object_set(fields, DEFAULTS[i].field, field_get(metadata, DEFAULTS[i].key));
    }
    json_object_set(fields, "suppress_tokens", field_get(metadata, SUPPRESSED_KEY));
    // A penalty that looks back over no tokens is off.
    const json_t *reach = field_get(metadata, KEY("penalty_last_n"));
    if (json_is_integer(reach) && json_integer_value(reach) == 0) {
        json_object_del(fields, "repetition_penalty");
    }
    return fields;
}

static void write_suppressed(const json_t *listed, GgufHeader *header) {
    json_t *ids = json_array();
    for (size_t i = 0; i < json_array_size(listed); i++) {
        json_t *id = json_array_get(listed, i);
        if (json_is_integer(id) && fabs(json_number_value(id)) <= INT32_MAX) {
            json_array_append(ids, id);
        }
    }
    gguf_header_add(header, SUPPRESSED_KEY, GGUF_I32, ids);
}

void gguf_sampling_write(const json_t *generation_config, const Log *log, GgufHeader *header) {
    const json_t *suppressed = field_get(generation_config, "suppress_tokens");
    if (json_array_size(suppressed) > 0) {
        write_suppressed(suppressed, header);
    }
    for (size_t i = 0; i < COUNT_OF(DEFAULTS); i++) {
        const json_t *value = field_get(generation_config, DEFAULTS[i].field);
        double number = json_number_value(value);
        if (json_is_number(value) && fabs(number) <= INT32_MAX) {
            gguf_header_add(header, DEFAULTS[i].key, DEFAULTS[i].type,
                            DEFAULTS[i].type == GGUF_F32 ? json_real(number)
                                                         : json_integer((json_int_t)number));
        } else if (value != NULL) {
            log_warning(log, "the model's %s is no default: it must be a number",
                        DEFAULTS[i].field);
        }
    }
}
