// A table of options fills a struct from flags, variables or a JSON file, and prints its own help.
#pragma once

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
    bool takes_many;  // As a flag, it takes every argument up to the next flag, and parses each.
    bool takes_json;  // A file may give it an array or an object, which is parsed as its JSON text.
    const char *help; // NULL leaves it out of the help.
};

// Each stores the type that it is named for. Whole numbers may end in k, m, g, K, M or G.
OptionParser option_parse_text, option_parse_bool, option_parse_int32, option_parse_int64,
    option_parse_double, option_parse_enum;
// Parsers that store nothing: `no_effect` takes a switch either way, and `only` one of its choices.
OptionParser option_parse_no_effect, option_parse_only;

typedef struct {
    const Option *items;
    size_t count;
} OptionTable;

void options_set_defaults(OptionTable table, void *target);

// Reads `--flag value`, `--flag=value`, `--switch` and `--no-switch`, with dashes or underscores.
// The one argument that is no flag goes to `*operand`; with NULL, none is allowed. `arguments`
// ends with NULL, and must outlive the target.
Status options_read_arguments(OptionTable table, char *const *arguments, void *target,
                              const char **operand, Error *error);

// The value of the variable `name`, or NULL if it is unset.
const char *options_find_variable(char *const *environment, const char *name);
// Reads PAGODA_THE_FLAG. `environment` is shaped like `environ`, and must outlive the target.
Status options_read_environment(OptionTable table, char *const *environment, void *target,
                                Error *error);
// Whether a NAME=value names an option, or is known to be another program's.
bool options_know_variable(OptionTable table, const char *variable);
// Other programs share the environment, so an unknown PAGODA_ variable earns only a warning.
void options_warn_of_variables(OptionTable table, char *const *environment, const Log *log);

// Reads a JSON object whose keys are the flags, less their first dashes.
Status options_read_file(OptionTable table, const char *path, void *target, TextPool *pool,
                         Error *error);

void options_write_help(OptionTable table, Bytes *help);
