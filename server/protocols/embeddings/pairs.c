#include "server/protocols/embeddings/pairs.h"

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "server/base/body.h"
#include "server/base/utf8.h"

// One of a pair's texts.
typedef struct {
    Slice text;
    TokenList tokens; // All of them. Under a template they are found only if some may be cut.
    size_t most;      // That it keeps, or 0 for all.
} PairText;

typedef struct {
    InputReader *reader;
    json_t *variables; // The template's, or NULL if there is none.
    Slice instruction;
    PairText query;
    PairText document;
} Pairing;

static void pairing_free(Pairing *pairing) {
    json_decref(pairing->variables);
    token_list_free(&pairing->query.tokens);
    token_list_free(&pairing->document.tokens);
}

static Status read_variables(Pairing *pairing, const json_t *body, ApiError *error) {
    const char *name = "chat_template_kwargs";
    json_t *own = field_get(body, name);
    if (own != NULL && !json_is_object(own)) {
        return api_error_invalid(error, name, "must be an object");
    }
    // The model's prompt is an instruction to the template, and no part of the query.
    pairing->instruction = pairing->reader->prefix;
    pairing->reader->prefix = slice_of("");
    TRY(body_string(body, "instruction", &pairing->instruction, error));
    TRY(body_string(own, "instruction", &pairing->instruction, error));
    pairing->variables = json_pack("{sb}", "add_generation_prompt", false);
    json_auto_t *defaults = json_deep_copy(pairing->reader->model->settings->template_variables);
    json_object_update(pairing->variables, defaults);
    if (pairing->instruction.length > 0) {
        json_object_set_new(pairing->variables, "instruction",
                            json_stringn(pairing->instruction.data, pairing->instruction.length));
    }
    json_object_update(pairing->variables, own);
    return STATUS_OK;
}

static Status choose_joining(Pairing *pairing, const json_t *body, ApiError *error) {
    InputReader *reader = pairing->reader;
    const EngineInfo *info = reader->model->info;
    bool needs_template = info->pooler->pairs_by_template || reader->model->settings->chat_template;
    if (needs_template && !reader->is_raw) {
        return info->chat_template != NULL
                   ? read_variables(pairing, body, error)
                   : api_error_unsupported(error, "model",
                                           "its template for pairs is missing, or cannot be used: "
                                           "start it with --chat-template");
    }
    if (field_get(body, "instruction") != NULL) {
        return api_error_unsupported(error, "instruction",
                                     "is only for pairs that a template joins");
    }
    if (!reader->is_raw && !tokenizer_has_pairs(info->tokenizer)) {
        return api_error_unsupported(error, "model",
                                     "its tokenizer does not say how to join two texts");
    }
    // Where nothing at all would join them, the client is the one who writes the model's prompt.
    reader->is_raw |= tokenizer_frame_sizes(info->tokenizer).pair == 0;
    return STATUS_OK;
}

// The query and the template's variables are as much work as if the body had them in each pair.
static Status check_repeats(const Pairing *pairing, const PairFields *fields, size_t most_bytes,
                            ApiError *error) {
    AUTO_FREE Bytes variables = {0};
    if (pairing->variables != NULL) {
        field_dump(pairing->variables, 0, &variables);
    }
    Slice query;
    TRY(input_field_text(&fields->queries, 0, &query, error));
    size_t repeated = variables.length + (fields->queries.count == 1 ? query.length : 0);
    if (repeated * (fields->documents.count - 1) <= most_bytes) {
        return STATUS_OK;
    }
    Status status = api_error_set(error, 400, PROTOCOL_TOO_MUCH_STORED,
                                  "%s: repeated for each document, it would be over %zu bytes",
                                  fields->queries.name, most_bytes);
    error->param = fields->queries.name;
    return status;
}

static Status take_text(Pairing *pairing, const InputField *field, size_t index, PairText *side,
                        ApiError *error) {
    const InputReader *reader = pairing->reader;
    bool may_cut = reader->request->truncation.most > 0;
    TRY(input_field_text(field, index, &side->text, error));
    side->tokens.count = 0;
    side->tokens.context = may_cut ? 0 : reader->model->info->max_model_len;
    if (pairing->variables != NULL && !may_cut) {
        return STATUS_OK;
    }
    Status status =
        inputs_encode(reader, side->text, side == &pairing->query, &side->tokens, &error->cause);
    return input_field_blame(field, index, status, error);
}

typedef struct {
    size_t query;
    size_t document;
} PairSizes;

static size_t allowed_of(const PairText *side) {
    return side->most > 0 ? MIN(side->tokens.count, side->most) : side->tokens.count;
}

// As transformers' longest_first: the longer text gives way until both are equal, and then both.
static PairSizes share(const Pairing *pairing, size_t room) {
    PairSizes sizes = {allowed_of(&pairing->query), allowed_of(&pairing->document)};
    if (sizes.query + sizes.document > room) {
        size_t *shorter = sizes.query > sizes.document ? &sizes.document : &sizes.query;
        size_t *longer = shorter == &sizes.query ? &sizes.document : &sizes.query;
        *shorter = MIN(*shorter, room / 2);
        *longer = room - *shorter;
    }
    return sizes;
}

