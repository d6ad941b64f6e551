// A fixed team of threads for short, fine-grained loops. One thread drives it and takes part.
#pragma once

#include <stdint.h>

typedef struct ThreadPool ThreadPool;

// Does item `index`. `thread` is below the pool's size, and selects scratch memory.
typedef void ThreadTask(void *context, int32_t index, int32_t thread);

// `size` counts the caller.
ThreadPool *thread_pool_create(int32_t size);
void thread_pool_destroy(ThreadPool *pool);

// Runs `task` for each index below `count`, and returns when all are done.
void thread_pool_run(ThreadPool *pool, int32_t count, ThreadTask *task, void *context);
