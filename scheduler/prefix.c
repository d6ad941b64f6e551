// What a sequence takes from the prefix cache, and what it leaves there.
//
// Full blocks are shared. The *tail* of a prompt with several choices is not full, and each choice
// writes on in it. So the first to compute it enters its own block in the index, and the others
// copy that. The block keeps this key when it fills, since choices may start long afterwards.
#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "kvcache/snapshots.h"
#include "scheduler/state.h"

// With a recurrent model, only as far as there is a state to start from.
static PrefixMatch match_keys(const Scheduler *scheduler, const BlockKey *keys, int32_t count) {
    return scheduler->limits.has_state
               ? snapshots_match(scheduler->pool, keys, count)
               : groups_match(&scheduler->groups, scheduler->pool, keys, count);
}

static bool has_tail(const Scheduler *scheduler, const Sequence *sequence) {
    if (!scheduler->limits.has_state) {
        return groups_have(&scheduler->groups, scheduler->pool, &sequence->tail_key);
    }
    PrefixMatch match = snapshots_match(scheduler->pool, &sequence->tail_key, 1);
    return match.count > 0 && match.absent == 0;
}

CachedPrefix prefix_match(const Scheduler *scheduler, const Sequence *sequence) {
    const BlockKey *keys = sequence_block_keys(sequence);
    PrefixMatch blocks = match_keys(scheduler, keys, sequence_reusable_blocks(sequence));
    CachedPrefix prefix = {blocks, .tokens = blocks.count * sequence->block_size};
    int32_t tail = sequence->tail;
    if (tail <= prefix.tokens || tail > sequence_reusable_tokens(sequence) ||
        !has_tail(scheduler, sequence)) {
        return prefix;
    }
    blocks = groups_match(&scheduler->groups, scheduler->pool, keys, tail / sequence->block_size);
    bool is_whole = blocks.count == tail / sequence->block_size && blocks.absent == 0;
    return is_whole ? (CachedPrefix){blocks, tail} : prefix;
}

// Hits are counted in whole blocks. Of those recalled, one of each cache group counts as one.
static void count_hits(Scheduler *scheduler, Sequence *sequence, int32_t blocks, int32_t recalled) {
    int32_t end = sequence_skip_dropped(sequence, blocks * sequence->block_size);
    int32_t spared = MAX(end - sequence->reached, 0);
    if (sequence->keys != NULL && !sequence->has_private_root) {
        SchedulerStats *stats = &scheduler->stats;
        int32_t queried = sequence->reached == 0 ? sequence->prompt_count : 0;
        int32_t on_host =
            MIN(DIVIDE_UP(recalled, scheduler->groups.count) * sequence->block_size, spared);
        stats->prefix_queried_tokens += queried;
        stats->prefix_hit_tokens += spared - on_host;
        stats->host_hit_tokens += on_host;
        if (queried > 0 && offload_is_attached(scheduler->pool)) {
            stats->host_queried_tokens += queried - MIN(spared - on_host, queried);
        }
    }
    sequence->cached += spared;
}

// The copies come before anything that could overwrite a tail that has been evicted.
static void copy_tail(Scheduler *scheduler, Sequence *sequence) {
    BlockPair pairs[GROUPS_MAX];
    groups_copy(&scheduler->groups, scheduler->pool, sequence->tenant->account, &sequence->tables,
                &sequence->tail_key, pairs);
    AuxiliaryWork *auxiliary = &scheduler->auxiliary;
    for (int32_t group = 0; group < scheduler->groups.count; group++) {
        auxiliary->shifts[auxiliary->shift_count++] =
            (Shift){memory_copy(&pairs[group], 1, sizeof *pairs), 1, 0};
    }
}

void prefix_fill_tables(Scheduler *scheduler, Sequence *sequence) {
    CachedPrefix prefix = prefix_match(scheduler, sequence);
    int32_t shared = prefix.blocks.count;
    if (scheduler->limits.has_state) {
        recurrence_admit(scheduler, sequence, prefix);
    }
    const CacheGroups *groups = &scheduler->groups;
    int32_t recalled = 0;
    if (prefix.blocks.absent > 0) {
        recalled = groups_recall(groups, scheduler->pool, sequence->tenant->account,
                                 sequence_block_keys(sequence), shared);
        restores_await(scheduler, sequence);
    }
    count_hits(scheduler, sequence, shared, recalled);
    sequence->planned = sequence_skip_dropped(sequence, prefix.tokens);
    sequence->reached = MAX(sequence->reached, sequence->planned);
    groups_share(groups, scheduler->pool, &sequence->tables, sequence_block_keys(sequence), shared);
    if (prefix.tokens > shared * sequence->block_size) {
        copy_tail(scheduler, sequence);
    }
    INVARIANT(groups_reserve(groups, scheduler->pool, sequence->tenant->account, &sequence->tables,
                             sequence_extent(sequence)));
}

// A block that holds a rejected draft token is not full: that row will be computed again.
void prefix_publish(Scheduler *scheduler, const PlanItem *item, int32_t accepted) {
    const Sequence *sequence = item->sequence;
    const CacheGroups *groups = &scheduler->groups;
    int32_t end = MIN(item->end + accepted, sequence_cacheable(sequence));
    if (item->start < sequence->tail && sequence->tail <= end) {
        groups_publish(groups, scheduler->pool, &sequence->tables,
                       sequence->tail / sequence->block_size, &sequence->tail_key);
    }
    for (int32_t i = item->start / sequence->block_size; i < end / sequence->block_size; i++) {
        groups_publish(groups, scheduler->pool, &sequence->tables, i,
                       &sequence_block_keys(sequence)[i]);
    }
}
