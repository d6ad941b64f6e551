// The engine on a tiny model. What a request gets alone, a step at a time, is the standard for what
// it must get in any crowd.
#include <criterion/criterion.h>
#include <criterion/redirect.h>
#include <semaphore.h>
#include <string.h>

#include "config/base/memory.h"
#include "engine/core/parts.h"
#include "tests/unit/engine/pipeline.h"
#include "tests/unit/engine/tiny_model.h"
#include "tests/unit/scratch.h"

enum {
    END_TOKENS = 8,
    CROWD = 24,
    GPU_LIKE_WEIGHT_ROWS = 64,
};

typedef struct {
    Generation *generation;
    TokenLogprob scores[TINY_CONTEXT];
    TokenLogprob tokens[TINY_CONTEXT];
    TokenLogprob likeliest[TINY_CONTEXT];
    int32_t score_count;
    int32_t token_count;
    int32_t repeated_tokens;
    int32_t place; // Among those that have ended.
    bool has_top;
    EventKind last_kind;
    Finish finish;
    GenerationUsage usage;
} Reply;

static Settings settings;
static Speculation speculation;
static bool is_recurrent;
static int32_t shifting_context; // 0 if it does not shift.
static bool is_deterministic;
static bool is_uncached;
static int32_t ended_count;
static Engine *engine;
static EngineModel *model;
static sem_t woken;
static int32_t prompt[TINY_CONTEXT];

static void wake(void *context) {
    sem_post(context);
}

static void stop(void) {
    if (engine != NULL) {
        engine_close(engine);
        engine = NULL;
    }
}

static void start(int32_t depth, int32_t rows, int32_t pool_tokens) {
    stop();
    ScratchPath draft_model = scratch_path(is_recurrent ? "draft" : "");
    settings = (Settings){
        .devices = {{.kind = DEVICE_CPU}},
        .device_count = 1,
        .kv_cache_dtype = PRECISION_FLOAT32,
        .threads = 1,
        .enable_prefix_caching = !is_uncached,
        .deterministic = is_deterministic,
        .speculation = speculation,
        .draft_model = draft_model.text,
        .draft_tokens = speculation == SPECULATION_DRAFT_MODEL ? 3 : 0,
        .context_shift = shifting_context > 0,
        .keep = 4,
        .max_model_len = shifting_context,
        .max_num_seqs = 8,
        .max_num_batched_tokens = rows,
        .block_size = 16,
        .kv_cache_tokens = pool_tokens,
        .log.level = LOG_LEVEL_ERROR,
    };
    Error error;
    cr_assert_eq(engine_open(&settings, wake, &woken, &engine, &error), STATUS_OK);
    EngineParts parts = {.runner.shared = engine_begin_load(engine)};
    cr_assert_eq(runner_open(&parts.runner, scratch_path("").text, &settings, &error), STATUS_OK,
                 "%s", error.message);
    cr_assert_eq(runner_load(&parts.runner, &settings, &error), STATUS_OK, "%s", error.message);
    cr_assert_eq(tokenizer_load(scratch_path("").text, &parts.tokenizer, &error), STATUS_OK);
    parts.runner.weight_rows = speculation != SPECULATION_NONE ? GPU_LIKE_WEIGHT_ROWS : 0;
    pipeline_wrap(parts.runner.instance, depth);
    parts.runner.steps_in_flight = depth;
    cr_assert_eq(engine_end_load(engine, &parts, &settings, &model, &error), STATUS_OK);
}

static void set_up(void) {
    tiny_model_write(TINY_DENSE, END_TOKENS);
    sem_init(&woken, 0, 0);
    for (int32_t i = 0; i < TINY_CONTEXT; i++) {
        prompt[i] = (i * i / 3 + i) % TINY_VOCABULARY;
    }
}

static void clean_up(void) {
    stop();
    scratch_remove();
}

TestSuite(generations, .timeout = 60, .init = set_up, .fini = clean_up);

