#include "engine/models/registry.h"

#include <fnmatch.h>
#include <string.h>

#include "config/base/bytes.h"
#include "config/base/memory.h"

// A line for each NAME_family that a file here defines. Of those that share a name in GGUF, the
// last whose marker a file has is taken.
// clang-format off
#define EACH_FAMILY(FAMILY) \
    FAMILY(llama) \
    FAMILY(ministral) \
    FAMILY(mistral) \
    FAMILY(ministral3) \
    FAMILY(phi3) \
    FAMILY(qwen2) \
    FAMILY(qwen3) \
    FAMILY(granite) \
    FAMILY(mixtral) \
    FAMILY(qwen3_moe) \
    FAMILY(qwen3_vl_text) \
    FAMILY(qwen3_vl_moe_text) \
    FAMILY(qwen3_vl) \
    FAMILY(qwen3_vl_moe) \
    FAMILY(lfm2) \
    FAMILY(lfm2_moe) \
    FAMILY(deepseek_v3) \
    FAMILY(glm4_moe_lite) \
    FAMILY(glm4_moe) \
    FAMILY(glm4v_moe_text) \
    FAMILY(kimi_linear) \
    FAMILY(qwen3_next) \
    FAMILY(qwen3_5_text) \
    FAMILY(qwen3_5_moe_text) \
    FAMILY(qwen3_5) \
    FAMILY(qwen3_5_moe) \
    FAMILY(granite_hybrid) \
    FAMILY(nemotron_h) \
    FAMILY(smollm3) \
    FAMILY(gemma3_text) \
    FAMILY(gemma4_text) \
    FAMILY(gemma4_unified_text) \
    FAMILY(gpt_oss) \
    FAMILY(bert) \
    FAMILY(roberta) \
    FAMILY(xlm_roberta) \
    FAMILY(modernbert) \
    FAMILY(idefics3) \
    FAMILY(smolvlm) \
    FAMILY(lfm2_vl) \
    FAMILY(gemma3) \
    FAMILY(gemma4) \
    FAMILY(gemma4_unified)
// clang-format on

#define DECLARATION(name) extern const Family name##_family;
#define ADDRESS(name) &name##_family,
EACH_FAMILY(DECLARATION)
const Family *const FAMILIES[] = {EACH_FAMILY(ADDRESS) NULL};

static bool is_named(const char *own, const char *name) {
    return own != NULL && strcmp(own, name) == 0;
}

// A refusal leaves out the wrappers' inner forms, so that it has room for all the rest.
static Status find(const char *name, bool in_gguf, const Family **family, Error *error) {
    AUTO_FREE Bytes names = {0};
    for (const Family *const *each = FAMILIES; (*family = *each) != NULL; each++) {
        const char *own = in_gguf ? (*each)->gguf.name : (*each)->name;
        const char *other = in_gguf ? (*each)->gguf.moe_name : (*each)->other_name;
        if (own == NULL || (in_gguf && (*each)->gguf.marker != NULL)) {
            continue;
        }
        if (is_named(own, name) || is_named(other, name)) {
            return STATUS_OK;
        }
        if (fnmatch("*_text", own, 0) != 0) {
            bytes_format(&names, "%s%s", names.length > 0 ? ", " : "", own);
        }
    }
    return error_set(error, STATUS_UNSUPPORTED, "%s \"%.64s\" is not one of %s",
                     in_gguf ? "general.architecture" : "model_type", name, names.data);
}

Status family_find(const char *model_type, const Family **family, Error *error) {
    return find(model_type, false, family, error);
}

Status family_check_gguf(const char *name, Error *error) {
    return find(name, true, &(const Family *){NULL}, error);
}
