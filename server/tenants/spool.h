// Lines that wait to be delivered, in files that outlive the process. A line that has been appended
// survives any end of the process, but a crash of the machine only after spool_sync.
//
// A process holds a lock on each file of its own, so several may share the folder, and each can
// tell which files have been abandoned. A line may be delivered more than once.
//
// One thread appends, and one other delivers.
#pragma once

#include <stdint.h>

#include "config/base/log.h"
#include "config/base/status.h"

enum {
    SPOOL_BATCH_BYTES = 1 << 20, // No line may be longer.
};

typedef struct Spool Spool;

// Lines that the folder does not take wait in memory, and the log says so.
Spool *spool_open(const char *folder, const Log *log);
// Leaves behind the files that have lines to deliver.
void spool_close(Spool *spool);

// Each of the `count` lines ends with a line feed.
void spool_append(Spool *spool, Slice lines, int64_t count);

typedef struct {
    int64_t lines;
    int64_t bytes;
} SpoolLoad;

// On any thread.
SpoolLoad spool_waiting(const Spool *spool);
bool spool_is_failing(const Spool *spool);

typedef struct {
    Bytes lines;
    int64_t count;
    bool is_last;
} SpoolBatch;

#define SPOOL_ALL INT64_MAX

// Replaces `batch` with the oldest lines that wait, of the first `mark` that were ever appended.
Status spool_peek(Spool *spool, int64_t mark, SpoolBatch *batch, Error *error);
// The batch that was last peeked has been delivered.
void spool_consume(Spool *spool, const SpoolBatch *batch);
// Begins another file, so that the present one goes once its lines have been delivered.
void spool_rotate(Spool *spool);
void spool_sync(Spool *spool);

// `lines` are whole, but may be damaged. STATUS_INVALID means that they will never be taken.
typedef Status SpoolDeliver(void *context, Slice lines, Error *error);

// Delivers and deletes the files of processes that have ended. One that is refused is renamed.
Status spool_recover(Spool *spool, SpoolDeliver *deliver, void *context, Error *error);
