#include "server/request/request.h"

#include <math.h>
#include <stdlib.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "server/base/body.h"
#include "server/base/limits.h"
#include "server/chat/conversation.h"
#include "server/chat/turn_rule.h"
#include "server/request/logit_bias.h"
#include "server/request/sampling_fields.h"
#include "server/request/structured.h"
#include "server/request/token_rules.h"
#include "server/request/unsupported.h"

enum {
    NOT_GIVEN = -1,
};

// A temperature or top_p below this leaves one candidate in effect, and risks overflow.
static const float nearly_zero = 1e-5f;

static Status read_sampling(const EngineInfo *info, const json_t *body, Request *request,
                            ApiError *error) {
    Sampling *sampling = &request->sampling;
    int64_t seed = -1;
    TRY(sampling_fields_read(body, sampling, error));
    TRY(sampling_fields_read_window(body, info->max_model_len, sampling, error));
    TRY(body_seed(body, body_either(body, "seed", "sampling_seed"), &seed, error));
    sampling->top_k = sampling->top_k < info->vocabulary ? sampling->top_k : 0;
    if (sampling->temperature < nearly_zero || sampling->top_p < nearly_zero) {
        sampling->temperature = 0;
        sampling->top_p = 1;
    }
    sampling->seed = (uint64_t)seed;
    request->seeded = seed != -1;
    return STATUS_OK;
}

static Status read_stop_strings(const json_t *body, int32_t most, StopStrings *stops,
                                ApiError *error) {
    const char *name = body_either(body, "stop", "stop_sequences");
    const json_t *field = field_get(body, name);
    size_t count = json_is_array(field) ? json_array_size(field) : field != NULL;
    if (count > (size_t)most) {
        return api_error_invalid(error, name, "has over %d strings", most);
    }
    stops->strings = memory_allocate(count, sizeof *stops->strings);
    for (size_t i = 0; i < count; i++) {
        const json_t *stop = json_is_array(field) ? json_array_get(field, i) : field;
        if (!json_is_string(stop) || json_string_length(stop) > LIMIT_STOP_STRING_BYTES) {
            return api_error_invalid(error, name,
                                     "must be a string of at most %d bytes, or a list of them",
                                     LIMIT_STOP_STRING_BYTES);
        }
        if (json_string_length(stop) > 0) {
            bytes_append(&stops->strings[stops->count++], json_string_value(stop),
                         json_string_length(stop));
        }
    }
    return STATUS_OK;
}

static Status read_endings(const ServedModel *model, const json_t *body, Request *request,
                           ApiError *error) {
    const char *name = "stop_token_ids";
    const json_t *ids = field_get(body, name);
    if (json_array_size(ids) > ENGINE_MAX_STOP_TOKENS) {
        return api_error_invalid(error, name, "has over %d ids", ENGINE_MAX_STOP_TOKENS);
    }
    if (ids != NULL) {
        TRY(body_token_ids(ids, name, model->info->vocabulary, &request->stop_tokens, error));
    }
    TRY(body_capped_int32(body, body_either(body, "min_tokens", "min_new_tokens"), 0,
                          &request->min_tokens, error));
    TRY(body_boolean(body, "ignore_eos", &request->ignore_eos, error));
    TRY(body_boolean(body, body_either(body, "include_stop_str_in_output", "no_stop_trim"),
                     &request->stop_strings.are_kept, error));
    return read_stop_strings(body, model->limits->stop_strings, &request->stop_strings, error);
}

Status request_read_scheduling(const json_t *body, Request *request, ApiError *error) {
    Slice salt = {0};
    TRY(body_string(body, "cache_salt", &salt, error));
    if (salt.length > LIMIT_CACHE_SALT_BYTES) {
        return api_error_invalid(error, "cache_salt", "is over %d bytes", LIMIT_CACHE_SALT_BYTES);
    }
    bytes_append(&request->cache_salt, salt.data, salt.length);
    return body_capped_int32(body, "priority", -INFINITY, &request->priority, error);
}

static Status read_reply_form(const json_t *body, Request *request, ApiError *error) {
    const json_t *options = field_get(body, "stream_options");
    if (options != NULL && !json_is_object(options)) {
        return api_error_invalid(error, "stream_options", "must be an object");
    }
    TRY(body_boolean(body, "stream", &request->stream, error));
    TRY(body_boolean(options, "include_usage", &request->include_usage, error));
    TRY(body_boolean(options, "continuous_usage_stats", &request->continuous_usage, error));
    TRY(body_boolean(body, "skip_special_tokens", &request->skips_control_tokens, error));
    return body_boolean(body, "echo", &request->echo, error);
}

