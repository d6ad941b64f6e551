// Input: a body. Its last byte picks the route, and the one before that the model's settings.
// Every input must fit the model, and whatever the client is sent must be JSON.
#include <stdlib.h>

#include "config/base/memory.h"
#include "server/base/body.h"
#include "server/output/reply.h"
#include "server/protocols/table.h"
#include "tests/fuzz/exercise.h"
#include "tests/fuzz/input.h"

enum {
    CONTEXT = 128,
    WIDTH = 12,
};

static Settings settings;
static ChatTemplate *template;
static json_t *prompts;

static void open_model(void) {
    static char *arguments[] = {"m", "--log-level=error", "--max-choices=8", NULL};
    Error error;
    INVARIANT(settings_read(arguments, (char *[]){NULL}, &settings, &error) == STATUS_OK);
    AUTO_FREE char *path = exercise_fixture("pairs.template");
    INVARIANT(chat_template_load(NULL, path, tokenizer_named_tokens(exercise_fixed_tokenizer()),
                                 &template, &error) == STATUS_OK);
    prompts = json_pack("{ss}", "query", "Ask: ");
}

static void answer(const Protocol *protocol, const ServedModel *model, const Request *request) {
    static const float vector[WIDTH] = {0.5f, -1e-30f, 3e38f};
    Reply reply;
    reply_open(&reply, protocol, model, request);
    for (size_t i = 0; i < request->choice_count; i++) {
        GenerationRequest asked = request_generation(request, i);
        INVARIANT(asked.prompt_count > 0 && asked.prompt_count <= CONTEXT);
        INVARIANT(asked.pooling.second_text < asked.prompt_count &&
                  asked.pooling.unpooled < asked.prompt_count);
        int32_t width = asked.pooling.dimensions;
        OutputEvent event = {OUTPUT_VECTOR, i, .vector = vector,
                             .width = width > 0 ? width : model->info->pooler->width};
        protocol->render(reply.renderer, &event);
    }
    protocol->render(reply.renderer, &(OutputEvent){OUTPUT_USAGE, .usage = {0}});
    exercise_json(bytes_slice(&reply.output));
    reply_close(&reply);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const char *const paths[] = {"/v1/embeddings", "/v1/embed", "/v2/embed",
                                        "/v1/rerank",     "/v1/score", "/classify"};
    if (template == NULL) {
        open_model();
    }
    Slice input = {(const char *)data, size};
    const Protocol *protocol = protocols_find(paths[input_take_last(&input) % COUNT_OF(paths)]);
    unsigned bits = input_take_last(&input);
    Pooler pooler = {
        .task = bits & 1 ? POOLER_CLASSIFY : POOLER_EMBED,
        .width = bits & 1 ? 1 : WIDTH,
        .pairs_by_template = bits & 2,
        .default_prompt = bits & 4 ? "Read: " : NULL,
        .lowers_case = bits & 8,
        .excludes_prompt = bits & 16,
        .prompts = prompts,
    };
    const Tokenizer *tokenizer = exercise_fixed_tokenizer();
    EngineInfo info = {tokenizer, template, .pooler = &pooler,
                       .vocabulary = tokenizer_size(tokenizer), .max_model_len = CONTEXT};
    ServedModel model = {"m", .info = &info, .settings = &settings, .limits = &settings.limits};
    json_auto_t *body = NULL;
    AUTO(request_free) Request request = {0};
    ApiError error;
    if (body_parse(input, &settings.limits.json, &body, &error) == STATUS_OK &&
        protocol_check_model(protocol, &model, &error) == STATUS_OK &&
        protocol->parse((ParseContext){&model, .stored_bytes = 4096}, body, &request, &error) ==
            STATUS_OK) {
        answer(protocol, &model, &request);
    } else {
        INVARIANT(error.status == 400);
    }
    return 0;
}
