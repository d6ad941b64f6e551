// Input: a body, a NUL, and what the model replies. Its last byte picks the model's template, and
// with it the syntax of tool calls. Whatever the client is sent must be JSON.
#include <glob.h>
#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"
#include "server/base/body.h"
#include "server/output/reply.h"
#include "server/protocols/messages/messages.h"
#include "server/protocols/responses/store.h"
#include "server/protocols/table.h"
#include "server/request/served_model.h"
#include "server/request/structured.h"
#include "tests/fuzz/exercise.h"
#include "tests/fuzz/input.h"

enum {
    MOST_TEMPLATES = 16,
    STORE_BYTES = 64 * 1024,
};

static Settings settings;
static EngineInfo infos[MOST_TEMPLATES];
static ServedModel models[MOST_TEMPLATES];
static size_t model_count;
static ResponseStore *store;
static void (*render)(void *renderer, const OutputEvent *event); // Of the reply in hand.

static void open_models(void) {
    static char *arguments[] = {"m", "--log-level=error", "--max-choices=4", NULL};
    Error error;
    INVARIANT(settings_read(arguments, (char *[]){NULL}, &settings, &error) == STATUS_OK);
    store = response_store_create(STORE_BYTES);
    const Tokenizer *tokenizer = exercise_fixed_tokenizer();
    int32_t size = tokenizer_size(tokenizer);
    GrammarCache *grammars = grammar_cache_create(token_trie_create(tokenizer, size, NULL, 0));
    char *pattern = exercise_fixture("*.jinja");
    glob_t found;
    INVARIANT(glob(pattern, 0, NULL, &found) == 0 && found.gl_pathc <= MOST_TEMPLATES);
    for (; model_count < found.gl_pathc; model_count++) {
        ChatTemplate *template;
        INVARIANT(chat_template_load(NULL, found.gl_pathv[model_count],
                                     tokenizer_named_tokens(tokenizer), &template,
                                     &error) == STATUS_OK);
        infos[model_count] = (EngineInfo){tokenizer,
                                          template,
                                          .grammars = grammars,
                                          .processor = exercise_fixed_processor(model_count),
                                          .vocabulary = size,
                                          .max_model_len = 4096};
        models[model_count] = served_model_describe(&settings, &infos[model_count]);
    }
    globfree(&found);
    free(pattern);
}

// As the engine would: the script's tokens while the grammar allows them, and then an end.
static void play(Choice *choice, GenerationRequest asked, const TokenList *script) {
    static const TokenLogprob top[STEP_MAX_TOP_LOGPROBS];
    for (int32_t i = 1; asked.score_prompt && i < asked.prompt_count; i++) {
        EngineEvent event = {
            .kind = EVENT_PROMPT_SCORE, .token.token = asked.prompt[i], .top = top};
        choice_add(choice, &event);
    }
    Matcher *matcher = asked.grammar != NULL ? matcher_create(asked.grammar) : NULL;
    Finish finish = FINISH_NONE;
    for (size_t i = 0; finish == FINISH_NONE; i++) {
        EngineEvent event = {.kind = EVENT_END, .finish = FINISH_LENGTH};
        if (i < script->count && i < (size_t)asked.max_tokens &&
            (matcher == NULL || matcher_advance(matcher, script->ids[i]))) {
            event = (EngineEvent){.kind = EVENT_TOKEN, .token.token = script->ids[i], .top = top};
            event.finish = i + 1 == script->count ? FINISH_STOP : FINISH_NONE;
        }
        finish = choice_add(choice, &event);
    }
    if (matcher != NULL) {
        matcher_free(matcher);
    }
}

// Either each event is named, or the last is [DONE].
static void check_events(Slice stream) {
    bool are_named = slice_starts_with(stream, slice_of("event: "));
    while (!slice_equal(stream, slice_of(are_named ? "" : "data: [DONE]\n\n"))) {
        INVARIANT(slice_starts_with(stream, slice_of(are_named ? "event: " : "data: ")));
        const char *line = are_named ? strchr(stream.data, '\n') + 1 : stream.data;
        const char *end = strchr(line, '\n');
        INVARIANT(strncmp(line, "data: ", 6) == 0 && end != NULL && end[1] == '\n');
        exercise_json((Slice){line + 6, end - line - 6});
        stream = (Slice){end + 2, stream.length - (end + 2 - stream.data)};
    }
}

