#include "kernels/plan/shared_prefix.h"

#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"

enum {
    // In readings of a key by one decode: a tile's arithmetic on a key, and its start and end.
    TILE_KEY_COST = 2,
    TILE_COST = 256,
    COMPARED_AT_ONCE = 64, // Blocks.
};

typedef struct {
    int32_t sequence;
    const int32_t *blocks; // In the first of the cache groups.
    int32_t block_count;   // That it may share.
    int32_t common;        // Blocks, with the decode before it in the order of their tables.
} SharingDecode;

static int32_t common_length(const int32_t *one, const int32_t *other, int32_t most) {
    int32_t count = 0;
    while (count + COMPARED_AT_ONCE <= most &&
           memcmp(one + count, other + count, COMPARED_AT_ONCE * sizeof *one) == 0) {
        count += COMPARED_AT_ONCE;
    }
    while (count < most && one[count] == other[count]) {
        count++;
    }
    return count;
}

static int by_table(const void *left, const void *right) {
    const SharingDecode *one = left;
    const SharingDecode *other = right;
    int32_t most = MIN(one->block_count, other->block_count);
    int32_t common = common_length(one->blocks, other->blocks, most);
    if (common < most) {
        return one->blocks[common] - other->blocks[common];
    }
    return one->block_count != other->block_count ? one->block_count - other->block_count
                                                  : one->sequence - other->sequence;
}

static int32_t common_blocks(const StepBatch *batch, uint32_t cache_groups,
                             const SharingDecode *one, const SharingDecode *other) {
    int32_t common = MIN(one->block_count, other->block_count);
    for (int32_t group = 0; group < STEP_MAX_GROUPS; group++) {
        if (cache_groups >> group & 1) {
            common = common_length(batch->sequences[one->sequence].blocks[group],
                                   batch->sequences[other->sequence].blocks[group], common);
        }
    }
    return common;
}

int32_t shared_prefix_tiles(const SharingRules *rules, int32_t members) {
    return DIVIDE_UP(members * rules->row_queries, rules->tile_queries);
}

// Adds the best groups among some neighbours, and returns what they save: either all of them with
// the prefix that all have, or the best groups of each branch after it.
static int64_t choose_groups(const SharingRules *rules, const SharingDecode *sorted, int32_t first,
                             int32_t end, SharedPrefixes *found) {
    if (end - first <= TILE_KEY_COST) {
        return 0;
    }
    int32_t common = INT32_MAX;
    for (int32_t i = first + 1; i < end; i++) {
        common = MIN(common, sorted[i].common);
    }
    int32_t groups_before = found->group_count;
    int64_t apart = 0;
    for (int32_t branch = first, i = first + 1; i <= end; i++) {
        if (i == end || sorted[i].common == common) {
            apart += choose_groups(rules, sorted, branch, i, found);
            branch = i;
        }
    }
    PrefixGroup all = {first, end - first, common * rules->block_size};
    int64_t tiles = shared_prefix_tiles(rules, all.count);
    int64_t together = (all.count - tiles * TILE_KEY_COST) * all.keys - tiles * TILE_COST;
    if (together <= apart) {
        return apart;
    }
    found->groups[groups_before] = all;
    found->group_count = groups_before + 1;
    return together;
}

SharedPrefixes shared_prefixes_find(const StepBatch *batch, const SharingRules *rules) {
    SharingDecode *sorted = memory_allocate(batch->sequence_count, sizeof *sorted);
    int32_t count = 0;
    for (int32_t i = 0; i < batch->sequence_count && rules->cache_groups != 0; i++) {
        const StepSequence *sequence = &batch->sequences[i];
        if (sequence->row_count == 1) {
            sorted[count++] =
                (SharingDecode){i, sequence->blocks[__builtin_ctz(rules->cache_groups)],
                                .block_count = (sequence->length - 1) / rules->block_size};
        }
    }
    qsort(sorted, (size_t)count, sizeof *sorted, by_table);
    SharedPrefixes found = {.order = memory_allocate(count, sizeof *found.order),
                            .groups = memory_allocate(count, sizeof *found.groups)};
    for (int32_t i = 0; i < count; i++) {
        found.order[i] = sorted[i].sequence;
        sorted[i].common =
            i > 0 ? common_blocks(batch, rules->cache_groups, &sorted[i - 1], &sorted[i]) : 0;
    }
    found.saved_keys = choose_groups(rules, sorted, 0, count, &found);
    free(sorted);
    return found;
}

void shared_prefixes_free(SharedPrefixes *prefixes) {
    free(prefixes->order);
    free(prefixes->groups);
}
