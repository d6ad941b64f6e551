#include "engine/adapters/placement.h"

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

static LinearLayout arrange(const Placement *placement, TensorRole role, bool is_tiled) {
    const Architecture *architecture = placement->architecture;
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

int32_t *placement_outputs(const Placement *placement) {
    const Matrix *matrix = &placement->named->shape;
    TensorRole role = placement->named->roles[placement->part];
    int32_t first = 0;
    for (int32_t i = 0; placement->is_joined && i < placement->part; i++) {
        first += matrix->part_outputs[i];
    }
    int32_t *outputs = count_from(first, matrix->part_outputs[placement->part]);
    InputRun run = inputs_of(role);
    if (run.count > 0 && (placement->is_joined || placement->named->is_tiled)) {
        TensorRole own =
            placement->is_joined ? placement_joined_role(placement->named->roles[0]) : role;
        LinearLayout to = arrange(placement, role, placement->named->is_tiled);
        LinearLayout from = arrange(placement, own, false);
        for (int32_t i = 0; i < run.count; i++) {
            map_input(&to, &from, run.first[i], outputs);
        }
    }
    return outputs;
}

int32_t *placement_inputs(const Placement *placement) {
    int32_t *inputs = count_from(0, placement->named->shape.inputs);
    if (placement->named->roles[0] == ROLE_LINEAR_OUTPUT && placement->named->is_tiled) {
        // They lie as the gates do.
        LinearLayout to = arrange(placement, ROLE_LINEAR_GATES, true);
        LinearLayout from = arrange(placement, ROLE_LINEAR_GATES, false);
        map_input(&to, &from, LINEAR_GATE, inputs);
    }
    return inputs;
}
