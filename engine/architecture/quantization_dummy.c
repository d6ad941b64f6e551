// Which matrices a quantization_config leaves alone. Real weights show that themselves.
#define PCRE2_CODE_UNIT_WIDTH 8

#include <fnmatch.h>
#include <pcre2.h>
#include <stdlib.h>
#include <string.h>

#include "config/base/field.h"
#include "config/base/memory.h"
#include "engine/architecture/coded_matrix.h"
#include "engine/architecture/fields.h"

// From the start of the name, as Python's re.match. One that does not compile matches nothing.
static bool regex_matches(const char *regex, const char *module) {
    pcre2_code *code = pcre2_compile((PCRE2_SPTR)regex, PCRE2_ZERO_TERMINATED, PCRE2_ANCHORED,
                                     &(int){0}, &(PCRE2_SIZE){0}, NULL);
    pcre2_match_data *match = pcre2_match_data_create(1, NULL);
    int found = pcre2_match(code, (PCRE2_SPTR)module, PCRE2_ZERO_TERMINATED, 0, 0, match, NULL);
    pcre2_match_data_free(match);
    pcre2_code_free(code);
    return found >= 0;
}

// Any run of the name's words, so that mlp.gate is not taken for mlp.gate_proj.
static bool glob_matches(const char *glob, const char *module) {
    char *pattern = memory_format("*.%s%s*", glob, fnmatch("*.", glob, 0) == 0 ? "" : ".");
    char *name = memory_format(".%s.", module);
    bool matches = fnmatch(pattern, name, 0) == 0;
    free(pattern);
    free(name);
    return matches;
}

static bool is_left_alone(const json_t *fields, const char *module) {
    static const char *const lists[] = {"modules_to_not_convert", "ignored_layers", "ignore",
                                        "exclude_modules"};
    bool matches = false;
    for (size_t list = 0; list < COUNT_OF(lists); list++) {
        const json_t *patterns = field_get(fields, lists[list]);
        for (size_t i = 0; i < json_array_size(patterns) && !matches; i++) {
            const char *pattern = json_string_value(json_array_get(patterns, i));
            matches = pattern != NULL &&
                      (strncmp(pattern, "re:", 3) == 0 ? regex_matches(pattern + 3, module)
                                                       : glob_matches(pattern, module));
        }
    }
    const char *rule = NULL; // GPTQ's.
    const json_t *changes = NULL;
    json_object_foreach(field_get(fields, "dynamic"), rule, changes) {
        matches = matches || (strncmp(rule, "-:", 2) == 0 && regex_matches(rule + 2, module));
    }
    return matches;
}

bool quantization_names_layers(const Quantization *quantization, const char *prefix) {
    AUTO_FREE char *text = json_dumps(quantization->fields, 0);
    AUTO_FREE char *name = memory_format("%slayers", prefix);
    return text != NULL && strstr(text, name) != NULL;
}

// ModelOpt's mixes list each matrix that is quantised, and experts as one or each by its number.
static Format listed_format(const json_t *listed, const char *module) {
    const json_t *entry = field_get(listed, module);
    const char *experts = strstr(module, ".experts.");
    if (entry == NULL && experts != NULL) {
        int length = (int)(experts - module + strlen(".experts"));
        AUTO_FREE char *all = memory_format("%.*s", length, module);
        AUTO_FREE char *first = memory_format("%s.0%s", all, module + length);
        entry = field_get(listed, field_either(listed, all, first));
    }
    const char *algorithm = json_string_value(field_get(entry, "quant_algo"));
    if (algorithm == NULL) {
        return FORMAT_F32;
    }
    return strcasestr(algorithm, "nvfp4") != NULL ? FORMAT_NVFP4 : FORMAT_FP8;
}

Format quantization_dummy_format(const Quantization *quantization, const HostTensor *plain,
                                 bool is_expert) {
    AUTO_FREE char *module =
        memory_format("%.*s", (int)coded_stem_length(plain->name), plain->name);
    const json_t *listed = field_get(quantization->fields, "quantized_layers");
    Format format =
        json_object_size(listed) > 0 ? listed_format(listed, module) : quantization->format;
    if ((format == FORMAT_INT4 || format == FORMAT_INT8) &&
        plain->columns % format_block_size(format) != 0) {
        format++;
    }
    // transformers takes this method for experts alone.
    bool may_be = quantization->method == QUANT_METHOD_MXFP4 ? is_expert : format != FORMAT_F32;
    if (!may_be || plain->columns % format_block_size(format) != 0 ||
        is_left_alone(quantization->fields, module)) {
        return plain->format;
    }
    return format;
}
