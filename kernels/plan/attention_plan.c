#include "kernels/plan/attention_plan.h"

#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "kernels/plan/shared_prefix.h"

enum {
    // A decode block's pipelines take 96 KiB of shared memory at any head size, and two blocks fit
    // on a multiprocessor.
    DECODE_BLOCK_DIMENSIONS = 512,
    DECODE_BLOCKS_PER_MULTIPROCESSOR = 2,
    // In key groups: what it costs to begin a sequence, and the least that is worth a merge.
    SEQUENCE_COST = 2,
    LEAST_SHARE = 2,
    MOST_MERGE_SLICES = 32,
    // In keys: what sharing must save each team to be worth its launch, the least that is worth a
    // tile, and the unit of a tile's keys.
    LEAST_SAVING = 64,
    LEAST_SHARED_PART = 256,
    SHARED_PART_UNIT = 64,
};

// What a decode has in common with others.
typedef struct {
    PrefixSharer *sharer; // NULL if nothing.
    int32_t key_groups;
    int32_t partials;
} SharedPart;

AttentionShape attention_shape(const AttentionSpec *spec, int32_t block_size,
                               int32_t multiprocessors, bool is_ordered) {
    AttentionShape shape = {
        .group_size = spec->query_heads / spec->kv_heads,
        .padded_head_size = 64,
        .window = spec->window,
        .is_ordered = is_ordered,
        .block_size = block_size,
    };
    if (spec->latent_size > 0) { // A team is then whole blocks, one to a multiprocessor.
        int32_t team_blocks = DIVIDE_UP(shape.group_size, ATTENTION_LATENT_QUERIES);
        shape.teams = MAX(1, multiprocessors / team_blocks);
        return shape;
    }
    while (shape.padded_head_size < spec->head_size) {
        shape.padded_head_size *= 2;
    }
    int32_t head_warps = attention_is_halved(spec) ? 2 : 1;
    shape.block_warps = head_warps * DECODE_BLOCK_DIMENSIONS / shape.padded_head_size;
    shape.team_warps =
        head_warps * spec->kv_heads * DIVIDE_UP(shape.group_size, ATTENTION_WARP_QUERIES);
    int32_t warps = multiprocessors * DECODE_BLOCKS_PER_MULTIPROCESSOR * shape.block_warps;
    shape.teams = MAX(1, warps / shape.team_warps);
    shape.filling_tiles = MAX(1, multiprocessors / (head_warps * spec->kv_heads));
    return shape;
}

void attention_allow_sharing(AttentionShape *shape, const AttentionSpec *spec) {
    if (spec->window == 0 && spec->latent_size == 0 && !shape->is_ordered) {
        shape->sharing_groups |= 1u << spec->group;
    }
}

// Only a team's first and last spans can be parts of a sequence's own keys. A decode that shares
// has two partials for that, and more only while the tiles do not fill the card.
int32_t attention_partial_count(const AttentionShape *shape, int32_t decodes) {
    int32_t cut = shape->filling_tiles * DIVIDE_UP(ATTENTION_TILE_QUERIES, shape->group_size);
    return 2 * shape->teams + (shape->sharing_groups != 0 ? 2 * decodes + cut : 0);
}

// A sequence has fewer slices than partials, and each slice past its first has a half-full load.
int32_t attention_merge_count(const AttentionShape *shape, int32_t decodes, bool shares) {
    if (shares) {
        return decodes + 2 * attention_partial_count(shape, decodes) / ATTENTION_MERGED_AT_ONCE;
    }
    return MIN(shape->teams, decodes + 2 * (shape->teams + decodes) / ATTENTION_MERGED_AT_ONCE);
}

// A group has three decodes or more.
int32_t attention_shared_capacity(const AttentionShape *shape, int32_t decodes) {
    int32_t uncut = attention_tile_capacity(shape, decodes, decodes / 3);
    return shape->sharing_groups != 0 ? shape->filling_tiles + uncut : 0;
}

