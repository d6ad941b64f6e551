#include "server/base/log_queue.h"

#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "config/base/deadline.h"
#include "config/base/memory.h"
#include "config/base/status.h"
#include "server/base/limits.h"
#include "server/base/share.h"

enum {
    SERVER_ACCOUNT = 0,
    FIRST_TENANT_ACCOUNT = 2, // After that of LOG_QUEUE_NO_TENANT.
    FLUSH_SECONDS = 2,
    NOTICE_SPACING = 1024, // Lines between notices of a loss, while the queue never empties.
};

typedef struct Line {
    STAILQ_ENTRY(Line) link;
    int32_t account;
    size_t length;
    char text[];
} Line;

typedef struct {
    size_t queued_bytes;
    uint64_t dropped;
} LogAccount;

struct LogQueue {
    Log notices; // Writes past the queue.
    // A file has no reader to wait for, so it is written at once, and a crash loses none of it.
    bool is_file;
    pthread_t writer;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    STAILQ_HEAD(, Line) lines; // The first stays while it is being written.
    size_t queued_bytes;       // Of every account but the server's, which has its own room.
    LogAccount *accounts;
    size_t account_count;
    uint64_t dropped;
    bool is_closing;

    // The writer's. For a file, the lock guards them.
    bool is_mid_line; // A write failed part of the way.
    uint64_t dropped_and_said;
    int32_t lines_since_notice;
};

// Writing.

static size_t write_all(Slice text) {
    size_t written = 0;
    while (written < text.length) {
        ssize_t count = write(STDERR_FILENO, text.data + written, text.length - written);
        if (count > 0) {
            written += (size_t)count;
        } else if (count < 0 && (errno == EAGAIN || errno == EINTR)) {
            // Another process that shares the stream may have made it non-blocking.
            poll(&(struct pollfd){STDERR_FILENO, .events = POLLOUT}, 1, -1);
        } else {
            break;
        }
    }
    return written;
}

static bool write_line(LogQueue *queue, Slice text) {
    if (queue->is_mid_line && write_all(slice_of("\n")) == 0) {
        return false;
    }
    size_t written = write_all(text);
    queue->is_mid_line = written > 0 && written < text.length;
    return written == text.length;
}

static void write_notice(const Log *log, Slice text) {
    write_line(log->sink_context, text);
}

// After a line has been written. `dropped` is the count of all time.
static void say_losses(LogQueue *queue, uint64_t dropped, bool has_caught_up) {
    if (dropped > queue->dropped_and_said &&
        (has_caught_up || ++queue->lines_since_notice >= NOTICE_SPACING)) {
        log_warning(&queue->notices,
                    "%" PRIu64 " lines were dropped: standard error did not take them",
                    dropped - queue->dropped_and_said);
        queue->dropped_and_said = dropped;
        queue->lines_since_notice = 0;
    }
}

// The accounts. All of this needs the lock.

static LogAccount *account_at(LogQueue *queue, int32_t index) {
    size_t before = queue->account_count;
    queue->accounts =
        memory_grow(queue->accounts, &queue->account_count, (size_t)index + 1, sizeof(LogAccount));
    memset(queue->accounts + before, 0, (queue->account_count - before) * sizeof(LogAccount));
    return &queue->accounts[index];
}

static void count_drop(LogQueue *queue, int32_t account) {
    account_at(queue, account)->dropped++;
    queue->dropped++;
}

static void count_queued(LogQueue *queue, int32_t account, size_t change) {
    account_at(queue, account)->queued_bytes += change;
    queue->queued_bytes += account != SERVER_ACCOUNT ? change : 0;
}

static bool has_room(LogQueue *queue, int32_t account, size_t length) {
    size_t held = account_at(queue, account)->queued_bytes + length;
    return account == SERVER_ACCOUNT
               ? held <= LIMIT_OWN_LOG_BYTES
               : !share_is_exceeded((int64_t)held, (int64_t)(queue->queued_bytes + length),
                                    LIMIT_REQUEST_LOG_BYTES);
}

// The queue.

static void enqueue(LogQueue *queue, int32_t account, Slice text) {
    Line *line = memory_allocate(1, sizeof *line + text.length);
    line->account = account;
    line->length = text.length;
    memcpy(line->text, text.data, text.length);
    STAILQ_INSERT_TAIL(&queue->lines, line, link);
    count_queued(queue, account, text.length);
    pthread_cond_broadcast(&queue->changed);
}