static GenerationRequest request_of(int32_t prompt_count, int32_t max_tokens) {
    return (GenerationRequest){
        .model = model,
        .prompt = prompt,
        .prompt_count = prompt_count,
        .max_tokens = max_tokens,
        .ignore_eos = true,
        .sampling = {.temperature = 1, .top_p = 1, .repetition_penalty = 1, .seed = 5},
        .top_logprobs = -1,
    };
}

static Generation *create(GenerationRequest request, Reply *reply) {
    *reply = (Reply){.has_top = request.top_logprobs > 0};
    request.owner = reply;
    Error error;
    request.model = model;
    cr_assert_eq(generation_create(engine, &request, &reply->generation, &error), STATUS_OK);
    grammar_release(request.grammar);
    return reply->generation;
}

static void submit(GenerationRequest request, Reply *reply) {
    Generation *generation = create(request, reply);
    engine_submit(engine, &generation, 1);
}

static void record(const EngineEvent *event) {
    Reply *reply = event->owner;
    INVARIANT(reply->finish == FINISH_NONE);
    if (event->kind == EVENT_PROMPT_SCORE) {
        INVARIANT(reply->token_count == 0);
        reply->scores[reply->score_count++] = event->token;
    } else if (event->kind == EVENT_TOKEN) {
        reply->likeliest[reply->token_count] = reply->has_top ? event->top[0] : (TokenLogprob){0};
        reply->tokens[reply->token_count++] = event->token;
    }
    reply->repeated_tokens += event->repeated_tokens;
    reply->last_kind = event->kind;
    reply->finish = event->finish;
    if (event->finish != FINISH_NONE) {
        reply->place = ended_count++;
        reply->usage = generation_usage(reply->generation);
        generation_free(reply->generation);
    }
}

static void await(const Reply *reply) {
    while (reply->finish == FINISH_NONE) {
        sem_wait(&woken);
        const EngineEvent *events;
        size_t count = engine_take_events(engine, &events);
        for (size_t i = 0; i < count; i++) {
            record(&events[i]);
        }
    }
}

static Reply complete(GenerationRequest request) {
    Reply reply;
    submit(request, &reply);
    await(&reply);
    return reply;
}

static void expect_same(const TokenLogprob *got, const TokenLogprob *wanted, int32_t count,
                        bool with_logprobs) {
    for (int32_t i = 0; i < count; i++) {
        cr_assert_eq(got[i].token, wanted[i].token, "at %d", i);
        if (with_logprobs) {
            cr_assert_float_eq(got[i].logprob, wanted[i].logprob, 1e-3, "at %d", i);
        }
    }
}

// Takes over the rule. Submitting a request releases its grammar.
static Grammar *compile(Rule *rule) {
    Grammar *grammar = NULL;
    Error error;
    cr_assert_eq(grammar_cache_get(engine_info(model)->grammars, 0, rule, &grammar, &error),
                 STATUS_OK);
    json_decref(rule);
    return grammar;
}

static Grammar *grammar_of(const char *pattern) {
    return compile(rule_regex(slice_of(pattern)));
}

// Odd ids alone, with no 21 after 23, and a marker that is forced after nine tokens.
static TokenRules crowd_rules(void) {
    static uint32_t odd[] = {0xAAAAAAAA, 0xAAAAAAAA};
    static int32_t phrase[] = {23, 21, ENGINE_PHRASE_END};
    return (TokenRules){odd, {phrase, .count = COUNT_OF(phrase)}, {9, NULL, "bB"}};
}

static GenerationRequest crowd_request(int32_t i) {
    static const TokenBias biases[] = {{20, 2}, {50, -100}};
    static const TokenBias favourite = {30, 8}; // So it repeats itself, and can be drafted for.
    GenerationRequest request = request_of(1 + i * 37 % 90, 70 - i);
    request.tenant = i % 2;
    request.sampling.seed = i;
    request.sampling.temperature = i % 4 == 0 ? 0 : 1;
    request.sampling.frequency_penalty = i % 3 == 0 ? 0.5f : 0;
    request.sampling.repetition_penalty = i % 5 == 0 ? 1.5f : 1;
    request.ignore_eos = i % 6 != 1;
    request.min_tokens = i % 12 == 1 ? 20 : 0;
    request.top_logprobs = i % 5 - 1;
    request.score_prompt = i % 5 >= 3;
    request.biases = biases;
    request.bias_count = i % 7 == 3 ? COUNT_OF(biases) : 0;
    if (i % 7 < 2) {
        request.biases = &favourite;
        request.bias_count = 1;
    }
    request.grammar = i % 4 == 1 ? grammar_of("([A-H][a-h]{1,2}){2,12}") : NULL;
    request.token_rules = i % 8 == 3 || i % 8 == 5 ? crowd_rules() : (TokenRules){0};
    return request;
}

