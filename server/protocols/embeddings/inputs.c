#include "server/protocols/embeddings/inputs.h"

#include <string.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "config/base/words.h"
#include "engine/text/tokenizer/normalizer.h"
#include "server/base/body.h"
#include "server/base/limits.h"

static Status refuse_absent_features(const json_t *body, ApiError *error) {
    static const char *const inputs[] = {"messages", "images", "inputs"};
    for (size_t i = 0; i < COUNT_OF(inputs); i++) {
        if (field_get(body, inputs[i]) != NULL) {
            return api_error_unsupported(error, inputs[i],
                                         "only texts and token ids can be pooled");
        }
    }
    if (field_get(body, "padding") != NULL &&
        !field_is_text(field_get(body, "padding"), "do_not_pad")) {
        return api_error_unsupported(error, "padding", "inputs are never padded");
    }
    return json_is_true(field_get(body, "late_chunking"))
               ? api_error_unsupported(error, "late_chunking", "is not supported")
               : STATUS_OK;
}

// Unlike a prompt, an input loses its end unless the request says otherwise.
static Status read_truncation(const json_t *body, int32_t context, Truncation *truncation,
                              ApiError *error) {
    const char *name = body_either(body, "truncate", "truncation");
    const json_t *asked = field_get(body, name);
    if (asked != NULL && !json_is_boolean(asked) &&
        !words_have("NONE START END", field_slice(asked))) {
        return api_error_invalid(error, name, "must be true, false, NONE, START or END");
    }
    const json_t *side = field_get(body, "truncation_side");
    if (side != NULL && !words_have("left right", field_slice(side))) {
        return api_error_invalid(error, "truncation_side", "must be \"left\" or \"right\"");
    }
    bool cuts = json_is_true(asked) || words_have("START END", field_slice(asked));
    truncation->most = cuts ? (size_t)context : 0;
    TRY(truncation_read(body, context, 0, truncation, error));
    truncation->cuts_end = !field_is_text(asked, "START") && !field_is_text(side, "left");
    return STATUS_OK;
}

static void set_prefix(InputReader *reader, Slice prefix) {
    AUTO(token_list_free) TokenList tokens = {0};
    reader->prefix = prefix;
    if (prefix.length > 0) {
        inputs_encode(reader, slice_of(""), true, &tokens, &(Error){0});
    }
    reader->prefix_tokens = tokens.count;
}

Status input_reader_open(const ServedModel *model, const json_t *body, Request *request,
                         InputReader *reader, ApiError *error) {
    const Pooler *pooler = model->info->pooler;
    *request = (Request){.choices_a_prompt = 1,
                         .sampling = {.top_p = 1, .repetition_penalty = 1},
                         .top_logprobs = -1,
                         .prompt_logprobs = -1};
    *reader = (InputReader){
        .model = model,
        .request = request,
        .pooling = {.dimensions = pooler->dimensions, .uses_activation = pooler->uses_activation},
    };
    TRY(refuse_absent_features(body, error));
    TRY(request_read_scheduling(body, request, error));
    TRY(read_truncation(body, model->info->max_model_len, &request->truncation, error));
    const char *older = pooler->task == POOLER_EMBED ? "normalize" : "activation";
    TRY(body_boolean(body, body_either(body, "use_activation", older),
                     &reader->pooling.uses_activation, error));
    bool adds_special_tokens = true;
    TRY(body_boolean(body, "add_special_tokens", &adds_special_tokens, error));
    reader->is_raw = !adds_special_tokens;
    bool has_prefix = pooler->default_prompt != NULL && !reader->is_raw;
    set_prefix(reader, slice_of(has_prefix ? pooler->default_prompt : ""));
    return STATUS_OK;
}

Status input_reader_set_dimensions(InputReader *reader, const json_t *body, const char *name,
                                   ApiError *error) {
    const Pooler *pooler = reader->model->info->pooler;
    int32_t *dimensions = &reader->pooling.dimensions;
    TRY(body_int32(body, name, 1, pooler->width, dimensions, error));
    const json_t *allowed = pooler->matryoshka_dimensions;
    bool is_allowed =
        allowed == NULL || field_get(body, name) == NULL || *dimensions == pooler->width;
    for (size_t i = 0; i < json_array_size(allowed); i++) {
        is_allowed |= json_integer_value(json_array_get(allowed, i)) == *dimensions;
    }
    if (is_allowed) {
        return STATUS_OK;
    }
    AUTO_FREE Bytes list = {0};
    field_dump(allowed, 0, &list);
    return api_error_invalid(error, name, "must be one of %s for this model", list.data);
}

