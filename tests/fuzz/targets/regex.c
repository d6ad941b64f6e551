// Input: a pattern, which is tried on a whole reply and as a schema's `pattern`.
#include "tests/fuzz/exercise.h"
#include "tests/fuzz/input.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    Slice pattern = {(const char *)data, size};
    json_t *schema = json_pack("{ss ss%}", "type", "string", "pattern", pattern.data, size);
    if (schema == NULL) {
        return 0; // It is not UTF-8, so no request can hold it.
    }
    Bytes text = {0};
    exercise_rule(rule_regex(pattern), (unsigned)size, &text);
    bytes_free(&text);
    if (exercise_rule(rule_schema(schema, NULL), (unsigned)size, &text)) {
        exercise_json(bytes_slice(&text));
    }
    bytes_free(&text);
    json_decref(schema);
    return 0;
}