static void check_crowd(const Reply *alone) {
    static Reply replies[CROWD];
    GenerationRequest requests[CROWD];
    Generation *generations[CROWD];
    for (int32_t i = 0; i < CROWD; i++) {
        generations[i] = create(requests[i] = crowd_request(i), &replies[i]);
    }
    engine_submit(engine, generations, CROWD);
    for (int32_t i = 0; i < CROWD; i++) {
        const Reply *reply = &replies[i];
        await(reply);
        cr_assert_eq(reply->finish, alone[i].finish);
        cr_assert_eq(reply->token_count, alone[i].token_count);
        cr_assert_eq(reply->score_count, alone[i].score_count);
        cr_assert_eq(reply->usage.output_tokens, reply->token_count);
        cr_assert_eq(reply->usage.prompt_tokens, requests[i].prompt_count);
        bool with_logprobs = requests[i].top_logprobs >= 0;
        expect_same(reply->tokens, alone[i].tokens, reply->token_count, with_logprobs);
        expect_same(reply->likeliest, alone[i].likeliest, reply->token_count, true);
        expect_same(reply->scores, alone[i].scores, reply->score_count, true);
    }
}

// With `can_speculate`, it is checked also with n-grams, and with a draft model.
static void check_crowds(int32_t pool_tokens, bool can_speculate) {
    static Reply alone[CROWD];
    is_deterministic = true; // So a shift computes its tokens anew, in their new places.
    start(1, 128, 512);
    for (int32_t i = 0; i < CROWD; i++) {
        GenerationRequest request = crowd_request(i);
        request.cache_salt = (Slice){(const char *)&i, sizeof i};
        alone[i] = complete(request);
    }
    cr_assert_eq(engine_stats(engine).prefix_hit_tokens, 0);
    is_deterministic = false;
    for (int32_t i = 0; i < (can_speculate ? 6 : 2); i++) {
        int32_t depth = 1 + i % 2;
        speculation = i < 2   ? SPECULATION_NONE
                      : i < 4 ? SPECULATION_NGRAM
                              : SPECULATION_DRAFT_MODEL;
        // Replies that take fewer steps leave a recurrent model's pool too roomy, or no snapshot.
        bool is_brief = is_recurrent && i >= 2;
        start(depth, 21, is_brief ? 384 : pool_tokens);
        check_crowd(alone);
        cr_assert_eq(engine_stats(engine).accepted_at[is_brief ? 0 : 1] > 0, i >= 2, "case %d", i);
        cr_assert_gt(engine_stats(engine).preemptions, 0);
        cr_assert(is_brief || engine_stats(engine).prefix_hit_tokens > 0);
        cr_assert_eq(pipeline_deepest(), depth);
    }
}

Test(generations, a_crowd_in_a_tiny_pool_gets_what_each_gets_alone) {
    check_crowds(192, true);
}

Test(generations, a_crowd_with_state_gets_what_each_gets_alone) {
    cr_assert_eq(mkdir(scratch_path("draft").text, 0700), 0);
    cr_assert_eq(rename(scratch_path("config.json").text, scratch_path("draft/config.json").text),
                 0);
    cr_assert_eq(rename(scratch_path("model.safetensors").text,
                        scratch_path("draft/model.safetensors").text),
                 0);
    tiny_model_write(TINY_RECURRENT, END_TOKENS);
    is_recurrent = true;
    check_crowds(640, true);
}

Test(generations, shifted_keys_are_those_of_their_new_positions) {
    shifting_context = 90;
    check_crowds(192, true);
}

