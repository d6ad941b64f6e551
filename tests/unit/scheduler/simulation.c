#include "tests/unit/scheduler/simulation.h"

#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "scheduler/state.h"
#include "tests/unit/scheduler/audit.h"
#include "tests/unit/scheduler/device.h"

// About what a model of 8 billion parameters takes on an H100.
#define ROW_SECONDS 24e-6
#define CONTEXT_TOKEN_SECONDS 48e-9
#define WEIGHTS_SECONDS 6e-3

Simulation *simulation_create(SchedulerLimits limits, int32_t depth) {
    Simulation *simulation = memory_allocate(1, sizeof *simulation);
    limits.is_pipelined = depth > 1;
    size_t cell_count = ((size_t)limits.block_count + 1) * limits.block_size;
    *simulation = (Simulation){
        .limits = limits,
        .depth = depth,
        .audits = true,
        .scheduler = scheduler_create(&limits),
        .cells = memory_allocate(cell_count, sizeof(Cell)),
        .states =
            memory_allocate((size_t)1 + limits.slots + limits.snapshot_count, sizeof(uint64_t)),
        .last_sampled = memory_allocate(limits.slots, sizeof(int32_t)),
        .accepted = memory_allocate(limits.slots, sizeof(int32_t)),
        .wrong_drafts = 20,
    };
    return simulation;
}

void simulation_add_host_tier(Simulation *simulation, int32_t units) {
    simulation->link = host_link_create(units);
    offload_attach(simulation->scheduler->pool, simulation->link->tier, LINK_BLOCK_BYTES,
                   LINK_STATE_BYTES);
}

int32_t simulation_random(Simulation *simulation, int32_t least, int32_t most) {
    simulation->random++;
    uint64_t bits = device_mix(device_mix(simulation->random, 0), 0) >> 20;
    return least + (int32_t)(bits % (uint64_t)(most - least + 1));
}

Request *simulation_submit(Simulation *simulation, Order order) {
    SchedulerPolicy *policy = &order.policy;
    policy->weight = policy->weight > 0 ? policy->weight : 1;
    policy->max_blocks =
        policy->max_blocks > 0 ? policy->max_blocks : simulation->limits.block_count;
    Request *request = memory_allocate(1, sizeof *request);
    *request = (Request){.order = order, .arrived_at = simulation->now};
    device_foresee(request, simulation->request_count + 1);
    simulation->requests = memory_grow(simulation->requests, &simulation->request_capacity,
                                       simulation->request_count + 1, sizeof(Request *));
    simulation->requests[simulation->request_count++] = request;
    simulation->live[order.tenant]++;

    BlockKey root = block_key_root(&(BlockKey){0}, order.tenant, (Slice){&order.salt, 1});
    SequenceRequest sequence = {
        .owner = request,
        .priority = order.priority,
        .prompt = request->tokens,
        .prompt_count = order.prompt_count,
        .max_tokens = order.max_tokens,
        .score_prompt = order.score_prompt,
        .shares_prompt = order.shares_prompt && !order.uncached,
        .may_speculate = order.may_speculate,
        .has_drafter = simulation->limits.drafts.drafter_cost > 0,
        .cache_root = order.uncached ? NULL : &root,
        .images = request->images,
        .image_count = request->image_count,
        .context = order.context,
        .keep = order.keep,
        .adapter = order.adapter,
    };
    request->sequence = sequence_create(&sequence, simulation->limits.block_size);
    scheduler_set_policy(simulation->scheduler, order.tenant, policy);
    scheduler_add(simulation->scheduler, request->sequence, order.tenant);
    return request;
}

void simulation_cancel(Simulation *simulation, Request *request) {
    if (request->sequence != NULL) {
        request->cached = request->sequence->cached;
        scheduler_cancel(simulation->scheduler, request->sequence);
        request->sequence = NULL;
        simulation->live[request->order.tenant]--;
    }
}

static void audit(const Simulation *simulation) {
    Error error;
    if (simulation->audits && scheduler_audit(simulation->scheduler, &error) != STATUS_OK) {
        cr_assert_fail("at step %ld: %s", (long)simulation->step_count, error.message);
    }
}