int32_t attention_tile_capacity(const AttentionShape *shape, int32_t rows, int32_t sequences) {
    return rows * shape->group_size / ATTENTION_TILE_QUERIES + sequences;
}

static DecodeSpan own_span(const AttentionShape *shape, const AttentionSequence *sequence,
                           SharedPart shared) {
    int32_t first_key = shape->window > 0 ? MAX(0, sequence->length - shape->window) : 0;
    return (DecodeSpan){
        .sequence = *sequence,
        .first_group = first_key / ATTENTION_KEY_GROUP + shared.key_groups,
        .end_group = DIVIDE_UP(sequence->length, ATTENTION_KEY_GROUP),
        .partial = ATTENTION_NO_PARTIAL,
    };
}

static int64_t team_share(const AttentionShape *shape, const AttentionSequence *sequences,
                          const SharedPart *shared, int32_t sequence_count) {
    int64_t total = 0;
    for (int32_t i = 0; i < sequence_count; i++) {
        if (sequences[i].row_count == 1) {
            DecodeSpan span = own_span(shape, &sequences[i], shared[i]);
            total += span.end_group - span.first_group + SEQUENCE_COST;
        }
    }
    return MAX(LEAST_SHARE, DIVIDE_UP(total, shape->teams));
}

// Each of the group's tiles of queries, with each part of its keys.
static SharedPrefixTile *add_shared_tiles(const AttentionShape *shape, const PrefixGroup *group,
                                          int32_t first_block, int32_t parts,
                                          SharedPrefixTile *next) {
    int64_t units = DIVIDE_UP(group->keys, SHARED_PART_UNIT);
    for (int32_t part = 0; part < parts; part++) {
        int32_t first_key = (int32_t)(units * part / parts) * SHARED_PART_UNIT;
        int32_t end = MIN(group->keys, (int32_t)(units * (part + 1) / parts) * SHARED_PART_UNIT);
        AttentionSequence rows = {group->first, group->count, end, .first_block = first_block};
        for (int32_t first = 0; first < group->count * shape->group_size;
             first += ATTENTION_TILE_QUERIES) {
            *next++ = (SharedPrefixTile){{rows, first, end}, first_key, part};
        }
    }
    return next;
}

// A prefix is cut into as many parts as its share of the card allows.
static void plan_shared_prefixes(const AttentionShape *shape, const StepBatch *batch,
                                 const AttentionSequence *sequences, SharedPart *shared,
                                 AttentionPlan *plan) {
    SharingRules rules = {shape->sharing_groups, shape->block_size, shape->group_size,
                          ATTENTION_TILE_QUERIES};
    SharedPrefixes found = shared_prefixes_find(batch, &rules);
    plan->shares = found.saved_keys >= (int64_t)LEAST_SAVING * shape->teams;
    const PrefixGroup *end = found.groups + (plan->shares ? found.group_count : 0);
    int64_t work = 0;
    for (const PrefixGroup *group = found.groups; group < end; group++) {
        work += (int64_t)shared_prefix_tiles(&rules, group->count) * group->keys;
    }
    SharedPrefixTile *next = plan->shared_tiles;
    for (const PrefixGroup *group = found.groups; group < end; group++) {
        int32_t parts = (int32_t)MAX(1, MIN((int64_t)group->keys * shape->filling_tiles / work,
                                            group->keys / LEAST_SHARED_PART));
        for (int32_t i = group->first; i < group->first + group->count; i++) {
            shared[found.order[i]] =
                (SharedPart){&plan->sharers[i], group->keys / ATTENTION_KEY_GROUP, parts};
        }
        int32_t first_block = sequences[found.order[group->first]].first_block;
        next = add_shared_tiles(shape, group, first_block, parts, next);
    }
    shared_prefixes_free(&found);
}

static DecodeMerge *add_slices(DecodeMerge *next, DecodeMerge merge) {
    merge.slices = 1;
    while (merge.slices * ATTENTION_MERGED_AT_ONCE < merge.partial_count &&
           merge.slices < MOST_MERGE_SLICES) {
        merge.slices *= 2;
    }
    for (; merge.slice < merge.slices; merge.slice++) {
        *next++ = merge;
    }
    return next;
}