Test(generations, shifted_keys_are_right_under_a_sliding_window) {
    tiny_model_write(TINY_WINDOWED, END_TOKENS);
    shifting_context = 96;
    check_crowds(192, false);
}

Test(generations, those_submitted_together_share_a_step) {
    static Reply replies[8];
    Generation *generations[COUNT_OF(replies)];
    start(2, 128, 512);
    for (size_t i = 0; i < COUNT_OF(replies); i++) {
        generations[i] = create(request_of(2, 1), &replies[i]);
    }
    engine_submit(engine, generations, COUNT_OF(generations));
    for (size_t i = 0; i < COUNT_OF(replies); i++) {
        await(&replies[i]);
        cr_assert_eq(replies[i].token_count, 1);
    }
    cr_assert_eq(pipeline_launched(), 1);
}

Test(generations, a_snapshot_has_the_state_of_its_own_step_and_not_the_next) {
    tiny_model_write(TINY_RECURRENT, END_TOKENS);
    start(2, 128, 512);
    GenerationRequest request = request_of(81, 70);
    request.top_logprobs = 0;
    Reply first = complete(request);
    Reply repeat = complete(request);
    cr_assert_eq(repeat.usage.cached_tokens, 80);
    expect_same(repeat.tokens, first.tokens, 70, true);

    for (int32_t i = 0; i < 64; i++) {
        prompt[81 + i] = first.tokens[i].token;
    }
    request.prompt_count = 81 + 64;
    Reply next_turn = complete(request);
    cr_assert_eq(next_turn.usage.cached_tokens, 144);
    request.cache_salt = slice_of("anew");
    expect_same(next_turn.tokens, complete(request).tokens, 70, true);
}

Test(generations, a_shift_leaves_what_a_prompt_without_the_dropped_tokens_would) {
    shifting_context = 96;
    start(2, 128, 512);
    GenerationRequest request = request_of(96, 20);
    request.top_logprobs = 0;
    Reply shifted = complete(request);
    cr_assert(shifted.usage.prompt_tokens == 96 && shifted.usage.output_tokens == 20);

    memmove(&prompt[16], &prompt[48], 48 * sizeof *prompt);
    for (int32_t i = 0; i < 20; i++) {
        prompt[64 + i] = shifted.tokens[i].token;
    }
    request = request_of(64 + 20, 0);
    request.score_prompt = true;
    expect_same(&complete(request).scores[64], &shifted.tokens[1], 19, true);
}

Test(generations, a_reply_scores_as_it_was_generated_and_is_cached) {
    start(2, 32, 512);
    GenerationRequest request = request_of(10, 40);
    request.top_logprobs = 0;
    Reply generated = complete(request);
    cr_assert_eq(generated.finish, FINISH_LENGTH);
    cr_assert_eq(pipeline_launched(), 40);
    for (int32_t i = 0; i < 40; i++) {
        prompt[10 + i] = generated.tokens[i].token;
    }
    cr_assert_eq(complete(request_of(50, 1)).usage.cached_tokens, 48);

    request = request_of(50, 0);
    request.score_prompt = true;
    Reply scored = complete(request);
    cr_assert(scored.last_kind == EVENT_END && scored.finish == FINISH_LENGTH);
    cr_assert(scored.score_count == 49 && scored.token_count == 0);
    expect_same(&scored.scores[9], generated.tokens, 40, true);
    cr_assert_eq(engine_stats(engine).load.blocks_held, 0);
}

Test(generations, stops_on_end_tokens_and_stop_tokens_but_not_before_min_tokens) {
    start(2, 32, 512);
    GenerationRequest request = request_of(5, 200);
    Reply free_running = complete(request);
    cr_assert_eq(free_running.token_count, 200);
    int32_t first_end = 0;
    while (free_running.tokens[first_end].token >= END_TOKENS) {
        first_end++;
    }

    request.ignore_eos = false;
    Reply ended = complete(request);
    cr_assert(ended.finish == FINISH_STOP && ended.token_count == first_end + 1);
    request.min_tokens = first_end;
    cr_assert_geq(complete(request).token_count, first_end + 1);
    request.min_tokens = 100;
    Reply delayed = complete(request);
    cr_assert(delayed.finish == FINISH_STOP && delayed.token_count > 100);

    request = request_of(5, 1);
    request.stop_tokens = &free_running.tokens[0].token;
    request.stop_token_count = 1;
    cr_assert_eq(complete(request).finish, FINISH_STOP, "a stop wins over the length");
    request.min_tokens = 1;
    cr_assert_eq(complete(request).finish, FINISH_LENGTH);

    request.max_tokens = 10;
    request.min_tokens = 3;
    request.biases = &(TokenBias){request.stop_tokens[0], 100};
    request.bias_count = 1;
    cr_assert_eq(complete(request).token_count, 3 + 1, "a stop comes as soon as it may");
}