static void join_by_tokenizer(const Pairing *pairing, Prompt *input) {
    const InputReader *reader = pairing->reader;
    const Tokenizer *tokenizer = reader->model->info->tokenizer;
    size_t whole = reader->request->truncation.most;
    size_t frame = reader->is_raw ? 0 : tokenizer_frame_sizes(tokenizer).pair;
    PairSizes sizes = share(pairing, whole > frame ? whole - frame : SIZE_MAX);
    TokenList query = inputs_keep(reader, &pairing->query.tokens, sizes.query);
    TokenList document = inputs_keep(reader, &pairing->document.tokens, sizes.document);
    size_t untyped = query.count;
    if (reader->is_raw) {
        token_list_extend(&input->tokens, &query);
        token_list_extend(&input->tokens, &document);
    } else {
        untyped = tokenizer_frame_pair(tokenizer, &query, &document, &input->tokens);
    }
    input->pooling.second_text = untyped < input->tokens.count ? (int32_t)untyped : 0;
}

// A text that is cut is spelt again from its tokens, less any part of a character at its end.
static void add_message(const Pairing *pairing, const char *role, const PairText *side, size_t most,
                        json_t *messages) {
    TokenList kept = inputs_keep(pairing->reader, &side->tokens, most);
    bool is_cut = kept.count < side->tokens.count;
    AUTO_FREE Bytes spelt = {0};
    Utf8Decoder decoder = {0};
    const Tokenizer *tokenizer = pairing->reader->model->info->tokenizer;
    for (size_t i = 0; i < kept.count && is_cut; i++) {
        utf8_decode(&decoder, tokenizer_token_bytes(tokenizer, kept.ids[i], i == 0), &spelt);
    }
    Slice text = is_cut ? bytes_slice(&spelt) : side->text;
    json_array_append_new(messages,
                          json_pack("{ssss%}", "role", role, "content", text.data, text.length));
}

// Some servers leave the model's prompt to the client. Given twice, it would spoil the scores.
static Status refuse_own_prompt(Slice query, const MarkedText *text, Error *error) {
    enum {
        TELLING_BYTES = 48
    };
    if (text->untrusted_count > 0 && text->untrusted[0].start >= TELLING_BYTES &&
        slice_starts_with(query, (Slice){text->bytes.data, TELLING_BYTES})) {
        return error_set(error, STATUS_INVALID,
                         "the query begins with the model's own prompt; send the plain texts, or "
                         "set add_special_tokens to false");
    }
    return STATUS_OK;
}

static Status render(const Pairing *pairing, PairSizes sizes, TokenList *tokens, Error *error) {
    const EngineInfo *info = pairing->reader->model->info;
    json_t *messages = json_array();
    json_object_set_new(pairing->variables, "messages", messages);
    if (pairing->instruction.length > 0) {
        add_message(pairing, "system", &(PairText){.text = pairing->instruction}, 0, messages);
    }
    add_message(pairing, "query", &pairing->query, sizes.query, messages);
    add_message(pairing, "document", &pairing->document, sizes.document, messages);
    AUTO(marked_text_free) MarkedText text = {0};
    TRY(chat_template_render(info->chat_template, pairing->variables, &text, error));
    TRY(refuse_own_prompt(pairing->query.text, &text, error));
    tokens->count = 0;
    return tokenizer_encode_marked(info->tokenizer, &text, tokens, error);
}

// Only the texts are cut, since a template ends with the question that the model answers. Its own
// size shows in the first try. A text can have other tokens in there, so a third try may follow.
static Status join_by_template(const Pairing *pairing, Prompt *input, Error *error) {
    size_t whole = pairing->reader->request->truncation.most;
    input->tokens.context = whole > 0 ? 0 : pairing->reader->model->info->max_model_len;
    size_t room = whole > 0 ? whole : SIZE_MAX;
    for (size_t margin = 0;; margin = 2 * margin + 1) {
        PairSizes sizes = share(pairing, room);
        TRY(render(pairing, sizes, &input->tokens, error));
        size_t kept = sizes.query + sizes.document;
        if (whole == 0 || input->tokens.count <= whole ||
            input->tokens.count - whole + margin >= kept) {
            return STATUS_OK;
        }
        room = kept - (input->tokens.count - whole + margin);
    }
}

static Status add_pair(const Pairing *pairing, Error *error) {
    Prompt *input = inputs_begin(pairing->reader);
    if (pairing->variables != NULL) {
        TRY(join_by_template(pairing, input, error));
    } else {
        join_by_tokenizer(pairing, input);
    }
    return error_wrap(error, inputs_end(pairing->reader, error), "with its query");
}

Status pairs_add_all(InputReader *reader, const json_t *body, const PairFields *fields,
                     size_t most_bytes, ApiError *error) {
    AUTO(pairing_free)
    Pairing pairing = {reader, .query.most = fields->query_tokens,
                       .document.most = fields->document_tokens};
    TRY(choose_joining(&pairing, body, error));
    TRY(check_repeats(&pairing, fields, most_bytes, error));
    for (size_t i = 0; i < fields->documents.count; i++) {
        if (i < fields->queries.count) {
            TRY(take_text(&pairing, &fields->queries, i, &pairing.query, error));
        }
        TRY(take_text(&pairing, &fields->documents, i, &pairing.document, error));
        TRY(input_field_blame(&fields->documents, i, add_pair(&pairing, &error->cause), error));
    }
    return STATUS_OK;
}
