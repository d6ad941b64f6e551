#include "tests/unit/scheduler/device.h"

#include "config/base/memory.h"
#include "config/base/numbers.h"

enum {
    CIRCLE = 5, // Tokens.
    IMAGE_TOKEN = 1 << 21,
    IMAGE_GAP = 3, // Tokens of text before each.
};

uint64_t device_mix(uint64_t digest, uint64_t value) {
    uint64_t bits = (digest + value + 1) * 0x9E3779B97F4A7C15u;
    return bits ^ (bits >> 29);
}

static int32_t token_after(uint64_t digest) {
    return (int32_t)(digest >> 44);
}

static int32_t choose(const Order *order, uint64_t digest, int32_t last_token) {
    int32_t token = token_after(digest);
    if (order->jumps_every == 0) {
        return token;
    }
    return (token / CIRCLE % order->jumps_every == 0 ? token : last_token + 1) % CIRCLE;
}

static uint64_t root_digest(const Order *order) {
    return device_mix(device_mix(0, order->tenant), order->salt);
}

int32_t device_image_at(const Request *request, int32_t index) {
    for (int32_t i = 0; i < request->image_count; i++) {
        if (index >= request->images[i].first && index < request->images[i].end) {
            return i;
        }
    }
    return -1;
}

static uint64_t absorb(const Request *request, uint64_t digest, int32_t index, int32_t token) {
    int32_t image = device_image_at(request, index);
    uint64_t content = image >= 0 ? request->images[image].digest.bytes[0] : 0;
    return device_mix(digest, content << 32 | token);
}

static void place_images(Request *request) {
    const Order *order = &request->order;
    for (int32_t i = 0; i < SIMULATION_IMAGES && order->images[i] != 0; i++) {
        int32_t end = (i + 1) * (IMAGE_GAP + order->image_rows);
        if (end <= order->prompt_count) {
            request->images[request->image_count++] = (ImageSpan){
                end - order->image_rows, end, .digest = {{order->images[i], order->image_rows}},
                .is_whole = order->has_whole_images};
        }
    }
}

void device_foresee(Request *request, uint64_t serial) {
    const Order *order = &request->order;
    int32_t length = order->prompt_count + order->max_tokens;
    place_images(request);
    request->tokens = memory_allocate(length, sizeof *request->tokens);
    request->digests = memory_allocate(length, sizeof *request->digests);
    uint64_t digest = root_digest(order);
    for (int32_t i = 0; i < length; i++) {
        uint64_t source = device_mix(i < order->shared_count ? (uint64_t)order->theme : ~serial, 0);
        bool is_chosen =
            i >= order->prompt_count || (order->continues && i >= MAX(order->shared_count, 1));
        int32_t token = is_chosen ? choose(order, digest, request->tokens[i - 1])
                                  : token_after(device_mix(source, i));
        request->tokens[i] = device_image_at(request, i) >= 0 ? IMAGE_TOKEN : token;
        digest = request->digests[i] = absorb(request, digest, i, request->tokens[i]);
    }
}

int32_t device_rows_end(const PlanItem *item) {
    return item->end + item->draft_count;
}

static int32_t blocks_named(const Simulation *simulation, const PlanItem *item) {
    return DIVIDE_UP(device_rows_end(item) + item->lag - item->dropped,
                     simulation->limits.block_size);
}

// The first position that the item's rows see in a group.
static int32_t first_seen(const Simulation *simulation, int32_t group, const PlanItem *item) {
    int32_t window = simulation->limits.windows[group];
    return window > 0 ? MAX(item->start - item->dropped + 1 - window, 0) : 0;
}

// No step in flight names the block, unless for `writer`, which may be NULL.
static void check_unnamed(const Simulation *simulation, int32_t block, const Request *writer) {
    for (int32_t i = 0; i < simulation->steps_in_flight; i++) {
        const DeviceStep *step = &simulation->steps[i];
        for (const DeviceItem *other = step->items; other < step->items + step->item_count;
             other++) {
            int32_t count = other->request != writer ? blocks_named(simulation, &other->item) : 0;
            for (int32_t group = 0; group <= simulation->limits.more_groups; group++) {
                int32_t seen = first_seen(simulation, group, other->planned);
                for (int32_t j = seen / simulation->limits.block_size; j < count; j++) {
                    CHECK(other->blocks[group][j] != block);
                }
            }
        }
    }
}

void device_check_no_hazard(const Simulation *simulation, const DeviceItem *writer) {
    const PlanItem *item = &writer->item;
    int32_t first = (item->start - item->dropped) / simulation->limits.block_size;
    for (int32_t i = first; i < blocks_named(simulation, item); i++) {
        for (int32_t group = 0; group <= simulation->limits.more_groups; group++) {
            check_unnamed(simulation, writer->blocks[group][i], writer->request);
        }
    }
    for (int32_t i = 0; i < simulation->steps_in_flight; i++) {
        const DeviceStep *step = &simulation->steps[i];
        for (const DeviceItem *other = step->items; other < step->items + step->item_count;
             other++) {
            CHECK(other->request == writer->request || other->slot != writer->slot);
        }
    }
}