// Has the parser read back what a response left in the store, as a conversation and as an item.
static void continue_response(const Protocol *protocol, const ServedModel *model, const char *id) {
    json_t *body = json_pack("{ss s[{so}]}", "previous_response_id", id, "input", "id",
                             json_sprintf("msg%s0", strchr(id, '_')));
    for (int i = 0; i < 2; i++) {
        Request request = {0};
        ApiError error;
        Status status =
            protocol->parse((ParseContext){model, store, 0, STORE_BYTES}, body, &request, &error);
        INVARIANT(status == STATUS_OK || error.status == 400);
        request_free(&request);
        json_object_set_new(body, "input", json_string("More"));
    }
    json_decref(body);
}

// Renderers of blocks and items count on nothing coming between a call and its arguments.
static void check_and_render(void *renderer, const OutputEvent *event) {
    static bool is_in_call;
    INVARIANT(event->kind != OUTPUT_ARGUMENTS || is_in_call);
    bool ends_call =
        event->kind == OUTPUT_TEXT || event->kind == OUTPUT_REASONING || event->kind == OUTPUT_END;
    is_in_call = event->kind == OUTPUT_CALL || (is_in_call && !ends_call);
    render(renderer, event);
}

static void answer(const Protocol *protocol, const ServedModel *model, const Request *request,
                   Slice said) {
    TokenList script = {0};
    if (tokenizer_encode(model->info->tokenizer, said, false, &script, &(Error){0}) != STATUS_OK) {
        // It is not UTF-8, which a model's tokens need not be either. The first 256 are the bytes.
        for (size_t i = 0; i < said.length; i++) {
            token_list_append(&script, (uint8_t)said.data[i]);
        }
    }
    Protocol checked = *protocol;
    checked.render = check_and_render;
    render = protocol->render;
    Reply reply;
    reply_open(&reply, &checked, model, request);
    for (size_t choice = 0; choice < request->choice_count; choice++) {
        play(&reply.choices[choice], request_generation(request, choice), &script);
    }
    protocol->render(reply.renderer, &(OutputEvent){OUTPUT_USAGE, .usage = {0}});
    (request->stream ? check_events : exercise_json)(bytes_slice(&reply.output));
    if (protocol == protocols_find("/v1/responses")) {
        continue_response(protocol, model, reply.id);
    }
    reply_close(&reply);
    token_list_free(&script);
}

// The engine gives each of these tokens one of the images' rows.
static void check_places(const Request *request) {
    const ImageList *images = &request->images;
    const TokenList *tokens = &request->prompts[0].tokens;
    int32_t rows = 0;
    for (int32_t i = 0; i < images->count; i++) {
        rows += image_row_count(images->items[i]);
    }
    for (size_t i = 0; i < tokens->count && images->count > 0; i++) {
        rows -= tokens->ids[i] == images->token;
    }
    INVARIANT(rows == 0);
}

static const char *path_of(const json_t *body) {
    return field_get(body, "system") != NULL     ? "/v1/messages"
           : field_get(body, "input") != NULL    ? "/v1/responses"
           : field_get(body, "messages") != NULL ? "/v1/chat/completions"
                                                 : "/v1/completions";
}

static Status serve(const ServedModel *model, const json_t *body, Slice said, Bytes *out,
                    ApiError *error) {
    if (field_get(body, "tokens") != NULL) {
        return served_model_detokenize(model, body, out, error);
    }
    if (said.length == 0) {
        return field_get(body, "system") != NULL ? messages_count_tokens(model, body, out, error)
                                                 : served_model_tokenize(model, body, out, error);
    }
    Request request = {0};
    const Protocol *protocol = protocols_find(path_of(body));
    Status status =
        protocol->parse((ParseContext){model, store, 0, STORE_BYTES}, body, &request, error);
    if (status == STATUS_OK) {
        status = structured_compile(model->info, 0, &request, error);
    }
    if (status == STATUS_OK) {
        check_places(&request);
        answer(protocol, model, &request, said);
    }
    request_free(&request);
    return status;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (model_count == 0) {
        open_models();
    }
    Slice input = {(const char *)data, size};
    const ServedModel *model = &models[input_take_last(&input) % model_count];
    json_t *body = NULL;
    Bytes out = {0};
    ApiError error = {0};
    Status status = body_parse(input_take(&input), &settings.limits.json, &body, &error);
    if (status == STATUS_OK) {
        status = serve(model, body, input, &out, &error);
    }
    if (status != STATUS_OK) {
        INVARIANT(error.status / 100 == 4);
        protocols_write_error(path_of(body), &error, &out);
    }
    json_decref(body);
    if (out.length > 0) {
        exercise_json(bytes_slice(&out));
    }
    bytes_free(&out);
    return 0;
}
