#include "engine/text/jinja/jinja.h"

#include <stdlib.h>

#include "config/base/memory.h"
#include "config/base/words.h"
#include "engine/text/jinja/parser.h"

struct Jinja {
    Bytes source;
    const Statement *body; // Points into `source` and `memory`.
    Arena *memory;
};

typedef struct {
    const Jinja *jinja;
    const json_t *request;
    const json_t *defaults;
    MarkedText *text;
} JinjaRendering;

static void append_with_line_feeds(Bytes *bytes, Slice source) {
    for (size_t at = 0; at < source.length; at++) {
        if (source.data[at] == '\r') {
            bytes_append(bytes, "\n", 1);
        } else if (source.data[at] != '\n' || at == 0 || source.data[at - 1] != '\r') {
            bytes_append(bytes, &source.data[at], 1);
        }
    }
}

static void compile(Run *run, void *context) {
    Jinja *jinja = context;
    jinja->body = jinja_parse(run, bytes_slice(&jinja->source));
}

Status jinja_compile(Slice source, Jinja **jinja, Error *error) {
    Jinja *compiled = memory_allocate(1, sizeof *compiled);
    append_with_line_feeds(&compiled->source, source);
    Run run = {.error = error};
    Status status = jinja_attempt(&run, compile, compiled);
    compiled->memory = run.arena;
    if (status != STATUS_OK) {
        jinja_free(compiled);
        return status;
    }
    *jinja = compiled;
    return STATUS_OK;
}

void jinja_free(Jinja *jinja) {
    if (jinja != NULL) {
        jinja_arena_free(jinja->memory);
        bytes_free(&jinja->source);
        free(jinja);
    }
}

const char *jinja_source(const Jinja *jinja) {
    return bytes_slice(&jinja->source).data;
}

// Swaps each standard role for the same name, trusted.
static void trust_roles(Run *run, const Dict *request) {
    static const char roles[] = "system developer user assistant tool function ipython";
    const Value *messages = jinja_dict_find(run, request, jinja_word("messages"));
    if (messages == NULL || messages->kind != VALUE_LIST) {
        return;
    }
    for (size_t index = 0; index < messages->list.count; index++) {
        Value message = messages->list.items[index];
        Value *role = message.kind == VALUE_DICT
                          ? jinja_dict_find(run, message.dict, jinja_word("role"))
                          : NULL;
        if (role != NULL && role->kind == VALUE_STRING &&
            words_have(roles, jinja_bytes(role->string))) {
            role->string = jinja_borrow(jinja_bytes(role->string), false);
        }
    }
}

static void render(Run *run, void *context) {
    const JinjaRendering *rendering = context;
    const Dict *request = jinja_from_json(run, rendering->request, true).dict;
    const Dict *defaults = jinja_from_json(run, rendering->defaults, false).dict;
    trust_roles(run, request);
    jinja_export(jinja_execute(run, rendering->jinja->body, request, defaults), rendering->text);
}

Status jinja_render(const Jinja *jinja, const json_t *request, const json_t *defaults,
                    MarkedText *text, Error *error) {
    INVARIANT(json_is_object(request) && json_is_object(defaults));
    Run run = {.error = error};
    Status status = jinja_attempt(&run, render, &(JinjaRendering){jinja, request, defaults, text});
    jinja_arena_free(run.arena);
    return status;
}
