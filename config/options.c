#include "config/options.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "config/base/field.h"
#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "config/dotted.h"
#include "config/location.h"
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

// `name` ends at its first '=' or '.'.
static Mention mention_of(OptionTable table, const char *dashes, const char *name) {
    Mention mention = {0};
    snprintf(mention.flag, sizeof mention.flag, "%s%.*s", dashes, (int)strcspn(name, "=."), name);
    for (char *letter = mention.flag; *letter != '\0'; letter++) {
        *letter = (char)(*letter == '_' ? '-' : tolower((unsigned char)*letter));
    }
    for (size_t i = 0; i < table.count && mention.option == NULL; i++) {
        const Option *option = &table.items[i];
        mention.negated = option->placeholder == NULL && strncmp(mention.flag, "--no-", 5) == 0 &&
                          strcmp(mention.flag + 5, option->flag + 2) == 0;
        if (mention.negated || strcasecmp(mention.flag, option->flag) == 0 ||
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
        if (table.items[i].flag[1] == '-') { // Any short name is near every other.
            spelling_offer(&spelling, table.items[i].flag + skipped);
        }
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

static Status assign_more(const Option *option, const char *text, void *target, Error *error) {
    return option->parse_more(option, text, (char *)target + option->offset, error);
}

typedef struct {
    OptionTable table;
    void *target;
    json_t *dotted;      // By flag, the objects that dotted names have built so far.
    char *const *cursor; // Among arguments.
    bool awaits_operand;
    TextPool *pool; // For a file's values.
} OptionReader;

static Status add_dotted(const Option *option, const char *path, const char *text, json_t *dotted,
                         Error *error) {
    return option->takes_json
               ? dotted_add(dotted, option->flag, path, text, error)
               : error_set(error, STATUS_INVALID, "it has no members for a dot to name");
}

static Status assign_dotted(const OptionReader *reader, Error *error) {
    const char *flag = NULL;
    json_t *object = NULL;
    json_object_foreach(reader->dotted, flag, object) {
        Mention mention = mention_of(reader->table, "", flag);
        char *text = json_dumps(object, 0);
        Status status = assign(&mention, text, reader->target, error);
        free(text);
        TRY(error_wrap(error, status, "%s", flag));
    }
    return STATUS_OK;
}

// Reads the flag at the cursor, and moves that on to its last value.
static Status read_flag(OptionReader *reader, Error *error) {
    const char *word = *reader->cursor;
    Mention mention = mention_of(reader->table, "", word);
    const Option *option = mention.option;
    if (option == NULL) {
        SpellingHint spelling = nearest_flag(reader->table, mention.flag, 0);
        return spelling_refuse(&spelling, "flag", error);
    }
    const char *path = word + strcspn(word, "=.");
    const char *equals = strchr(word, '=');
    const char *text = equals != NULL ? equals + 1 : "true";
    if (equals == NULL && option->placeholder != NULL) {
        text = *++reader->cursor;
        if (text == NULL || strncmp(text, "--", 2) == 0) {
            return error_set(error, STATUS_INVALID, "%s needs a value: %s %s", mention.flag,
                             option->flag, option->placeholder);
        }
    }
    Status status = *path == '.' ? add_dotted(option, path, text, reader->dotted, error)
                                 : assign(&mention, text, reader->target, error);
    while (status == STATUS_OK && option->parse_more != NULL && !reader->awaits_operand &&
           reader->cursor[1] != NULL && *reader->cursor[1] != '-') {
        status = assign_more(option, *++reader->cursor, reader->target, error);
    }
    return error_wrap(error, status, "%s", mention.flag);
}

// Whether any of the arguments is a flag that stores into `field`.
static bool has_flag_for(const OptionReader *reader, const void *field) {
    for (char *const *word = reader->cursor; *word != NULL; word++) {
        const Option *option = mention_of(reader->table, "", *word).option;
        if (option != NULL && option->parse == option_parse_text &&
            (char *)reader->target + option->offset == field) {
            return true;
        }
    }
    return false;
}

static Status read_arguments(OptionReader *reader, const char **operand, Error *error) {
    reader->awaits_operand = operand != NULL && !has_flag_for(reader, operand);
    for (const char *last_flag = NULL; *reader->cursor != NULL; reader->cursor++) {
        const char *word = *reader->cursor;
        if (*word == '-') {
            last_flag = word;
            TRY(read_flag(reader, error));
        } else if (operand != NULL) {
            *operand = word;
            operand = NULL;
            last_flag = NULL;
            reader->awaits_operand = false;
        } else if (last_flag != NULL) {
            // It is not quoted, since it may be a second key.
            return error_set(error, STATUS_INVALID, "one argument too many after %.*s",
                             (int)strcspn(last_flag, "="), last_flag);
        } else {
            return error_set(error, STATUS_INVALID, "one argument too many: '%s'",
                             location_name(word));
        }
    }
    return assign_dotted(reader, error);
}

Status options_read_arguments(OptionTable table, char *const *arguments, void *target,
                              const char **operand, Error *error) {
    OptionReader reader = {table, target, json_object(), .cursor = arguments};
    Status status = read_arguments(&reader, operand, error);
    json_decref(reader.dotted);
    return status;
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
bool options_variable_is_foreign(const char *variable) {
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
    bool is_ours =
        strncmp(variable, prefix, strlen(prefix)) == 0 && !options_variable_is_foreign(variable);
    return is_ours ? mention_of(table, "--", variable + strlen(prefix)) : (Mention){0};
}

static bool has_value(const char *variable) {
    const char *equals = strchr(variable, '=');
    return equals != NULL && equals[1] != '\0';
}

bool options_know_variable(OptionTable table, const char *variable) {
    return options_variable_is_foreign(variable) || mention_in(table, variable).option != NULL;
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

static Status spell(const OptionReader *reader, const Option *option, const json_t *value,
                    const char **text, Error *error) {
    if ((json_is_object(value) || json_is_array(value)) && !option->takes_json) {
        return error_set(error, STATUS_INVALID, "must be a string, a number, true or false");
    }
    char *spelt = json_is_string(value) || json_is_null(value)
                      ? memory_format("%s", field_slice(value).data)
                      : json_dumps(value, JSON_ENCODE_ANY | JSON_REAL_PRECISION(15));
    *text = text_pool_keep(reader->pool, spelt);
    return STATUS_OK;
}

// `path` is what follows the option's name in its key.
static Status read_member(const OptionReader *reader, const Mention *mention, const char *path,
                          const json_t *value, Error *error) {
    const Option *option = mention->option;
    bool is_list = json_is_array(value) && option->parse_more != NULL && !option->takes_json;
    size_t count = is_list ? json_array_size(value) : !json_is_null(value);
    if (is_list && count == 0) {
        return error_set(error, STATUS_INVALID, "the list is empty");
    }
    for (size_t i = 0; i < count; i++) {
        const char *text = NULL;
        TRY(spell(reader, option, is_list ? json_array_get(value, i) : value, &text, error));
        TRY(*path == '.' ? add_dotted(option, path, text, reader->dotted, error)
            : i == 0     ? assign(mention, text, reader->target, error)
                         : assign_more(option, text, reader->target, error));
    }
    return STATUS_OK;
}

// `keys` holds, for each option, the key that has named it so far.
static Status read_members(const OptionReader *reader, json_t *object, const char **keys,
                           Error *error) {
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach(object, key, value) {
        Mention mention = mention_of(reader->table, "--", key);
        if (mention.option == NULL) {
            SpellingHint spelling = nearest_flag(reader->table, key, 2);
            return spelling_refuse(&spelling, "key", error);
        }
        const char **earlier = &keys[mention.option - reader->table.items];
        const char *path = key + strcspn(key, ".");
        if (*earlier != NULL && (*path == '\0' || strchr(*earlier, '.') == NULL)) {
            return error_set(error, STATUS_INVALID, "'%s' and '%s' are the same setting", *earlier,
                             key);
        }
        *earlier = key;
        TRY(error_wrap(error, read_member(reader, &mention, path, value, error), "%s", key));
    }
    return assign_dotted(reader, error);
}

Status options_read_object(OptionTable table, json_t *object, void *target, TextPool *pool,
                           Error *error) {
    AUTO_FREE const char **keys = memory_allocate(table.count, sizeof *keys);
    json_auto_t *dotted = json_object();
    return read_members(&(OptionReader){table, target, dotted, .pool = pool}, object, keys, error);
}

Status options_read_file(OptionTable table, const char *path, void *target, TextPool *pool,
                         Error *error) {
    json_auto_t *object = NULL;
    TRY(stored_read_settings(path, FILE_VERSION, &object, error));
    json_object_del(object, "version");
    return error_wrap(error, options_read_object(table, object, target, pool, error), "%s", path);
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
