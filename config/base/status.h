// How Pagoda fails: a function returns a Status and describes the cause in an Error.
#pragma once

#include <stdarg.h>
#include <stdio.h>

typedef enum {
    STATUS_OK,
    STATUS_INVALID,     // Malformed input, or a value out of range.
    STATUS_UNSUPPORTED, // Well formed, but asks for something that Pagoda lacks.
    STATUS_NOT_FOUND,
    STATUS_TOO_LARGE, // Can never fit.
    STATUS_BUSY,      // Does not fit now, and may later.
    STATUS_SYSTEM,    // A file, the network or the device failed.
} Status;

// Words for the person who has to put it right: lower case, with no full stop.
typedef struct {
    char message[512];
} Error;

// Writes the message and returns `status`, so that a failure is one statement.
Status error_set(Error *error, Status status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

// Puts "context: " before the message and returns `status`. Does nothing for STATUS_OK.
Status error_wrap(Error *error, Status status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

// For a function like those two: writes `format`, and the arguments after it, to the array `text`.
#define WRITE_FORMATTED(text, format)                                                              \
    do {                                                                                           \
        va_list arguments;                                                                         \
        va_start(arguments, format);                                                               \
        vsnprintf(text, sizeof(text), format, arguments);                                          \
        va_end(arguments);                                                                         \
    } while (0)

// Returns from the calling function if `call` fails.
#define TRY(call)                                                                                  \
    do {                                                                                           \
        Status tried = (call);                                                                     \
        if (tried != STATUS_OK) {                                                                  \
            return tried;                                                                          \
        }                                                                                          \
    } while (0)

// Aborts, in every build, if `condition` is false. No input may be able to make it so.
#define INVARIANT(condition)                                                                       \
    ((condition) ? (void)0 : invariant_broken(#condition, __FILE__, __LINE__))

void invariant_broken(const char *condition, const char *file, int line) __attribute__((noreturn));