// Cohere's, Voyage's and NVIDIA's clients say what a text is for, whether or not the model cares.
static const json_t *find_prompt_for(const json_t *prompts, Slice purpose, bool *is_known) {
    static const char *const documents[] = {"document", "passage", "corpus"};
    bool is_query = words_have("search_query query", purpose);
    bool is_document = words_have("search_document document passage", purpose);
    *is_known = is_query || is_document || words_have("classification clustering", purpose);
    const json_t *prompt = is_query ? field_get(prompts, "query") : NULL;
    for (size_t i = 0; i < COUNT_OF(documents) && is_document && prompt == NULL; i++) {
        prompt = field_get(prompts, documents[i]);
    }
    return prompt;
}

Status input_reader_set_prompt(InputReader *reader, const json_t *body, ApiError *error) {
    const json_t *prompts = reader->model->info->pooler->prompts;
    const char *name = body_either(body, "prompt_name", "input_type");
    Slice asked = {0};
    TRY(body_string(body, name, &asked, error));
    if (asked.data == NULL) {
        return STATUS_OK;
    }
    const json_t *prompt = json_object_getn(prompts, asked.data, asked.length);
    bool is_known = false;
    if (prompt == NULL && strcmp(name, "input_type") == 0) {
        prompt = find_prompt_for(prompts, asked, &is_known);
    }
    if (prompt != NULL) {
        set_prefix(reader, field_slice(prompt));
    } else if (!is_known) {
        AUTO_FREE Bytes names = {0};
        FOR_EACH_MEMBER(key, unused, prompts) {
            bytes_format(&names, "%s%s", names.length > 0 ? ", " : "", key);
        }
        return api_error_invalid(error, name, "is not among the model's prompts: %s",
                                 names.length > 0 ? names.data : "it has none");
    }
    return STATUS_OK;
}

Status input_field_read(const InputReader *reader, const json_t *body, const char *name,
                        InputField *field, ApiError *error) {
    const json_t *value = field_get(body, name);
    bool is_list = json_is_array(value) && !json_is_number(json_array_get(value, 0));
    *field = (InputField){name, value, is_list ? json_array_size(value) : 1, is_list};
    int32_t most = reader->model->limits->choices;
    if (value == NULL || field->count == 0) {
        return api_error_invalid(error, name, value == NULL ? "is missing" : "is empty");
    }
    if (field->count > (size_t)most) {
        return api_error_invalid(error, name, "has %zu items, and a request may have %d",
                                 field->count, most);
    }
    return STATUS_OK;
}

const json_t *input_field_get(const InputField *field, size_t index) {
    return field->is_list ? json_array_get(field->value, index) : field->value;
}

Status input_field_blame(const InputField *field, size_t index, Status status, ApiError *error) {
    if (field->is_list) {
        error_wrap(&error->cause, status, "item %zu", index);
    }
    return api_error_blame(error, field->name, status);
}

Status input_field_text(const InputField *field, size_t index, Slice *text, ApiError *error) {
    const json_t *item = input_field_get(field, index);
    const json_t *string = json_is_object(item) ? field_get(item, "text") : item;
    *text = field_slice(string);
    Status status = json_is_string(string)
                        ? STATUS_OK
                        : error_set(&error->cause, STATUS_INVALID,
                                    "must be a string, or an object that has one as its text");
    return input_field_blame(field, index, status, error);
}

void inputs_expect(InputReader *reader, const InputField *blamed, size_t count) {
    reader->request->prompt_field = blamed->name;
    reader->request->prompts = memory_allocate(count, sizeof(Prompt));
}

Status inputs_encode(const InputReader *reader, Slice text, bool leads, TokenList *tokens,
                     Error *error) {
    const EngineInfo *info = reader->model->info;
    AUTO(marked_text_free) MarkedText marked = {0};
    marked_text_append(&marked, leads ? reader->prefix : slice_of(""), false);
    marked_text_append(&marked, text, !reader->is_raw);
    if (info->pooler->lowers_case) {
        normalization_run(&(Normalization){.steps = {NORMALIZER_LOWERCASE}, .step_count = 1},
                          &marked);
    }
    return tokenizer_encode_unframed(info->tokenizer, &marked, tokens, error);
}

