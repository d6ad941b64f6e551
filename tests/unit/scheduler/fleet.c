#include "tests/unit/scheduler/fleet.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "config/base/numbers.h"
#include "scheduler/queues.h"
#include "tests/unit/scheduler/audit.h"
#include "tests/unit/scheduler/device.h"

// 0.4 seconds for a quarter of the device.
#define SLAB_TRANSFER_SECONDS 0.025
#define QUICK_TRANSFER_SECONDS 0.01
#define LOAD_SECONDS 1.0

enum {
    SLAB_BYTES = 1000,
    USUAL_SLOTS = 16,
    USUAL_ROWS = 256,
    PATIENCE_SECONDS = 600,
};

Fleet *fleet_create(void) {
    Fleet *fleet = memory_allocate(1, sizeof *fleet);
    fleet->dispatcher = dispatcher_create((size_t)FLEET_SLABS * SLAB_BYTES);
    fleet->audits = fleet->is_backed[0] = true;
    return fleet;
}

void fleet_add_host_tier(Fleet *fleet, int32_t units) {
    fleet->link = host_link_create(units);
    dispatcher_set_host_tier(fleet->dispatcher, fleet->link->tier);
}

int32_t fleet_random(Fleet *fleet, int32_t least, int32_t most) {
    uint64_t bits = device_mix(device_mix(++fleet->random, 0), 0) >> 20;
    return least + (int32_t)(bits % (uint64_t)(most - least + 1));
}

static int32_t token_of(const FleetCall *call, int32_t position) {
    return (int32_t)(device_mix(device_mix(device_mix(call->text, 0), position), 0) >> 44);
}

FleetCall *fleet_submit(Fleet *fleet, CallOrder order) {
    FleetCall *call = memory_allocate(1, sizeof *call);
    ARRAY_APPEND(&fleet->calls, call);
    int32_t text = order.text > 0 ? order.text : -(int32_t)fleet->calls.count;
    *call = (FleetCall){order, text, .arrived_at = fleet->now};
    AUTO_FREE int32_t *prompt = memory_allocate(order.prompt_count, sizeof *prompt);
    for (int32_t i = 0; i < order.prompt_count; i++) {
        prompt[i] = token_of(call, i);
    }
    // With no host tier all models have one root, so only their pools keep their blocks apart.
    BlockKey model = {{fleet->link != NULL ? (uint8_t)order.model->serial : 0}};
    BlockKey root = block_key_root(&model, order.tenant, (Slice){"", 0});
    SequenceRequest request = {
        .owner = call,
        .prompt = prompt,
        .prompt_count = order.prompt_count,
        .max_tokens = order.max_tokens,
        .adapter = order.adapter,
        .cache_root = order.model->kind.slab_blocks > 0 ? &root : NULL,
    };
    call->sequence = sequence_create(&request, FLEET_BLOCK_SIZE);
    order.model->live++;
    scheduler_add(dispatcher_scheduler(order.model->queue), call->sequence, order.tenant);
    return call;
}

void fleet_cancel(FleetCall *call) {
    if (call->sequence != NULL) {
        call->cached = call->sequence->cached;
        scheduler_cancel(dispatcher_scheduler(call->order.model->queue), call->sequence);
        call->sequence = NULL;
        call->order.model->live--;
    }
}

static void cancel_calls(const Fleet *fleet, const FleetModel *model) {
    for (size_t i = 0; i < fleet->calls.count; i++) {
        if (fleet->calls.items[i]->order.model == model) {
            fleet_cancel(fleet->calls.items[i]);
        }
    }
}

static uint64_t *cells_at(Fleet *fleet, const FleetModel *model, BlockPlace place) {
    CHECK(place.slab > 0 && fleet->is_backed[place.slab] && place.index < model->kind.slab_blocks);
    return &fleet->cells[place.slab][place.index * (FLEET_SLAB_CELLS / model->kind.slab_blocks)];
}

static void end_copies(Fleet *fleet) {
    for (OffloadDirection direction = 0; fleet->link != NULL && direction < OFFLOAD_DIRECTIONS;
         direction++) {
        LinkLane *lane = &fleet->link->lanes[direction];
        if (host_link_advance(fleet->link, direction, 0)) {
            dispatcher_end_copies(((FleetModel *)lane->owner)->queue, direction, 0);
            lane->owner = NULL;
        }
    }
}