static bool is_encoded(const Request *request, int32_t image) {
    return request->encoded[image] == request->order.image_rows * SIMULATION_ENCODING_COST;
}

static int32_t count_given_rows(const DeviceItem *work) {
    int32_t rows = 0;
    for (int32_t i = work->item.start; i < work->item.end; i++) {
        int32_t image = device_image_at(work->request, i);
        CHECK(image < 0 || is_encoded(work->request, image));
        rows += image >= 0;
    }
    return rows;
}

// What a sequence has dropped depends on its length alone, and not on how it has been scheduled.
static void check_shifts(const Simulation *simulation, const Order *order, const PlanItem *item) {
    int32_t block_size = simulation->limits.block_size;
    int32_t distance = (order->context - order->keep) / (2 * block_size) * block_size;
    int32_t excess = MAX(device_rows_end(item) - order->context, 0);
    CHECK(!item->chooses || item->dropped == ROUND_UP(excess, distance));
    CHECK(excess <= item->dropped);
}

// Copies what a backend would, since the sequence moves on before the step runs.
static DeviceItem queue_item(Simulation *simulation, const PlanItem *item) {
    const Sequence *sequence = item->sequence;
    Request *request = sequence->owner;
    CHECK(request != NULL && item->start < item->end && request->hold == 0);
    CHECK(item->draft_count == 0 || request->order.may_speculate);
    CHECK((item->state_slot > 0) == simulation->limits.has_state);
    CHECK(item->state_slot <= simulation->limits.slots + simulation->limits.snapshot_count);
    CHECK(item->save_slot <= simulation->limits.slots + simulation->limits.snapshot_count);
    if (request->order.context > 0) {
        check_shifts(simulation, &request->order, item);
    }
    int32_t cut = request->order.has_whole_images ? device_image_at(request, item->end) : -1;
    CHECK(cut < 0 || request->images[cut].first == item->end ||
          (sequence->dropped > 0 && item->end == sequence->keep));
    CHECK(item->end <= sequence->known + 1);
    int32_t known_rows = MIN(item->end, sequence->known) - item->start;
    CHECK(memcmp(&sequence->tokens[item->start], &request->tokens[item->start],
                 known_rows * sizeof(int32_t)) == 0);
    CHECK(item->admitted || request->admissions > 0);
    if (item->admitted && request->admissions++ == 0) {
        request->admitted_step = simulation->step_count;
    }
    DeviceItem work = {
        .item = *item,
        .planned = item,
        .request = request,
        .slot = sequence->slot,
        .takes_last_sampled = item->end > sequence->known,
    };
    for (int32_t group = 0; group <= simulation->limits.more_groups; group++) {
        const BlockTable *table = &sequence->tables.of[group];
        CHECK(device_rows_end(item) + item->lag - item->dropped <=
              table->count * sequence->block_size);
        work.blocks[group] = memory_copy(table->blocks, table->count, sizeof(int32_t));
        simulation->window_hits += item->admitted && table->passed > 0;
    }
    memcpy(work.draft_tokens, sequence->draft_tokens, sizeof work.draft_tokens);
    return work;
}

static void digest_item(Simulation *simulation, const DeviceItem *work) {
    const PlanItem *item = &work->item;
    const uint64_t parts[] = {work->request->digests[item->start], device_rows_end(item),
                              work->slot, work->blocks[0][item->sequence->tables.of[0].count - 1]};
    for (size_t i = 0; i < COUNT_OF(parts); i++) {
        simulation->plans_digest = device_mix(simulation->plans_digest, parts[i]);
    }
}

// As the engine does when a mask is slow.
static void maybe_hold(Simulation *simulation, DeviceItem *work) {
    Request *request = work->request;
    int32_t every = request->order.holds_every;
    if (every == 0 || !work->item.chooses || simulation->held_count == SIMULATION_MOST_HELD ||
        simulation_random(simulation, 1, every) > 1) {
        return;
    }
    request->hold = simulation_random(simulation, 1, 6);
    simulation->held[simulation->held_count++] = request;
    if (simulation_random(simulation, 0, 1) == 0) {
        scheduler_hold(request->sequence);
        return;
    }
    scheduler_retract(simulation->scheduler, request->sequence);
    work->item.is_retracted = true;
    simulation->retractions++;
}