static void plan_decodes(const AttentionShape *shape, const AttentionSequence *sequences,
                         const SharedPart *shared, int32_t sequence_count, AttentionPlan *plan) {
    int64_t share = team_share(shape, sequences, shared, sequence_count);
    int64_t dealt = 0;
    int32_t teams_begun = 0;
    int32_t partial_count = 0;
    DecodeMerge *merge = plan->merges;
    for (int32_t i = 0; i < sequence_count; i++) {
        if (sequences[i].row_count != 1) {
            continue;
        }
        DecodeSpan rest = own_span(shape, &sequences[i], shared[i]);
        bool is_cut =
            !shape->is_ordered && rest.end_group - rest.first_group > share - dealt % share;
        int32_t first_partial = partial_count;
        if (shared[i].sharer != NULL) {
            *shared[i].sharer = (PrefixSharer){sequences[i].first_row, first_partial};
            partial_count += shared[i].partials;
            is_cut = true;
        }
        while (rest.first_group < rest.end_group) {
            while (teams_begun <= dealt / share) {
                plan->team_starts[teams_begun++] = plan->span_count;
            }
            int32_t groups = rest.end_group - rest.first_group;
            groups = is_cut ? (int32_t)MIN(groups, share - dealt % share) : groups;
            DecodeSpan *span = &plan->spans[plan->span_count++];
            *span = rest;
            span->end_group = rest.first_group + groups;
            span->partial = is_cut ? partial_count++ : ATTENTION_NO_PARTIAL;
            rest.first_group += groups;
            dealt += groups;
        }
        if (is_cut) {
            merge =
                add_slices(merge, (DecodeMerge){.row = sequences[i].first_row,
                                                .first_partial = first_partial,
                                                .partial_count = partial_count - first_partial});
        }
        dealt += SEQUENCE_COST;
    }
    while (teams_begun <= shape->teams) {
        plan->team_starts[teams_begun++] = plan->span_count;
    }
}

static int costliest_first(const void *left, const void *right) {
    return ((const PrefillTile *)right)->visible_end - ((const PrefillTile *)left)->visible_end;
}

static void plan_prefills(const AttentionShape *shape, const AttentionSequence *sequences,
                          int32_t sequence_count, AttentionPlan *plan) {
    for (int32_t i = 0; i < sequence_count; i++) {
        const AttentionSequence *sequence = &sequences[i];
        int32_t queries = sequence->row_count > 1 ? sequence->row_count * shape->group_size : 0;
        for (int32_t first = 0; first < queries; first += ATTENTION_TILE_QUERIES) {
            int32_t end = MIN(queries, first + ATTENTION_TILE_QUERIES);
            int32_t visible_end = sequence->length - (queries - end) / shape->group_size;
            plan->tiles[plan->tile_count++] = (PrefillTile){*sequence, first, visible_end};
        }
    }
    qsort(plan->tiles, (size_t)plan->tile_count, sizeof *plan->tiles, costliest_first);
}

void attention_plan(const AttentionShape *shape, const StepBatch *batch,
                    const AttentionSequence *sequences, int32_t decodes, AttentionPlan *plan) {
    plan->span_count = 0;
    plan->tile_count = 0;
    memset(plan->shared_tiles, 0,
           (size_t)attention_shared_capacity(shape, decodes) * sizeof *plan->shared_tiles);
    memset(plan->merges, 0,
           (size_t)attention_merge_count(shape, decodes, shape->sharing_groups != 0) *
               sizeof *plan->merges);
    SharedPart *shared = memory_allocate(batch->sequence_count, sizeof *shared);
    plan_shared_prefixes(shape, batch, sequences, shared, plan);
    plan_decodes(shape, sequences, shared, batch->sequence_count, plan);
    plan_prefills(shape, sequences, batch->sequence_count, plan);
    free(shared);
}
