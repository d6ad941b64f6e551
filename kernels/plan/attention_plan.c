#include "kernels/plan/attention_plan.h"

#include <stdlib.h>
#include <string.h>

#include "config/base/numbers.h"

enum {
    // A decode block's pipelines take 96 KiB of shared memory at any head size, and two blocks fit
    // on a multiprocessor.
    DECODE_BLOCK_DIMENSIONS = 512,
    DECODE_BLOCKS_PER_MULTIPROCESSOR = 2,
    // In key groups: what it costs to begin a sequence, and the least that is worth a merge.
    SEQUENCE_COST = 2,
    LEAST_SHARE = 2,
    MOST_MERGE_SLICES = 32,
};

AttentionShape attention_shape(const AttentionSpec *spec, int32_t multiprocessors,
                               bool is_ordered) {
    AttentionShape shape = {
        .group_size = spec->query_heads / spec->kv_heads,
        .padded_head_size = 64,
        .window = spec->window,
        .is_ordered = is_ordered,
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
    return shape;
}

// Only a team's first and last spans can be parts of a sequence.
int32_t attention_partial_count(const AttentionShape *shape) {
    return 2 * shape->teams;
}

// A sequence has fewer slices than partials, and each slice past its first has a half-full load.
int32_t attention_merge_count(const AttentionShape *shape, int32_t rows) {
    return MIN(shape->teams, rows + 2 * (shape->teams + rows) / ATTENTION_MERGED_AT_ONCE);
}

int32_t attention_tile_capacity(const AttentionShape *shape, int32_t rows, int32_t sequences) {
    return rows * shape->group_size / ATTENTION_TILE_QUERIES + sequences;
}

static DecodeSpan whole_span(const AttentionShape *shape, const AttentionSequence *sequence) {
    int32_t first_key = shape->window > 0 ? MAX(0, sequence->length - shape->window) : 0;
    return (DecodeSpan){
        .sequence = *sequence,
        .first_group = first_key / ATTENTION_KEY_GROUP,
        .end_group = DIVIDE_UP(sequence->length, ATTENTION_KEY_GROUP),
        .partial = ATTENTION_NO_PARTIAL,
    };
}

static int64_t team_share(const AttentionShape *shape, const AttentionSequence *sequences,
                          int32_t sequence_count) {
    int64_t total = 0;
    for (int32_t i = 0; i < sequence_count; i++) {
        if (sequences[i].row_count == 1) {
            DecodeSpan span = whole_span(shape, &sequences[i]);
            total += span.end_group - span.first_group + SEQUENCE_COST;
        }
    }
    return MAX(LEAST_SHARE, DIVIDE_UP(total, shape->teams));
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
                         int32_t sequence_count, AttentionPlan *plan) {
    int64_t share = team_share(shape, sequences, sequence_count);
    int64_t dealt = 0;
    int32_t teams_begun = 0;
    int32_t partial_count = 0;
    DecodeMerge *merge = plan->merges;
    for (int32_t i = 0; i < sequence_count; i++) {
        if (sequences[i].row_count != 1) {
            continue;
        }
        DecodeSpan rest = whole_span(shape, &sequences[i]);
        bool is_cut =
            !shape->is_ordered && rest.end_group - rest.first_group > share - dealt % share;
        int32_t first_partial = partial_count;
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

void attention_plan(const AttentionShape *shape, const AttentionSequence *sequences,
                    int32_t sequence_count, int32_t rows, AttentionPlan *plan) {
    plan->span_count = 0;
    plan->tile_count = 0;
    memset(plan->merges, 0, (size_t)attention_merge_count(shape, rows) * sizeof *plan->merges);
    plan_decodes(shape, sequences, sequence_count, plan);
    plan_prefills(shape, sequences, sequence_count, plan);
}
