#include "server/openai/unsupported.h"

#include "config/base/memory.h"
#include "server/openai/body.h"

static const struct {
    const char *name;
    const char *neutral; // A JSON list of the values that ask for nothing.
} fields[] = {
    {"allowed_token_ids", "[]"},
    {"audio", "[]"},
    {"bad_words", "[[]]"},
    {"best_of", "[1, 1.0]"},
    {"chat_template", "[]"},
    {"ec_transfer_params", "[{}]"},
    {"function_call", "[\"none\", \"auto\"]"},
    {"functions", "[[]]"},
    {"guided_choice", "[]"},
    {"guided_grammar", "[]"},
    {"guided_json", "[]"},
    {"guided_regex", "[]"},
    {"kv_transfer_params", "[{}]"},
    {"logits_processors", "[[]]"},
    {"logprob_token_ids", "[[]]"},
    {"modalities", "[[\"text\"]]"},
    {"moderation", "[]"},
    {"prompt_embeds", "[]"},
    {"prompt_logprobs", "[]"},
    {"repetition_detection", "[]"},
    {"return_prompt_text", "[false]"},
    {"return_token_ids", "[false]"},
    {"return_tokens_as_token_ids", "[false]"},
    {"structural_tag", "[]"},
    {"suffix", "[\"\"]"},
    {"thinking_token_budget", "[]"},
    {"truncate_prompt_tokens", "[]"},
    {"use_beam_search", "[false]"},
    {"watermarking", "[false]"},
    {"web_search_options", "[]"},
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

Status unsupported_refuse(const json_t *body, ApiError *error) {
    for (size_t i = 0; i < COUNT_OF(fields); i++) {
        const json_t *value = field_get(body, fields[i].name);
        if (value != NULL && !is_among(value, fields[i].neutral)) {
            Status status = error_set(&error->cause, STATUS_UNSUPPORTED, "is not supported");
            return api_error_blame(error, fields[i].name, status);
        }
    }
    return STATUS_OK;
}
