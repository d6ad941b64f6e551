// A recurrent model can start again only where its state was saved, and that can be done only
// between steps. A sequence saves it at up to four places, all but the tail at ends of blocks:
//
//   fork    where its prompt leaves blocks that are cached with no state, as a system prompt is
//           when a second request uses it
//   prompt  the last before the prompt's end, for further choices, a repeat, or a next turn that
//           rewrites the reply
//   tail    before the prompt's last token, if it has further choices
//   latest  the last that it has passed, for a next turn or a return from preemption
//
// The first three are *cuts*: they end a chunk, and so may cost a step. The last costs only the
// copy. It is overwritten as the sequence goes on, and enters the cache when the sequence leaves.
#include <string.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "kvcache/snapshots.h"
#include "scheduler/state.h"

static bool has_cut(const Sequence *sequence, int32_t boundary) {
    const SequenceSaves *saves = &sequence->saves;
    return saves->fork == boundary || saves->prompt == boundary || saves->tail == boundary;
}

int32_t recurrence_cut_snapshot(const PlanItem *item) {
    return has_cut(item->sequence, item->end) ? item->save_slot : 0;
}

static const BlockKey *key_before(const Sequence *sequence, int32_t boundary) {
    return boundary == sequence->tail
               ? &sequence->tail_key
               : &sequence_block_keys(sequence)[boundary / sequence->block_size - 1];
}

static bool is_worth_saving(const Scheduler *scheduler, const Sequence *sequence, int32_t since,
                            int32_t boundary) {
    return scheduler->limits.snapshot_count > 0 && boundary <= sequence_cacheable(sequence) &&
           boundary - since >= scheduler->limits.snapshot_spacing;
}

// Whether another sequence is about to save the same state, as each of a request's choices would.
static bool is_promised(const Scheduler *scheduler, const Sequence *sequence, int32_t boundary) {
    const BlockKey *key = key_before(sequence, boundary);
    for (int32_t slot = 0; slot < scheduler->limits.slots; slot++) {
        const Sequence *other = scheduler->slots[slot];
        if (other != NULL && has_cut(other, boundary) &&
            memcmp(key_before(other, boundary), key, sizeof *key) == 0) {
            return true;
        }
    }
    return false;
}

// Returns `boundary` if a chunk is to end there, or else 0. `*since` is the save before it.
static int32_t choose_cut(const Scheduler *scheduler, const Sequence *sequence, int32_t *since,
                          int32_t boundary) {
    if (!is_worth_saving(scheduler, sequence, *since, boundary)) {
        return 0;
    }
    *since = boundary;
    return is_promised(scheduler, sequence, boundary) ? 0 : boundary;
}

// Each further choice would compute all that lies beyond the last save, however little.
static bool serves_choices(const Scheduler *scheduler, const Sequence *sequence, int32_t cached,
                           int32_t boundary) {
    return sequence->shares_prompt && scheduler->limits.snapshot_count > 0 && boundary > cached &&
           boundary <= sequence_cacheable(sequence) && !is_promised(scheduler, sequence, boundary);
}

static SequenceSaves choose_saves(const Scheduler *scheduler, const Sequence *sequence,
                                  int32_t cached) {
    int32_t block_size = sequence->block_size;
    int32_t since = cached;
    SequenceSaves saves = {.last = cached, .fallback = cached};
    int32_t boundary = (sequence->prompt_count - 1) / block_size * block_size;
    // A prompt that is scored takes no hits, and nor would its like.
    if (sequence->keys != NULL && !sequence->score_prompt) {
        // What one finds on its return is its own work, and no sign that others want it.
        if (sequence->reached == 0) {
            PrefixMatch blocks = pool_match(scheduler->pool, sequence_block_keys(sequence),
                                            sequence_reusable_blocks(sequence));
            saves.fork = choose_cut(scheduler, sequence, &since, blocks.count * block_size);
        }
        saves.prompt = choose_cut(scheduler, sequence, &since, boundary);
    }
    if (boundary != saves.fork && serves_choices(scheduler, sequence, cached, boundary)) {
        saves.prompt = boundary;
    }
    if (serves_choices(scheduler, sequence, cached, sequence->tail)) {
        saves.tail = sequence->tail;
    }
    return saves;
}

