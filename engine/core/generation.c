#include "engine/core/generation.h"

#include <stdlib.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "engine/core/model.h"
#include "engine/executor/adapters.h"

static Status check_request(const EngineInfo *info, const GenerationRequest *request,
                            int32_t max_tokens, Error *error) {
    INVARIANT(request->prompt_count > 0 && request->max_tokens >= 0);
    int32_t room = info->max_model_len - request->prompt_count;
    INVARIANT(room >= 0 &&
              (request->max_tokens <= room || request->max_tokens <= info->max_shifted_tokens));
    INVARIANT(request->image_count == 0 || info->processor != NULL);
    const PoolingRequest *pooling = &request->pooling;
    INVARIANT(info->pooler == NULL || (request->max_tokens == 0 && !request->score_prompt &&
                                       pooling->dimensions <= info->pooler->width &&
                                       pooling->unpooled < request->prompt_count));
    INVARIANT(request->stop_token_count <= ENGINE_MAX_STOP_TOKENS);
    INVARIANT(request->top_logprobs <= STEP_MAX_TOP_LOGPROBS);
    INVARIANT(request->bias_count <= STEP_MAX_BIASES);
    if (request->prompt_count > max_tokens) {
        return error_set(error, STATUS_TOO_LARGE,
                         "the prompt has %d tokens, but this tenant's share of the KV cache "
                         "holds %d",
                         request->prompt_count, max_tokens);
    }
    // A tokenizer may know tokens that its model has no embedding for.
    for (int32_t i = 0; i < request->prompt_count; i++) {
        if (request->prompt[i] < 0 || request->prompt[i] >= info->vocabulary) {
            return error_set(error, STATUS_INVALID,
                             "the prompt has token %d, but the model's vocabulary has %d",
                             request->prompt[i], info->vocabulary);
        }
    }
    return prompt_images_check(request, error);
}

// They are also banned until min_tokens, so only those that the model can choose are kept.
static void add_stop_tokens(Generation *generation, const int32_t *ids, int32_t count,
                            int32_t vocabulary) {
    for (int32_t i = 0; i < count; i++) {
        if (ids[i] >= 0 && ids[i] < vocabulary && !generation_stops_at(generation, ids[i])) {
            generation->stop_tokens[generation->stop_token_count++] = ids[i];
        }
    }
}

static BlockKey choose_cache_root(const GenerationRequest *request) {
    if (request->leader != NULL) {
        return request->leader->sequence->keys[0];
    }
    if (request->has_followers && !request->model->rules.enable_prefix_caching) {
        return block_key_random(); // No other request can find its blocks.
    }
    BlockKey model = engine_cache_key(request->model);
    if (request->adapter != NULL) {
        model = block_key_join(&model, &request->adapter->key);
    }
    return block_key_root(&model, request->tenant, request->cache_salt);
}

// Those that a context shift keeps, in whole blocks.
static int32_t kept_tokens(const EngineInfo *info, int32_t keep, int32_t prompt_count) {
    if (keep != SETTINGS_KEEP_PROMPT) {
        return ROUND_UP(keep, info->block_size);
    }
    // A prompt that filled the context would leave the model no sight of its own words.
    int32_t blocks = info->max_model_len / info->block_size;
    int32_t most = MIN(blocks / 2, blocks - SEQUENCE_SHIFT_BLOCKS);
    return MIN(DIVIDE_UP(prompt_count, info->block_size), most) * info->block_size;
}

static Sequence *create_sequence(const GenerationRequest *request, Generation *generation) {
    const GenerationRules *rules = &request->model->rules;
    BlockKey root = choose_cache_root(request);
    bool shares_prompt = request->has_followers || request->leader != NULL;
    ImageSpan *images = prompt_images_locate(request);
    SequenceRequest sequence = {
        .owner = generation,
        .priority = request->priority,
        .prompt = request->prompt,
        .prompt_count = request->prompt_count,
        .max_tokens = request->max_tokens,
        .score_prompt = request->score_prompt && request->leader == NULL,
        .shares_prompt = shares_prompt,
        .may_speculate = rules->speculates,
        .has_drafter = rules->has_drafter,
        .cache_root = rules->enable_prefix_caching || shares_prompt ? &root : NULL,
        .has_private_root = !rules->enable_prefix_caching,
        .images = images,
        .image_count = request->image_count,
        .adapter = request->adapter != NULL ? request->adapter->id : 0,
    };
    if (rules->info.max_shifted_tokens > 0) {
        sequence.context = rules->info.max_model_len;
        sequence.keep = kept_tokens(&rules->info, rules->keep, request->prompt_count);
    }
    Sequence *created = sequence_create(&sequence, rules->info.block_size);
    free(images);
    return created;
}

Status generation_create(Engine *engine, const GenerationRequest *request, Generation **generation,
                         Error *error) {
    EngineModel *model = request->model;
    INVARIANT(model->engine == engine);
    const GenerationRules *rules = &model->rules;
    const EngineInfo *info = &rules->info;
    TRY(check_request(info, request, engine_tenant_max_tokens(model, request->tenant), error));

    Generation *created = memory_allocate(1, sizeof *created);
    *created = (Generation){
        .references = 1,
        .model = model,
        .adapter = request->adapter,
        .owner = request->owner,
        .tenant = request->tenant,
        .images = prompt_images_retain(request),
        .sampling = request->sampling,
        .biases = memory_copy(request->biases, request->bias_count, sizeof *request->biases),
        .bias_count = request->bias_count,
        .grammar = request->grammar != NULL ? grammar_share(request->grammar) : NULL,
        .filter = token_filter_create(&request->token_rules, info, request->max_tokens),
        .top_logprobs = request->top_logprobs,
        .min_tokens = request->min_tokens,
        .leader = request->leader,
        .pooling = request->pooling,
    };
    if (request->needs_seed) {
        created->sampling.seed = engine_model_draw_seed(model);
    }
    created->sequence = create_sequence(request, created);
    if (created->leader != NULL) {
        generation_retain(created->leader);
    }
    add_stop_tokens(created, request->stop_tokens, request->stop_token_count, info->vocabulary);
    if (!request->ignore_eos) {
        const EndTokens *end = &rules->end_tokens;
        add_stop_tokens(created, end->ids, end->count, info->vocabulary);
    }
    *generation = created;
    return STATUS_OK;
}

GenerationUsage generation_usage(const Generation *generation) {
    return generation->usage;
}

const float *generation_pooled(const Generation *generation, int32_t *count) {
    *count = generation->pooled_count;
    return generation->pooled;
}

void generation_retain(Generation *generation) {
    generation->references++;
}

void generation_free(Generation *generation) {
    if (generation == NULL || --generation->references > 0) {
        return;
    }
    if (generation->sequence != NULL) { // It was never submitted.
        sequence_free(generation->sequence);
    }
    prompt_images_release(&generation->images);
    grammar_release(generation->grammar);
    token_filter_free(generation->filter);
    generation_free(generation->leader);
    free(generation->biases);
    free(generation->pooled);
    free(generation);
}

bool generation_stops_at(const Generation *generation, int32_t token) {
    for (int32_t i = 0; i < generation->stop_token_count; i++) {
        if (generation->stop_tokens[i] == token) {
            return true;
        }
    }
    return false;
}