static void begin_copies(Fleet *fleet) {
    for (OffloadDirection direction = 0; fleet->link != NULL && direction < OFFLOAD_DIRECTIONS;
         direction++) {
        LinkLane *lane = &fleet->link->lanes[direction];
        OffloadBatch batch = {0};
        if (lane->owner == NULL) {
            lane->owner = dispatcher_begin_copies(fleet->dispatcher, direction, &batch);
        }
        const FleetModel *model = lane->owner;
        CHECK(model == NULL || model->is_on_device);
        for (size_t i = 0; model != NULL && i < batch.count; i++) {
            BlockPlace place = dispatcher_places(model->queue)[batch.copies[i].number];
            ARRAY_APPEND(&lane->pending,
                         (LinkCopy){batch.copies[i].entry, cells_at(fleet, model, place),
                                    FLEET_BLOCK_SIZE * sizeof(uint64_t)});
        }
    }
}

static void relocate(Fleet *fleet, const Relocation *relocation) {
    for (OffloadDirection direction = 0; fleet->link != NULL && direction < OFFLOAD_DIRECTIONS;
         direction++) {
        if (fleet->link->lanes[direction].owner == relocation->owner) {
            host_link_copy(fleet->link, direction);
        }
    }
    for (int32_t i = 0; i < relocation->count; i++) {
        PlacePair pair = relocation->pairs[i];
        CHECK(pair.to.slab != relocation->pairs[0].from.slab);
        memcpy(cells_at(fleet, relocation->owner, pair.to),
               cells_at(fleet, relocation->owner, pair.from), FLEET_BLOCK_SIZE * sizeof(uint64_t));
        fleet->relocated_blocks++;
    }
}

static void compute(Fleet *fleet, const FleetModel *model, const PlanItem *item) {
    const BlockPlace *places = dispatcher_places(model->queue);
    const FleetCall *call = item->sequence->owner;
    for (int32_t group = 0; places != NULL && group <= model->limits.more_groups; group++) {
        int32_t window = model->limits.windows[group];
        int32_t first = window > 0 ? MAX(item->start + 1 - window, 0) : 0;
        for (int32_t i = fleet->audits ? first : item->start; i < item->end; i++) {
            BlockPlace place =
                places[item->sequence->tables.of[group].blocks[i / FLEET_BLOCK_SIZE]];
            uint64_t *cell = cells_at(fleet, model, place) + i % FLEET_BLOCK_SIZE;
            uint64_t right = device_mix(device_mix(model->serial, call->text), 2 * i + group);
            CHECK(i >= item->start || *cell == right);
            *cell = right;
        }
    }
}

static void launch(Fleet *fleet, FleetModel *model, const Plan *plan) {
    CHECK(model->is_on_device);
    double seconds = model->kind.step_seconds + plan->row_count * model->kind.row_seconds;
    for (const PlanItem *item = plan->items; item < plan->items + plan->item_count; item++) {
        compute(fleet, model, item);
        fleet->tenant_seconds[item->sequence->tenant->id] +=
            seconds * (item->end - item->start) / plan->row_count;
    }
    double start = fleet->steps_in_flight > 0 ? fleet->steps[0].ends_at : fleet->now;
    fleet->steps[fleet->steps_in_flight++] = (FleetStep){model, plan, seconds, start + seconds};
}

static void check_budget(const Fleet *fleet) {
    int32_t slabs = fleet->loading_slabs;
    for (size_t i = 0; i < COUNT_OF(fleet->is_backed); i++) {
        slabs += fleet->is_backed[i];
    }
    for (size_t i = 0; i < fleet->models.count; i++) {
        slabs += fleet->models.items[i]->is_on_device * fleet->models.items[i]->kind.weights;
    }
    CHECK(slabs <= FLEET_SLABS);
}