// Submits the request, and holds the device once it has finished `steps`.
static void submit_and_hold(GenerationRequest request, Reply *reply, int32_t steps) {
    pipeline_allow(steps);
    submit(request, reply);
    pipeline_await_stall();
}

static void cancel_and_resume(Reply *reply) {
    engine_cancel(engine, reply->generation);
    engine_cancel(engine, reply->generation);
    pipeline_allow(INT32_MAX);
    await(reply);
}

Test(generations, a_cancel_launches_no_more_steps_and_the_work_is_counted) {
    Reply reply;
    start(2, 16, 512);
    submit_and_hold(request_of(200, 10), &reply, 3);
    cr_assert_eq(engine_tenant_load(engine, 0).blocks_held, 13);
    cr_assert_eq(engine_tenant_load(engine, 7).running, 0);
    cancel_and_resume(&reply);
    cr_assert(reply.last_kind == EVENT_END && reply.finish == FINISH_CANCELLED);
    cr_assert_eq(pipeline_launched(), 5);
    cr_assert_eq(reply.usage.prompt_tokens, 5 * 16);

    start(2, 16, 512);
    submit_and_hold(request_of(8, 100), &reply, 10);
    cancel_and_resume(&reply);
    cr_assert(reply.finish == FINISH_CANCELLED && reply.usage.output_tokens == 11);
    cr_assert_eq(complete(request_of(8, 2)).token_count, 2);
    cr_assert_eq(engine_stats(engine).load.blocks_held, 0);
}

Test(generations, a_tenant_that_was_busy_has_no_load_once_it_has_left) {
    static Reply replies[CROWD];
    start(1, 16, 512);
    pipeline_allow(0);
    for (int32_t i = 0; i < CROWD; i++) {
        submit(request_of(8, 100), &replies[i]);
    }
    pipeline_await_stall();
    pipeline_allow(1);
    pipeline_await_stall();
    SchedulerLoad load = engine_tenant_load(engine, 0);
    cr_assert_eq(load.running + load.waiting, CROWD);
    for (int32_t i = 0; i < CROWD; i++) {
        engine_cancel(engine, replies[i].generation);
    }
    pipeline_allow(INT32_MAX);
    await(&replies[CROWD - 1]);
    load = engine_tenant_load(engine, 0);
    cr_assert(load.running == 0 && load.waiting == 0 && load.blocks_held == 0);
}

Test(generations, a_cancel_may_find_it_waiting_or_already_ended) {
    Reply first;
    Reply queued;
    start(2, 16, 512);
    submit_and_hold(request_of(8, 1), &first, 0);
    submit(request_of(8, 1), &queued);
    engine_cancel(engine, queued.generation);
    cancel_and_resume(&first);
    await(&queued);
    cr_assert_eq(first.finish, FINISH_LENGTH);
    cr_assert(queued.finish == FINISH_CANCELLED && queued.usage.prompt_tokens == 0);
}

Test(generations, a_step_is_queued_before_the_token_that_its_mask_needs) {
    Reply reply;
    start(2, 16, 512);
    GenerationRequest request = request_of(8, 100);
    request.grammar = grammar_of("ABCDEF");
    submit_and_hold(request, &reply, 3);
    cr_assert_eq(pipeline_planned(), 5);
    pipeline_allow(INT32_MAX);
    await(&reply);
    cr_assert(reply.finish == FINISH_STOP && reply.last_kind == EVENT_END &&
              reply.token_count == 6);
    for (int32_t i = 0; i < 6; i++) {
        cr_assert_eq(reply.tokens[i].token, 'A' - '0' + i);
    }
}

