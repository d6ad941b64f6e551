// The kinds of value that an option can take.
#include <jansson.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "config/options.h"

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
            ? error_set(error, STATUS_UNSUPPORTED,
                        "%s is not in this version of Pagoda, which has %s", text, words.data)
            : error_set(error, STATUS_INVALID, "must be one of %s, not '%s'", words.data, text);
    bytes_free(&words);
    return status;
}

Status option_parse_object(const Option *option, const char *text, void *field, Error *error) {
    (void)option;
    json_error_t cause;
    json_t *object = json_loads(text, JSON_DECODE_ANY, &cause);
    if (!json_is_object(object)) {
        error_set(error, STATUS_INVALID, "must be a JSON object%s%s", object == NULL ? ": " : "",
                  object == NULL ? cause.text : "");
        json_decref(object);
        return STATUS_INVALID;
    }
    json_decref(*(json_t **)field);
    *(json_t **)field = object;
    return STATUS_OK;
}

Status option_parse_first(const Option *option, const char *text, void *field, Error *error) {
    memset(field, 0, sizeof(OptionValues));
    return option_parse_text(option, text, field, error);
}

Status option_parse_next(const Option *option, const char *text, void *field, Error *error) {
    const char **values = field;
    for (size_t i = 0; i < OPTION_MAX_VALUES; i++) {
        if (values[i] == NULL) {
            return option_parse_text(option, text, &values[i], error);
        }
        if (strcmp(values[i], text) == 0) {
            return STATUS_OK;
        }
    }
    return error_set(error, STATUS_INVALID, "takes at most %d values", OPTION_MAX_VALUES);
}
