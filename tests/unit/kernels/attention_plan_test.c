// Which decodes share a prefix, and that a plan gives each decode each of its keys exactly once.
#include "kernels/plan/attention_plan.h"
#include "kernels/plan/shared_prefix.h"
#include "kernels/sampling.h"
#include "tests/unit/kernels/rig.h"

enum {
    BLOCK = 16,
    MOST_DECODES = 200,
    MOST_BLOCKS = 600,
    MULTIPROCESSORS = 132,
};

typedef struct {
    StepBatch batch;
    StepSequence sequences[MOST_DECODES];
    AttentionSequence packed[MOST_DECODES];
    int32_t tables[2][MOST_DECODES][MOST_BLOCKS]; // By cache group.
} Decodes;

// It has the first `shared` blocks of an earlier one.
static void add(Decodes *all, int32_t length, int32_t earlier, int32_t shared) {
    int32_t index = all->batch.sequence_count++;
    all->batch.sequences = all->sequences;
    all->sequences[index] = (StepSequence){index, 1, .length = length};
    all->packed[index] = (AttentionSequence){index, 1, length, .first_block = index * MOST_BLOCKS};
    for (int32_t group = 0; group < 2; group++) {
        int32_t *table = all->tables[group][index];
        all->sequences[index].blocks[group] = table;
        for (int32_t i = 0; i < MOST_BLOCKS; i++) {
            int32_t own =
                (int32_t)(sampling_mix(index) % 1000 * MOST_DECODES + index) * MOST_BLOCKS;
            table[i] = i < shared ? all->tables[group][earlier][i] : 1 + own + i;
        }
    }
}

// Each group as "members x keys", the smallest first.
static void expect_groups(const Decodes *all, uint32_t cache_groups, const char *expected) {
    SharedPrefixes found =
        shared_prefixes_find(&all->batch, &(SharingRules){cache_groups, BLOCK, 4, 128});
    char text[100] = "";
    for (int32_t count = 0; count <= MOST_DECODES; count++) {
        for (int32_t i = 0; i < found.group_count; i++) {
            if (found.groups[i].count == count) {
                size_t used = strlen(text);
                snprintf(text + used, sizeof text - used, "%dx%d ", count, found.groups[i].keys);
            }
        }
    }
    cr_expect_str_eq(text, expected);
    shared_prefixes_free(&found);
}

Test(plan, of_nested_prefixes_those_that_save_most_are_shared) {
    for (int32_t outer = 4; outer <= 190; outer += 186) {
        Decodes *all = memory_allocate(1, sizeof *all);
        add(all, 4000, 0, 0);
        add(all, 4000, 0, outer);
        for (int32_t i = 0; i < 9; i++) {
            add(all, 4000, i % 2, 200);
            add(all, 4000, 0, outer);
        }
        add(all, 4000, 0, 0);
        expect_groups(all, 1, outer == 4 ? "5x3200 6x3200 " : "20x3040 ");
        free(all);
    }
}

Test(plan, a_prefix_is_shared_in_every_cache_group_and_ends_before_the_newest_token) {
    Decodes *all = memory_allocate(1, sizeof *all);
    for (int32_t i = 0; i < 30; i++) {
        add(all, 100 * BLOCK, 0, i > 0 ? 100 : 0);
    }
    expect_groups(all, 3, "30x1584 ");
    all->tables[1][7][98]++;
    expect_groups(all, 1, "30x1584 ");
    expect_groups(all, 3, "30x1568 ");
    all->sequences[7].row_count = 2;
    expect_groups(all, 3, "29x1584 ");
    expect_groups(all, 0, "");
    free(all);
}

typedef struct {
    int32_t row;
    int32_t first_key;
    int32_t end;
} Partial;

static void note_shared(const Decodes *all, const AttentionShape *shape, const AttentionPlan *plan,
                        Partial *partials) {
    for (int32_t i = 0; i < attention_shared_capacity(shape, all->batch.sequence_count); i++) {
        const SharedPrefixTile *shared = &plan->shared_tiles[i];
        const AttentionSequence *rows = &shared->tile.sequence;
        int32_t first = shared->tile.first_query;
        int32_t end = MIN(rows->row_count * shape->group_size, first + ATTENTION_TILE_QUERIES);
        for (int32_t query = first; query < end; query++) {
            PrefixSharer sharer = plan->sharers[rows->first_row + query / shape->group_size];
            cr_assert_arr_eq(all->tables[0][sharer.row],
                             all->tables[0][rows->first_block / MOST_BLOCKS],
                             rows->length / BLOCK * sizeof(int32_t));
            partials[sharer.first_partial + shared->part] =
                (Partial){sharer.row, shared->first_key, rows->length};
        }
    }
}

