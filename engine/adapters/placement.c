#include "engine/adapters/placement.h"

#include <stdlib.h>

#include "config/base/memory.h"

// The run of Gated DeltaNet's inputs that a tensor holds.
typedef struct {
    const LinearInput *first;
    int32_t count;
} InputRun;

TensorRole placement_joined_role(TensorRole role) {
    switch (role) {
    case ROLE_QUERY:
        return ROLE_QKV;
    case ROLE_GATE:
        return ROLE_GATE_UP;
    case ROLE_SHARED_GATE:
        return ROLE_SHARED_GATE_UP;
    case ROLE_LINEAR_QKV:
        return ROLE_LINEAR_INPUTS;
    case ROLE_LINEAR_BETAS:
        return ROLE_LINEAR_BETAS_STEPS;
    case ROLE_MLA_KEY_MAPS:
    case ROLE_MLA_VALUE_MAPS:
        return ROLE_MLA_MAPS;
    default:
        return role;
    }
}

static InputRun inputs_of(TensorRole role) {
    static const LinearInput order[] = {LINEAR_QUERY, LINEAR_KEY,  LINEAR_VALUE,
                                        LINEAR_GATE,  LINEAR_BETA, LINEAR_STEP};
    static const InputRun runs[] = {
        [ROLE_LINEAR_INPUTS] = {order, 4},    [ROLE_LINEAR_QKV] = {order, 3},
        [ROLE_LINEAR_GATES] = {order + 3, 1}, [ROLE_LINEAR_BETAS_STEPS] = {order + 4, 2},
        [ROLE_LINEAR_BETAS] = {order + 4, 1}, [ROLE_LINEAR_STEPS] = {order + 5, 1},
    };
    return role < COUNT_OF(runs) ? runs[role] : (InputRun){0};
}

static LinearLayout arrange(const Architecture *architecture, TensorRole role, bool is_tiled) {
    LinearLayout layout = {architecture->shape.linear, .is_tiled = is_tiled};
    bool by_group = tensors_find(architecture->family->tensors, role)->flags & TENSOR_BY_GROUP;
    linear_arrange(&layout, inputs_of(role).first, inputs_of(role).count, by_group);
    return layout;
}

// For each number of an input in the layout `to`, gives its place in `from`.
static void map_input(const LinearLayout *to, const LinearLayout *from, LinearInput input,
                      int32_t *places) {
    for (int32_t group = 0; group < to->shape.groups; group++) {
        for (int32_t member = 0; member < linear_group_heads(&to->shape); member++) {
            int32_t target = linear_column(to, input, linear_head(to, group, member));
            int32_t source = linear_column(from, input, linear_head(from, group, member));
            for (int32_t i = 0; i < linear_size(&to->shape, input); i++) {
                places[target + i] = source + i;
            }
        }
    }
}

static int32_t *count_from(int32_t first, int32_t count) {
    int32_t *numbers = memory_allocate(count, sizeof *numbers);
    for (int32_t i = 0; i < count; i++) {
        numbers[i] = first + i;
    }
    return numbers;
}

// transformers has each head's map from the latent to keys, and then its map to values. The first
// is loaded transposed, to take a query to the latent.
static Placement place_head_map(const LayerShape *layer, const NamedMatrix *named) {
    bool is_keys = named->roles[0] == ROLE_MLA_KEY_MAPS;
    int32_t both = layer->own_key_size + layer->value_size;
    int32_t count = is_keys ? layer->own_key_size : layer->value_size;
    return (Placement){
        .module_outputs = layer->query_heads * both,
        .outputs = count_from(named->member * both + (is_keys ? 0 : layer->own_key_size), count),
        .output_count = count,
        .inputs = count_from(0, layer->latent_size),
        .input_count = layer->latent_size,
        .is_transposed = is_keys,
    };
}

// GGUF may part Gated DeltaNet's inputs, and put its heads in another order.
static void reorder_heads(const Architecture *architecture, const NamedMatrix *named,
                          TensorRole role, TensorRole module, Placement *placement) {
    // The output matrix's inputs lie as the gates do.
    bool is_output = role == ROLE_LINEAR_OUTPUT;
    role = is_output ? ROLE_LINEAR_GATES : role;
    module = is_output ? role : module;
    InputRun run = inputs_of(role);
    for (int32_t i = 0; (named->is_tiled || role != module) && i < run.count; i++) {
        LinearLayout to = arrange(architecture, role, named->is_tiled);
        LinearLayout from = arrange(architecture, module, false);
        map_input(&to, &from, run.first[i], is_output ? placement->inputs : placement->outputs);
    }
}

Placement placement_of(const Architecture *architecture, const NamedMatrix *named, int32_t part,
                       bool is_joined) {
    const Matrix *matrix = &named->shape;
    TensorRole module = is_joined ? placement_joined_role(named->roles[0]) : named->roles[part];
    if (module == ROLE_MLA_MAPS) {
        return place_head_map(&architecture->layers[named->layer], named);
    }
    int32_t first = 0;
    for (int32_t i = 0; is_joined && i < part; i++) {
        first += matrix->part_outputs[i];
    }
    Placement placement = {
        .module_outputs = is_joined ? matrix->outputs : matrix->part_outputs[part],
        .outputs = count_from(first, matrix->part_outputs[part]),
        .output_count = matrix->part_outputs[part],
        .inputs = count_from(0, matrix->inputs),
        .input_count = matrix->inputs,
    };
    reorder_heads(architecture, named, named->roles[part], module, &placement);
    return placement;
}

void placement_free(Placement *placement) {
    free(placement->outputs);
    free(placement->inputs);
}