// The lowest that is given, under any server's name for it, or NOT_GIVEN. To llama.cpp and Ollama,
// -1 and -2 mean that there is none.
static Status read_ceiling(const json_t *body, Request *request, ApiError *error) {
    int32_t *ceiling = &request->ceiling;
    const char *names[] = {body_either(body, "max_completion_tokens", "max_tokens"), "n_predict",
                           "num_predict", "max_new_tokens"};
    *ceiling = NOT_GIVEN;
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        int32_t most = 0;
        TRY(body_capped_int32(body, names[i], -2, &most, error));
        most = most < 0 ? INT32_MAX : most;
        if (field_get(body, names[i]) != NULL && (*ceiling == NOT_GIVEN || most < *ceiling)) {
            *ceiling = most;
        }
    }
    if (*ceiling != NOT_GIVEN && request->min_tokens > *ceiling) {
        return api_error_invalid(error, "min_tokens", "is more than max_tokens");
    }
    return STATUS_OK;
}

Status request_add_prompts(const ServedModel *model, const json_t *body, size_t count,
                           Request *request, ApiError *error) {
    TRY(read_ceiling(body, request, error));
    TRY(truncation_read(body, model->info->max_model_len, request->ceiling, &request->truncation,
                        error));
    const ClientLimits *limits = model->limits;
    int32_t most_copies = MIN(limits->choices_a_prompt, limits->choices);
    TRY(body_int32(body, body_either(body, "n", "n_cmpl"), 1, most_copies,
                   &request->choices_a_prompt, error));
    size_t copies = (size_t)request->choices_a_prompt;
    if (count * copies > (size_t)limits->choices) {
        return api_error_invalid(error, "prompt", "has over %zu prompts, which is %d choices",
                                 (size_t)limits->choices / copies, limits->choices);
    }
    request->prompts = memory_allocate(count, sizeof *request->prompts);
    request->prompt_count = count;
    request->choice_count = count * copies;
    for (size_t i = 0; i < count; i++) {
        request->prompts[i].tokens.context =
            request->truncation.most > 0 ? 0 : model->info->max_model_len;
    }
    return STATUS_OK;
}

Status request_fit_prompt(const ServedModel *model, const Request *request, int32_t usual_tokens,
                          Prompt *prompt, ApiError *error) {
    const EngineInfo *info = model->info;
    const char *field = request->prompt_field;
    int32_t ceiling = request->ceiling;
    if (prompt->tokens.count == 0) {
        return api_error_invalid(error, field, "has no tokens");
    }
    int64_t room = info->max_model_len - (int64_t)prompt->tokens.count;
    room = info->max_shifted_tokens > 0 && room >= 0 ? info->max_shifted_tokens : room;
    if (room < (ceiling != 0)) {
        Status status = error_set(&error->cause, STATUS_TOO_LARGE,
                                  "this model's maximum context length is %d tokens, but the "
                                  "request has %zu in its prompt%s",
                                  info->max_model_len, prompt->tokens.count,
                                  room == 0 ? ", which leaves none for a reply" : "");
        return api_error_blame(error, field, status);
    }
    int32_t most = ceiling != NOT_GIVEN ? ceiling : MAX(usual_tokens, request->min_tokens);
    prompt->max_tokens = (int32_t)MIN(MIN(most, model->most_tokens), room);
    return STATUS_OK;
}

Status request_check_totals(const Request *request, ApiError *error) {
    size_t total = 0;
    size_t echoed = 0;
    for (size_t i = 0; i < request->choice_count; i++) {
        total += request_prompt(request, i)->tokens.count;
        echoed += request_prompt(request, i)->echo.length;
    }
    if (echoed > LIMIT_REPLY_BYTES) { // Each choice would begin by copying its own.
        return api_error_set(error, 400, "reply_too_large",
                             "the reply would be over %d bytes; echo fewer prompts",
                             LIMIT_REPLY_BYTES);
    }
    if (total > LIMIT_PROMPT_TOKENS) {
        return api_error_invalid(error, request->prompt_field,
                                 "has over %d tokens, counted once for each choice",
                                 LIMIT_PROMPT_TOKENS);
    }
    return STATUS_OK;
}

static Status constrain_turn(const Dialect *dialect, Request *request, ApiError *error) {
    TurnForm *turn = &request->turn;
    if (turn->calls != NULL && dialect->calls_are_foreign && !turn->tools.required) {
        return api_error_unsupported(
            error, "tool_choice",
            "this model writes calls in a syntax that Pagoda cannot read, so "
            "it must be \"required\", \"none\" or a function");
    }
    if (request->rule == NULL || turn->tools.required) {
        request->rule_field = "tools";
    }
    // A model that has no token for it would take up the offer to reason only to escape the rule.
    bool is_bound = request->rule != NULL || turn->tools.required;
    if (is_bound && !turn->starts_in_reasoning && !dialect->has_reasoning_token) {
        turn->reasoning = NULL;
    }
    request->rule = turn_rule(turn, request->rule, &request->fallback_rule);
    tools_summarise(&turn->tools);
    token_rules_fit_turn(turn, &request->token_rules);
    return STATUS_OK;
}

bool request_has_suffix(const json_t *body) {
    const json_t *suffix = field_get(body, "suffix");
    return suffix != NULL && !field_is_text(suffix, "");
}

