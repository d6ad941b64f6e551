#include "server/chat/effort.h"

#include "config/base/field.h"

const char *const effort_names[] = {"none", "minimal", "low", "medium", "high", "xhigh", "max"};

// Of two that are as near, the greater.
static json_t *nearest(json_t *effort, Efforts known) {
    int asked = 0;
    while (asked < EFFORT_COUNT && !field_is_text(effort, effort_names[asked])) {
        asked++;
    }
    for (int distance = 0; asked < EFFORT_COUNT && distance < EFFORT_COUNT; distance++) {
        int level = known >> (asked + distance) & 1 ? asked + distance : asked - distance;
        if (level >= 0 && known >> level & 1) {
            return json_string(effort_names[level]);
        }
    }
    return json_incref(effort);
}

void effort_set(json_t *variables, json_t *effort, Efforts known) {
    if (json_is_boolean(effort)) {
        json_object_set(variables, "enable_thinking", effort);
    } else if (json_string_length(effort) > 0) {
        json_object_set_new(variables, "reasoning_effort", nearest(effort, known));
        json_object_set_new(variables, "enable_thinking",
                            json_boolean(!field_is_text(effort, "none")));
    }
}
