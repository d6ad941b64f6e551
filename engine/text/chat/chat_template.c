#include "engine/text/chat/chat_template.h"

#include <stdlib.h>
#include <string.h>

#include "config/base/field.h"
#include "config/base/file.h"
#include "config/base/memory.h"
#include "engine/load/gguf/gguf.h"
#include "engine/load/model_json.h"
#include "engine/text/jinja/jinja.h"

enum {
    SOURCE_LIMIT = 1 << 20,
    JSON_FILE_LIMIT = 64 << 20
};

struct ChatTemplate {
    Jinja *plain;
    Jinja *for_tools; // The template named "tool_use", which few models have.
    json_t *defaults; // The variables that a request need not give.
};

static Status compile(Slice source, Jinja **jinja, Error *error) {
    if (source.length > SOURCE_LIMIT) {
        return error_set(error, STATUS_TOO_LARGE, "larger than %d bytes", SOURCE_LIMIT);
    }
    return jinja_compile(source, jinja, error);
}

static Status load_jinja(const char *path, Jinja **jinja, Error *error) {
    Bytes source = {0};
    TRY(file_read_text(path, SOURCE_LIMIT, &source, error));
    Status status = compile(bytes_slice(&source), jinja, error);
    bytes_free(&source);
    return error_wrap(error, status, "%s", path);
}

static Status compile_json(const json_t *source, Jinja **jinja, Error *error) {
    if (!json_is_string(source)) {
        return error_set(error, STATUS_INVALID,
                         "not a string, or a list with a template named 'default'");
    }
    return compile(field_slice(source), jinja, error);
}

// Looks in a list of {"name": ..., "template": ...}.
static const json_t *find_named(const json_t *list, const char *name) {
    for (size_t index = 0; index < json_array_size(list); index++) {
        const json_t *entry = json_array_get(list, index);
        if (field_is_text(json_object_get(entry, "name"), name)) {
            return json_object_get(entry, "template");
        }
    }
    return NULL;
}

static Status compile_member(const json_t *member, ChatTemplate *chat_template, Error *error) {
    if (member == NULL || json_is_null(member)) {
        return error_set(error, STATUS_NOT_FOUND, "absent");
    }
    const json_t *plain = json_is_array(member) ? find_named(member, "default") : member;
    const json_t *for_tools = find_named(member, "tool_use");
    TRY(compile_json(plain, &chat_template->plain, error));
    Status status =
        for_tools != NULL ? compile_json(for_tools, &chat_template->for_tools, error) : STATUS_OK;
    return error_wrap(error, status, "tool_use");
}

static Status load_file(const char *path, ChatTemplate *chat_template, Error *error) {
    const char *extension = strrchr(path, '.');
    if (extension == NULL || strcmp(extension, ".json") != 0) {
        return load_jinja(path, &chat_template->plain, error);
    }
    json_t *root = NULL;
    TRY(model_json_read(path, JSON_FILE_LIMIT, &root, error));
    Status status = compile_member(json_object_get(root, "chat_template"), chat_template, error);
    json_decref(root);
    return error_wrap(error, status, "%s: chat_template", path);
}

static Status load_folder(const char *folder, ChatTemplate *chat_template, Error *error) {
    static const char *const names[] = {"chat_template.jinja", "chat_template.json",
                                        "tokenizer_config.json"};
    Status status = STATUS_NOT_FOUND;
    for (size_t index = 0; index < COUNT_OF(names) && status == STATUS_NOT_FOUND; index++) {
        char *path = memory_format("%s/%s", folder, names[index]);
        status = load_file(path, chat_template, error);
        free(path);
    }
    if (status == STATUS_NOT_FOUND) {
        return error_set(error, status, "%s has no chat template", folder);
    }
    if (status == STATUS_OK && chat_template->for_tools == NULL) {
        char *path = memory_format("%s/additional_chat_templates/tool_use.jinja", folder);
        status = load_jinja(path, &chat_template->for_tools, error);
        free(path);
    }
    return status == STATUS_NOT_FOUND ? STATUS_OK : status;
}

static Status load_gguf(const char *path, ChatTemplate *chat_template, Error *error) {
    json_t *metadata = NULL;
    TRY(gguf_read_metadata(path, &metadata, error));
    const json_t *plain = json_object_get(metadata, "tokenizer.chat_template");
    const json_t *for_tools = json_object_get(metadata, "tokenizer.chat_template.tool_use");
    Status status = compile_member(plain, chat_template, error);
    if (status == STATUS_OK && for_tools != NULL && chat_template->for_tools == NULL) {
        status = compile_json(for_tools, &chat_template->for_tools, error);
    }
    json_decref(metadata);
    return error_wrap(error, status, "%s: tokenizer.chat_template", path);
}

static void set_defaults(ChatTemplate *loaded, const NamedTokens *tokens) {
    loaded->defaults = json_pack("{s:n, s:n, s:s*, s:s*, s:s*, s:s*}", "tools", "documents",
                                 "bos_token", tokens->bos, "eos_token", tokens->eos, "pad_token",
                                 tokens->pad, "unk_token", tokens->unknown);
    INVARIANT(loaded->defaults != NULL);
}

Status chat_template_load(const char *model, const char *path, const NamedTokens *tokens,
                          ChatTemplate **chat_template, Error *error) {
    ChatTemplate *loaded = memory_allocate(1, sizeof *loaded);
    Status status = path != NULL          ? load_file(path, loaded, error)
                    : gguf_is_file(model) ? load_gguf(model, loaded, error)
                                          : load_folder(model, loaded, error);
    if (status != STATUS_OK) {
        chat_template_free(loaded);
        // A model may lack a template, but a file that was asked for must be there.
        return path != NULL && status == STATUS_NOT_FOUND ? STATUS_INVALID : status;
    }
    set_defaults(loaded, tokens);
    *chat_template = loaded;
    return STATUS_OK;
}

Status chat_template_compile(Slice source, const NamedTokens *tokens, ChatTemplate **chat_template,
                             Error *error) {
    Jinja *jinja = NULL;
    TRY(compile(source, &jinja, error));
    *chat_template = memory_copy(&(ChatTemplate){.plain = jinja}, 1, sizeof **chat_template);
    set_defaults(*chat_template, tokens);
    return STATUS_OK;
}

void chat_template_free(ChatTemplate *chat_template) {
    if (chat_template != NULL) {
        jinja_free(chat_template->plain);
        jinja_free(chat_template->for_tools);
        json_decref(chat_template->defaults);
        free(chat_template);
    }
}

const char *chat_template_source(const ChatTemplate *chat_template) {
    return jinja_source(chat_template->plain);
}

const char *chat_template_source_for_tools(const ChatTemplate *chat_template) {
    return chat_template->for_tools != NULL ? jinja_source(chat_template->for_tools) : NULL;
}

Status chat_template_render(const ChatTemplate *chat_template, const json_t *variables,
                            MarkedText *text, Error *error) {
    bool has_tools = json_is_array(json_object_get(variables, "tools"));
    const Jinja *jinja = has_tools && chat_template->for_tools != NULL ? chat_template->for_tools
                                                                       : chat_template->plain;
    return jinja_render(jinja, variables, chat_template->defaults, text, error);
}
