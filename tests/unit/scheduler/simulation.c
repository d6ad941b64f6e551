#include "tests/unit/scheduler/simulation.h"

#include <criterion/criterion.h>
#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"

// Criterion reports even an assertion that holds, which is too slow for millions of them.
#define CHECK(condition)                                                                           \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            cr_assert_fail("not so: %s", #condition);                                              \
        }                                                                                          \
    } while (0)

// About what a model of 8 billion parameters takes on an H100.
#define ROW_SECONDS 24e-6
#define CONTEXT_TOKEN_SECONDS 48e-9
#define WEIGHTS_SECONDS 6e-3

enum {
    CIRCLE = 5, // Tokens.
};

static uint64_t mix(uint64_t digest, uint64_t value) {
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
    return mix(mix(0, order->tenant), order->salt);
}

Simulation *simulation_create(SchedulerLimits limits, int32_t depth) {
    Simulation *simulation = memory_allocate(1, sizeof *simulation);
    limits.is_pipelined = depth > 1;
    size_t cell_count = ((size_t)limits.block_count + 1) * limits.block_size;
    *simulation = (Simulation){
        .limits = limits,
        .depth = depth,
        .audits = true,
        .scheduler = scheduler_create(&limits),
        .cells = memory_allocate(cell_count, sizeof(uint64_t)),
        .last_sampled = memory_allocate(limits.slots, sizeof(int32_t)),
    };
    return simulation;
}

int32_t simulation_random(Simulation *simulation, int32_t least, int32_t most) {
    simulation->random++;
    uint64_t bits = mix(mix(simulation->random, 0), 0) >> 20;
    return least + (int32_t)(bits % (uint64_t)(most - least + 1));
}

static void foresee(Request *request, uint64_t serial) {
    const Order *order = &request->order;
    int32_t length = order->prompt_count + order->max_tokens;
    request->tokens = memory_allocate(length, sizeof *request->tokens);
    request->digests = memory_allocate(length, sizeof *request->digests);
    uint64_t digest = root_digest(order);
    for (int32_t i = 0; i < length; i++) {
        uint64_t source = i < order->shared_count ? mix(order->theme, 0) : mix(~serial, 0);
        bool is_chosen =
            i >= order->prompt_count || (order->continues && i >= MAX(order->shared_count, 1));
        request->tokens[i] =
            is_chosen ? choose(order, digest, request->tokens[i - 1]) : token_after(mix(source, i));
        digest = request->digests[i] = mix(digest, request->tokens[i]);
    }
}

