// Each thread is dealt a run of consecutive items, and when it has done them takes what is left of
// the others'. A loop ends when its items are done, not when every thread has reported, so a thread
// that the system has not scheduled holds nobody up.
#include "kernels/thread_pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>

#include "config/base/clock.h"
#include "config/base/memory.h"
#include "config/base/status.h"

// Longer than the gap between two loops of a step, and far shorter than a time slice.
#define SPIN_SECONDS 200e-6

enum {
    CACHE_LINE = 64,
    PAUSES_A_ROUND = 32,
};

// A count that only grows, and that threads can wait on.
typedef struct {
    _Atomic uint64_t value;
    atomic_int sleepers;
    pthread_mutex_t mutex;
    pthread_cond_t grown;
} Counter;

typedef struct {
    // The end of its run in the high half, and the next item in the low half.
    _Atomic uint64_t items;
    ThreadPool *pool;
    pthread_t thread;
    char apart[CACHE_LINE];
} Member;

struct ThreadPool {
    Counter loops_begun;
    Counter items_done;
    uint64_t items_dealt;
    // Read only by a thread that holds an item, which keeps the loop from ending.
    ThreadTask *task;
    void *context;
    atomic_bool stopping;
    int32_t size;
    Member *members; // The first is the caller.
};

static void counter_add(Counter *counter, uint64_t amount) {
    counter->value += amount;
    if (counter->sleepers > 0) {
        // Once the mutex is free, a sleeper has either seen the value or begun to wait.
        pthread_mutex_lock(&counter->mutex);
        pthread_mutex_unlock(&counter->mutex);
        pthread_cond_broadcast(&counter->grown);
    }
}

static bool counter_spin(Counter *counter, uint64_t goal) {
    for (int i = 0; i < PAUSES_A_ROUND; i++) {
        if (counter->value >= goal) {
            return true;
        }
#ifdef __x86_64__
        __builtin_ia32_pause();
#endif
    }
    return false;
}

// A thread that `yields` offers its core to any other while it spins.
static void counter_await(Counter *counter, uint64_t goal, bool yields) {
    double deadline = clock_seconds() + SPIN_SECONDS;
    do {
        if (counter_spin(counter, goal)) {
            return;
        }
        if (yields) {
            sched_yield();
        }
    } while (clock_seconds() < deadline);

    pthread_mutex_lock(&counter->mutex);
    counter->sleepers++;
    while (counter->value < goal) {
        pthread_cond_wait(&counter->grown, &counter->mutex);
    }
    counter->sleepers--;
    pthread_mutex_unlock(&counter->mutex);
}

// Others take from the end of a run, so that its owner goes on through consecutive memory.
static bool take_item(Member *owner, bool from_end, int32_t *index) {
    uint64_t items = owner->items;
    while ((uint32_t)items < items >> 32) {
        uint64_t rest = from_end ? items - ((uint64_t)1 << 32) : items + 1;
        if (atomic_compare_exchange_weak(&owner->items, &items, rest)) {
            *index = (int32_t)(uint32_t)(from_end ? rest >> 32 : items);
            return true;
        }
    }
    return false;
}

static void do_items(ThreadPool *pool, int32_t thread) {
    uint64_t done = 0;
    for (int32_t i = 0; i < pool->size; i++) {
        int32_t index = 0;
        while (take_item(&pool->members[(thread + i) % pool->size], i > 0, &index)) {
            pool->task(pool->context, index, thread);
            done++;
        }
    }
    if (done > 0) {
        counter_add(&pool->items_done, done);
    }
}

static void *serve(void *argument) {
    Member *member = argument;
    ThreadPool *pool = member->pool;
    for (;;) {
        uint64_t loop = pool->loops_begun.value;
        if (pool->stopping) {
            return NULL;
        }
        do_items(pool, (int32_t)(member - pool->members));
        counter_await(&pool->loops_begun, loop + 1, true);
    }
}

ThreadPool *thread_pool_create(int32_t size) {
    INVARIANT(size > 0);
    ThreadPool *pool = memory_allocate(1, sizeof *pool);
    pool->loops_begun = pool->items_done =
        (Counter){.mutex = PTHREAD_MUTEX_INITIALIZER, .grown = PTHREAD_COND_INITIALIZER};
    pool->size = size;
    pool->members = memory_allocate((size_t)size, sizeof *pool->members);
    for (int32_t i = 1; i < size; i++) {
        Member *member = &pool->members[i];
        member->pool = pool;
        if (pthread_create(&member->thread, NULL, serve, member) != 0) {
            member->pool = NULL; // The system allows no more threads: the others take its items.
        }
    }
    return pool;
}

void thread_pool_destroy(ThreadPool *pool) {
    pool->stopping = true;
    counter_add(&pool->loops_begun, 1);
    for (int32_t i = 1; i < pool->size; i++) {
        if (pool->members[i].pool != NULL) {
            pthread_join(pool->members[i].thread, NULL);
        }
    }
    free(pool->members);
    free(pool);
}

void thread_pool_run(ThreadPool *pool, int32_t count, ThreadTask *task, void *context) {
    if (count == 1) {
        task(context, 0, 0);
        return;
    }
    pool->task = task;
    pool->context = context;
    pool->items_dealt += (uint64_t)count;
    for (int32_t i = 0; i < pool->size; i++) {
        uint64_t first = (uint64_t)count * (uint64_t)i / (uint64_t)pool->size;
        uint64_t end = (uint64_t)count * (uint64_t)(i + 1) / (uint64_t)pool->size;
        pool->members[i].items = end << 32 | first;
    }
    counter_add(&pool->loops_begun, 1);
    do_items(pool, 0);
    counter_await(&pool->items_done, pool->items_dealt, false);
}