// Returns whether it shares. The arrays are no larger than promised, for the sanitizer to watch.
static bool check_plan(const Decodes *all, const AttentionShape *shape) {
    int32_t count = all->batch.sequence_count;
    int32_t most_merges = attention_merge_count(shape, count, true);
    AttentionPlan plan = {
        .spans = memory_allocate(count + shape->teams, sizeof(DecodeSpan)),
        .team_starts = memory_allocate(shape->teams + 1, sizeof(int32_t)),
        .merges = memory_allocate(most_merges, sizeof(DecodeMerge)),
        .tiles = memory_allocate(1, sizeof(PrefillTile)),
        .shared_tiles =
            memory_allocate(attention_shared_capacity(shape, count), sizeof(SharedPrefixTile)),
        .sharers = memory_allocate(count, sizeof(PrefixSharer)),
    };
    attention_plan(shape, &all->batch, all->packed, count, &plan);
    Partial *partials = memory_allocate(attention_partial_count(shape, count), sizeof *partials);
    int32_t seen[MOST_DECODES] = {0};
    note_shared(all, shape, &plan, partials);
    for (int32_t i = 0; i < plan.team_starts[shape->teams]; i++) {
        const DecodeSpan *span = &plan.spans[i];
        Partial keys = {span->sequence.first_row, span->first_group * ATTENTION_KEY_GROUP,
                        MIN(span->sequence.length, span->end_group * ATTENTION_KEY_GROUP)};
        if (span->partial == ATTENTION_NO_PARTIAL) {
            seen[keys.row] += keys.end - keys.first_key;
        } else {
            partials[span->partial] = keys;
        }
    }
    for (int32_t i = 0; i < attention_merge_count(shape, count, plan.shares); i++) {
        const DecodeMerge *merge = &plan.merges[i];
        for (int32_t j = 0; j < merge->partial_count && merge->slice + 1 == merge->slices; j++) {
            Partial keys = partials[merge->first_partial + j];
            cr_assert(keys.row == merge->row && keys.first_key == seen[keys.row]);
            seen[keys.row] = keys.end;
        }
    }
    for (int32_t row = 0; row < count; row++) {
        cr_assert_eq(seen[row], all->sequences[row].length);
    }
    void *arrays[] = {plan.spans,        plan.team_starts, plan.merges, plan.tiles,
                      plan.shared_tiles, plan.sharers,     partials};
    for (size_t i = 0; i < COUNT_OF(arrays); i++) {
        free(arrays[i]);
    }
    return plan.shares;
}

Test(plan, each_decode_gets_each_of_its_keys_once) {
    static const AttentionSpec specs[] = {{32, 8, .head_size = 128},
                                          {4, 4, .head_size = 64},
                                          {28, 4, .head_size = 128},
                                          {16, 1, .head_size = 512}};
    Rig dice = {.random = 1};
    int32_t sharing = 0;
    for (int32_t round = 0; round < 80; round++) {
        Decodes *all = memory_allocate(1, sizeof *all);
        int32_t families = 1 + (int32_t)rig_random(&dice, round % 3 == 0 ? 60 : 3);
        int32_t common = (int32_t)rig_random(&dice, MOST_BLOCKS / 2);
        for (int32_t i = 0, count = 1 + (int32_t)rig_random(&dice, MOST_DECODES); i < count; i++) {
            int32_t shared = common + (int32_t)rig_random(&dice, 3);
            add(all, shared * BLOCK + 1 + (int32_t)rig_random(&dice, i % 5 == 0 ? 4000 : 40),
                i % families, i < families ? 0 : shared);
        }
        const AttentionSpec *spec = &specs[round % COUNT_OF(specs)];
        AttentionShape shape = attention_shape(spec, BLOCK, MULTIPROCESSORS, false);
        attention_allow_sharing(&shape, spec);
        sharing += check_plan(all, &shape);
        free(all);
    }
    cr_expect(sharing > 40 && sharing < 80, "%d", sharing);
}