// The snapshot that it starts from.
static int32_t use_snapshot(Pool *pool, Sequence *sequence) {
    SequenceSaves *saves = &sequence->saves;
    int32_t first = snapshots_use(pool, key_before(sequence, saves->last));
    if (saves->prompt > 0) {
        saves->fallback -= snapshots_supersede(pool, first);
    }
    return first;
}

static void copy_before_step(Scheduler *scheduler, BlockPair slots) {
    Plan *plan = &scheduler->plans[scheduler->plans_made % COUNT_OF(scheduler->plans)];
    plan->restores[plan->restore_count++] = slots;
}

// Its own slot may be that of the snapshot that it starts from, or that of an earlier admission's.
void recurrence_admit(Scheduler *scheduler, Sequence *sequence, CachedPrefix prefix) {
    Pool *pool = scheduler->pool;
    bool is_on_host = prefix.blocks.absent > 0;
    sequence->saves = choose_saves(scheduler, sequence, prefix.tokens);
    int32_t first = prefix.tokens > 0 && !is_on_host ? use_snapshot(pool, sequence) : 0;
    sequence->state_slot = snapshots_take_slot(pool);
    if (is_on_host) {
        offload_recall_state(pool, key_before(sequence, prefix.tokens), sequence->state_slot);
    } else if (first > 0 && first != sequence->state_slot) {
        copy_before_step(scheduler, (BlockPair){first, sequence->state_slot});
    }
}

// Where a chunk that begins at `start` will have to stop, however many rows it is given.
static int32_t next_stop(const Sequence *sequence, int32_t start) {
    const SequenceSaves *saves = &sequence->saves;
    const int32_t cuts[] = {saves->fork, saves->prompt, saves->tail};
    for (size_t i = 0; i < COUNT_OF(cuts); i++) {
        if (cuts[i] > start) {
            return cuts[i];
        }
    }
    return sequence->length;
}

// A chunk that has run out of rows stops at a boundary, unless that would add a step.
static int32_t align_chunk(const Scheduler *scheduler, const Sequence *sequence, int32_t end) {
    int32_t goal = next_stop(sequence, end);
    int32_t rows = end - sequence->planned;
    int32_t boundary = end - end % sequence->block_size;
    bool is_free = DIVIDE_UP(goal - boundary, rows) == DIVIDE_UP(goal - end, rows);
    return is_free && is_worth_saving(scheduler, sequence, sequence->saves.last, boundary)
               ? boundary
               : end;
}

// Even if a sequence then takes each of its slots, a quarter of the others can stay cached.
static int32_t reserve(const Scheduler *scheduler, const Sequence *sequence, int32_t worth) {
    int32_t count = scheduler->limits.snapshot_count;
    return snapshots_held(scheduler->pool) < count - count / 4
               ? snapshots_reserve(scheduler->pool, sequence->tenant->account, worth)
               : 0;
}

// Latest states take at most half of the snapshots, and each tenant's its share of that half.
static bool may_hold_another(const Scheduler *scheduler, const SchedulerTenant *tenant) {
    int32_t half = scheduler->limits.snapshot_count / 2;
    double share = MIN(tenant->policy.weight / scheduler->busy_weight,
                       (double)tenant->policy.max_blocks / scheduler->limits.block_count);
    return snapshots_held(scheduler->pool) < half &&
           snapshots_account_held(tenant->account) < share * half;
}

static int32_t save_latest(Scheduler *scheduler, Sequence *sequence, int32_t end) {
    SequenceSaves *saves = &sequence->saves;
    if (end % sequence->block_size != 0 ||
        !is_worth_saving(scheduler, sequence, saves->last, end)) {
        return 0;
    }
    if (saves->latest_snapshot == 0 && may_hold_another(scheduler, sequence->tenant)) {
        saves->latest_snapshot = reserve(scheduler, sequence, end - saves->fallback);
    }
    saves->latest = end;
    return saves->latest_snapshot;
}

