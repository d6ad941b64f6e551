// Sorts a model's attention layers into cache groups, by their windows.
//
// A block has the same number of pages in every group, so that any group can use any block. Layers
// with one window are therefore dealt among several groups if they outnumber the others: five
// window layers to each full one make five window groups. A group that is left short wastes a page.
// A page is as large as the largest layer's, so smaller layers of one group share pages.
#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "engine/executor/memory.h"

// Of the pool. Beyond it, short sequences would lose more than long ones gain.
#define MOST_WASTE 0.125

// A drafter's follow the model's own.
static int32_t layer_count(const Runner *runner) {
    return runner->drafter != NULL ? stage_layer_count(runner->stages)
                                   : model_shape(runner->model)->layers;
}

static const LayerShape *layer_of(const Runner *runner, int32_t index) {
    return runner->drafter != NULL ? stage_layer(runner->stages, index)
                                   : &runner->model->architecture.layers[index];
}

// The window by which a layer is grouped, or -1 if it has no KV. One that no sequence could pass
// counts as none.
static int32_t window_of(const Runner *runner, int32_t index) {
    const LayerShape *layer = layer_of(runner, index);
    if (!layer_has_kv(layer)) {
        return -1;
    }
    return layer->window + runner->step_rows < runner->limits.length ? layer->window : 0;
}

// What the layer keeps of a token, or 0.
static size_t numbers_of(const Runner *runner, int32_t index) {
    const LayerShape *layer = layer_of(runner, index);
    AttentionSpec spec = {.kv_heads = layer->kv_heads,
                          .head_size = layer->head_size,
                          .latent_size = layer->latent_size};
    return layer_has_kv(layer) ? spec_token_numbers(&spec) : 0;
}

// The most of any of these layers.
static size_t page_numbers(const Runner *runner, int32_t first, int32_t count) {
    size_t most = 0;
    for (int32_t i = first; i < first + count; i++) {
        most = MAX(most, numbers_of(runner, i));
    }
    return most;
}

// The narrowest above `window`, or INT32_MAX.
static int32_t next_window(const Runner *runner, int32_t window) {
    int32_t next = INT32_MAX;
    for (int32_t i = 0; i < layer_count(runner); i++) {
        int32_t own = window_of(runner, i);
        next = own > window ? MIN(own, next) : next;
    }
    return next;
}

// That the layers with this window would fill.
static int32_t pages_of(const Runner *runner, int32_t window) {
    size_t numbers = 0;
    for (int32_t i = 0; i < layer_count(runner); i++) {
        numbers += window_of(runner, i) == window ? numbers_of(runner, i) : 0;
    }
    return (int32_t)DIVIDE_UP(numbers, MAX(page_numbers(runner, 0, layer_count(runner)), 1));
}

// Gives each layer a group of at most `size` pages. Returns false if that takes too many groups.
static bool deal(Runner *runner, int32_t size) {
    CacheGroups *groups = &runner->groups;
    groups->count = 0;
    for (int32_t window = -1; (window = next_window(runner, window)) < INT32_MAX;) {
        int32_t count = DIVIDE_UP(pages_of(runner, window), size);
        if (groups->count + count > GROUPS_MAX) {
            return false;
        }
        for (int32_t i = 0, dealt = 0; i < layer_count(runner); i++) {
            if (window_of(runner, i) == window) {
                runner->kv_places[i].group = groups->count + dealt++ % count;
            }
        }
        while (count-- > 0) {
            groups->windows[groups->count++] = window;
        }
    }
    return true;
}

// Gives each of the stage's layers a row of its pool. With `shares`, one that fits takes the rest
// of its group's last page that was not filled.
static void place_stage(const Runner *runner, Stage *stage, bool shares) {
    int32_t first = stage->weights.first_layer;
    size_t page = page_numbers(runner, first, stage_layer_count(stage));
    int32_t rows[GROUPS_MAX] = {0};
    KvPlace spare[GROUPS_MAX] = {0}; // There is none at an offset of 0.
    stage->kv_places = runner->kv_places + first;
    stage->kv_groups = runner->groups.count;
    stage->kv_rows = 0;
    for (int32_t i = first; i < first + stage_layer_count(stage); i++) {
        size_t numbers = numbers_of(runner, i);
        KvPlace *place = &runner->kv_places[i];
        if (numbers == 0) {
            continue;
        }
        KvPlace *rest = &spare[place->group];
        bool fits = shares && rest->offset > 0 && rest->offset + numbers <= page;
        *place = fits ? *rest : (KvPlace){place->group, rows[place->group]++, .offset = 0};
        if (numbers < page) {
            *rest = (KvPlace){place->group, place->row, place->offset + (int32_t)numbers};
        }
        stage->kv_rows = MAX(stage->kv_rows, place->row + 1);
    }
}

// Returns the pages of a block, in all the stages.
static int32_t place_rows(Runner *runner, bool shares) {
    int32_t pages = 0;
    for (Stage *stage = runner->stages; stage < runner->stages + runner->stage_count; stage++) {
        place_stage(runner, stage, shares);
        pages += stage->kv_rows;
    }
    return pages;
}

// Every layer keeps every block.
static int32_t use_one_group(Runner *runner, bool shares) {
    runner->groups.count = 1;
    runner->groups.windows[0] = 0;
    for (int32_t i = 0; i < layer_count(runner); i++) {
        runner->kv_places[i].group = 0;
    }
    return place_rows(runner, shares);
}

static int32_t full_groups(const CacheGroups *groups) {
    int32_t count = 0;
    while (count < groups->count && groups->windows[count] == 0) {
        count++;
    }
    return count;
}

// Of the sizes that waste little, the one in which a token behind the windows takes the fewest
// pages, and then one within them. 0 if there is none.
static int32_t choose_size(Runner *runner, int32_t needed) {
    int32_t best = 0;
    int32_t fewest_behind = INT32_MAX;
    int32_t fewest = INT32_MAX;
    for (int32_t size = needed; size > 0 && deal(runner, size); size--) {
        int32_t block = place_rows(runner, true);
        int32_t behind = block * full_groups(&runner->groups);
        int32_t pages = block * runner->groups.count;
        if (pages < needed * (1 + MOST_WASTE) + 0.5 &&
            (behind < fewest_behind || (behind == fewest_behind && pages < fewest))) {
            best = size;
            fewest_behind = behind;
            fewest = pages;
        }
    }
    return best;
}

void runner_choose_groups(Runner *runner, const Settings *settings) {
    runner->groups =
        (CacheGroups){.block_size = runner->limits.block_size, .lookahead = runner->step_rows};
    runner->kv_places = memory_allocate(layer_count(runner), sizeof *runner->kv_places);
    // A shift can bring back into a window what it has passed, and turns one layer's keys a page.
    int32_t needed = use_one_group(runner, !settings->context_shift);
    if (settings->context_shift || runner->state_bytes > 0) {
        return;
    }
    int32_t size = choose_size(runner, needed);
    if (size > 0 && deal(runner, size)) {
        place_rows(runner, true);
    } else {
        use_one_group(runner, true);
    }
}
