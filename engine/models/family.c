#include "engine/models/family.h"

#include <string.h>

#include "config/base/bytes.h"
#include "config/base/memory.h"

enum {
    OPTIONAL_BIASES = FAMILY_ATTENTION_BIAS | FAMILY_MLP_BIAS,
    OPTIONAL_WINDOW = FAMILY_WINDOW | FAMILY_WINDOW_SWITCH,
};

static const Family FAMILIES[] = {
    // name, features, vocabulary, feed_forward, context, kv_heads, head_size
    {"llama", OPTIONAL_BIASES, 32000, 11008, 2048, 0, 0},
    {"mistral", FAMILY_WINDOW, 32000, 14336, 131072, 8, 0},
    {"qwen2", FAMILY_QKV_BIAS | OPTIONAL_WINDOW, 151936, 22016, 32768, 32, 0},
    {"qwen3", FAMILY_QK_NORM | FAMILY_ATTENTION_BIAS | OPTIONAL_WINDOW, 151936, 22016, 32768, 32,
     128},
    {"granite", FAMILY_MULTIPLIERS | OPTIONAL_BIASES, 32000, 11008, 2048, 0, 0},
};

Status family_find(const char *model_type, const Family **family, Error *error) {
    for (size_t i = 0; i < COUNT_OF(FAMILIES); i++) {
        if (strcmp(model_type, FAMILIES[i].name) == 0) {
            *family = &FAMILIES[i];
            return STATUS_OK;
        }
    }
    Bytes names = {0};
    for (size_t i = 0; i < COUNT_OF(FAMILIES); i++) {
        bytes_format(&names, "%s%s", i > 0 ? ", " : "", FAMILIES[i].name);
    }
    error_set(error, STATUS_UNSUPPORTED, "model_type \"%.64s\" is not one of %s", model_type,
              names.data);
    bytes_free(&names);
    return STATUS_UNSUPPORTED;
}
