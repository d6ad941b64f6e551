#include "kvcache/snapshots.h"

#include <criterion/criterion.h>

#include "tests/unit/kvcache/audit.h"

enum {
    BLOCKS = 8,
    SNAPSHOTS = 4,
};

static Pool *pool;
static PoolAccount *accounts[2];
static BlockKey chains[2][BLOCKS]; // By account. Each is in the index, and fills half of the pool.

static void set_up(void) {
    pool = pool_create(2 * BLOCKS, SNAPSHOTS);
    for (int32_t owner = 0; owner < 2; owner++) {
        accounts[owner] = pool_open_account(pool, owner);
        BlockTable table = {0};
        cr_assert(pool_reserve(pool, accounts[owner], &table, BLOCKS));
        BlockKey key = {0};
        for (int32_t i = 0; i < BLOCKS; i++) {
            key = chains[owner][i] = block_key_next(&key, &owner, 1);
            pool_publish(pool, table.blocks[i], &key);
        }
        pool_release(pool, &table);
    }
}

static void clean_up(void) {
    pool_free(pool);
}

TestSuite(snapshots, .timeout = 60, .init = set_up, .fini = clean_up);

static int32_t save_worth(int32_t owner, int32_t block, int32_t worth) {
    int32_t number = snapshots_reserve(pool, accounts[owner], INT32_MAX);
    cr_assert_gt(number, 0);
    snapshots_publish(pool, number, &chains[owner][block], worth, false);
    return number;
}

static int32_t save(int32_t owner, int32_t block) {
    return save_worth(owner, block, 100);
}

// A bit for each block of the account's chain that has one.
static unsigned saved(int32_t owner) {
    Error error;
    cr_assert_eq(snapshots_audit(pool, NULL, 0, &error), STATUS_OK, "%s", error.message);
    unsigned bits = 0;
    for (int32_t i = 0; i < BLOCKS; i++) {
        bits |= (unsigned)(snapshots_match(pool, chains[owner], i + 1).count == i + 1) << i;
    }
    return bits;
}

Test(snapshots, a_match_ends_at_the_last_block_that_has_one) {
    save(0, 1);
    int32_t number = save(0, 4);
    save(0, 4);
    cr_assert_eq(snapshots_match(pool, chains[0], BLOCKS).count, 5);
    cr_assert_eq(snapshots_match(pool, chains[0], 4).count, 2);
    cr_assert_eq(snapshots_use(pool, &chains[0][4]), number);
    cr_assert_eq(saved(0), 0x12);
}

Test(snapshots, one_goes_with_its_block) {
    save(0, 0);
    save(0, 7);
    BlockTable table = {0};
    cr_assert(pool_reserve(pool, accounts[0], &table, 4));
    pool_release(pool, &table);
    save(0, 7);
    cr_assert_eq(saved(0), 0x01);
}

Test(snapshots, accounts_come_to_have_them_in_the_ratio_of_their_weights) {
    for (int32_t i = 0; i < 2 * BLOCKS; i++) {
        save(i / BLOCKS, i % BLOCKS);
    }
    cr_assert(saved(0) == 0xC0 && saved(1) == 0xC0);
    pool_set_weight(pool, accounts[0], 3);
    for (int32_t i = 0; i < 3; i++) {
        save(0, i);
        save(1, i);
    }
    cr_assert(saved(0) == 0x07 && saved(1) == 0x04);
}

Test(snapshots, popular_ones_are_safe_up_to_half) {
    for (int32_t i = 0; i < BLOCKS; i++) {
        save(0, i);
        for (int32_t uses = i < 3 ? 2 : 1; uses > 0; uses--) {
            snapshots_use(pool, &chains[0][i]);
        }
    }
    cr_assert_eq(saved(0), 0xC6);
}

Test(snapshots, none_that_is_held_is_evicted_and_the_audit_sees_a_lost_one) {
    int32_t held[SNAPSHOTS];
    for (int32_t i = 0; i < SNAPSHOTS; i++) {
        held[i] = snapshots_reserve(pool, accounts[0], 1);
    }
    cr_assert_eq(snapshots_reserve(pool, accounts[1], INT32_MAX), 0);
    cr_assert_eq(snapshots_audit(pool, held, SNAPSHOTS, &(Error){0}), STATUS_OK);
    held[0] = held[1];
    cr_assert_neq(snapshots_audit(pool, held, SNAPSHOTS, &(Error){0}), STATUS_OK);
}

Test(snapshots, one_that_spares_more_lasts_longer_but_not_for_ever) {
    save_worth(0, 0, 250);
    for (int32_t i = 0; i < 6; i++) {
        save(0, 1 + i);
    }
    cr_assert_eq(saved(0), 0x71);
    cr_assert_eq(snapshots_reserve(pool, accounts[0], 99), 0);
    for (int32_t i = 1; i < 5; i++) {
        save(0, i < 4 ? i : 7);
    }
    cr_assert_eq(saved(0), 0x8E);
}

Test(snapshots, a_running_sequence_takes_the_slot_of_one_that_is_superseded) {
    int32_t number = 0;
    for (int32_t i = 0; i < SNAPSHOTS; i++) {
        number = save(0, i);
    }
    cr_assert_eq(snapshots_supersede(pool, number), 100);
    cr_assert_eq(snapshots_take_slot(pool), number);
    snapshots_return_slot(pool, number);
    cr_assert_eq(saved(0), 0x07);
}
