#include "kvcache/pool.h"

#include <criterion/criterion.h>

#include "config/base/memory.h"
#include "tests/unit/kvcache/audit.h"

enum {
    BLOCKS = 8,
};

static Pool *pool;
static PoolAccount *accounts[2];
static BlockKey chains[3][BLOCKS];
static BlockTable tables[3];

static Status audit(Error *error) {
    const BlockTable *all[] = {&tables[0], &tables[1], &tables[2]};
    return pool_audit(pool, all, COUNT_OF(all), error);
}

static void expect_available(int32_t count) {
    Error error;
    cr_assert_eq(audit(&error), STATUS_OK, "%s", error.message);
    cr_assert_eq(pool_available(pool), count);
}

static void set_up(void) {
    pool = pool_create(BLOCKS, 0);
    accounts[0] = pool_open_account(pool, 0);
    accounts[1] = pool_open_account(pool, 1);
    for (int32_t chain = 0; chain < 3; chain++) {
        BlockKey key = {0};
        for (int32_t i = 0; i < BLOCKS; i++) {
            key = chains[chain][i] = block_key_next(&key, &chain, 1);
        }
    }
}

static void clean_up(void) {
    for (size_t i = 0; i < COUNT_OF(tables); i++) {
        pool_release(pool, &tables[i]);
    }
    pool_free(pool);
}

TestSuite(pool, .timeout = 60, .init = set_up, .fini = clean_up);

// Leaves the first `count` blocks of a chain idle in the cache.
static void cache(int32_t account, int32_t chain, int32_t count) {
    BlockTable table = {0};
    cr_assert(pool_reserve(pool, accounts[account], &table, count));
    for (int32_t i = 0; i < count; i++) {
        pool_publish(pool, table.blocks[i], &chains[chain][i]);
    }
    pool_release(pool, &table);
}

static int32_t cached(int32_t chain) {
    return pool_match(pool, chains[chain], BLOCKS).count;
}

Test(pool, every_block_but_the_null_one_is_handed_out_once) {
    cr_assert(pool_reserve(pool, accounts[0], &tables[0], BLOCKS));
    unsigned seen = 0;
    for (int32_t i = 0; i < BLOCKS; i++) {
        seen |= 1u << tables[0].blocks[i];
    }
    cr_assert_eq(seen, 0x1FE);
    expect_available(0);
}

Test(pool, a_reservation_is_all_or_nothing) {
    cache(0, 0, 3);
    cr_assert(pool_reserve(pool, accounts[0], &tables[0], 4));
    cr_assert_not(pool_reserve(pool, accounts[1], &tables[1], 5));
    cr_assert_eq(tables[1].count, 0);
    cr_assert_eq(cached(0), 3);
    expect_available(4);
}

Test(pool, a_shared_block_counts_once_and_lasts_until_its_last_holder_goes) {
    cache(0, 0, 3);
    cr_assert_eq(pool_match(pool, chains[0], BLOCKS).held, 0);
    pool_share(pool, &tables[0], chains[0], 3);
    pool_share(pool, &tables[1], chains[0], 2);
    cr_assert_eq(tables[0].blocks[1], tables[1].blocks[1]);
    cr_assert_eq(pool_account_held(accounts[0]), 3);
    pool_release(pool, &tables[0]);
    cr_assert_eq(pool_match(pool, chains[0], BLOCKS).held, 2);
    expect_available(6);
    cr_assert(pool_reserve(pool, accounts[1], &tables[2], 6));
    cr_assert_eq(cached(0), 2);
    expect_available(0);
}

Test(pool, a_second_copy_of_a_block_is_not_kept) {
    cache(0, 0, 4);
    cache(0, 0, 4);
    cr_assert(pool_reserve(pool, accounts[0], &tables[0], 4));
    cr_assert_eq(cached(0), 4);
    expect_available(4);
}

Test(pool, eviction_takes_the_end_of_the_prefix_used_longest_ago) {
    cache(0, 0, 4);
    cache(0, 1, 4);
    pool_share(pool, &tables[0], chains[0], 4);
    pool_release(pool, &tables[0]);
    cr_assert(pool_reserve(pool, accounts[0], &tables[0], 3));
    cr_assert_eq(cached(0), 4);
    cr_assert_eq(cached(1), 1);
    expect_available(5);
}

Test(pool, eviction_starts_with_the_account_furthest_over_its_share) {
    cache(0, 0, 2);
    cache(1, 1, 6);
    cache(1, 2, 5);
    cr_assert_eq(cached(0), 2, "though it is the oldest");
    pool_set_weight(pool, accounts[1], 8);
    cr_assert(pool_reserve(pool, accounts[1], &tables[0], 1));
    cr_assert_eq(cached(0), 1);
    expect_available(7);
}

Test(pool, the_audit_sees_a_lost_and_a_stolen_block) {
    Error error;
    cr_assert(pool_reserve(pool, accounts[0], &tables[0], 2));
    tables[0].count--;
    cr_assert_neq(audit(&error), STATUS_OK);
    tables[0].count++;
    tables[1] = tables[0];
    cr_assert_neq(audit(&error), STATUS_OK);
    tables[1] = (BlockTable){0};
    expect_available(6);
}
