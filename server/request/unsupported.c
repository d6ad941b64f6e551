#include "server/request/unsupported.h"

#include <math.h>

#include "config/base/memory.h"
#include "server/base/body.h"

// Options that only tune one of these, such as mirostat_tau, ask for nothing by themselves.
static const struct {
    const char *name;
    const char *neutral; // A JSON list of the values that ask for nothing.
} fields[] = {
    {"adapter_id", "[\"\"]"},
    {"audio", "[]"},
    {"chat_template", "[]"},
    {"custom_logit_processor", "[\"\"]"},
    {"ec_transfer_params", "[{}]"},
    {"function_call", "[\"none\", \"auto\"]"},
    {"functions", "[[]]"},
    {"grammar_lazy", "[false]"},
    {"guided_whitespace_pattern", "[]"},
    {"input_ids", "[]"},
    {"kv_transfer_params", "[{}]"},
    {"logits_processors", "[[]]"},
    {"logprob_token_ids", "[[]]"},
    {"lora", "[[]]"},
    {"lora_path", "[\"\"]"},
    {"modalities", "[[\"text\"]]"},
    {"moderation", "[]"},
    {"post_sampling_probs", "[false]"},
    {"prompt_embeds", "[]"},
    {"repetition_detection", "[]"},
    {"response_fields", "[[]]"},
    {"return_hidden_states", "[false]"},
    {"return_prompt_text", "[false]"},
    {"return_prompt_token_ids", "[false]"},
    {"return_routed_experts", "[false]"},
    {"return_tokens", "[false]"},
    {"stop_regex", "[[], \"\"]"},
    {"structural_tag", "[]"},
    {"tool_prompt", "[\"\"]"},
    {"truncate", "[true, false]"},
    {"use_beam_search", "[false]"},
    {"watermark", "[false, {}, {\"enabled\": false}]"},
    {"watermarking", "[false]"},
    {"web_search_options", "[]"},
};

static const struct {
    const char *name;
    double least; // Of the numbers that ask for nothing.
    double most;
} numbers[] = {
    {"adaptive_target", -INFINITY, -1e-9},
    {"dry_multiplier", 0, 0},
    {"dynatemp_range", -INFINITY, 0},
    {"min_keep", 0, 1},
    {"mirostat", 0, 0},
    {"mirostat_mode", 0, 0},
    {"n_indent", 0, 0},
    {"n_probs", 0, 0},
    {"t_max_predict_ms", -1, 0},
    {"tfs_z", 1, INFINITY},
    {"top_n_sigma", -INFINITY, 0},
    {"top_n_tokens", 0, 0},
    {"typical_p", 1, INFINITY},
    {"xtc_probability", -INFINITY, 0},
};

static bool is_among(const json_t *value, const char *list) {
    json_t *values = json_loads(list, 0, NULL);
    bool found = false;
    for (size_t i = 0; i < json_array_size(values); i++) {
        found = found || json_equal(value, json_array_get(values, i));
    }
    json_decref(values);
    return found;
}

// Each release of llama.cpp has had its own default, as names or as letters. All have these four in
// this order, among samplers that their own fields turn on.
static bool is_usual_order(const json_t *samplers) {
    static const char *const names[] = {"top_k", "top_p", "min_p", "temperature"};
    Slice letters = field_slice(samplers);
    size_t count = letters.length + json_array_size(samplers);
    size_t found = 0;
    for (size_t i = 0; i < count && found < COUNT_OF(names); i++) {
        found += json_is_string(samplers)
                     ? letters.data[i] == "kpmt"[found]
                     : field_is_text(json_array_get(samplers, i), names[found]);
    }
    return found == COUNT_OF(names) || is_among(samplers, "[[], \"\"]");
}

Status unsupported_refuse(const json_t *body, ApiError *error) {
    for (size_t i = 0; i < COUNT_OF(fields); i++) {
        const json_t *value = field_get(body, fields[i].name);
        if (value != NULL && !is_among(value, fields[i].neutral)) {
            return api_error_unsupported(error, fields[i].name, "is not supported");
        }
    }
    for (size_t i = 0; i < COUNT_OF(numbers); i++) {
        const json_t *value = field_get(body, numbers[i].name);
        if (value != NULL && !body_is_within(value, numbers[i].least, numbers[i].most)) {
            return api_error_unsupported(error, numbers[i].name, "is not supported");
        }
    }
    const json_t *samplers = field_get(body, "samplers");
    if (samplers != NULL && !is_usual_order(samplers)) {
        return api_error_unsupported(error, "samplers", "is not supported");
    }
    // To take the best `n` of `n` is no search.
    const json_t *best_of = field_get(body, "best_of");
    double choices = fmax(json_number_value(field_get(body, "n")), 1);
    return best_of == NULL || body_is_within(best_of, 1, choices)
               ? STATUS_OK
               : api_error_unsupported(error, "best_of", "is not supported");
}
