#include "config/options.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "config/spelling.h"
#include "config/stored.h"

enum {
    FILE_VERSION = 1,
    FLAG_SIZE = 80,
    HELP_INDENT = 34,
    HELP_WIDTH = 100,
};

// An option, as a flag, a variable or a key has named it.
typedef struct {
    char flag[FLAG_SIZE]; // The name, spelt as a flag.
    const Option *option; // NULL if there is none of that name.
    bool negated;
} Mention;

// `name` ends at its first '='.
static Mention mention_of(OptionTable table, const char *dashes, const char *name) {
    Mention mention = {0};
    snprintf(mention.flag, sizeof mention.flag, "%s%.*s", dashes, (int)strcspn(name, "="), name);
    for (char *letter = mention.flag; *letter != '\0'; letter++) {
        *letter = (char)(*letter == '_' ? '-' : tolower((unsigned char)*letter));
    }
    for (size_t i = 0; i < table.count && mention.option == NULL; i++) {
        const Option *option = &table.items[i];
        mention.negated = option->placeholder == NULL && strncmp(mention.flag, "--no-", 5) == 0 &&
                          strcmp(mention.flag + 5, option->flag + 2) == 0;
        if (mention.negated || strcmp(mention.flag, option->flag) == 0 ||
            (option->alias != NULL && strcmp(mention.flag, option->alias) == 0)) {
            mention.option = option;
        }
    }
    return mention;
}

// `skipped` is how many of a flag's dashes the suggestion leaves out.
static SpellingHint nearest_flag(OptionTable table, const char *typed, size_t skipped) {
    SpellingHint spelling = {.typed = typed};
    for (size_t i = 0; i < table.count; i++) {
        spelling_offer(&spelling, table.items[i].flag + skipped);
    }
    return spelling;
}

static Status assign(const Mention *mention, const char *text, void *target, Error *error) {
    const Option *option = mention->option;
    if (mention->negated) {
        bool off = false;
        TRY(option_parse_bool(option, text, &off, error));
        text = off ? "false" : "true";
    }
    return option->parse(option, text, (char *)target + option->offset, error);
}

void options_set_defaults(OptionTable table, void *target) {
    for (const Option *option = table.items; option < table.items + table.count; option++) {
        if (option->initial != NULL) {
            Status status =
                assign(&(Mention){.option = option}, option->initial, target, &(Error){0});
            INVARIANT(status == STATUS_OK);
        }
    }
}

// Reads the flag at `*cursor`, and moves on to its value if that is the next argument.
static Status read_flag(OptionTable table, char *const **cursor, void *target, Error *error) {
    Mention mention = mention_of(table, "", **cursor);
    if (mention.option == NULL) {
        SpellingHint spelling = nearest_flag(table, mention.flag, 0);
        return spelling_refuse(&spelling, "flag", error);
    }
    const char *equals = strchr(**cursor, '=');
    const char *text = equals != NULL ? equals + 1 : "true";
    if (equals == NULL && mention.option->placeholder != NULL) {
        text = *++*cursor;
        if (text == NULL || strncmp(text, "--", 2) == 0) {
            return error_set(error, STATUS_INVALID, "%s needs a value: %s %s", mention.flag,
                             mention.option->flag, mention.option->placeholder);
        }
    }
    Status status = assign(&mention, text, target, error);
    while (status == STATUS_OK && mention.option->takes_many && (*cursor)[1] != NULL &&
           *(*cursor)[1] != '-') {
        status = assign(&mention, *++*cursor, target, error);
    }
    return error_wrap(error, status, "%s", mention.flag);
}

Status options_read_arguments(OptionTable table, char *const *arguments, void *target,
                              const char **operand, Error *error) {
    const char *last_flag = NULL;
    for (char *const *cursor = arguments; *cursor != NULL; cursor++) {
        if (**cursor == '-') {
            last_flag = *cursor;
            TRY(read_flag(table, &cursor, target, error));
        } else if (operand != NULL) {
            *operand = *cursor;
            operand = NULL;
            last_flag = NULL;
        } else if (last_flag != NULL) {
            // It is not quoted, since it may be a second key.
            return error_set(error, STATUS_INVALID, "one argument too many after %.*s",
                             (int)strcspn(last_flag, "="), last_flag);
        } else {
            return error_set(error, STATUS_INVALID, "one argument too many: '%s'", *cursor);
        }
    }
    return STATUS_OK;
}

const char *options_find_variable(char *const *environment, const char *name) {
    size_t length = strlen(name);
    for (; *environment != NULL; environment++) {
        if (strncmp(*environment, name, length) == 0 && (*environment)[length] == '=') {
            return *environment + length + 1;
        }
    }
    return NULL;
}

// The tests have variables of their own, and Kubernetes describes a Service named pagoda, or
// pagoda-anything, in PAGODA_PORT=tcp://..., PAGODA_PORT_8000_TCP_ADDR, PAGODA_SERVICE_HOST and the
// like.
static bool is_foreign(const char *variable) {
    static const char *const marks[] = {"PAGODA_TEST_", "_SERVICE_", "_PORT_", "_PORT=tcp://"};
    for (size_t i = 0; i < COUNT_OF(marks); i++) {
        const char *found = strstr(variable, marks[i]);
        if (found != NULL && found < variable + strcspn(variable, "=")) {
            return true;
        }
    }
    return false;
}