Status request_read_conversation(const ServedModel *model, const json_t *body, Request *request,
                                 ApiError *error) {
    if (request->echo) {
        return api_error_invalid(error, "echo", "is only for /v1/completions");
    }
    if (request_has_suffix(body)) {
        return api_error_unsupported(error, "suffix", "is only for /v1/completions");
    }
    request->prompt_field = "messages";
    TRY(request_add_prompts(model, body, 1, request, error));
    Prompt *prompt = request->prompts;
    TRY(conversation_encode(model, body, &prompt->tokens, &request->images, &request->turn, error));
    if (truncation_apply(request->truncation, NULL, &prompt->tokens) && request->images.count > 0) {
        return api_error_unsupported(error, "truncate_prompt_tokens",
                                     "cannot cut a prompt that has pictures");
    }
    request->starts_text = !request->turn.continues;
    TRY(request_fit_prompt(model, request, model->info->max_model_len, prompt, error));
    TRY(request_check_totals(request, error));
    return constrain_turn(&model->dialect, request, error);
}

static Status read_options(const ServedModel *model, const json_t *body, Request *request,
                           ApiError *error) {
    TRY(unsupported_refuse(body, error));
    TRY(read_sampling(model->info, body, request, error));
    TRY(structured_read(body, request, error));
    TRY(logit_bias_read(body, model->info, request, error));
    TRY(token_rules_read(model->info, body, &request->token_rules, error));
    TRY(read_endings(model, body, request, error));
    TRY(request_read_scheduling(body, request, error));
    TRY(read_reply_form(body, request, error));
    request->include_usage |= model->settings->force_include_usage;
    request->continuous_usage |= model->settings->force_include_usage;
    return STATUS_OK;
}

// Ollama, TGI and SGLang each have an object for the fields that are otherwise at the top.
static json_t *flatten(const json_t *body) {
    const json_t *layers[] = {field_get(body, "options"), field_get(body, "parameters"),
                              field_get(body, "sampling_params"), body};
    json_t *fields = json_object();
    for (size_t i = 0; i < COUNT_OF(layers); i++) {
        FOR_EACH_MEMBER_SLICE(key, value, layers[i]) {
            if (!json_is_null(value)) {
                json_object_setn_nocheck(fields, key.data, key.length, value);
            }
        }
    }
    return fields;
}

Status request_read(const ServedModel *model, const json_t *body, RequestReader *read_rest,
                    Request *request, ApiError *error) {
    *request = (Request){
        .choices_a_prompt = 1,
        .sampling = model->sampling,
        .top_logprobs = -1,
        .prompt_logprobs = -1,
        .skips_control_tokens = true,
        .spells_ids = model->settings->return_tokens_as_token_ids,
    };
    json_t *fields = flatten(body);
    Status status = read_options(model, fields, request, error);
    status = status == STATUS_OK ? read_rest(model, fields, request, error) : status;
    json_decref(fields);
    return status;
}

void request_free(Request *request) {
    for (size_t i = 0; i < request->prompt_count; i++) {
        token_list_free(&request->prompts[i].tokens);
        bytes_free(&request->prompts[i].echo);
    }
    free(request->prompts);
    tools_free(&request->turn.tools);
    images_free(&request->images);
    token_list_free(&request->stop_tokens);
    stop_strings_free(&request->stop_strings);
    bytes_free(&request->cache_salt);
    free(request->biases);
    token_rules_free(&request->token_rules);
    json_decref(request->rule);
    json_decref(request->fallback_rule);
    grammar_release(request->grammar);
    if (request->notes != NULL) {
        request->free_notes(request->notes);
    }
}

const Prompt *request_prompt(const Request *request, size_t choice) {
    return &request->prompts[choice / (size_t)request->choices_a_prompt];
}

GenerationRequest request_generation(const Request *request, size_t choice) {
    const Prompt *prompt = request_prompt(request, choice);
    GenerationRequest generation = {
        .cache_salt = bytes_slice(&request->cache_salt),
        .priority = request->priority,
        .prompt = prompt->tokens.ids,
        .prompt_count = (int32_t)prompt->tokens.count,
        .images = request->images.items,
        .image_count = request->images.count,
        .image_token = request->images.token,
        .max_tokens = prompt->max_tokens,
        .min_tokens = request->min_tokens,
        .stop_tokens = request->stop_tokens.ids,
        .stop_token_count = (int32_t)request->stop_tokens.count,
        .ignore_eos = request->ignore_eos,
        .sampling = request->sampling,
        .needs_seed = !request->seeded,
        .biases = request->biases,
        .bias_count = request->bias_count,
        .grammar = request->grammar,
        .token_rules = request->token_rules,
        .pooling = prompt->pooling,
        .top_logprobs = MAX(request->top_logprobs, request->prompt_logprobs),
        .score_prompt =
            request->prompt_logprobs >= 0 || (request->echo && request->top_logprobs >= 0),
    };
    // Far apart, so that the second choice of one seed is not the first of the next.
    generation.sampling.seed += choice % (size_t)request->choices_a_prompt * 0xD1B54A32D192ED03u;
    return generation;
}
