// The pool's books, which pool.c keeps and audit.c checks.
#pragma once

#include <sys/queue.h>

#include "config/base/heap.h"
#include "kvcache/pool.h"

typedef struct Block {
    PoolAccount *account; // NULL while it is free.
    int32_t references;
    bool published;
    BlockKey key;
    LIST_ENTRY(Block) in_bucket; // While it is published.
    TAILQ_ENTRY(Block) in_idle;  // While it is idle.
} Block;

typedef LIST_HEAD(, Block) Bucket;

struct PoolAccount {
    double weight;
    int32_t held_count;
    int32_t idle_count;
    TAILQ_HEAD(, Block) idle; // The longest idle first.
    HeapNode in_evictable;    // While it has idle blocks.
    SLIST_ENTRY(PoolAccount) in_pool;
};

struct Pool {
    int32_t block_count;
    Block *blocks;   // [block_count + 1], by number.
    Bucket *buckets; // [block_count]: the prefix index.
    int32_t *free;   // A stack of numbers.
    int32_t free_count;
    int32_t idle_count;
    Heap evictable; // The account that is furthest over its share first.
    SLIST_HEAD(, PoolAccount) accounts;
};