// The option that a NAME=value names. Its flag is empty unless the variable is meant as a setting.
static Mention mention_in(OptionTable table, const char *variable) {
    static const char prefix[] = "PAGODA_";
    bool is_ours = strncmp(variable, prefix, strlen(prefix)) == 0 && !is_foreign(variable);
    return is_ours ? mention_of(table, "--", variable + strlen(prefix)) : (Mention){0};
}

static bool has_value(const char *variable) {
    const char *equals = strchr(variable, '=');
    return equals != NULL && equals[1] != '\0';
}

bool options_know_variable(OptionTable table, const char *variable) {
    return is_foreign(variable) || mention_in(table, variable).option != NULL;
}

Status options_read_environment(OptionTable table, char *const *environment, void *target,
                                Error *error) {
    for (; *environment != NULL; environment++) {
        Mention mention = mention_in(table, *environment);
        if (mention.option != NULL && has_value(*environment)) {
            int length = (int)strcspn(*environment, "=");
            Status status = assign(&mention, *environment + length + 1, target, error);
            TRY(error_wrap(error, status, "%.*s", length, *environment));
        }
    }
    return STATUS_OK;
}

void options_warn_of_variables(OptionTable table, char *const *environment, const Log *log) {
    for (; *environment != NULL; environment++) {
        Mention mention = mention_in(table, *environment);
        if (*mention.flag != '\0' && mention.option == NULL && has_value(*environment)) {
            SpellingHint spelling = nearest_flag(table, mention.flag, 0);
            Error cause;
            spelling_refuse(&spelling, "flag", &cause);
            log_warning(log, "%.*s is ignored: %s", (int)strcspn(*environment, "="), *environment,
                        cause.message);
        }
    }
}

static Status read_member(const Mention *mention, const json_t *value, void *target, TextPool *pool,
                          Error *error) {
    if (json_is_null(value)) {
        return STATUS_OK;
    }
    if ((json_is_object(value) || json_is_array(value)) && !mention->option->takes_json) {
        return error_set(error, STATUS_INVALID, "must be a string, a number, true or false");
    }
    char *text = json_is_string(value)
                     ? memory_format("%s", json_string_value(value))
                     : json_dumps(value, JSON_ENCODE_ANY | JSON_REAL_PRECISION(15));
    return assign(mention, text_pool_keep(pool, text), target, error);
}

// `keys` holds, for each option, the key that has named it so far.
static Status read_members(OptionTable table, json_t *object, const char **keys, void *target,
                           TextPool *pool, Error *error) {
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach(object, key, value) {
        Mention mention = mention_of(table, "--", key);
        if (mention.option == NULL) {
            SpellingHint spelling = nearest_flag(table, key, 2);
            return spelling_refuse(&spelling, "key", error);
        }
        const char **earlier = &keys[mention.option - table.items];
        if (*earlier != NULL) {
            return error_set(error, STATUS_INVALID, "'%s' and '%s' are the same setting", *earlier,
                             key);
        }
        *earlier = key;
        TRY(error_wrap(error, read_member(&mention, value, target, pool, error), "%s", key));
    }
    return STATUS_OK;
}

Status options_read_file(OptionTable table, const char *path, void *target, TextPool *pool,
                         Error *error) {
    json_t *object = NULL;
    TRY(stored_read(path, FILE_VERSION, &object, error));
    json_object_del(object, "version");
    const char **keys = memory_allocate(table.count, sizeof *keys);
    Status status = read_members(table, object, keys, target, pool, error);
    free(keys);
    json_decref(object);
    return error_wrap(error, status, "%s", path);
}

// Continues a line that has reached `column`.
static void write_wrapped(Bytes *help, size_t column, const char *text) {
    for (size_t length = 0; *text != '\0'; text += length + (text[length] == ' ')) {
        length = strcspn(text, " ");
        if (column + 1 + length > HELP_WIDTH) {
            bytes_format(help, "\n");
            column = 0;
        }
        size_t start = MAX(column + 1, HELP_INDENT);
        bytes_format(help, "%*s%.*s", (int)(start - column), "", (int)length, text);
        column = start + length;
    }
    bytes_format(help, "\n");
}

void options_write_help(OptionTable table, Bytes *help) {
    for (const Option *option = table.items; option < table.items + table.count; option++) {
        if (option->help == NULL) {
            continue;
        }
        size_t start = help->length;
        bytes_format(help, "  %s %s", option->flag,
                     option->placeholder != NULL ? option->placeholder : "");
        const char *fallback = option->initial != NULL ? option->initial : option->otherwise;
        char *text = fallback != NULL ? memory_format("%s Default: %s.", option->help, fallback)
                                      : memory_format("%s", option->help);
        write_wrapped(help, help->length - start, text);
        free(text);
    }
}
