// Picks the command, and reports its failure.
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "config/base/memory.h"
#include "config/spelling.h"
#include "config/version.h"
#include "engine/load/hub/client.h"
#include "server/commands/command.h"

static const Command *const commands[] = {
    &command_serve,       &command_pull,       &command_inspect,       &command_quantize,
    &command_key_add,     &command_key_list,   &command_key_set,       &command_key_revoke,
    &command_tenant_list, &command_tenant_set, &command_tenant_remove, &command_tenant_changes,
    &command_price_list,  &command_price_set,  &command_price_remove,  &command_usage,
    &command_import};

static bool asks_for_help(char *const *arguments) {
    for (; *arguments != NULL; arguments++) {
        if (strcmp(*arguments, "--help") == 0 || strcmp(*arguments, "-h") == 0) {
            return true;
        }
    }
    return false;
}

static void print_overview(FILE *stream) {
    fputs("Pagoda serves a language model to many tenants.\n\nUsage: pagoda COMMAND ...\n\n",
          stream);
    for (size_t i = 0; i < COUNT_OF(commands); i++) {
        fprintf(stream, "  %-16s%s\n", commands[i]->name, commands[i]->summary);
    }
    fputs("\n`pagoda COMMAND --help` lists a command's flags; `pagoda --version` gives the "
          "version.\n",
          stream);
}

static void print_help(const Command *command) {
    Bytes flags = {0};
    options_write_help(*command->options, &flags);
    printf("Usage: pagoda %s %s\n\n%s.\n\n%s", command->name, command->synopsis, command->summary,
           bytes_slice(&flags).data);
    bytes_free(&flags);
}

// The arguments after the command's name, which may be of two words. NULL if they name another.
static char *const *after_name(const Command *command, char *const *arguments) {
    for (const char *word = command->name; *word != '\0'; arguments++) {
        size_t length = strcspn(word, " ");
        if (*arguments == NULL || !slice_equal(slice_of(*arguments), (Slice){word, length})) {
            return NULL;
        }
        word += length + (word[length] == ' ');
    }
    return arguments;
}

static Status refuse_command(const char *name, Error *error) {
    print_overview(stderr);
    AUTO_FREE Bytes verbs = {0};
    for (size_t i = 0; i < COUNT_OF(commands); i++) {
        const char *verb = strchr(commands[i]->name, ' ');
        if (verb != NULL &&
            slice_equal(slice_of(name),
                        (Slice){commands[i]->name, (size_t)(verb - commands[i]->name)})) {
            bytes_format(&verbs, "%s%s", verbs.length > 0 ? "," : "", verb);
        }
    }
    if (verbs.length > 0) {
        return error_set(error, STATUS_INVALID, "%s must be followed by one of%s", name,
                         verbs.data);
    }
    SpellingHint spelling = {.typed = name};
    for (size_t i = 0; i < COUNT_OF(commands); i++) {
        spelling_offer(&spelling, commands[i]->name);
    }
    return spelling_refuse(&spelling, "command", error);
}

static Status dispatch(char *const *arguments, Invocation *invocation, Error *error) {
    for (size_t i = 0; i < COUNT_OF(commands); i++) {
        invocation->arguments = after_name(commands[i], arguments);
        if (invocation->arguments == NULL) {
            continue;
        }
        if (!asks_for_help(invocation->arguments)) {
            return commands[i]->run(invocation, error);
        }
        print_help(commands[i]);
        return STATUS_OK;
    }
    if (asks_for_help(arguments) || strcmp(arguments[0], "help") == 0) {
        print_overview(stdout);
    } else if (strcmp(arguments[0], "--version") == 0) {
        puts("pagoda " PAGODA_VERSION);
    } else {
        return refuse_command(arguments[0], error);
    }
    return STATUS_OK;
}

// A closed standard stream would leave its number to the next file or socket, which would get the
// log, and which libuv refuses to close. Writes to these stand-ins still fail.
static void hold_standard_streams(void) {
    for (int stream = STDIN_FILENO; stream <= STDERR_FILENO; stream++) {
        if (fcntl(stream, F_GETFD) < 0) {
            open("/dev/null", O_RDONLY);
        }
    }
}

int main(int count, char **arguments) {
    hold_standard_streams();
    hub_client_start();
    if (count < 2) {
        print_overview(stderr);
        return EXIT_FAILURE;
    }
    Invocation invocation = {.environment = environ};
    Error error;
    Status status = dispatch(arguments + 1, &invocation, &error);
    if (status == STATUS_OK && (fflush(stdout) != 0 || ferror(stdout))) {
        status = error_set(&error, STATUS_SYSTEM, "standard output: %s", strerror(errno));
    }
    if (status == STATUS_OK) {
        return EXIT_SUCCESS;
    }
    if (invocation.log.json) {
        log_error(&invocation.log, "%s", error.message);
    } else {
        char text[sizeof error.message + 16];
        snprintf(text, sizeof text, "pagoda: %s\n", error.message);
        log_put(&invocation.log, slice_of(text));
    }
    return EXIT_FAILURE;
}
