#include "engine/architecture/rope.h"

#include <float.h>
#include <math.h>
#include <string.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "engine/architecture/fields.h"

const char *const ROPE_DIVISOR_FIELDS[] = {"short_factor", "long_factor"};

typedef Status ScalingMethod(const json_t *fields, Rope *rope, Error *error);

// Moves a pair's frequency this `share` of the way to being `factor` times slower.
static void slow_down(Rope *rope, int32_t pair, double factor, double share) {
    share = fmin(fmax(share, 0), 1);
    rope->frequencies[pair] = (float)(rope->frequencies[pair] * (1 - share + share / factor));
}

static Status scale_linearly(const json_t *fields, Rope *rope, Error *error) {
    (void)fields;
    if (rope->recipe.factor == 0) {
        return error_set(error, STATUS_INVALID, "factor is missing");
    }
    for (int32_t pair = 0; pair < rope->pairs; pair++) {
        slow_down(rope, pair, rope->recipe.factor, 1);
    }
    return STATUS_OK;
}

// Linear scaling whose factor may be left out, and in which only the fastest pairs turn at all.
static Status scale_in_proportion(const json_t *fields, Rope *rope, Error *error) {
    RopeRecipe *recipe = &rope->recipe;
    recipe->type = recipe->share == 1 ? "linear" : recipe->type;
    recipe->factor = recipe->factor > 0 ? recipe->factor : 1;
    for (int32_t pair = (int32_t)(recipe->share * rope->pairs); pair < rope->pairs; pair++) {
        rope->frequencies[pair] = 0;
    }
    return scale_linearly(fields, rope, error);
}

// Pairs that turned fewer than `low` times in the trained context are slowed in full, those that
// turned more than `high` times not at all, and those between in proportion.
static Status scale_as_llama3(const json_t *fields, Rope *rope, Error *error) {
    double low = 0;
    double high = 0;
    TRY(field_positive(fields, "low_freq_factor", &low, error));
    TRY(field_positive(fields, "high_freq_factor", &high, error));
    if (rope->recipe.factor == 0 || low == 0 || high < low) {
        return error_set(error, STATUS_INVALID,
                         "needs factor, low_freq_factor and a high_freq_factor that is no less");
    }
    for (int32_t pair = 0; pair < rope->pairs; pair++) {
        double turns = rope->recipe.trained_context * (double)rope->frequencies[pair] / (2 * M_PI);
        slow_down(rope, pair, rope->recipe.factor, (high - turns) / (high - low));
    }
    return STATUS_OK;
}

// The pair, as a fraction, that turns this many times in the trained context.
static double pair_with_turns(const Rope *rope, double turns) {
    return rope->pairs * log(rope->recipe.trained_context / (2 * M_PI * turns)) /
           log(rope->recipe.theta);
}

bool rope_has_type(const Rope *rope, const char *type) {
    return rope->pairs > 0 && strcmp(rope->recipe.type, type) == 0;
}

double rope_yarn_gain(const Rope *rope, double weight) {
    double factor = rope->recipe.factor;
    return rope_has_type(rope, "yarn") && factor > 1 ? 1 + 0.1 * weight * log(factor) : 1;
}

static Status read_yarn_scale(const json_t *fields, Rope *rope, Error *error) {
    double weight = 0;
    TRY(field_option(fields, "mscale", &weight, error));
    TRY(field_option(fields, "mscale_all_dim", &rope->recipe.all_weight, error));
    double scale =
        weight > 0 && rope->recipe.all_weight > 0
            ? rope_yarn_gain(rope, weight) / rope_yarn_gain(rope, rope->recipe.all_weight)
            : rope_yarn_gain(rope, 1);
    TRY(field_positive(fields, "attention_factor", &scale, error));
    rope->scale = (float)scale;
    return STATUS_OK;
}