void device_queue_shift(Simulation *simulation, const Shift *shift) {
    DeviceMoves *moves = &simulation->moves;
    moves->items = memory_grow(moves->items, &moves->capacity, moves->count + shift->count,
                               sizeof *moves->items);
    for (int32_t i = 0; i < shift->count; i++) {
        BlockPair pair = shift->pairs[i];
        for (int32_t j = 0; j < shift->count; j++) {
            CHECK(i == j || (pair.to != shift->pairs[j].from && pair.to != shift->pairs[j].to));
        }
        check_unnamed(simulation, pair.to, NULL);
        moves->items[moves->count++] = (DeviceMove){pair, shift->distance};
        simulation->copied_blocks += pair.from != pair.to;
        simulation->turned_blocks += pair.from == pair.to;
    }
}

static void move_block(const Simulation *simulation, const DeviceMove *move) {
    size_t block_size = simulation->limits.block_size;
    for (size_t i = 0; i < block_size; i++) {
        Cell cell = simulation->cells[move->pair.from * block_size + i];
        cell.position -= move->distance;
        simulation->cells[move->pair.to * block_size + i] = cell;
    }
}

static Cell *find_cell(const Simulation *simulation, const DeviceItem *work, int32_t group,
                       int32_t position) {
    int32_t block_size = simulation->limits.block_size;
    size_t block = work->blocks[group][position / block_size];
    CHECK(block > 0);
    return &simulation->cells[block * block_size + position % block_size];
}

// Checks all that the item's first row reads, and returns the digest of the tokens before it.
static uint64_t read_past(const Simulation *simulation, const DeviceItem *work) {
    const Request *request = work->request;
    const PlanItem *item = &work->item;
    int32_t count = item->start - item->dropped;
    for (int32_t group = 0; group <= simulation->limits.more_groups; group++) {
        int32_t seen = first_seen(simulation, group, item);
        for (int32_t i = simulation->audits ? seen : MAX(count - 1, seen); i < count; i++) {
            const Cell *cell = find_cell(simulation, work, group, i);
            CHECK(cell->position == i && cell->group == group);
            CHECK(cell->digest ==
                  request->digests[i < request->order.keep ? i : i + item->dropped]);
        }
    }
    if (simulation->limits.has_state && count > 0) {
        CHECK(simulation->states[item->state_slot] ==
              find_cell(simulation, work, 0, count - 1)->digest);
    }
    return item->start > 0 ? request->digests[item->start - 1] : root_digest(&request->order);
}

static void draft(Simulation *simulation, DeviceItem *work) {
    PlanItem *item = &work->item;
    if (item->lag > 0) {
        int32_t distance = simulation->accepted[work->slot];
        item->start += distance;
        item->end += distance;
        item->first_new += distance;
        item->is_last = work->planned->is_last;
        CHECK(distance <= item->lag && item->end == work->planned->end && item->save_slot == 0);
    }
    for (int32_t i = 0; simulation->limits.drafts.drafter_cost > 0 && i < item->draft_count; i++) {
        bool is_wrong = simulation_random(simulation, 1, 100) <= simulation->wrong_drafts;
        work->draft_tokens[i] = work->request->tokens[item->end + i] + is_wrong;
    }
}

static void compute(Simulation *simulation, DeviceItem *work) {
    draft(simulation, work);
    int32_t accepted = 0;
    const Request *request = work->request;
    const PlanItem *item = &work->item;
    uint64_t digest = read_past(simulation, work);
    for (int32_t i = item->start; i < device_rows_end(item); i++) {
        int32_t token = i >= item->end             ? work->draft_tokens[i - item->end]
                        : work->takes_last_sampled ? simulation->last_sampled[work->slot]
                                                   : request->tokens[i];
        digest = absorb(request, digest, i, token);
        CHECK(i >= item->end || digest == request->digests[i]);
        for (int32_t group = 0; group <= simulation->limits.more_groups; group++) {
            *find_cell(simulation, work, group, i - item->dropped) =
                (Cell){digest, i - item->dropped, group};
        }
        if (i >= item->end - 1) {
            work->choices[i - item->end + 1] = choose(&request->order, digest, token);
        }
        accepted += i == item->end + accepted && token == work->choices[accepted];
        if (i < item->end + accepted) {
            simulation->states[item->state_slot] = digest;
        }
    }
    simulation->accepted[work->slot] = accepted;
    if (item->chooses) {
        simulation->last_sampled[work->slot] = work->choices[accepted];
    }
}

void device_run(Simulation *simulation, DeviceStep *step) {
    uint64_t *states = simulation->states;
    const DeviceItem *end = step->items + step->item_count;
    for (size_t i = 0; i < step->moves.count; i++) {
        move_block(simulation, &step->moves.items[i]);
    }
    for (int32_t i = 0; i < step->restore_count; i++) {
        states[step->restores[i].to] = states[step->restores[i].from];
        simulation->restores++;
    }
    for (DeviceItem *work = step->items; work < end; work++) {
        compute(simulation, work);
    }
    for (const DeviceItem *work = step->items; work < end; work++) {
        if (work->item.save_slot > 0) {
            states[work->item.save_slot] = states[work->item.state_slot];
            simulation->saves++;
        }
    }
}