static void begin_transfer(Fleet *fleet, const MemoryTransfer *transfer) {
    FleetModel *model = transfer->owner;
    CHECK(fleet->transfer == NULL);
    fleet->transfer = transfer;
    bool is_slow = transfer->kind == TRANSFER_FETCH || transfer->kind == TRANSFER_SAVE;
    fleet->transfer_ends_at = fleet->now + (is_slow ? model->kind.weights * SLAB_TRANSFER_SECONDS
                                                    : QUICK_TRANSFER_SECONDS);
    for (int32_t i = 0; i < transfer->slab_count; i++) {
        int32_t slab = transfer->slabs[i];
        CHECK(slab > 0 && fleet->is_backed[slab] == (transfer->kind == TRANSFER_SHRINK));
        fleet->is_backed[slab] = transfer->kind == TRANSFER_GROW;
        memset(fleet->cells[slab], 0, sizeof fleet->cells[slab]);
    }
    for (int32_t i = 0; i < fleet->steps_in_flight; i++) {
        CHECK(fleet->steps[i].model != model || transfer->kind == TRANSFER_SAVE);
    }
    if (transfer->kind == TRANSFER_FREE) {
        model->queue = NULL;
    }
}

static void end_transfer(Fleet *fleet) {
    MemoryTransfer transfer = *fleet->transfer;
    FleetModel *model = transfer.owner;
    bool can_fail = transfer.kind == TRANSFER_FETCH || transfer.kind == TRANSFER_EVICT;
    bool fails = can_fail && transfer.waiter != NULL && fleet->failures_due > 0;
    fleet->transfer = NULL;
    dispatcher_end_transfer(fleet->dispatcher, fails,
                            transfer.kind == TRANSFER_GROW ? transfer.slab_count : 0, fleet->now);
    if (fails) {
        fleet->failures_due--;
        fleet->refusals++;
        cancel_calls(fleet, transfer.waiter);
    } else if (model != NULL && transfer.kind != TRANSFER_SAVE) {
        model->is_on_device = transfer.kind == TRANSFER_FETCH;
    }
}

static void report(Fleet *fleet, const PlanItem *item, FleetCall *call) {
    if (call->output_count == 0) {
        call->first_token_at = fleet->now;
    } else if (item->chooses) {
        call->longest_gap = MAX(call->longest_gap, fleet->now - call->last_token_at);
    }
    call->last_token_at = item->chooses ? fleet->now : call->last_token_at;
    call->output_count += item->chooses;
    if (item->is_last) {
        call->order.model->finished++;
        fleet_cancel(call);
        if (call->order.repeats) {
            fleet_submit(fleet, call->order);
        }
    }
}

static void commit_oldest(Fleet *fleet) {
    FleetStep step = fleet->steps[0];
    fleet->steps[0] = fleet->steps[1];
    fleet->steps_in_flight--;
    step.model->device_seconds += step.seconds;
    AUTO_FREE ItemOutcome *outcomes = memory_allocate(step.plan->item_count, sizeof *outcomes);
    for (int32_t i = 0; i < step.plan->item_count; i++) {
        const PlanItem *item = &step.plan->items[i];
        FleetCall *call = item->sequence->owner;
        if (call != NULL) {
            outcomes[i].token = token_of(call, item->end);
            report(fleet, item, call);
        }
    }
    dispatcher_commit(fleet->dispatcher, outcomes, fleet->now);
    Error error;
    if (fleet->audits && scheduler_audit(step.model->queue->scheduler, &error) != STATUS_OK) {
        cr_assert_fail("at %g s: %s", fleet->now, error.message);
    }
}

// Returns when the dispatcher is to be asked again.
static double dispatch(Fleet *fleet) {
    while (fleet->steps_in_flight < SCHEDULER_MAX_STEPS_IN_FLIGHT) {
        Dispatch next = dispatcher_plan(fleet->dispatcher, fleet->now);
        for (size_t i = 0; i < next.relocation_count; i++) {
            relocate(fleet, &next.relocations[i]);
        }
        if (next.transfer != NULL) {
            begin_transfer(fleet, next.transfer);
        }
        if (next.plan == NULL) {
            return next.due_at;
        }
        launch(fleet, next.owner, next.plan);
    }
    return INFINITY;
}