// Text that has one of so many triples, which `seed` picks. Every state of it is slow to make.
static Grammar *costly_grammar(int32_t triples, uint32_t seed) {
    json_t *branches = json_array();
    for (int32_t i = 0; i < triples; i++) {
        char pattern[] = "[0-o]*???[0-o]*~?";
        for (char *letter = strchr(pattern, '?'); letter < pattern + 9; letter++) {
            *letter = (char)('A' + rand_r(&seed) % 26);
        }
        json_array_append_new(branches, rule_repeat(rule_regex(slice_of(pattern)), 1, 2 + i));
    }
    return compile(rule_choice(branches));
}

static GenerationRequest costly_request(int32_t i) {
    GenerationRequest request = request_of(20 + i, i == 1 ? 1 : 12);
    request.sampling.seed = i;
    request.sampling.frequency_penalty = 1;
    request.top_logprobs = 0;
    request.score_prompt = i == 2;
    request.grammar = costly_grammar(2000, i);
    return request;
}

static void check_costly_grammars(int32_t depth) {
    enum {
        COSTLY = 7
    };
    static Reply alone[COSTLY];
    static Reply replies[COSTLY + 1];
    Generation *generations[COSTLY + 1];
    start(1, 256, 1024);
    for (int32_t i = 0; i < COSTLY; i++) {
        alone[i] = complete(costly_request(i));
    }
    start(depth, 256, 1024);
    for (int32_t i = 0; i < COSTLY; i++) {
        generations[i] = create(costly_request(i), &replies[i]);
    }
    generations[COSTLY] = create(request_of(8, 20), &replies[COSTLY]);
    engine_submit(engine, generations, COSTLY + 1);
    int32_t later = 0;
    await(&replies[COSTLY]);
    for (int32_t i = 0; i < COSTLY; i++) {
        await(&replies[i]);
        cr_assert(replies[i].finish == FINISH_LENGTH &&
                  replies[i].token_count == alone[i].token_count);
        cr_assert_eq(replies[i].score_count, alone[i].score_count);
        expect_same(replies[i].tokens, alone[i].tokens, alone[i].token_count, true);
        later += replies[i].place > replies[COSTLY].place;
    }
    // The plain reply is the longest, and would be the last if its steps waited for their masks.
    cr_assert_geq(later, COSTLY / 2);
}

Test(generations, costly_grammars_delay_only_their_own_replies_and_change_no_token) {
    check_costly_grammars(1);
    check_costly_grammars(2);
}

Test(generations, costly_grammars_change_no_token_of_a_recurrent_model) {
    tiny_model_write(TINY_RECURRENT, END_TOKENS);
    check_costly_grammars(2);
}

Test(generations, a_grammar_that_is_too_costly_fails_its_own_reply) {
    start(2, 16, 512);
    for (int32_t i = 0; i < 2; i++) {
        GenerationRequest request = request_of(8, 200);
        request.grammar =
            compile(rule_gbnf(slice_of("root ::= x+ \n x ::= \"A\" root? root? root? [A-C]?")));
        Reply reply = complete(request);
        cr_assert(reply.last_kind == EVENT_TOO_COSTLY && reply.finish == FINISH_FAILED);
    }
    cr_assert_eq(complete(request_of(8, 4)).token_count, 4);
}

// Returns the tokens of the prompt that the further choices computed again.
static int32_t run_choices(GenerationRequest request, bool is_evicted) {
    enum {
        CHOICES = 4
    };
    static Reply replies[CHOICES];
    Generation *generations[CHOICES];
    for (int32_t i = 0; i < CHOICES; i++) {
        request.has_followers = i == 0;
        request.leader = i > 0 ? generations[0] : NULL;
        generations[i] = create(request, &replies[i]);
    }
    engine_submit(engine, generations, 1);
    await(&replies[0]);
    if (is_evicted) {
        GenerationRequest other = request_of(250, 1);
        other.tenant = 1;
        complete(other);
    }
    int32_t repeated = 0;
    for (int32_t i = 1; i < CHOICES; i++) {
        engine_submit(engine, &generations[i], 1);
        await(&replies[i]);
        expect_same(replies[i].tokens, replies[0].tokens, request.max_tokens, true);
        cr_assert_eq(replies[i].score_count, 0);
        cr_assert_eq(replies[i].usage.cached_tokens + replies[i].repeated_tokens, 32);
        repeated += replies[i].repeated_tokens;
    }
    return repeated;
}