Request *simulation_submit(Simulation *simulation, Order order) {
    TenantPolicy *policy = &order.policy;
    policy->weight = policy->weight > 0 ? policy->weight : 1;
    policy->max_blocks =
        policy->max_blocks > 0 ? policy->max_blocks : simulation->limits.block_count;
    Request *request = memory_allocate(1, sizeof *request);
    *request = (Request){.order = order, .arrived_at = simulation->now};
    foresee(request, simulation->request_count + 1);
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
        .may_guess = order.may_guess,
        .cache_root = order.uncached ? NULL : &root,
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

static int32_t rows_end(const PlanItem *item) {
    return item->end + item->guess_count;
}

// A block that one sequence writes, and a slot, belong to no other in any step in flight.
static void check_apart(const Simulation *simulation, const DeviceItem *writer,
                        const DeviceItem *other) {
    int32_t block_size = simulation->limits.block_size;
    CHECK(writer->slot != other->slot);
    for (int32_t i = writer->item.start / block_size; i * block_size < rows_end(&writer->item);
         i++) {
        for (int32_t j = 0; j * block_size < rows_end(&other->item); j++) {
            CHECK(writer->blocks[i] != other->blocks[j]);
        }
    }
}

static void check_no_hazard(const Simulation *simulation, const DeviceItem *writer) {
    for (int32_t i = 0; i < simulation->steps_in_flight; i++) {
        const DeviceStep *step = &simulation->steps[i];
        for (int32_t j = 0; j < step->item_count; j++) {
            if (step->items[j].request != writer->request) {
                check_apart(simulation, writer, &step->items[j]);
            }
        }
    }
}

// Copies what a backend would, since the sequence moves on before the step runs.
static DeviceItem queue_item(Simulation *simulation, const PlanItem *item) {
    const Sequence *sequence = item->sequence;
    Request *request = sequence->owner;
    CHECK(request != NULL && item->start < item->end);
    CHECK(item->guess_count == 0 || request->order.may_guess);
    CHECK(rows_end(item) <= sequence->table.count * sequence->block_size);
    CHECK(item->end <= sequence->known + 1);
    int32_t known_rows = MIN(item->end, sequence->known) - item->start;
    CHECK(memcmp(&sequence->tokens[item->start], &request->tokens[item->start],
                 known_rows * sizeof(int32_t)) == 0);
    if (item->admitted && request->admissions++ == 0) {
        request->admitted_step = simulation->step_count;
    }
    DeviceItem work = {
        .item = *item,
        .request = request,
        .slot = sequence->slot,
        .blocks = memory_copy(sequence->table.blocks, sequence->table.count, sizeof(int32_t)),
        .takes_last_sampled = item->end > sequence->known,
    };
    memcpy(work.guesses, sequence->guesses, sizeof work.guesses);
    return work;
}

static void launch(Simulation *simulation, const Plan *plan) {
    DeviceStep *step = &simulation->steps[simulation->steps_in_flight++];
    *step = (DeviceStep){.items = memory_allocate(plan->item_count, sizeof(DeviceItem))};
    for (int32_t i = 0; i < plan->item_count; i++) {
        int32_t rows = rows_end(&plan->items[i]) - plan->items[i].start;
        CHECK((rows == 1) == (i < plan->single_row_count));
        step->items[step->item_count++] = queue_item(simulation, &plan->items[i]);
        step->row_count += rows;
    }
    step->has_guesses = plan->has_guesses;
    CHECK(step->row_count == plan->row_count && step->row_count <= simulation->limits.rows);
    simulation->last_row_count = step->row_count;
    for (int32_t i = 0; simulation->audits && i < step->item_count; i++) {
        check_no_hazard(simulation, &step->items[i]);
    }
}

static uint64_t *find_cell(const Simulation *simulation, const DeviceItem *work, int32_t position) {
    int32_t block_size = simulation->limits.block_size;
    size_t block = work->blocks[position / block_size];
    return &simulation->cells[block * block_size + position % block_size];
}

// Gives the token that the item's last row chooses, then that of each guess.
static void compute(Simulation *simulation, const DeviceItem *work, int32_t *choices) {
    const Request *request = work->request;
    int32_t first = simulation->audits ? 0 : MAX(work->item.start - 1, 0);
    uint64_t digest = root_digest(&request->order);
    for (int32_t i = first; i < work->item.end; i++) {
        uint64_t *cell = find_cell(simulation, work, i);
        if (i >= work->item.start) {
            *cell = mix(digest, work->takes_last_sampled ? simulation->last_sampled[work->slot]
                                                         : request->tokens[i]);
        }
        digest = *cell;
        CHECK(digest == request->digests[i]);
    }
    choices[0] = choose(&request->order, digest, request->tokens[work->item.end - 1]);
    for (int32_t i = 0; i < work->item.guess_count; i++) {
        digest = *find_cell(simulation, work, work->item.end + i) = mix(digest, work->guesses[i]);
        choices[i + 1] = choose(&request->order, digest, work->guesses[i]);
    }
    if (work->item.chooses) {
        // Of several choices, a device may keep any.
        simulation->last_sampled[work->slot] = work->item.guess_count > 0 ? -1 : choices[0];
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

static Outcome report_guessed(Simulation *simulation, const DeviceItem *work,
                              const int32_t *choices) {
    Request *request = work->request;
    int32_t accepted = 0;
    while (accepted < work->item.guess_count && request->sequence != NULL &&
           choices[accepted] == work->guesses[accepted]) {
        accepted++;
        request->computed++;
        CHECK(choices[accepted] == request->tokens[request->computed]);
        record_token(simulation, request);
        CHECK(request->output_count < request->order.max_tokens);
        if (request->output_count == request->order.stop_after) {
            simulation_cancel(simulation, request);
        }
    }
    return (Outcome){accepted, choices[accepted]};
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
    simulation->now += step_seconds(&step) + (step.has_guesses ? simulation->stall_seconds : 0);
    simulation->rows += step.row_count;
    simulation->step_count++;
    Outcome *outcomes = memory_allocate(step.item_count, sizeof *outcomes);
    for (int32_t i = 0; i < step.item_count; i++) {
        DeviceItem *work = &step.items[i];
        int32_t choices[1 + GUESSER_MAX_GUESSES];
        compute(simulation, work, choices);
        if (work->request->sequence != NULL) {
            report(simulation, &work->item, work->request);
        }
        outcomes[i] = report_guessed(simulation, work, choices);
        free(work->blocks);
    }
    scheduler_commit(simulation->scheduler, outcomes, simulation->now);
    free(outcomes);
    free(step.items);
}

bool simulation_step(Simulation *simulation) {
    const Plan *plan;
    while (simulation->steps_in_flight < simulation->depth &&
           (plan = scheduler_plan(simulation->scheduler, simulation->now)) != NULL) {
        launch(simulation, plan);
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

void simulation_free(Simulation *simulation) {
    for (size_t i = 0; i < simulation->request_count; i++) {
        simulation_cancel(simulation, simulation->requests[i]);
    }
    while (simulation_step(simulation)) {
    }
    scheduler_free(simulation->scheduler);
    for (size_t i = 0; i < simulation->request_count; i++) {
        free(simulation->requests[i]->tokens);
        free(simulation->requests[i]->digests);
        free(simulation->requests[i]);
    }
    free(simulation->requests);
    free(simulation->last_sampled);
    free(simulation->cells);
    free(simulation);
}
