// Whose turn it is at the work pool's threads. It has no clock or thread of its own.
//
// Turns go by weighted fair queueing: first is the tenant whose thread time, with that expected of
// its next item, is least for its weight. Idle time earns no credit.
//
// Work cannot be interrupted, so threads are kept back as well. Each size, together with those
// above it, may hold one thread fewer than the size below, and one tenant one fewer than that. So
// smaller work never waits for larger, however much of that there is.
#pragma once

#include <stdint.h>
#include <sys/queue.h>

#include "config/base/heap.h"

enum {
    WORK_THREADS = 4, // libuv's.
};

typedef enum {
    WORK_SMALL,
    WORK_MEDIUM,
    WORK_LARGE,
    WORK_SIZE_COUNT,
} WorkSize;

typedef struct WorkAccount WorkAccount;
typedef TAILQ_HEAD(WorkList, WorkItem) WorkList;

typedef struct WorkItem {
    void *owner;
    WorkAccount *account;
    WorkSize size;
    double expected_seconds;
    void (*start)(void *owner); // For work_queue_start.

    // The queue's own.
    WorkList *list; // NULL unless it waits.
    TAILQ_ENTRY(WorkItem) link;
} WorkItem;

// A tenant's items of one size, in their order of arrival.
typedef struct {
    HeapNode node;
    WorkList items;
} WorkLane;

struct WorkAccount {
    double weight;
    double time; // In threads' seconds, over the weight.
    WorkLane lanes[WORK_SIZE_COUNT];
    int32_t running[WORK_SIZE_COUNT]; // Items of that size or larger.
};

typedef struct {
    bool is_shared;              // If not, its one account may have every thread.
    Heap ready[WORK_SIZE_COUNT]; // The lanes that have an item, and that may have a thread.
    int32_t running[WORK_SIZE_COUNT];
    double time; // No account's stays behind this.
    WorkList deferred;
} WorkQueue;

// Neither may move afterwards.
void work_account_init(WorkAccount *account);
void work_queue_init(WorkQueue *queue, bool is_shared);
void work_queue_free(WorkQueue *queue);

void work_queue_add(WorkQueue *queue, WorkItem *item);
// The item waits aside until work_queue_resume adds it.
void work_queue_defer(WorkQueue *queue, WorkItem *item);
void work_queue_resume(WorkQueue *queue);
// Of an item that waits, either way.
void work_queue_remove(WorkQueue *queue, WorkItem *item);

// Gives a thread to the item whose turn it is. NULL if none may have one.
WorkItem *work_queue_take(WorkQueue *queue);
// Takes and starts items for as long as any may have a thread.
void work_queue_start(WorkQueue *queue);
// Takes the thread back, and charges the item's account for it.
void work_queue_finish(WorkQueue *queue, WorkItem *item, double seconds);