TokenList inputs_keep(const InputReader *reader, const TokenList *tokens, size_t most) {
    if (tokens->count <= most) {
        return *tokens;
    }
    size_t first = reader->request->truncation.cuts_end ? 0 : tokens->count - most;
    return (TokenList){tokens->ids + first, .count = most};
}

Prompt *inputs_begin(InputReader *reader) {
    Request *request = reader->request;
    request->choice_count++;
    Prompt *input = &request->prompts[request->prompt_count++];
    input->pooling = reader->pooling;
    return input;
}

Status inputs_end(InputReader *reader, Error *error) {
    size_t count = reader->request->prompts[reader->request->prompt_count - 1].tokens.count;
    int32_t context = reader->model->info->max_model_len;
    size_t asked = reader->request->truncation.most;
    reader->token_count += count;
    if (count == 0) {
        return error_set(error, STATUS_INVALID, "has no tokens");
    }
    if (asked > 0 && count > asked) {
        return error_set(error, STATUS_INVALID,
                         "cannot be cut to %zu tokens, since the model's own leave it no room",
                         asked);
    }
    if (count > (size_t)context) {
        return error_set(error, STATUS_TOO_LARGE,
                         "this model's maximum context length is %d tokens, but the input has %zu; "
                         "shorten it, or set truncate_prompt_tokens to -1",
                         context, count);
    }
    if (reader->token_count > LIMIT_PROMPT_TOKENS) {
        return error_set(error, STATUS_INVALID, "takes the request past %d tokens",
                         LIMIT_PROMPT_TOKENS);
    }
    return STATUS_OK;
}

// What is cut from the start comes after the `spared` first tokens, if any others are kept.
static void cut(const InputReader *reader, size_t most, size_t spared, TokenList *tokens) {
    if (tokens->count > most) {
        size_t head = spared < most ? spared : 0;
        const int32_t *kept = inputs_keep(reader, tokens, most).ids;
        memmove(tokens->ids + head, kept + head, (most - head) * sizeof *kept);
        tokens->count = most;
    }
}

static Status fill_from_text(const InputReader *reader, Slice text, size_t most, Prompt *input,
                             Error *error) {
    const EngineInfo *info = reader->model->info;
    size_t whole = reader->request->truncation.most;
    FrameSizes frame = reader->is_raw ? (FrameSizes){0} : tokenizer_frame_sizes(info->tokenizer);
    AUTO(token_list_free) TokenList own = {.context = whole > 0 ? 0 : info->max_model_len};
    TRY(inputs_encode(reader, text, true, &own, error));
    if (most > 0) {
        cut(reader, reader->prefix_tokens + most, reader->prefix_tokens, &own);
    }
    if (whole > frame.before + frame.after) {
        cut(reader, whole - frame.before - frame.after, reader->prefix_tokens, &own);
    }
    if (reader->is_raw) {
        token_list_extend(&input->tokens, &own);
    } else {
        tokenizer_frame(info->tokenizer, &own, &input->tokens);
    }
    if (info->pooler->excludes_prompt && reader->prefix_tokens > 0 && input->tokens.count > 0) {
        input->pooling.unpooled =
            (int32_t)MIN(frame.before + reader->prefix_tokens, input->tokens.count - 1);
    }
    return STATUS_OK;
}

static Status add(InputReader *reader, const InputField *field, size_t index, size_t most,
                  ApiError *error) {
    const json_t *item = input_field_get(field, index);
    Prompt *input = inputs_begin(reader);
    if (json_is_array(item)) {
        size_t whole = reader->request->truncation.most;
        TRY(body_token_ids(item, field->name, reader->model->info->vocabulary, &input->tokens,
                           error));
        cut(reader, whole > 0 ? whole : SIZE_MAX, 0, &input->tokens);
    } else {
        Slice text;
        TRY(input_field_text(field, index, &text, error));
        Status status = fill_from_text(reader, text, most, input, &error->cause);
        TRY(input_field_blame(field, index, status, error));
    }
    return input_field_blame(field, index, inputs_end(reader, &error->cause), error);
}

Status inputs_add_all(InputReader *reader, const InputField *field, size_t most, ApiError *error) {
    for (size_t i = 0; i < field->count; i++) {
        TRY(add(reader, field, i, most, error));
    }
    return STATUS_OK;
}
