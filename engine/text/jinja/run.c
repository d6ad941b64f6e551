#include "engine/text/jinja/run.h"

#include <stdlib.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"

enum {
    CHUNK_BYTES = 16 << 10,
    BYTES_PER_STEP = 16
};

// A chain of chunks, newest first.
struct Arena {
    Arena *older;
    size_t used;
    size_t capacity;
    _Alignas(max_align_t) char data[];
};

Status jinja_attempt(Run *run, void (*work)(Run *run, void *context), void *context) {
    if (setjmp(run->exit) == 0) {
        work(run, context);
    }
    return run->status;
}

void jinja_arena_free(Arena *arena) {
    while (arena != NULL) {
        Arena *older = arena->older;
        free(arena);
        arena = older;
    }
}

void jinja_stop(Run *run, Status status, const char *format, ...) {
    WRITE_FORMATTED(run->error->message, format);
    run->status = run->line > 0 ? error_wrap(run->error, status, "line %d", run->line) : status;
    longjmp(run->exit, 1);
}

static _Noreturn void run_out_of_memory(Run *run) {
    jinja_stop(run, STATUS_TOO_LARGE, "the template needs more than %d MiB of memory",
               JINJA_MEMORY_LIMIT >> 20);
}

void *jinja_allocate(Run *run, size_t count, size_t size) {
    size_t bytes = 0;
    if (__builtin_mul_overflow(count, size, &bytes) || bytes > JINJA_MEMORY_LIMIT) {
        run_out_of_memory(run);
    }
    bytes = ROUND_UP(bytes, _Alignof(max_align_t));
    if (run->arena == NULL || bytes > run->arena->capacity - run->arena->used) {
        size_t capacity = MAX(bytes, (size_t)CHUNK_BYTES);
        run->allocated += capacity;
        if (run->allocated > JINJA_MEMORY_LIMIT) {
            run_out_of_memory(run);
        }
        Arena *chunk = memory_allocate(1, sizeof *chunk + capacity);
        chunk->older = run->arena;
        chunk->capacity = capacity;
        run->arena = chunk;
    }
    run->arena->used += bytes;
    return run->arena->data + run->arena->used - bytes;
}

void jinja_spend(Run *run, size_t steps) {
    if (steps > JINJA_STEP_LIMIT - run->steps) {
        jinja_stop(run, STATUS_TOO_LARGE, "the template takes more than %d steps",
                   JINJA_STEP_LIMIT);
    }
    run->steps += steps;
}

void jinja_spend_bytes(Run *run, size_t bytes) {
    jinja_spend(run, 1 + bytes / BYTES_PER_STEP);
}

void jinja_enter(Run *run) {
    jinja_spend(run, 1);
    if (++run->depth > JINJA_DEPTH_LIMIT) {
        jinja_stop(run, STATUS_TOO_LARGE, "the template or its data nests more than %d deep",
                   JINJA_DEPTH_LIMIT);
    }
}

void jinja_leave(Run *run) {
    run->depth--;
}
