#include "server/tenants/work_queue.h"

#include <math.h>

void work_account_init(WorkAccount *account) {
    *account = (WorkAccount){.weight = 1};
    for (WorkSize size = 0; size < WORK_SIZE_COUNT; size++) {
        TAILQ_INIT(&account->lanes[size].items);
    }
}

void work_queue_init(WorkQueue *queue, bool is_shared) {
    *queue = (WorkQueue){.is_shared = is_shared};
    TAILQ_INIT(&queue->deferred);
}

void work_queue_free(WorkQueue *queue) {
    for (WorkSize size = 0; size < WORK_SIZE_COUNT; size++) {
        heap_free(&queue->ready[size]);
    }
}

static bool has_thread(const int32_t *running, int32_t threads, WorkSize wanted) {
    for (WorkSize size = 0; size <= wanted; size++) {
        if (running[size] >= threads - (int32_t)size) {
            return false;
        }
    }
    return true;
}

// Follows any change to an account.
static void requeue(WorkQueue *queue, WorkAccount *account) {
    account->time = fmax(account->time, queue->time);
    int32_t threads = WORK_THREADS - queue->is_shared;
    for (WorkSize size = 0; size < WORK_SIZE_COUNT; size++) {
        WorkLane *lane = &account->lanes[size];
        const WorkItem *next = TAILQ_FIRST(&lane->items);
        if (next != NULL) {
            lane->node.key = account->time + next->expected_seconds / account->weight;
        }
        heap_update(&queue->ready[size], &lane->node,
                    next != NULL && has_thread(account->running, threads, size));
    }
}

static void join(WorkList *list, WorkItem *item) {
    item->list = list;
    TAILQ_INSERT_TAIL(list, item, link);
}

static void leave(WorkItem *item) {
    TAILQ_REMOVE(item->list, item, link);
    item->list = NULL;
}

void work_queue_add(WorkQueue *queue, WorkItem *item) {
    join(&item->account->lanes[item->size].items, item);
    requeue(queue, item->account);
}

void work_queue_defer(WorkQueue *queue, WorkItem *item) {
    join(&queue->deferred, item);
}

void work_queue_resume(WorkQueue *queue) {
    for (WorkItem *item; (item = TAILQ_FIRST(&queue->deferred)) != NULL;) {
        leave(item);
        work_queue_add(queue, item);
    }
}

void work_queue_remove(WorkQueue *queue, WorkItem *item) {
    leave(item);
    requeue(queue, item->account);
}

static void count(WorkQueue *queue, const WorkItem *item, int32_t threads, double seconds) {
    WorkAccount *account = item->account;
    for (WorkSize size = 0; size <= item->size; size++) {
        queue->running[size] += threads;
        account->running[size] += threads;
    }
    account->time += seconds / account->weight;
    requeue(queue, account);
}

static WorkItem *first_item(HeapNode *node) {
    return TAILQ_FIRST(&HEAP_OWNER(node, WorkLane, node)->items);
}

WorkItem *work_queue_take(WorkQueue *queue) {
    HeapNode *chosen = NULL;
    double earliest = INFINITY;
    for (WorkSize size = 0; size < WORK_SIZE_COUNT; size++) {
        HeapNode *node = heap_first(&queue->ready[size]);
        if (node == NULL) {
            continue;
        }
        earliest = fmin(earliest, first_item(node)->account->time);
        if (has_thread(queue->running, WORK_THREADS, size) &&
            (chosen == NULL || heap_node_precedes(node, chosen))) {
            chosen = node;
        }
    }
    if (chosen == NULL) {
        return NULL;
    }
    queue->time = fmax(queue->time, earliest);
    WorkItem *item = first_item(chosen);
    leave(item);
    count(queue, item, 1, item->expected_seconds);
    return item;
}

void work_queue_start(WorkQueue *queue) {
    for (WorkItem *item; (item = work_queue_take(queue)) != NULL;) {
        item->start(item->owner);
    }
}

void work_queue_finish(WorkQueue *queue, WorkItem *item, double seconds) {
    count(queue, item, -1, seconds - item->expected_seconds);
}
