#include "server/openai/choice.h"

#include "server/openai/json_text.h"

static void begin_echo(Choice *choice) {
    const Prompt *prompt = &choice->request->prompts[choice->index];
    bytes_append(&choice->text, prompt->echo.data, prompt->echo.length);
    logprobs_add_first(&choice->logprobs, prompt->tokens.ids[0]);
    // A BOS that the tokenizer added takes no room in the text.
    Slice first = tokenizer_token_bytes(choice->tokenizer, prompt->tokens.ids[0], true);
    if (first.length <= choice->text.length &&
        slice_equal(first, (Slice){choice->text.data, first.length})) {
        choice->offset = utf8_count_characters(first);
    }
}

void choice_init(Choice *choice, const Request *request, size_t index, const Tokenizer *tokenizer) {
    *choice = (Choice){
        .request = request,
        .tokenizer = tokenizer,
        .index = index,
        .logprobs = {.tokenizer = tokenizer,
                     .chat = request->chat,
                     .top_count = request->top_logprobs},
    };
    if (request->echo) {
        begin_echo(choice);
    }
}

void choice_free(Choice *choice) {
    bytes_free(&choice->held);
    bytes_free(&choice->text);
    logprobs_free(&choice->logprobs);
}

static void release_all(Choice *choice) {
    bytes_append(&choice->text, choice->held.data, choice->held.length);
    bytes_consume(&choice->held, choice->held.length);
}

static void add_prompt_score(Choice *choice, const EngineEvent *event) {
    logprobs_add(&choice->logprobs, event, choice->offset);
    Slice bytes = tokenizer_token_bytes(choice->tokenizer, event->token.token, choice->offset == 0);
    choice->offset += utf8_count_characters(bytes);
}

static void add_token(Choice *choice, const EngineEvent *event) {
    bool first = choice->output_tokens++ == 0;
    if (first) {
        // The sum of the prompt's tokens is off wherever the tokenizer changed the text.
        choice->offset = utf8_count_characters(bytes_slice(&choice->text));
    }
    logprobs_add(&choice->logprobs, event, choice->offset);
    int32_t token = event->token.token;
    if (event->finish != FINISH_STOP && !tokenizer_is_special(choice->tokenizer, token)) {
        // A completion carries on from its prompt, but a chat's reply is a text of its own.
        Slice bytes =
            tokenizer_token_bytes(choice->tokenizer, token, first && choice->request->chat);
        choice->offset += utf8_count_characters(bytes);
        utf8_decode(&choice->decoder, bytes, &choice->held);
    }
}

void choice_add(Choice *choice, const EngineEvent *event) {
    if (event->kind == EVENT_PROMPT_SCORE) {
        add_prompt_score(choice, event);
    } else if (event->kind == EVENT_TOKEN) {
        add_token(choice, event);
    }
    choice->finish = event->finish;
    if (choice->finish != FINISH_NONE) {
        utf8_finish(&choice->decoder, &choice->held);
    }
    bool may_stop = choice->output_tokens > choice->request->min_tokens;
    if (may_stop &&
        stop_strings_release(&choice->request->stop_strings, &choice->held, &choice->text)) {
        choice->finish = FINISH_STOP;
    }
    if (!may_stop || choice->finish != FINISH_NONE) {
        release_all(choice);
    }
}

size_t choice_size(const Choice *choice) {
    return choice->text.length + logprobs_size(&choice->logprobs);
}

static const char *text_opening(const Choice *choice) {
    if (!choice->request->chat) {
        return "\"text\":";
    }
    if (!choice->request->stream) {
        return "\"message\":{\"role\":\"assistant\",\"content\":";
    }
    return choice->begun ? "\"delta\":{\"content\":"
                         : "\"delta\":{\"role\":\"assistant\",\"content\":";
}

void choice_write(Choice *choice, Bytes *out) {
    static const char *const endings[] = {
        [FINISH_NONE] = ",\"finish_reason\":null}",
        [FINISH_STOP] = ",\"finish_reason\":\"stop\"}",
        [FINISH_LENGTH] = ",\"finish_reason\":\"length\"}",
    };
    bytes_format(out, "{\"index\":%zu,", choice->index);
    json_text_literal(out, text_opening(choice));
    json_text_string(out, bytes_slice(&choice->text));
    json_text_literal(out, choice->request->chat ? "},\"logprobs\":" : ",\"logprobs\":");
    logprobs_write(&choice->logprobs, out);
    json_text_literal(out, endings[choice->finish]);
    bytes_consume(&choice->text, choice->text.length);
    choice->begun = true;
}
