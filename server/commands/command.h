// The commands of the `pagoda` program.
#pragma once

#include "config/base/log.h"
#include "config/options.h"

typedef struct {
    char *const *arguments; // Those after the command's name. Both lists end with NULL.
    char *const *environment;
    Log log; // A command that reads log settings leaves them here, for the report of its failure.
} Invocation;

typedef struct {
    const char *name;
    const char *synopsis; // What follows the name.
    const char *summary;
    const OptionTable *options;
    Status (*run)(Invocation *invocation, Error *error);
} Command;

extern const Command command_serve;
extern const Command command_pull;
extern const Command command_inspect;
extern const Command command_quantize;
extern const Command command_key_add;
extern const Command command_key_list;
extern const Command command_key_set;
extern const Command command_key_revoke;
extern const Command command_tenant_list;
extern const Command command_tenant_set;
extern const Command command_tenant_remove;
extern const Command command_tenant_changes;
extern const Command command_price_list;
extern const Command command_price_set;
extern const Command command_price_remove;
extern const Command command_usage;
extern const Command command_import;

// For a command that works on one of the server's files, which its first option names. That one is
// required, and may come from the environment as it may for `serve`. So is `operand`, unless NULL.
// The option's field begins with a pointer, which is NULL until it is given.
Status command_read(const Command *command, const Invocation *invocation, void *target,
                    const char **operand, Error *error);
// Adds each value to a TextPool.
OptionParser command_parse_locations;
