// A table of options fills a struct from flags, variables or a file, and prints its own help.
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>

#include "config/base/bytes.h"
#include "config/base/log.h"
#include "config/base/status.h"
#include "config/base/text_pool.h"

typedef struct Option Option;

// Stores the value that `text` spells in `field`, or says what it must be.
typedef Status OptionParser(const Option *option, const char *text, void *field, Error *error);

typedef struct {
    const char *word; // NULL ends a list.
    int value;
} OptionChoice;

enum {
    OPTION_UNBUILT = -1, // The value of a choice that asks for what Pagoda lacks.
    OPTION_MAX_VALUES = 64,
};

struct Option {
    const char *flag; // As in "--port".
    const char *alias;
    const char *placeholder; // Stands for the value in help. NULL makes a switch, which takes none.
    OptionParser *parse;
    size_t offset;
    const char *initial;   // The default, as it would be typed.
    const char *otherwise; // Or the default in words, where the field is left zero.
    double least, most;
    const OptionChoice *choices;
    // If it is set, more values may follow the first: up to the next flag, or in a file's list.
    OptionParser *parse_more;
    // A file may give it an array or an object, and dotted names an object's members. It is parsed
    // as JSON text.
    bool takes_json;
    const void *context; // For its parser.
    const char *help;    // NULL leaves it out of the help.
};

// Each stores the type that it is named for. Whole numbers may end in k, m, g, K, M or G.
OptionParser option_parse_text, option_parse_bool, option_parse_int32, option_parse_int64,
    option_parse_double, option_parse_enum;
// Replaces a json_t *, which the target owns, with an object.
OptionParser option_parse_object;
// The `parse` and `parse_more` of an OptionValues.
OptionParser option_parse_first, option_parse_next;

typedef const char *OptionValues[OPTION_MAX_VALUES + 1]; // NULL follows the last.

typedef struct {
    const Option *items;
    size_t count;
} OptionTable;

void options_set_defaults(OptionTable table, void *target);

// Reads `--flag value`, `--flag=value`, `--flag.member value`, `--switch` and `--no-switch`, with
// dashes or underscores. The one argument that is no flag goes to `*operand`, even where it could
// be a flag's second value; with NULL, none is allowed. `arguments` ends with NULL, and must
// outlive the target.
Status options_read_arguments(OptionTable table, char *const *arguments, void *target,
                              const char **operand, Error *error);

// The value of the variable `name`, or NULL if it is unset.
const char *options_find_variable(char *const *environment, const char *name);
// Reads PAGODA_THE_FLAG. `environment` is shaped like `environ`, and must outlive the target.
Status options_read_environment(OptionTable table, char *const *environment, void *target,
                                Error *error);
// Whether a NAME=value is the tests' own, or one in which Kubernetes describes a Service.
bool options_variable_is_foreign(const char *variable);
// Whether a NAME=value names an option, or is known to be another program's.
bool options_know_variable(OptionTable table, const char *variable);
// Other programs share the environment, so an unknown PAGODA_ variable earns only a warning.
void options_warn_of_variables(OptionTable table, char *const *environment, const Log *log);

// Reads a JSON object, or a YAML file's mapping, whose keys are the flags, less their first dashes.
Status options_read_file(OptionTable table, const char *path, void *target, TextPool *pool,
                         Error *error);
// Likewise, from the object itself.
Status options_read_object(OptionTable table, json_t *object, void *target, TextPool *pool,
                           Error *error);

void options_write_help(OptionTable table, Bytes *help);