static void release_held(Simulation *simulation) {
    for (int32_t i = simulation->held_count - 1; i >= 0; i--) {
        Request *request = simulation->held[i];
        if (--request->hold == 0) {
            simulation->held[i] = simulation->held[--simulation->held_count];
            if (request->sequence != NULL) {
                scheduler_release(simulation->scheduler, request->sequence);
            }
        }
    }
}

// As the engine does. Once all are loaded, each item must find its own.
static void load_adapters(Simulation *simulation, const Plan *plan) {
    for (int32_t i = 0; i < 2 * plan->item_count; i++) {
        const Sequence *sequence = plan->items[i % plan->item_count].sequence;
        uint8_t adapter = ((const Request *)sequence->owner)->order.adapter;
        CHECK((adapter != 0) == (sequence->adapter_slot > 0));
        CHECK(sequence->adapter_slot <= simulation->limits.adapters);
        uint8_t *slot = &simulation->adapters[sequence->adapter_slot];
        CHECK(i < plan->item_count || *slot == adapter);
        simulation->adapter_loads += *slot != adapter;
        *slot = adapter;
    }
}

static void launch(Simulation *simulation, const Plan *plan) {
    DeviceStep *step = &simulation->steps[simulation->steps_in_flight++];
    *step = (DeviceStep){simulation->moves,
                         .items = memory_allocate(plan->item_count, sizeof(DeviceItem))};
    simulation->moves = (DeviceMoves){0};
    load_adapters(simulation, plan);
    int32_t given_rows = 0;
    for (int32_t i = 0; i < plan->item_count; i++) {
        int32_t rows = device_rows_end(&plan->items[i]) - plan->items[i].start;
        CHECK((rows == 1) == (i < plan->single_row_count));
        step->items[step->item_count++] = queue_item(simulation, &plan->items[i]);
        digest_item(simulation, &step->items[i]);
        step->row_count += rows;
        given_rows += count_given_rows(&step->items[i]);
    }
    CHECK(given_rows <= simulation->limits.given_rows);
    step->has_drafts = plan->has_drafts;
    step->depth = plan->depth;
    step->restores = plan->restores;
    step->restore_count = plan->restore_count;
    CHECK(step->row_count == plan->row_count &&
          (step->row_count <= simulation->limits.rows ||
           (simulation->limits.is_encoder && plan->item_count == 1)));
    simulation->last_row_count = step->row_count;
    for (int32_t i = 0; simulation->audits && i < step->item_count; i++) {
        device_check_no_hazard(simulation, &step->items[i]);
    }
    for (int32_t i = 0; i < step->item_count; i++) {
        maybe_hold(simulation, &step->items[i]);
    }
}

static void encode(Simulation *simulation, const EncoderWork *encoding) {
    Request *request = encoding->sequence->owner;
    int32_t *done = &request->encoded[encoding->image];
    int32_t rows =
        MIN(encoding->rows, request->order.image_rows * SIMULATION_ENCODING_COST - *done);
    CHECK(rows > 0);
    *done += rows;
    simulation->now += rows * ROW_SECONDS;
    simulation->service[request->order.tenant] += rows;
    scheduler_charge(encoding->sequence, rows);
    if (is_encoded(request, encoding->image)) {
        scheduler_mark_encoded(encoding->sequence, encoding->image);
    }
}

static void record_token(Simulation *simulation, Request *request) {
    if (request->output_count++ == 0) {
        request->first_token_at = simulation->now;
    } else {
        request->longest_gap = MAX(request->longest_gap, simulation->now - request->last_token_at);
    }
    request->last_token_at = simulation->now;
    simulation->service[request->order.tenant] += 2;
}

