// What the tests of the settings share.
#pragma once

#include <criterion/criterion.h>
#include <string.h>

#include "config/settings.h"
#include "tests/unit/scratch.h"

#define LIST(...) ((char *[]){__VA_ARGS__, NULL})
#define NOTHING LIST(NULL)

static Settings settings;

static inline void clean_up(void) {
    settings_free(&settings);
    scratch_remove();
}

static inline void read_settings(char *const *arguments, char *const *environment) {
    settings_free(&settings);
    Error error;
    cr_assert_eq(settings_read(arguments, environment, &settings, &error), STATUS_OK, "%s",
                 error.message);
}

static inline void expect_refusal(char *const *arguments, char *const *environment, Status status,
                                  const char *words) {
    settings_free(&settings);
    Error error = {0};
    cr_expect_eq(settings_read(arguments, environment, &settings, &error), status, "%s", words);
    cr_expect(strstr(error.message, words), "'%s' lacks '%s'", error.message, words);
}
