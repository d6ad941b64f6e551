#include "server/commands/command.h"

#include "config/base/memory.h"

Status command_read(const Command *command, const Invocation *invocation, void *target,
                    const char **operand, Error *error) {
    const Option *file = command->options->items;
    options_set_defaults(*command->options, target);
    TRY(options_read_arguments(*command->options, invocation->arguments, target, operand, error));
    void **path = (void **)((char *)target + file->offset);
    if (*path == NULL) {
        TRY(options_read_environment((OptionTable){file, 1}, invocation->environment, target,
                                     error));
    }
    if (*path == NULL || (operand != NULL && *operand == NULL)) {
        return error_set(error, STATUS_INVALID, "%s is missing: pagoda %s %s",
                         *path == NULL ? file->flag : "an argument", command->name,
                         command->synopsis);
    }
    return STATUS_OK;
}

Status command_parse_locations(const Option *option, const char *text, void *field, Error *error) {
    TRY(option_parse_text(option, text, &text, error));
    text_pool_keep(field, memory_format("%s", text));
    return STATUS_OK;
}