static void report(Simulation *simulation, const PlanItem *item, Request *request) {
    const Order *order = &request->order;
    // Rows are new exactly once, and for a prompt that is scored, none is skipped.
    int32_t first_new = MIN(MAX(request->computed, item->start), item->end);
    CHECK(item->first_new == first_new);
    CHECK(!order->score_prompt || item->start <= request->computed);
    simulation->service[order->tenant] += MAX(MIN(item->end, order->prompt_count) - first_new, 0);
    simulation->repeated_rows += first_new - item->start;
    request->computed = MAX(request->computed, item->end);
    if (item->is_retracted) {
        return;
    }
    if (item->chooses) {
        CHECK(item->end == order->prompt_count + request->output_count);
        record_token(simulation, request);
    }
    bool is_full = request->output_count == order->max_tokens && item->end >= order->prompt_count;
    CHECK(item->is_last || !is_full);
    if (item->is_last || (item->chooses && request->output_count == order->stop_after)) {
        simulation_cancel(simulation, request);
    }
}

static ItemOutcome report_accepted(Simulation *simulation, const DeviceItem *work) {
    const int32_t *choices = work->choices;
    Request *request = work->request;
    int32_t count = simulation->accepted[work->slot];
    ItemOutcome outcome = {count, .token = choices[count]};
    memcpy(outcome.drafts, choices, count * sizeof *choices);
    for (int32_t accepted = 1; accepted <= count && request->sequence != NULL; accepted++) {
        request->computed++;
        CHECK(choices[accepted] == request->tokens[request->computed]);
        record_token(simulation, request);
        CHECK(request->output_count < request->order.max_tokens);
        if (request->output_count == request->order.stop_after) {
            simulation_cancel(simulation, request);
        }
    }
    return outcome;
}

static double step_seconds(const DeviceStep *step) {
    double seconds = WEIGHTS_SECONDS + step->row_count * ROW_SECONDS;
    for (int32_t i = 0; i < step->item_count; i++) {
        seconds += step->items[i].item.end * CONTEXT_TOKEN_SECONDS;
    }
    return seconds;
}

static void commit_oldest(Simulation *simulation) {
    DeviceStep step = simulation->steps[0];
    simulation->steps[0] = simulation->steps[1];
    simulation->steps_in_flight--;
    simulation->now += step_seconds(&step) + (step.has_drafts ? simulation->stall_seconds : 0);
    simulation->now += step.depth * simulation->draft_seconds;
    simulation->rows += step.row_count;
    simulation->step_count++;
    device_run(simulation, &step);
    ItemOutcome *outcomes = memory_allocate(step.item_count, sizeof *outcomes);
    for (int32_t i = 0; i < step.item_count; i++) {
        DeviceItem *work = &step.items[i];
        if (work->request->sequence != NULL) {
            report(simulation, &work->item, work->request);
        }
        outcomes[i] = report_accepted(simulation, work);
        for (int32_t group = 0; group < GROUPS_MAX; group++) {
            free(work->blocks[group]);
        }
    }
    scheduler_commit(simulation->scheduler, outcomes, simulation->now);
    free(outcomes);
    free(step.items);
    free(step.moves.items);
}

// A prefix that is on its way counts as had, even if the request is preempted before any row.
static void note_restores(const Simulation *simulation) {
    for (int32_t slot = 0; simulation->link != NULL && slot < simulation->limits.slots; slot++) {
        const Sequence *sequence = simulation->scheduler->slots[slot];
        if (sequence != NULL && sequence->awaited_restores > 0 && sequence->owner != NULL) {
            Request *request = sequence->owner;
            request->computed = MAX(request->computed, sequence->planned);
        }
    }
}

static const Plan *make_plan(Simulation *simulation) {
    const Observer *observer = simulation->observer;
    release_held(simulation);
    if (observer != NULL) {
        observer->before_plan(observer->context);
    }
    const Plan *plan = scheduler_plan(simulation->scheduler, simulation->now);
    note_restores(simulation);
    if (observer != NULL) {
        observer->after_plan(observer->context, plan);
    }
    return plan;
}

static void end_copies(Simulation *simulation) {
    for (OffloadDirection direction = 0; direction < OFFLOAD_DIRECTIONS; direction++) {
        if (host_link_advance(simulation->link, direction, simulation->step_count)) {
            restores_end_copies(simulation->scheduler, direction, 0);
            simulation->link->lanes[direction].owner = NULL;
        }
    }
}

