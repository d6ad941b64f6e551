// The kinds of value that an option can take.
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "config/options.h"

static const char unbuilt[] = "is not in this version of Pagoda";

Status option_parse_text(const Option *option, const char *text, void *field, Error *error) {
    if (*text == '\0') {
        return error_set(error, STATUS_INVALID, "the %s is empty", option->placeholder);
    }
    *(const char **)field = text;
    return STATUS_OK;
}

static const OptionChoice *find_choice(const OptionChoice *choices, const char *text) {
    for (; choices != NULL && choices->word != NULL; choices++) {
        if (strcasecmp(choices->word, text) == 0) {
            return choices;
        }
    }
    return NULL;
}

Status option_parse_bool(const Option *option, const char *text, void *field, Error *error) {
    (void)option;
    static const OptionChoice words[] = {{"true", 1}, {"false", 0}, {"1", 1},
                                         {"0", 0},    {"yes", 1},   {"no", 0},
                                         {"on", 1},   {"off", 0},   {0}};
    const OptionChoice *choice = find_choice(words, text);
    if (choice == NULL) {
        return error_set(error, STATUS_INVALID, "must be true or false, not '%s'", text);
    }
    *(bool *)field = choice->value;
    return STATUS_OK;
}

// NaN unless all of `text` is a decimal number, with or without a multiplier.
static double read_number(const char *text) {
    static const OptionChoice multipliers[] = {
        {"", 1},        {"k", 1000},       {"K", 1 << 10}, {"m", 1000000},
        {"M", 1 << 20}, {"g", 1000000000}, {"G", 1 << 30}, {0}};
    char *end = NULL;
    double number = strtod(text, &end);
    if (end == text || strpbrk(text, "xX") != NULL) {
        return NAN;
    }
    for (const OptionChoice *multiplier = multipliers; multiplier->word != NULL; multiplier++) {
        if (strcmp(end, multiplier->word) == 0) {
            return *end == '\0' ? number : round(number * multiplier->value);
        }
    }
    return NAN;
}

// A number's choices are words that stand for values outside its range.
static Status parse_number(const Option *option, const char *text, bool whole, double *number,
                           Error *error) {
    const OptionChoice *choice = find_choice(option->choices, text);
    *number = choice != NULL ? choice->value : read_number(text);
    bool in_range = *number >= option->least && *number <= option->most;
    if (choice == NULL && (!in_range || (whole && *number != floor(*number)))) {
        return error_set(error, STATUS_INVALID, "must be a %s from %.15g to %.15g, not '%s'",
                         whole ? "whole number" : "number", option->least, option->most, text);
    }
    return STATUS_OK;
}

Status option_parse_double(const Option *option, const char *text, void *field, Error *error) {
    return parse_number(option, text, false, field, error);
}

Status option_parse_int32(const Option *option, const char *text, void *field, Error *error) {
    double number = 0;
    TRY(parse_number(option, text, true, &number, error));
    *(int32_t *)field = (int32_t)number;
    return STATUS_OK;
}

Status option_parse_int64(const Option *option, const char *text, void *field, Error *error) {
    double number = 0;
    TRY(parse_number(option, text, true, &number, error));
    *(int64_t *)field = (int64_t)number;
    return STATUS_OK;
}

Status option_parse_enum(const Option *option, const char *text, void *field, Error *error) {
    const OptionChoice *found = find_choice(option->choices, text);
    if (found != NULL && found->value != OPTION_UNBUILT) {
        memcpy(field, &found->value, sizeof found->value);
        return STATUS_OK;
    }
    Bytes words = {0};
    for (const OptionChoice *choice = option->choices; choice->word != NULL; choice++) {
        if (choice->value != OPTION_UNBUILT) {
            bytes_format(&words, "%s%s", words.length > 0 ? ", " : "", choice->word);
        }
    }
    Status status =
        found != NULL
            ? error_set(error, STATUS_UNSUPPORTED, "%s %s, which has %s", text, unbuilt, words.data)
            : error_set(error, STATUS_INVALID, "must be one of %s, not '%s'", words.data, text);
    bytes_free(&words);
    return status;
}

Status option_parse_no_effect(const Option *option, const char *text, void *field, Error *error) {
    (void)field;
    return option_parse_bool(option, text, &(bool){false}, error);
}

Status option_parse_only(const Option *option, const char *text, void *field, Error *error) {
    (void)field;
    if (find_choice(option->choices, text) == NULL) {
        return error_set(error, STATUS_UNSUPPORTED, "'%s' asks for a feature that %s", text,
                         unbuilt);
    }
    return STATUS_OK;
}