Test(generations, a_prompt_is_computed_once_for_its_choices_or_the_repeat_is_reported) {
    for (int32_t variant = 0; variant < 8; variant++) {
        tiny_model_write(variant & 4 ? TINY_RECURRENT : TINY_DENSE, END_TOKENS);
        is_uncached = variant & 2;
        GenerationRequest request = request_of(40, 3);
        request.top_logprobs = 0;
        request.score_prompt = variant & 1;
        start(2, 16, 256);
        cr_expect_eq(run_choices(request, false), 0, "in variant %d", variant);
        cr_expect_eq(engine_stats(engine).prefix_hit_tokens, is_uncached ? 0 : 3 * 32);
        cr_expect_eq(run_choices(request, true), 32, "in variant %d", variant);
        stop();
    }
}

Test(generations, a_match_that_is_whole_at_the_last_token_allowed_ends_with_stop) {
    start(2, 16, 512);
    GenerationRequest request = request_of(8, 4);
    request.grammar = grammar_of("^@([0-9a-f]{3}){1}$");
    Reply reply = complete(request);
    cr_assert(reply.token_count == 4 && reply.finish == FINISH_STOP);
    request.max_tokens = 7;
    request.grammar = grammar_of("^@([0-9a-f]{3}){1,2}$");
    reply = complete(request);
    cr_assert(reply.token_count == 7 && reply.finish == FINISH_STOP);
}

Test(generations, a_device_may_fail_while_a_step_waits_for_its_masks) {
    cr_redirect_stderr();
    Reply reply;
    start(2, 16, 512);
    GenerationRequest request = request_of(8, 100);
    request.grammar = grammar_of("A+");
    submit_and_hold(request, &reply, 2);
    pipeline_fail();
    pipeline_allow(INT32_MAX);
    await(&reply);
    cr_assert_eq(reply.finish, FINISH_FAILED);
    cr_assert_eq(engine_stats(engine).load.blocks_held, 0);
}

Test(generations, a_failed_device_fails_every_generation) {
    cr_redirect_stderr();
    Reply replies[2];
    start(2, 16, 512);
    submit_and_hold(request_of(8, 100), &replies[0], 2);
    submit(request_of(8, 100), &replies[1]);
    cr_assert_null(engine_failure(engine));
    pipeline_fail();
    pipeline_allow(INT32_MAX);
    for (size_t i = 0; i < COUNT_OF(replies); i++) {
        await(&replies[i]);
        cr_assert_eq(replies[i].finish, FINISH_FAILED);
    }
    cr_assert_str_eq(engine_failure(engine), "the card fell out");
    cr_assert_eq(complete(request_of(8, 1)).finish, FINISH_FAILED);
    cr_assert_eq(engine_stats(engine).load.blocks_held, 0);
}

Test(generations, a_tenants_share_bounds_its_prompts_and_replies) {
    start(2, 64, 160);
    GenerationRequest request = request_of(49, 100);
    engine_set_share(engine, (TenantShare){.weight = 1, .max_kv_share = 0.3});
    Generation *generation;
    Error error;
    cr_assert_eq(generation_create(engine, &request, &generation, &error), STATUS_TOO_LARGE);
    cr_assert(strstr(error.message, "49") && strstr(error.message, "48"), "%s", error.message);
    request.prompt_count = 40;
    Reply reply = complete(request);
    cr_assert(reply.finish == FINISH_LENGTH && reply.token_count == 9);

    cr_assert_eq(generation_create(engine, &request, &generation, &error), STATUS_OK);
    generation_free(generation);
    prompt[3] = TINY_VOCABULARY;
    cr_assert_eq(generation_create(engine, &request, &generation, &error), STATUS_INVALID);
}
