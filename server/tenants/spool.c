#include "server/tenants/spool.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "config/base/random.h"
#include "server/tenants/state_folder.h"

typedef struct {
    char *path;
    int file;       // -1 if it could not be made.
    size_t written; // To the file, in whole lines.
    Bytes overflow; // The lines after those, once a write has failed.
} SpoolSegment;

struct Spool {
    char *folder;
    const Log *log;
    atomic_bool failing;
    atomic_int_least64_t waiting_lines;
    atomic_int_least64_t waiting_bytes;

    // The delivering thread's, which alone adds and removes segments.
    size_t offset; // In the first segment, of the first line that waits.
    int64_t delivered_count;

    pthread_mutex_t lock; // The delivering thread never holds it over the disk.
    ARRAY_OF(SpoolSegment) segments;
};

// `cause` is an errno, or 0 after a success.
static void note_result(Spool *spool, int cause) {
    bool was_failing = atomic_exchange(&spool->failing, cause != 0);
    if (cause != 0 && !was_failing) {
        log_error(spool->log,
                  "a crash will lose the rows that the database does not have yet, since they "
                  "cannot be saved; name a folder with --state-dir: %s: %s",
                  spool->folder, strerror(cause));
    } else if (cause == 0 && was_failing) {
        log_info(spool->log, "%s can be written again", spool->folder);
    }
}

// Appending.

// The file takes the name by which others look for it only once it is locked.
static SpoolSegment create_segment(Spool *spool) {
    char word[17];
    random_word(RANDOM_HEX_DIGITS, word, sizeof word);
    SpoolSegment segment = {memory_format("%s/%s.jsonl", spool->folder, word), .file = -1};
    AUTO_FREE char *draft = memory_format("%s.new", segment.path);
    int file = state_folder_make(spool->folder)
                   ? open(draft, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR)
                   : -1;
    if (file >= 0 && flock(file, LOCK_EX) == 0 && rename(draft, segment.path) == 0) {
        segment.file = file;
        return segment;
    }
    note_result(spool, errno);
    if (file >= 0) {
        unlink(draft);
        close(file);
    }
    return segment;
}

static void release_segment(SpoolSegment *segment, bool is_delivered) {
    if (segment->file >= 0) {
        if (is_delivered) {
            unlink(segment->path);
        }
        close(segment->file);
    }
    free(segment->path);
    bytes_free(&segment->overflow);
}

Spool *spool_open(const char *folder, const Log *log) {
    Spool *spool = memory_allocate(1, sizeof *spool);
    *spool = (Spool){memory_format("%s", folder), log, .lock = PTHREAD_MUTEX_INITIALIZER};
    ARRAY_APPEND(&spool->segments, create_segment(spool));
    return spool;
}

void spool_close(Spool *spool) {
    spool_sync(spool);
    for (size_t i = 0; i < spool->segments.count; i++) {
        release_segment(&spool->segments.items[i], spool->waiting_bytes == 0);
    }
    free(spool->segments.items);
    free(spool->folder);
    free(spool);
}

// Returns an errno, or 0.
static int write_whole(int file, Slice text) {
    for (size_t done = 0; done < text.length;) {
        ssize_t length = write(file, text.data + done, text.length - done);
        if (length < 0) {
            return errno;
        }
        done += (size_t)length;
    }
    return 0;
}

void spool_append(Spool *spool, Slice lines, int64_t count) {
    pthread_mutex_lock(&spool->lock);
    SpoolSegment *last = &spool->segments.items[spool->segments.count - 1];
    bool is_written = false;
    if (last->file >= 0 && last->overflow.length == 0) {
        int cause = write_whole(last->file, lines);
        note_result(spool, cause);
        is_written = cause == 0;
    }
    if (is_written) {
        last->written += lines.length;
    } else {
        bytes_append(&last->overflow, lines.data, lines.length);
    }
    spool->waiting_lines += count;
    spool->waiting_bytes += (int64_t)lines.length;
    pthread_mutex_unlock(&spool->lock);
}

SpoolLoad spool_waiting(const Spool *spool) {
    return (SpoolLoad){spool->waiting_lines, spool->waiting_bytes};
}

bool spool_is_failing(const Spool *spool) {
    return spool->failing;
}

// Delivering.

static size_t segment_size(Spool *spool, size_t index) {
    pthread_mutex_lock(&spool->lock);
    const SpoolSegment *segment = &spool->segments.items[index];
    size_t size = segment->written + segment->overflow.length;
    pthread_mutex_unlock(&spool->lock);
    return size;
}

// Adds as much of the file from `offset` to `end` as a batch has room for.
static Status read_part(int file, size_t offset, size_t end, Bytes *text, Error *error) {
    size_t length = MIN(end - offset, SPOOL_BATCH_BYTES - text->length);
    AUTO_FREE char *part = memory_allocate(length, 1);
    ssize_t got = pread(file, part, length, (off_t)offset);
    if (got != (ssize_t)length) {
        return error_set(error, STATUS_SYSTEM, "%s",
                         got < 0 ? strerror(errno) : "it has been cut short");
    }
    bytes_append(text, part, length);
    return STATUS_OK;
}