// The state at a cut is of more use than one from the middle of the prompt, so it takes its place.
static int32_t reserve_for_cut(Scheduler *scheduler, Sequence *sequence) {
    int32_t latest = sequence->saves.latest_snapshot;
    sequence->saves.latest_snapshot = 0;
    return latest > 0 ? latest : reserve(scheduler, sequence, INT32_MAX);
}

// Ends the item at the first cut that it reaches and can have a snapshot for.
static int32_t save_at_cut(Scheduler *scheduler, PlanItem *item) {
    Sequence *sequence = item->sequence;
    int32_t *cuts[] = {&sequence->saves.fork, &sequence->saves.prompt, &sequence->saves.tail};
    for (size_t i = 0; i < COUNT_OF(cuts); i++) {
        if (*cuts[i] > item->start && *cuts[i] <= item->end) {
            int32_t snapshot = reserve_for_cut(scheduler, sequence);
            if (snapshot > 0) {
                item->end = *cuts[i];
                return snapshot;
            }
            *cuts[i] = 0;
        }
    }
    return 0;
}

// Or each request with a system prompt whose snapshot was once evicted would wait for the host.
static void cache_restored_state(Scheduler *scheduler, Sequence *sequence) {
    int32_t tokens = sequence->saves.last;
    int32_t snapshot = reserve(scheduler, sequence, tokens);
    if (snapshot > 0) {
        copy_before_step(scheduler, (BlockPair){sequence->state_slot, snapshot});
        snapshots_publish(scheduler->pool, snapshot, key_before(sequence, tokens), tokens, false);
        use_snapshot(scheduler->pool, sequence);
    }
}

void recurrence_plan(Scheduler *scheduler, PlanItem *item) {
    Sequence *sequence = item->sequence;
    SequenceSaves *saves = &sequence->saves;
    if (sequence->is_just_restored) {
        cache_restored_state(scheduler, sequence);
    }
    int32_t snapshot = save_at_cut(scheduler, item);
    if (snapshot == 0 && item->lag == 0) { // Or else where it ends is not yet known.
        item->end = align_chunk(scheduler, sequence, item->end);
        snapshot = save_latest(scheduler, sequence, item->end);
    }
    if (snapshot > 0) {
        saves->last = item->end;
    }
    item->state_slot = sequence->state_slot;
    item->save_slot = snapshot;
}

void recurrence_commit(Scheduler *scheduler, const PlanItem *item) {
    int32_t snapshot = recurrence_cut_snapshot(item);
    if (snapshot > 0) {
        SequenceSaves *saves = &item->sequence->saves;
        bool is_fork = item->end == saves->fork;
        snapshots_publish(scheduler->pool, snapshot, key_before(item->sequence, item->end),
                          item->end - saves->fallback, is_fork);
        // The tail is wanted as much as the prompt, so it takes over that worth.
        saves->fallback =
            item->end == saves->prompt && saves->tail > 0 ? saves->fallback : item->end;
        *(is_fork ? &saves->fork : item->end == saves->prompt ? &saves->prompt : &saves->tail) = 0;
    }
}

void recurrence_end_saves(Scheduler *scheduler, Sequence *sequence) {
    const SequenceSaves *saves = &sequence->saves;
    if (saves->latest_snapshot > 0) {
        snapshots_publish(scheduler->pool, saves->latest_snapshot,
                          key_before(sequence, saves->latest), saves->latest - saves->fallback,
                          false);
    }
    sequence->saves = (SequenceSaves){0};
}

void recurrence_release(Scheduler *scheduler, Sequence *sequence) {
    recurrence_end_saves(scheduler, sequence);
    snapshots_return_slot(scheduler->pool, sequence->state_slot);
}
