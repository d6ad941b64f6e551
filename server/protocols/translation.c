#include "server/protocols/translation.h"

#include <string.h>

json_t *translation_text_part(json_t *text) {
    return json_pack("{ss sO}", "type", "text", "text", text);
}

json_t *translation_image_part(json_t *url) {
    return json_pack("{ss sO}", "type", "image_url", "image_url", url);
}

json_t *translation_call(json_t *id, json_t *name, json_t *arguments) {
    return json_pack("{sO* s{sO sO*}}", "id", id, "function", "name", name, "arguments", arguments);
}

json_t *translation_tool(json_t *name, json_t *description, json_t *parameters, json_t *strict) {
    return json_pack("{s{sO sO* sO* sO*}}", "function", "name", name, "description", description,
                     "parameters", parameters, "strict", strict);
}

void translation_reblame(ApiError *error, const char *from, const char *to) {
    Error cause = error->cause;
    size_t length = strlen(from);
    if (error->param != NULL && strcmp(error->param, from) == 0 &&
        strncmp(cause.message, from, length) == 0) {
        error->param = to;
        error_set(&error->cause, STATUS_INVALID, "%s%s", to, cause.message + length);
    }
}