static void take_line(const Log *log, Slice text) {
    LogQueue *queue = log->sink_context;
    pthread_mutex_lock(&queue->lock);
    if (queue->is_file && write_line(queue, text)) {
        say_losses(queue, queue->dropped, true);
    } else if (!queue->is_file && has_room(queue, log->account, text.length)) {
        enqueue(queue, log->account, text);
    } else {
        count_drop(queue, log->account);
    }
    pthread_mutex_unlock(&queue->lock);
}

// Lets go of the lock while it writes.
static void write_first(LogQueue *queue) {
    Line *line = STAILQ_FIRST(&queue->lines);
    pthread_mutex_unlock(&queue->lock);
    bool written = write_line(queue, (Slice){line->text, line->length});
    pthread_mutex_lock(&queue->lock);
    if (written) {
        uint64_t dropped = queue->dropped;
        bool is_last = STAILQ_NEXT(line, link) == NULL;
        pthread_mutex_unlock(&queue->lock);
        say_losses(queue, dropped, is_last);
        pthread_mutex_lock(&queue->lock);
    } else {
        count_drop(queue, line->account);
    }
    STAILQ_REMOVE_HEAD(&queue->lines, link);
    count_queued(queue, line->account, -line->length);
    free(line);
}

static void *run_writer(void *context) {
    LogQueue *queue = context;
    // A terminal may answer a background job's write with this signal, which stops every thread.
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGTTOU);
    pthread_sigmask(SIG_BLOCK, &signals, NULL);
    pthread_mutex_lock(&queue->lock);
    while (!queue->is_closing) {
        if (STAILQ_EMPTY(&queue->lines)) {
            pthread_cond_broadcast(&queue->changed);
            pthread_cond_wait(&queue->changed, &queue->lock);
        } else {
            write_first(queue);
        }
    }
    pthread_mutex_unlock(&queue->lock);
    return NULL;
}

LogQueue *log_queue_open(Log *log) {
    LogQueue *queue = memory_allocate(1, sizeof *queue);
    *log = (Log){log->level, log->json, take_line, queue, SERVER_ACCOUNT};
    *queue =
        (LogQueue){*log, .lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
    queue->notices.sink = write_notice;
    struct stat details;
    queue->is_file = fstat(STDERR_FILENO, &details) == 0 && S_ISREG(details.st_mode);
    STAILQ_INIT(&queue->lines);
    INVARIANT(pthread_create(&queue->writer, NULL, run_writer, queue) == 0);
    return queue;
}

bool log_queue_flush(LogQueue *queue) {
    struct timespec deadline = deadline_in(FLUSH_SECONDS);
    pthread_mutex_lock(&queue->lock);
    int waited = 0;
    while (!STAILQ_EMPTY(&queue->lines) && waited == 0) {
        waited = pthread_cond_clockwait(&queue->changed, &queue->lock, CLOCK_MONOTONIC, &deadline);
    }
    bool is_empty = STAILQ_EMPTY(&queue->lines);
    pthread_mutex_unlock(&queue->lock);
    return is_empty;
}

void log_queue_close(LogQueue *queue) {
    if (!log_queue_flush(queue)) {
        // Its write may never return, so the thread and the queue end with the process.
        pthread_detach(queue->writer);
        return;
    }
    pthread_mutex_lock(&queue->lock);
    queue->is_closing = true;
    pthread_cond_broadcast(&queue->changed);
    pthread_mutex_unlock(&queue->lock);
    pthread_join(queue->writer, NULL);
    free(queue->accounts);
    free(queue);
}

Log log_queue_charge(const Log *log, int32_t tenant) {
    Log charged = *log;
    charged.account = FIRST_TENANT_ACCOUNT + tenant;
    return charged;
}

uint64_t log_queue_dropped(LogQueue *queue) {
    pthread_mutex_lock(&queue->lock);
    uint64_t dropped = queue->dropped;
    pthread_mutex_unlock(&queue->lock);
    return dropped;
}

uint64_t log_queue_dropped_of(LogQueue *queue, int32_t tenant) {
    pthread_mutex_lock(&queue->lock);
    uint64_t dropped = account_at(queue, FIRST_TENANT_ACCOUNT + tenant)->dropped;
    pthread_mutex_unlock(&queue->lock);
    return dropped;
}
