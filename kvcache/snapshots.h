// Hands out slots for a recurrent model's state, as numbers from 1. Those that no running sequence
// has taken are for snapshots.
//
// A snapshot is held by the sequence that writes it, or cached: the state after the last token of a
// block in the prefix index. So it is as private as that block's key, and goes when the block does.
// Reading one holds nothing, since a device makes its copies in order.
#pragma once

#include "kvcache/pool.h"

// Gives a slot for a running sequence's own state. Some slot must be free, or a cached snapshot.
int32_t snapshots_take_slot(Pool *pool);
void snapshots_return_slot(Pool *pool, int32_t number);

// Gives a snapshot to hold. To do so it may evict one of the account's own that has no more than
// `worth` left, or one of an account that has more for its weight. 0 if it may evict none.
int32_t snapshots_reserve(Pool *pool, PoolAccount *account, int32_t worth);
// Caches a held snapshot under the key of the block that it follows, or frees it if that block has
// one or is not in the index. Its `worth` is the tokens that a request would compute without it.
// `was_missed` says that a request has already looked for it.
void snapshots_publish(Pool *pool, int32_t number, const BlockKey *key, int32_t worth,
                       bool was_missed);

// As pool_match, but only as far as the last block that has a snapshot. If any match is absent,
// the state is to come from the host too.
PrefixMatch snapshots_match(const Pool *pool, const BlockKey *keys, int32_t count);
// The snapshot at the last key of a snapshots_match. It counts as new again.
int32_t snapshots_use(Pool *pool, const BlockKey *key);
// A later snapshot of the same conversation is to come, so this one is the first to go unless it is
// popular. Returns the worth that the later one inherits.
int32_t snapshots_supersede(Pool *pool, int32_t number);

int32_t snapshots_held(const Pool *pool);
int32_t snapshots_account_held(const PoolAccount *account);