void fleet_step(Fleet *fleet, double deadline) {
    end_copies(fleet);
    double due_at = dispatch(fleet);
    begin_copies(fleet);
    due_at =
        host_link_is_busy(fleet->link) ? MIN(due_at, fleet->now + QUICK_TRANSFER_SECONDS) : due_at;
    double step_ends = fleet->steps_in_flight > 0 ? fleet->steps[0].ends_at : INFINITY;
    double transfer_ends = fleet->transfer != NULL ? fleet->transfer_ends_at : INFINITY;
    double next = MIN(MIN(step_ends, transfer_ends), due_at);
    for (size_t i = 0; isinf(next) && fleet->loading_slabs == 0 && i < fleet->models.count; i++) {
        CHECK(fleet->models.items[i]->live == 0); // The engine would go to sleep here.
    }
    fleet->now = MAX(fleet->now, MIN(next, deadline));
    if (step_ends <= fleet->now) {
        commit_oldest(fleet);
    }
    if (transfer_ends <= fleet->now) {
        end_transfer(fleet);
    }
    check_budget(fleet);
}

void fleet_run(Fleet *fleet, double seconds) {
    for (double end = fleet->now + seconds; fleet->now < end;) {
        fleet_step(fleet, end);
    }
}

double fleet_finish(Fleet *fleet, const FleetCall *call) {
    for (double end = fleet->now + PATIENCE_SECONDS; call->sequence != NULL;) {
        CHECK(fleet->now < end);
        fleet_step(fleet, end);
    }
    return fleet->now - call->arrived_at;
}

static SchedulerLimits limits_of(ModelKind kind) {
    return (SchedulerLimits){
        .rows = kind.rows > 0 ? kind.rows : USUAL_ROWS,
        .slots = kind.slots > 0 ? kind.slots : USUAL_SLOTS,
        .block_size = FLEET_BLOCK_SIZE,
        .block_count =
            kind.slab_blocks > 0 ? (FLEET_SLABS - 1 - kind.weights) * kind.slab_blocks : 1 << 16,
        .more_groups = kind.window > 0,
        .windows = {0, kind.window},
        .is_pipelined = true,
        .adapters = 1,
        .is_encoder = kind.slab_blocks == 0,
    };
}

int32_t fleet_longest(const FleetModel *model) {
    return groups_tokens_for(&model->queue->scheduler->groups, model->limits.block_count,
                             INT32_MAX);
}

static void settle(Fleet *fleet) {
    do {
        fleet_step(fleet, fleet->now + QUICK_TRANSFER_SECONDS);
    } while (fleet->transfer != NULL);
}

FleetModel *fleet_load(Fleet *fleet, ModelKind kind) {
    size_t bytes = (size_t)kind.weights * SLAB_BYTES;
    dispatcher_reserve(fleet->dispatcher, bytes, fleet->now);
    for (double end = fleet->now + PATIENCE_SECONDS; !dispatcher_has_reserved(fleet->dispatcher);) {
        CHECK(fleet->now < end);
        fleet_step(fleet, end);
    }
    fleet->loading_slabs = kind.weights;
    fleet_run(fleet, LOAD_SECONDS);
    fleet->loading_slabs = 0;
    FleetModel *model = memory_allocate(1, sizeof *model);
    *model = (FleetModel){kind, limits_of(kind), .serial = (int32_t)fleet->models.count,
                          .is_on_device = true};
    ARRAY_APPEND(&fleet->models, model);
    model->queue =
        dispatcher_add(fleet->dispatcher, model, &model->limits,
                       (ModelMemory){bytes, kind.slab_blocks, SLAB_BYTES, LINK_BLOCK_BYTES, 0});
    settle(fleet);
    fleet_run(fleet, LOAD_SECONDS);
    return model;
}

void fleet_retire(Fleet *fleet, FleetModel *model) {
    cancel_calls(fleet, model);
    dispatcher_retire(model->queue);
    while (model->queue != NULL || fleet->transfer != NULL) {
        settle(fleet);
    }
}

void fleet_free(Fleet *fleet) {
    for (size_t i = 0; i < fleet->calls.count; i++) {
        fleet_cancel(fleet->calls.items[i]);
    }
    for (size_t i = 0; i < fleet->models.count; i++) {
        if (fleet->models.items[i]->queue != NULL) {
            fleet_retire(fleet, fleet->models.items[i]);
        }
    }
    dispatcher_free(fleet->dispatcher);
    host_link_free(fleet->link);
    while (fleet->calls.count > 0) {
        free(fleet->calls.items[--fleet->calls.count]);
    }
    while (fleet->models.count > 0) {
        free(fleet->models.items[--fleet->models.count]);
    }
    free(fleet->calls.items);
    free(fleet->models.items);
    free(fleet);
}
