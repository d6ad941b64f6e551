#include "engine/load/hub/download.h"

#include <fcntl.h>
#include <gnutls/crypto.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include "config/base/clock.h"
#include "config/base/file.h"
#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "config/base/progress.h"

enum {
    SHA1_DIGITS = 40,
    SHA256_DIGITS = 64,
    MAX_FRUITLESS_TRIES = 4,
    FIRST_PAUSE_MICROSECONDS = 100000,
    PIECE_BYTES = 1 << 30,      // The hub's storage may refuse to send over 50 GB in one reply.
    QUIET_FILE_BYTES = 1000000, // Anything smaller is over before it could be read about.
};

typedef struct {
    HubClient *client;
    const char *commit;
    const char *name;
    HubFile file;
    const Log *log;
    GgufCheck *check;

    HubPath path; // Of the unfinished blob.
    int descriptor;
    int64_t length; // Bytes in it so far.

    double shown_at;
    int64_t shown_length;
} Download;

static double megabytes(int64_t bytes) {
    return (double)bytes / 1e6;
}

static void show_progress(Download *download) {
    double elapsed = clock_seconds() - download->shown_at;
    if (!progress_is_due(download->log, elapsed, download->length == download->file.size)) {
        return;
    }
    char figures[128];
    snprintf(figures, sizeof figures, "of %.1f MB, %.1f MB/s", megabytes(download->file.size),
             megabytes(download->length - download->shown_length) / elapsed);
    progress_show(download->log, download->name,
                  (double)download->length / (double)download->file.size, figures);
    download->shown_at += elapsed;
    download->shown_length = download->length;
}

static Status receive(void *context, const char *data, size_t length, Error *error) {
    Download *download = context;
    if ((int64_t)length > download->file.size - download->length) {
        return error_set(error, STATUS_SYSTEM, "the hub sent more than the file's size");
    }
    if (download->length == 0) {
        TRY(gguf_check_start((Slice){data, length}, download->check, error));
    }
    for (const char *end = data + length; data < end;) {
        ssize_t written = pwrite(download->descriptor, data, end - data, download->length);
        if (written < 0) {
            return hub_path_failure(&download->path, error);
        }
        data += written;
        download->length += written;
    }
    show_progress(download);
    return STATUS_OK;
}

static Status start_over(Download *download, Error *error) {
    download->length = 0;
    return ftruncate(download->descriptor, 0) == 0 ? STATUS_OK
                                                   : hub_path_failure(&download->path, error);
}

static Status try_once(Download *download, Error *error) {
    download->shown_at = clock_seconds();
    download->shown_length = download->length;
    int64_t end = MIN(download->length + PIECE_BYTES, download->file.size);
    int64_t count = end < download->file.size ? PIECE_BYTES : 0;
    Status status = hub_client_download(download->client, download->commit, download->name,
                                        download->length, count, receive, download, error);
    progress_clear(download->log);
    if (status == STATUS_OK && download->length < end) {
        return error_set(error, STATUS_BUSY, "the hub sent less than the file's size");
    }
    return status;
}

// A connection may drop any number of times, so long as the file gets further than it has been.
static Status transfer(Download *download, Error *error) {
    int64_t furthest = download->length;
    for (int fruitless = 0; download->length < download->file.size;) {
        Status status = try_once(download, error);
        fruitless = download->length > furthest ? 0 : fruitless + 1;
        furthest = MAX(download->length, furthest);
        if (fruitless == MAX_FRUITLESS_TRIES) {
            return status;
        }
        if (status == STATUS_UNSUPPORTED) {
            TRY(start_over(download, error));
        } else if (status == STATUS_BUSY) {
            log_warning(download->log, "%s: %s; trying again", download->name, error->message);
            usleep(FIRST_PAUSE_MICROSECONDS << fruitless);
        } else {
            TRY(status);
        }
    }
    return STATUS_OK;
}

// Reads the file back, so that the sum also covers what an earlier run left in it.
static Status verify(const Download *download, Error *error) {
    bool in_git = strlen(download->file.etag) == SHA1_DIGITS;
    gnutls_hash_hd_t hash;
    int failure = gnutls_hash_init(&hash, in_git ? GNUTLS_DIG_SHA1 : GNUTLS_DIG_SHA256);
    if (failure != 0) {
        return error_set(error, STATUS_SYSTEM, "no checksum: %s", gnutls_strerror(failure));
    }
    char chunk[1 << 16];
    if (in_git) {
        int length = snprintf(chunk, sizeof chunk, "blob %" PRId64, download->file.size);
        gnutls_hash(hash, chunk, (size_t)length + 1);
    }
    ssize_t count;
    for (off_t at = 0; (count = pread(download->descriptor, chunk, sizeof chunk, at)) > 0;) {
        gnutls_hash(hash, chunk, (size_t)count);
        at += count;
    }
    Status status = count < 0 ? hub_path_failure(&download->path, error) : STATUS_OK;
    unsigned char digest[SHA256_DIGITS / 2];
    gnutls_hash_deinit(hash, digest);
    TRY(status);

    char digits[SHA256_DIGITS + 1];
    gnutls_datum_t sum = {digest, (in_git ? SHA1_DIGITS : SHA256_DIGITS) / 2};
    gnutls_hex_encode(&sum, digits, &(size_t){sizeof digits});
    if (strcmp(digits, download->file.etag) != 0) {
        return error_set(error, STATUS_INVALID, "the checksum is %s, but the hub promised %s",
                         digits, download->file.etag);
    }
    return STATUS_OK;
}

