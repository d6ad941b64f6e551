#include <criterion/criterion.h>
#include <stdatomic.h>
#include <unistd.h>

#include "config/base/memory.h"
#include "kernels/thread_pool.h"

enum {
    MAX_ITEMS = 100,
};

typedef struct {
    int32_t size;
    int32_t visits[MAX_ITEMS];
    atomic_int arrived;
} Tally;

static void visit(void *context, int32_t index, int32_t thread) {
    Tally *tally = context;
    tally->visits[index] += thread >= 0 && thread < tally->size;
}

Test(thread_pool, does_each_item_once_even_with_more_threads_than_cores, .timeout = 120) {
    static const int32_t sizes[] = {1, 2, 3, 40};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        ThreadPool *pool = thread_pool_create(sizes[i]);
        for (int32_t loop = 0; loop < 1000; loop++) {
            Tally tally = {.size = sizes[i]};
            int32_t count = loop % MAX_ITEMS;
            thread_pool_run(pool, count, visit, &tally);
            for (int32_t item = 0; item < MAX_ITEMS; item++) {
                cr_assert_eq(tally.visits[item], item < count);
            }
        }
        thread_pool_destroy(pool);
    }
}

// Returns only once every thread holds an item, and on the workers long after the caller's.
static void meet(void *context, int32_t index, int32_t thread) {
    Tally *tally = context;
    tally->arrived++;
    while (tally->arrived < tally->size) {
        usleep(100);
    }
    usleep(thread > 0 ? 5000 : 0);
    visit(context, index, thread);
}

Test(thread_pool, sleeping_threads_are_woken, .timeout = 120) {
    enum {
        SIZE = 4
    };
    ThreadPool *pool = thread_pool_create(SIZE);
    for (int32_t loop = 0; loop < 5; loop++) {
        usleep(5000);
        Tally tally = {.size = SIZE};
        thread_pool_run(pool, SIZE, meet, &tally);
        for (int32_t item = 0; item < SIZE; item++) {
            cr_assert_eq(tally.visits[item], 1);
        }
    }
    thread_pool_destroy(pool);
}
