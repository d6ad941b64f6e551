// What the commands for tenants, keys and prices share.
#pragma once

#include <stddef.h>

#include "config/tenants_edit.h"
#include "server/commands/command.h"

typedef struct {
    const char *location;
    TenantsEdit edit;
    // For a listing.
    const char *usage_db;
    int is_json;
} EditArguments;

void editing_free(EditArguments *given);

// Who runs the command, for the record of a change. The caller frees it.
char *editing_describe_user(const Invocation *invocation);

// Reads the arguments into `given`, and makes its edit. `operand` is a field of that edit.
Status editing_run(const Command *command, const Invocation *invocation, EditArguments *given,
                   const char **operand, Error *error);
// Says on standard error that the edit made a tenant, if it did, in case that was a slip.
void editing_mention_new_tenant(const TenantsEdit *edit, const char *remark);

// Reads the arguments, and gives listing_of_tenants, which the caller releases.
Status editing_list(const Command *command, const Invocation *invocation, EditArguments *given,
                    json_t **listing, Error *error);
// Prints a list of objects: as {"data": [...]}, or as a table of the `fields` that are listed.
void editing_print(const EditArguments *given, json_t *objects, json_t *fields);

// Each sets the field of the edit that its flag is named after. A word of its choices removes it.
OptionParser editing_parse_text, editing_parse_number, editing_parse_limit;

extern const OptionChoice editing_no_limit[];
extern const OptionChoice editing_formats[];

// clang-format off
#define EDITING_ARGUMENT(parser, field) .parse = (parser), .offset = offsetof(EditArguments, field)
#define EDITING_FIELD(parser) EDITING_ARGUMENT(parser, edit.fields)
#define EDITING_LIMIT(flag, words) \
    {flag, .placeholder = "N", EDITING_FIELD(editing_parse_limit), .choices = editing_no_limit, \
     .help = words ", or none."}
#define EDITING_TENANTS \
    {"--tenants", .placeholder = "FILE|URL", EDITING_ARGUMENT(option_parse_text, location), \
     .help = "The tenants file, or a PostgreSQL database."}
#define EDITING_FORMAT \
    {"--format", .placeholder = "FORMAT", EDITING_ARGUMENT(option_parse_enum, is_json), \
     .initial = "table", .choices = editing_formats, .help = "table or json."}
#define EDITING_USAGE_DB \
    {"--usage-db", .placeholder = "FILE|URL", EDITING_ARGUMENT(option_parse_text, usage_db), \
     .help = "The ledger, for each key's last use."}
#define EDITING_QUOTAS \
    EDITING_LIMIT("--requests-per-minute", "A limit on requests"), \
    EDITING_LIMIT("--tokens-per-minute", "A limit on tokens"), \
    EDITING_LIMIT("--tokens-per-day", "A budget in tokens"), \
    EDITING_LIMIT("--cost-per-month", "A budget in money")
// clang-format on