// YaRN (arXiv 2309.00071): as Llama 3's, but the ramp is straight in the pair's index, and the
// scores are sharpened to make up for the longer context.
static Status scale_as_yarn(const json_t *fields, Rope *rope, Error *error) {
    RopeRecipe *recipe = &rope->recipe;
    TRY(field_option(fields, "beta_fast", &recipe->beta_fast, error));
    TRY(field_option(fields, "beta_slow", &recipe->beta_slow, error));
    TRY(field_boolean(fields, "truncate", &recipe->whole_pairs, error));
    if (recipe->factor == 0) {
        recipe->factor = (double)rope->context / recipe->trained_context;
    }
    double factor = recipe->factor;
    double first = pair_with_turns(rope, recipe->beta_fast);
    double last = pair_with_turns(rope, recipe->beta_slow);
    first = fmax(recipe->whole_pairs ? floor(first) : first, 0);
    last = fmin(recipe->whole_pairs ? ceil(last) : last, 2 * rope->pairs - 1);
    double span = last == first ? 0.001 : last - first;
    for (int32_t pair = 0; pair < rope->pairs; pair++) {
        slow_down(rope, pair, factor, (pair - first) / span);
    }
    // Qwen's instructions add YaRN to a configuration and leave max_position_embeddings as it was.
    double stretched = fmin(factor * recipe->trained_context, MODEL_MAX_CONTEXT);
    rope->context = MAX(rope->context, (int32_t)stretched);
    return read_yarn_scale(fields, rope, error);
}

void rope_fit(Rope *rope, int32_t length) {
    const RopeRecipe *recipe = &rope->recipe;
    const float *divisors =
        recipe->divisors[length > recipe->trained_context ? ROPE_LONG : ROPE_SHORT];
    for (int32_t pair = 0; pair < rope->pairs && rope_has_type(rope, "longrope"); pair++) {
        rope->frequencies[pair] = rope_unscaled_frequency(rope, pair) / divisors[pair];
    }
}

static Status read_divisors(const json_t *fields, RopeLength length, Rope *rope, Error *error) {
    const json_t *list = field_get(fields, ROPE_DIVISOR_FIELDS[length]);
    for (int32_t pair = 0; pair < rope->pairs; pair++) {
        double divisor = json_number_value(json_array_get(list, pair));
        if (json_array_size(list) != (size_t)rope->pairs || divisor < FLT_MIN ||
            divisor > FLT_MAX) {
            return error_set(error, STATUS_INVALID, "%s must list %d positive numbers",
                             ROPE_DIVISOR_FIELDS[length], rope->pairs);
        }
        rope->recipe.divisors[length][pair] = (float)divisor;
    }
    return STATUS_OK;
}

// LongRoPE (arXiv 2402.13753): a search found how much to slow each pair.
static Status scale_as_longrope(const json_t *fields, Rope *rope, Error *error) {
    TRY(read_divisors(fields, ROPE_SHORT, rope, error));
    TRY(read_divisors(fields, ROPE_LONG, rope, error));
    rope_fit(rope, rope->context);
    double trained = MAX(rope->recipe.trained_context, 2);
    double factor = rope->recipe.factor > 0 ? rope->recipe.factor : rope->context / trained;
    double scale = factor > 1 ? sqrt(1 + log(factor) / log(trained)) : 1;
    TRY(field_positive(fields, "attention_factor", &scale, error));
    rope->scale = (float)scale;
    return STATUS_OK;
}

static const struct {
    const char *type;
    ScalingMethod *apply;
} METHODS[] = {
    {"linear", scale_linearly}, {"proportional", scale_in_proportion}, {"llama3", scale_as_llama3},
    {"yarn", scale_as_yarn},    {"longrope", scale_as_longrope},
};

static Status apply_scaling(const json_t *fields, Rope *rope, Error *error) {
    const char *type = "default";
    TRY(field_string(fields, "type", &type, error));
    TRY(field_string(fields, "rope_type", &type, error));
    type = strcmp(type, "su") == 0 ? "longrope" : type; // Its first name.
    // Dynamic NTK scaling begins only past max_position_embeddings, which no sequence passes.
    if (strcmp(type, "default") == 0 || strcmp(type, "dynamic") == 0) {
        return STATUS_OK;
    }
    TRY(field_positive(fields, "factor", &rope->recipe.factor, error));
    for (size_t i = 0; i < COUNT_OF(METHODS); i++) {
        if (strcmp(type, METHODS[i].type) == 0) {
            rope->recipe.type = METHODS[i].type;
            return METHODS[i].apply(fields, rope, error);
        }
    }
    return error_set(error, STATUS_UNSUPPORTED,
                     "rope_type \"%s\" is not supported: only default, dynamic, linear, "
                     "proportional, llama3, yarn and longrope are",
                     type);
}

