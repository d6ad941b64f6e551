// Input: a template, a NUL, and its variables in JSON. With none, they are those of the fixtures.
#include <stdlib.h>

#include "config/base/file.h"
#include "engine/text/jinja/jinja.h"
#include "tests/fuzz/exercise.h"
#include "tests/fuzz/input.h"

static const json_t *fixed_variables(void) {
    static json_t *variables;
    if (variables == NULL) {
        char *path = exercise_fixture("variables.json");
        Error error;
        INVARIANT(file_read_json(path, 1 << 20, JSON_ALLOW_NUL, &variables, &error) == STATUS_OK);
        free(path);
    }
    return variables;
}

static void check_marks(const MarkedText *text) {
    size_t end = 0;
    for (size_t i = 0; i < text->untrusted_count; i++) {
        ByteRange range = text->untrusted[i];
        INVARIANT(end <= range.start && range.start <= range.end);
        end = range.end;
    }
    INVARIANT(end <= text->bytes.length);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    Slice input = {(const char *)data, size};
    Jinja *jinja;
    Error error;
    if (jinja_compile(input_take(&input), &jinja, &error) != STATUS_OK) {
        return 0;
    }
    json_t *own = json_loadb(input.data, input.length, JSON_ALLOW_NUL, NULL);
    const json_t *variables = json_is_object(own) ? own : fixed_variables();
    MarkedText text = {0};
    Status status = jinja_render(jinja, variables, fixed_variables(), &text, &error);
    INVARIANT(status == STATUS_OK || text.bytes.length == 0);
    check_marks(&text);
    marked_text_free(&text);
    json_decref(own);
    jinja_free(jinja);
    return 0;
}
