#include "server/protocols/builtin_tools.h"

#include <fnmatch.h>
#include <stdlib.h>

#include "config/base/memory.h"
#include "server/protocols/translation.h"

#define STRING "{\"type\": \"string\"}"
#define INTEGER "{\"type\": \"integer\"}"
#define LIST_OF(item) "{\"type\": \"array\", \"items\": " item "}"
#define ONE_OF(words) "{\"type\": \"string\", \"enum\": [" words "]}"

// clang-format off
#define EDITING                                                                                    \
    "view shows the file or folder at path, or only the lines in view_range: the first and the "   \
    "last, from 1. create writes file_text to path. str_replace replaces old_str, which must "     \
    "occur exactly once, with new_str. "
#define EDITOR_COMMANDS "\"view\", \"create\", \"str_replace\", \"insert\""
#define EDITOR_PROPERTIES                                                                          \
    ", \"path\": " STRING ", \"view_range\": " LIST_OF(INTEGER) ", \"file_text\": " STRING         \
    ", \"old_str\": " STRING ", \"new_str\": " STRING ", \"insert_line\": " INTEGER                \
    ", \"insert_text\": " STRING

typedef struct {
    const char *type; // A pattern, as of file names.
    const char *description;
    const char *properties; // This and `required` are JSON, without their brackets.
    const char *required;
} BuiltinTool;

static const BuiltinTool tools[] = {
    // OpenAI's.
    {"shell",
     "Runs shell commands, one after another, and gives their output.",
     "\"commands\": " LIST_OF(STRING) ", \"timeout_ms\": " INTEGER
     ", \"max_output_length\": " INTEGER,
     "\"commands\""},
    {"local_shell",
     "Runs a program, and gives its output. command is its name and then its arguments. env has "
     "any further environment variables.",
     "\"type\": " ONE_OF("\"exec\"") ", \"command\": " LIST_OF(STRING)
     ", \"env\": {\"type\": \"object\", \"additionalProperties\": " STRING "}"
     ", \"working_directory\": " STRING ", \"timeout_ms\": " INTEGER,
     "\"type\", \"command\", \"env\""},
    {"apply_patch",
     "Changes one file. To create it, diff is all its lines, each with + before it. To update it, "
     "diff is hunks with no line numbers: each is the line @@, and then lines that begin with a "
     "space to be kept, - to be removed or + to be added. To delete it, diff is empty.",
     "\"type\": " ONE_OF("\"create_file\", \"update_file\", \"delete_file\"")
     ", \"path\": " STRING ", \"diff\": " STRING,
     "\"type\", \"path\", \"diff\""},

    // Anthropic's, whose types end in a date.
    {"bash_2*",
     "Runs command in a bash session that lasts from call to call, and gives its output. restart "
     "begins a new session instead.",
     "\"command\": " STRING ", \"restart\": {\"type\": \"boolean\"}",
     ""},
    // Clients differ on where they look for the text to insert.
    {"text_editor_2*",
     "Reads and edits files. " EDITING "insert puts a text after the line insert_line, or first "
     "for 0: give it as both insert_text and new_str.",
     "\"command\": " ONE_OF(EDITOR_COMMANDS) EDITOR_PROPERTIES,
     "\"command\", \"path\""},
    {"memory_2*",
     "Keeps notes in files under /memories, which outlast this conversation. View that folder "
     "before you begin a task. " EDITING "insert puts insert_text after the line insert_line. "
     "delete removes path. rename moves old_path to new_path.",
     "\"command\": " ONE_OF(EDITOR_COMMANDS ", \"delete\", \"rename\"") EDITOR_PROPERTIES
     ", \"old_path\": " STRING ", \"new_path\": " STRING,
     "\"command\""},
};
// clang-format on

static const BuiltinTool *find(const json_t *type) {
    for (const BuiltinTool *tool = tools; tool < tools + COUNT_OF(tools); tool++) {
        if (json_is_string(type) && fnmatch(tool->type, json_string_value(type), 0) == 0) {
            return tool;
        }
    }
    return NULL;
}

bool builtin_tool_exists(const json_t *type) {
    return find(type) != NULL;
}

json_t *builtin_tool_translate(const json_t *type, json_t *name, json_t *strict) {
    const BuiltinTool *tool = find(type);
    char *text = memory_format("{\"type\": \"object\", \"properties\": {%s}, \"required\": [%s], "
                               "\"additionalProperties\": false}",
                               tool->properties, tool->required);
    json_t *parameters = json_loads(text, 0, NULL);
    free(text);
    INVARIANT(parameters != NULL);
    json_t *description = json_string(tool->description);
    json_t *function = translation_tool(name, description, parameters, strict);
    json_decref(description);
    json_decref(parameters);
    return function;
}