static Status fill(Download *download, Error *error) {
    download->length = lseek(download->descriptor, 0, SEEK_END);
    if (download->length > download->file.size) {
        TRY(start_over(download, error));
    }
    bool resumed = download->length > 0;
    LogLevel level = download->file.size < QUIET_FILE_BYTES ? LOG_LEVEL_DEBUG : LOG_LEVEL_INFO;
    log_write(download->log, level, "%s %s (%.1f MB)", resumed ? "resuming" : "downloading",
              download->name, megabytes(download->file.size));
    TRY(transfer(download, error));
    Status status = verify(download, error);
    if (status == STATUS_INVALID) {
        TRY(start_over(download, error));
        // The fault may lie in the old part, which a crash can leave damaged.
        return resumed ? fill(download, error) : status;
    }
    return status;
}

static Status write_blob(Download *download, const HubPath *blob, Error *error) {
    download->path = hub_path("%s.incomplete", blob->text);
    // A blob that has been cut is taken up where it ends.
    if (rename(blob->text, download->path.text) == 0) {
        log_warning(download->log, "%s: the cached file has the wrong size", download->name);
    }
    download->descriptor = open(download->path.text, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (download->descriptor < 0) {
        return hub_path_failure(&download->path, error);
    }
    Status status = fill(download, error);
    if (status == STATUS_OK &&
        (fsync(download->descriptor) != 0 || rename(download->path.text, blob->text) != 0)) {
        status = hub_path_failure(blob, error);
    }
    close(download->descriptor);
    return status;
}

// Closing `*lock` releases it.
static Status take_lock(const Download *download, const HubCache *cache, int *lock, Error *error) {
    HubPath path = hub_path("%s/%s.lock", cache->locks.text, download->file.etag);
    TRY(hub_path_make_parents(&path, error));
    *lock = open(path.text, O_RDWR | O_CREAT | O_CLOEXEC, 0664);
    if (*lock < 0) {
        return hub_path_failure(&path, error);
    }
    if (flock(*lock, LOCK_EX | LOCK_NB) != 0) {
        log_info(download->log, "waiting for another process to download %s", download->name);
        // Where the file system has no locks, the checksum still guards the cache.
        flock(*lock, LOCK_EX);
    }
    return STATUS_OK;
}

static HubPath blob_path(const HubCache *cache, const Download *download, const char *suffix) {
    return hub_path("%s/blobs/%s%s", cache->folder.text, download->file.etag, suffix);
}

static Status fetch(Download *download, const HubCache *cache, Error *error) {
    int lock = -1;
    TRY(take_lock(download, cache, &lock, error));
    HubPath blob = blob_path(cache, download, "");
    Status status = file_size(blob.text) == download->file.size
                        ? STATUS_OK
                        : write_blob(download, &blob, error);
    if (status == STATUS_OK) {
        status =
            hub_cache_link(cache, download->commit, download->name, download->file.etag, error);
    }
    close(lock);
    return status;
}

static Status describe(Download *download, Error *error) {
    TRY(hub_client_describe(download->client, download->commit, download->name, &download->file,
                            error));
    const char *etag = download->file.etag;
    if (!hub_is_digest(etag, SHA1_DIGITS) && !hub_is_digest(etag, SHA256_DIGITS)) {
        return error_set(error, STATUS_INVALID, "the hub's checksum is no SHA-1 or SHA-256");
    }
    return STATUS_OK;
}

static Status check_room(const HubCache *cache, const Download *downloads, size_t count,
                         Error *error) {
    double needed = 0; // The hub's sizes might overflow an integer's sum.
    for (const Download *download = downloads; download < downloads + count; download++) {
        int64_t held = MAX(file_size(blob_path(cache, download, "").text),
                           file_size(blob_path(cache, download, ".incomplete").text));
        needed += (double)MAX(download->file.size - MAX(held, 0), 0);
    }
    HubPath blobs = hub_path("%s/blobs/", cache->folder.text);
    TRY(hub_path_make_parents(&blobs, error));
    int folder = open(blobs.text, O_RDONLY | O_CLOEXEC);
    if (folder < 0) {
        return hub_path_failure(&blobs, error);
    }
    double room = (double)file_room(folder);
    close(folder);
    if (needed > room) {
        return error_set(error, STATUS_SYSTEM,
                         "the disk is too full: %.1f MB are needed and %.1f MB are free (free "
                         "some, or set HF_HOME to a larger disk)",
                         needed / 1e6, room / 1e6);
    }
    return STATUS_OK;
}

Status hub_download(const HubTransfer *transfer, const json_t *names, Error *error) {
    AUTO_FREE Download *downloads = memory_allocate(json_array_size(names), sizeof *downloads);
    HubPath snapshot = hub_cache_snapshot(transfer->cache, transfer->commit);
    size_t count = 0;
    for (size_t i = 0; i < json_array_size(names); i++) {
        const char *name = json_string_value(json_array_get(names, i));
        Download *download = &downloads[count];
        *download = (Download){transfer->client, transfer->commit, name, .log = transfer->log,
                               .check = transfer->check};
        TRY(error_wrap(error, describe(download, error), "%s", name));
        count += file_size(hub_path("%s/%s", snapshot.text, name).text) != download->file.size;
    }
    TRY(count > 0 ? check_room(transfer->cache, downloads, count, error) : STATUS_OK);
    for (size_t i = 0; i < count; i++) {
        TRY(error_wrap(error, fetch(&downloads[i], transfer->cache, error), "%s",
                       downloads[i].name));
    }
    return STATUS_OK;
}