static void begin_batch(Simulation *simulation, OffloadDirection direction) {
    LinkLane *lane = &simulation->link->lanes[direction];
    OffloadBatch batch = offload_begin(simulation->scheduler->pool, direction);
    size_t block_size = simulation->limits.block_size;
    for (size_t i = 0; i < batch.count; i++) {
        const HostCopy *copy = &batch.copies[i];
        ARRAY_APPEND(
            &lane->pending,
            copy->is_state
                ? (LinkCopy){copy->entry, &simulation->states[copy->number], sizeof(uint64_t)}
                : (LinkCopy){copy->entry, &simulation->cells[copy->number * block_size],
                             block_size * sizeof(Cell)});
        lane->owner = simulation;
    }
    if (batch.follows_steps) {
        lane->first_step = simulation->step_count + simulation->steps_in_flight;
    }
}

// Moves that have no step yet come before any copy.
static void begin_copies(Simulation *simulation) {
    if (simulation->steps_in_flight == 0) {
        device_run(simulation, &(DeviceStep){.moves = simulation->moves});
        simulation->moves.count = 0;
    }
    for (OffloadDirection direction = 0; direction < OFFLOAD_DIRECTIONS; direction++) {
        if (simulation->moves.count == 0 && simulation->link->lanes[direction].owner == NULL) {
            begin_batch(simulation, direction);
        }
    }
}

bool simulation_step(Simulation *simulation) {
    if (simulation->link != NULL) {
        end_copies(simulation);
    }
    const AuxiliaryWork *auxiliary = scheduler_auxiliary_work(simulation->scheduler);
    while (simulation->steps_in_flight < simulation->depth) {
        const Plan *plan = make_plan(simulation);
        for (int32_t i = 0; i < auxiliary->shift_count; i++) {
            device_queue_shift(simulation, &auxiliary->shifts[i]);
        }
        if (auxiliary->encoding.sequence != NULL) {
            CHECK(auxiliary->encoding.rows + (plan != NULL ? plan->row_count : 0) <=
                  simulation->limits.rows);
            encode(simulation, &auxiliary->encoding);
        }
        if (plan == NULL) {
            break;
        }
        launch(simulation, plan);
    }
    if (simulation->link != NULL) {
        begin_copies(simulation);
    }
    if (simulation->steps_in_flight == 0 &&
        (auxiliary->encoding.sequence != NULL || simulation->held_count > 0 ||
         host_link_is_busy(simulation->link))) {
        return true;
    }
    if (simulation->steps_in_flight == 0) {
        // The engine would go to sleep here.
        SchedulerLoad load = scheduler_stats(simulation->scheduler).load;
        CHECK(load.waiting == 0 && load.running == 0 && load.blocks_held == 0);
        return false;
    }
    commit_oldest(simulation);
    audit(simulation);
    return true;
}

void simulation_run(Simulation *simulation, int32_t steps) {
    for (int32_t i = 0; i < steps; i++) {
        CHECK(simulation_step(simulation));
    }
}

void simulation_finish(Simulation *simulation, const Request *request) {
    while (request->sequence != NULL) {
        CHECK(simulation_step(simulation));
    }
}

Request *simulation_complete(Simulation *simulation, Order order) {
    Request *request = simulation_submit(simulation, order);
    simulation_finish(simulation, request);
    return request;
}

void simulation_drain(Simulation *simulation) {
    while (simulation_step(simulation)) {
    }
}

void simulation_free(Simulation *simulation) {
    for (size_t i = 0; i < simulation->request_count; i++) {
        simulation_cancel(simulation, simulation->requests[i]);
    }
    simulation_drain(simulation);
    scheduler_free(simulation->scheduler);
    host_link_free(simulation->link);
    for (size_t i = 0; i < simulation->request_count; i++) {
        free(simulation->requests[i]->tokens);
        free(simulation->requests[i]->digests);
        free(simulation->requests[i]);
    }
    free(simulation->requests);
    free(simulation->accepted);
    free(simulation->last_sampled);
    free(simulation->moves.items);
    free(simulation->states);
    free(simulation->cells);
    free(simulation);
}
