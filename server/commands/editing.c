#include "server/commands/editing.h"

#include <math.h>
#include <pwd.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "config/base/field.h"
#include "config/base/memory.h"
#include "server/commands/columns.h"
#include "server/tenants/key_uses.h"
#include "server/tenants/listing.h"
#include "server/tenants/tenants_store.h"

const OptionChoice editing_no_limit[] = {{"none", 0}, {"unlimited", 0}, {0}};
const OptionChoice editing_formats[] = {{"table", false}, {"json", true}, {0}};

void editing_free(EditArguments *given) {
    tenants_edit_free(&given->edit);
}

static bool is_printable(const char *name) {
    return name != NULL && tenants_check_name(name, &(Error){0}) == STATUS_OK;
}

char *editing_describe_user(const Invocation *invocation) {
    const struct passwd *user = getpwuid(getuid());
    const char *behind = options_find_variable(invocation->environment, "SUDO_USER");
    Bytes words = {0};
    if (user != NULL && is_printable(user->pw_name)) {
        bytes_format(&words, "user '%s'", user->pw_name);
    } else {
        bytes_format(&words, "user %u", getuid());
    }
    if (is_printable(behind)) {
        bytes_format(&words, ", for '%s' by sudo", behind);
    }
    return words.data;
}

Status editing_run(const Command *command, const Invocation *invocation, EditArguments *given,
                   const char **operand, Error *error) {
    given->edit.fields = json_object();
    given->edit.merges = true;
    TRY(command_read(command, invocation, given, operand, error));
    AUTO_FREE char *user = editing_describe_user(invocation);
    given->edit.by = user;
    AUTO(tenants_free) TenantsFile file = {0};
    Status status = tenants_store_edit(given->location, &given->edit, &file, error);
    given->edit.by = NULL;
    return status;
}

void editing_mention_new_tenant(const TenantsEdit *edit, const char *remark) {
    if (edit->has_new_tenant) {
        fprintf(stderr, "pagoda: made the tenant '%s', %s", edit->tenant, remark);
        if (*edit->nearest_tenant != '\0') {
            fprintf(stderr, "; did you mean '%s'?", edit->nearest_tenant);
        }
        fputc('\n', stderr);
    }
}

// Listings.

Status editing_list(const Command *command, const Invocation *invocation, EditArguments *given,
                    json_t **listing, Error *error) {
    TRY(command_read(command, invocation, given, NULL, error));
    AUTO(tenants_free) TenantsFile file = {0};
    TRY(tenants_store_read(given->location, &file, error));
    json_auto_t *uses = json_object();
    if (given->usage_db != NULL) {
        TRY(key_uses_read(given->usage_db, uses, error));
    }
    *listing = listing_of_tenants(&file, uses);
    return STATUS_OK;
}

// A list becomes "a, b", and an object "a=1, b=2".
static void write_value(const json_t *value, bool is_nested, Bytes *cell) {
    if (json_is_string(value)) {
        bytes_format(cell, "%s", json_string_value(value));
        return;
    }
    if (json_is_number(value)) {
        bytes_format(cell, "%.15g", json_number_value(value));
        return;
    }
    const char *separator = "";
    bytes_format(cell, "%s", is_nested ? "(" : "");
    for (size_t i = 0; i < json_array_size(value); i++, separator = ", ") {
        bytes_format(cell, "%s", separator);
        write_value(json_array_get(value, i), true, cell);
    }
    FOR_EACH_MEMBER(name, member, value) {
        if (!json_is_null(member)) {
            bytes_format(cell, "%s%s=", separator, name);
            write_value(member, true, cell);
            separator = ", ";
        }
    }
    bytes_format(cell, "%s", is_nested ? ")" : "");
}

static json_t *cell_of(const json_t *value) {
    AUTO_FREE Bytes cell = {0};
    write_value(value, false, &cell);
    return json_string(cell.length > 0 ? cell.data : json_is_array(value) ? "(none)" : "-");
}

void editing_print(const EditArguments *given, json_t *objects, json_t *fields) {
    if (given->is_json) {
        json_auto_t *whole = json_pack("{sO}", "data", objects);
        json_dumpf(whole, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(15));
        putchar('\n');
        return;
    }
    json_auto_t *rows = json_pack("[O]", fields);
    for (size_t i = 0; i < json_array_size(objects); i++) {
        json_t *cells = json_array();
        for (size_t j = 0; j < json_array_size(fields); j++) {
            const char *field = json_string_value(json_array_get(fields, j));
            json_array_append_new(cells,
                                  cell_of(json_object_get(json_array_get(objects, i), field)));
        }
        json_array_append_new(rows, cells);
    }
    columns_print(rows);
}

// Flags.

// Takes over `value`.
static void set_field(json_t *object, const Option *option, json_t *value) {
    AUTO_FREE char *name = memory_format("%s", option->flag + strlen("--"));
    for (char *dash = name; (dash = strchr(dash, '-')) != NULL;) {
        *dash = '_';
    }
    json_object_set_new(object, name, value);
}

static bool removes(const Option *option, const char *text) {
    for (const OptionChoice *choice = option->choices; choice != NULL && choice->word != NULL;
         choice++) {
        if (strcasecmp(choice->word, text) == 0) {
            return true;
        }
    }
    return false;
}

Status editing_parse_text(const Option *option, const char *text, void *field, Error *error) {
    json_t *value = removes(option, text) ? json_null() : json_string(text);
    if (value == NULL) {
        return error_set(error, STATUS_INVALID, "must be UTF-8");
    }
    set_field(*(json_t **)field, option, value);
    return STATUS_OK;
}

// The file's reader judges its range. Only a text that is no number at all is refused here.
Status editing_parse_number(const Option *option, const char *text, void *field, Error *error) {
    static const Option any = {.least = -1e15, .most = 1e15};
    double number = 0;
    if (removes(option, text)) {
        set_field(*(json_t **)field, option, json_null());
    } else if (option_parse_double(&any, text, &number, error) == STATUS_OK) {
        set_field(*(json_t **)field, option,
                  number == floor(number) ? json_integer((json_int_t)number) : json_real(number));
    } else {
        return error_set(error, STATUS_INVALID, "must be a number, such as 500 or 0.25, not '%s'",
                         text);
    }
    return STATUS_OK;
}

Status editing_parse_limit(const Option *option, const char *text, void *field, Error *error) {
    json_t *fields = *(json_t **)field;
    if (json_object_get(fields, "limits") == NULL) {
        json_object_set_new(fields, "limits", json_object());
    }
    json_t *limits = json_object_get(fields, "limits");
    return editing_parse_number(option, text, &limits, error);
}