// transformers 5 keeps everything in rope_parameters. Before it, rope_scaling held only the
// scaling, and it still wins where a file has both.
static Status find_fields(const json_t *config, const char **section, const json_t **fields,
                          Error *error) {
    const json_t *older = field_get(config, "rope_scaling");
    bool is_empty = older == NULL || (json_is_object(older) && json_object_size(older) == 0);
    *section = is_empty ? "rope_parameters" : "rope_scaling";
    *fields = field_get(config, *section);
    if (*fields != NULL && !json_is_object(*fields)) {
        return error_set(error, STATUS_INVALID, "%s must be an object", *section);
    }
    if (field_get(*fields, "full_attention") != NULL ||
        field_get(*fields, "sliding_attention") != NULL) {
        return error_set(error, STATUS_UNSUPPORTED, "%s for each layer type is not supported",
                         *section);
    }
    return STATUS_OK;
}

// These may stand at the top of the configuration or in its section. The order of reading decides
// which wins, and is transformers'.
static Status read_shared_fields(const json_t *config, const json_t *fields, RopeRecipe *recipe,
                                 Error *error) {
    const json_t *places[] = {config, fields};
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        TRY(field_positive(places[i], "rope_theta", &recipe->theta, error));
        TRY(field_positive(places[i], "partial_rotary_factor", &recipe->share, error));
        TRY(field_integer(places[1 - i], "original_max_position_embeddings", 1, MODEL_MAX_CONTEXT,
                          &recipe->trained_context, error));
    }
    if (recipe->theta <= 1) {
        return error_set(error, STATUS_INVALID, "rope_theta must be greater than 1");
    }
    if (recipe->share > 1) {
        return error_set(error, STATUS_INVALID, "partial_rotary_factor must be at most 1");
    }
    return STATUS_OK;
}

// A share of a head is its first dimensions, but to proportional RoPE its fastest pairs.
static Status count_pairs(const json_t *fields, const ModelShape *shape, int32_t head_size,
                          Rope *rope, Error *error) {
    const char *key = field_either(fields, "rope_type", "type");
    double share = field_is_text(field_get(fields, key), "proportional") ? 1 : rope->recipe.share;
    if (share != 1 && shape->rotated_share == 0) {
        return error_set(error, STATUS_UNSUPPORTED,
                         "a partial_rotary_factor is not supported in this family");
    }
    // A share that GGUF gave as a count must come to that count again.
    int32_t rotated = (int32_t)(share * head_size + 1e-9);
    if (rotated == 0 || rotated % BACKEND_WIDTH_UNIT != 0) {
        return error_set(error, STATUS_UNSUPPORTED,
                         "partial_rotary_factor turns %d of a head's dimensions, which must be a "
                         "positive multiple of %d",
                         rotated, BACKEND_WIDTH_UNIT);
    }
    rope->pairs = rotated / 2;
    return STATUS_OK;
}

// In float32, as the models were trained: a far position magnifies any other rounding.
float rope_unscaled_frequency(const Rope *rope, int32_t pair) {
    return 1 / powf((float)rope->recipe.theta, (float)pair / (float)rope->pairs);
}

Status rope_read(const json_t *config, const ModelShape *shape, int32_t head_size, Rope *rope,
                 Error *error) {
    const char *section = NULL;
    const json_t *fields = NULL;
    *rope = (Rope){.scale = 1, .context = shape->context};
    rope->recipe = (RopeRecipe){
        .type = "default",
        .theta = shape->rope_theta,
        .share = shape->rotated_share > 0 ? shape->rotated_share : 1,
        .trained_context = shape->context,
        .beta_fast = YARN_BETA_FAST,
        .beta_slow = YARN_BETA_SLOW,
        .whole_pairs = true,
    };
    TRY(find_fields(config, &section, &fields, error));
    TRY(read_shared_fields(config, fields, &rope->recipe, error));
    TRY(count_pairs(fields, shape, head_size, rope, error));
    for (int32_t pair = 0; pair < rope->pairs; pair++) {
        rope->frequencies[pair] = rope_unscaled_frequency(rope, pair);
    }
    return error_wrap(error, apply_scaling(fields, rope, error), "%s", section);
}

Status rope_divide(Rope *rope, const HostTensor *divisors, Error *error) {
    float values[COUNT_OF(rope->frequencies)];
    format_unpack(divisors->format, divisors->data, rope->pairs, values);
    for (int32_t pair = 0; pair < rope->pairs; pair++) {
        if (!isnormal(values[pair]) || values[pair] < 0) {
            return error_set(error, STATUS_INVALID, "tensor %s must hold positive numbers",
                             divisors->name);
        }
        rope->frequencies[pair] /= values[pair];
    }
    return STATUS_OK;
}