static Status read_segment(Spool *spool, size_t index, size_t offset, Bytes *text, Error *error) {
    const SpoolSegment *segment = &spool->segments.items[index];
    pthread_mutex_lock(&spool->lock);
    size_t written = segment->written;
    size_t spilt = segment->overflow.length;
    pthread_mutex_unlock(&spool->lock);
    if (offset < written) {
        Status status = read_part(segment->file, offset, written, text, error);
        TRY(error_wrap(error, status, "%s", segment->path));
    }
    size_t skipped = offset > written ? offset - written : 0;
    pthread_mutex_lock(&spool->lock);
    bytes_append(text, bytes_slice(&segment->overflow).data + skipped,
                 MIN(spilt - skipped, SPOOL_BATCH_BYTES - text->length));
    pthread_mutex_unlock(&spool->lock);
    return STATUS_OK;
}

Status spool_peek(Spool *spool, int64_t mark, SpoolBatch *batch, Error *error) {
    Bytes *lines = &batch->lines;
    int64_t wanted = MIN(mark - spool->delivered_count, spool_waiting(spool).lines);
    bytes_clear(lines);
    for (size_t i = 0; i < spool->segments.count; i++) {
        TRY(read_segment(spool, i, i == 0 ? spool->offset : 0, lines, error));
    }
    size_t length = 0;
    for (batch->count = 0; batch->count < wanted; batch->count++) {
        const char *end = memchr(lines->data + length, '\n', lines->length - length);
        if (end == NULL) {
            break;
        }
        length = (size_t)(end + 1 - lines->data);
    }
    lines->length = length;
    batch->is_last = batch->count == wanted;
    return batch->count > 0 || batch->is_last
               ? STATUS_OK
               : error_set(error, STATUS_SYSTEM, "%s: it has been overwritten",
                           spool->segments.items[0].path);
}

void spool_consume(Spool *spool, const SpoolBatch *batch) {
    spool->delivered_count += batch->count;
    spool->waiting_lines -= batch->count;
    spool->waiting_bytes -= (int64_t)batch->lines.length;
    spool->offset += batch->lines.length;
    while (spool->segments.count > 1 && spool->offset >= segment_size(spool, 0)) {
        spool->offset -= segment_size(spool, 0);
        SpoolSegment *segments = spool->segments.items;
        pthread_mutex_lock(&spool->lock);
        SpoolSegment first = segments[0];
        memmove(segments, segments + 1, --spool->segments.count * sizeof *segments);
        pthread_mutex_unlock(&spool->lock);
        release_segment(&first, true);
    }
}

void spool_rotate(Spool *spool) {
    if (segment_size(spool, spool->segments.count - 1) > 0 || spool->failing) {
        SpoolSegment segment = create_segment(spool);
        pthread_mutex_lock(&spool->lock);
        ARRAY_APPEND(&spool->segments, segment);
        pthread_mutex_unlock(&spool->lock);
    }
}

void spool_sync(Spool *spool) {
    for (size_t i = 0; spool->waiting_bytes > 0 && i < spool->segments.count; i++) {
        int file = spool->segments.items[i].file;
        if (file >= 0 && fsync(file) != 0) {
            note_result(spool, errno);
        }
    }
}

// Recovering.

// A line with no end was never reported as written, so it is dropped.
static Status deliver_file(int file, SpoolDeliver *deliver, void *context, Error *error) {
    size_t size = (size_t)MAX(0, lseek(file, 0, SEEK_END));
    for (size_t offset = 0; offset < size;) {
        AUTO_FREE Bytes text = {0};
        if (read_part(file, offset, size, &text, error) != STATUS_OK) {
            return STATUS_INVALID;
        }
        const char *end = memrchr(text.data, '\n', text.length);
        size_t length = end != NULL ? (size_t)(end + 1 - text.data) : text.length;
        if (end != NULL) {
            TRY(deliver(context, (Slice){text.data, length}, error));
        }
        offset += length;
    }
    return STATUS_OK;
}

static Status recover_file(Spool *spool, const char *path, SpoolDeliver *deliver, void *context,
                           Error *error) {
    int file = open(path, O_RDWR | O_CLOEXEC);
    if (file < 0) {
        return STATUS_OK; // Another process was first.
    }
    Status status = STATUS_OK;
    if (flock(file, LOCK_EX | LOCK_NB) == 0) {
        status = deliver_file(file, deliver, context, error);
        if (status == STATUS_OK) {
            unlink(path);
        } else if (status == STATUS_INVALID) {
            AUTO_FREE char *aside = memory_format("%s.refused", path);
            log_error(spool->log, "the rows in %s are not in the ledger: %s", aside,
                      error->message);
            rename(path, aside);
            status = STATUS_OK;
        }
    }
    close(file);
    return status;
}

Status spool_recover(Spool *spool, SpoolDeliver *deliver, void *context, Error *error) {
    DIR *folder = opendir(spool->folder);
    if (folder == NULL) {
        return STATUS_OK;
    }
    Status status = STATUS_OK;
    for (struct dirent *entry; status == STATUS_OK && (entry = readdir(folder)) != NULL;) {
        if (fnmatch("*.jsonl", entry->d_name, 0) == 0) {
            AUTO_FREE char *path = memory_format("%s/%s", spool->folder, entry->d_name);
            status = recover_file(spool, path, deliver, context, error);
        }
    }
    closedir(folder);
    return status;
}
