#include "engine/layers/experts.h"

HostTensor experts_unweave(const TensorSpec *spec, const HostTensor *stack, int32_t experts,
                           int32_t parts, int32_t index, Strides *strides) {
    size_t outputs = stack->rows / experts;
    size_t inputs = stack->columns;
    Strides whole =
        format_is_quantized(stack->format) ? (Strides){inputs, 1} : (Strides){1, outputs};
    bool alternates = spec->flags & TENSOR_WOVEN;
    *strides = (Strides){(alternates ? parts : 1) * whole.row, whole.column};
    size_t first_output = index % parts * (alternates ? 1 : outputs / parts);
    size_t first = index / parts * outputs * inputs + first_output * whole.row;
    return (HostTensor){stack->name, stack->format, (int32_t)outputs / parts, stack->columns,
                        stack->data != NULL ? tensor_address(stack, first) : NULL};
}

static Status unweave_all(WeightLoader *loader, TensorRole role, const MatrixPart *whole,
                          int32_t count, MatrixPart *parts) {
    if (whole->weights.format == FORMAT_FP8) {
        return error_set(loader->error, STATUS_UNSUPPORTED,
                         "tensor %s: transposed experts cannot be in FP8", whole->weights.name);
    }
    int32_t experts = loader->sizes[DIM_EXPERTS];
    for (int32_t i = 0; i < count; i++) {
        Strides strides;
        HostTensor woven = experts_unweave(tensors_find(loader->tables, role), &whole->weights,
                                           experts, count / experts, i, &strides);
        parts[i] = *whole;
        parts[i].weights = woven;
        if (loader->instance != NULL && strides.row != (size_t)woven.columns) {
            size_t row_bytes = format_bytes(woven.format, woven.columns);
            char *rows = loader_allocate(loader, woven.rows, row_bytes);
            for (int32_t row = 0; row < woven.rows; row++) {
                strides_gather(&woven, strides, row, 0, woven.columns, rows + row * row_bytes);
            }
            parts[i].weights.data = rows;
        }
    }
    return STATUS_OK;
}

// `count` matrices that lie one after another in one tensor.
static Status find_stacked(WeightLoader *loader, TensorRole role, int32_t count, MatrixPart *parts,
                           size_t stride) {
    MatrixPart whole;
    TRY(loader_part(loader, role, &whole));
    if (loader_is_woven(loader, role)) {
        return unweave_all(loader, role, &whole, count, parts);
    }
    int32_t rows = whole.weights.rows / count;
    for (int32_t i = 0; i < count; i++) {
        TRY(loader_slice(loader, &whole, i * rows, rows, &parts[i * stride]));
    }
    return STATUS_OK;
}

// A matrix of each expert's: from their stack, or as they are published, in a tensor each.
static Status find_matrices(WeightLoader *loader, TensorRole apart, TensorRole stacked,
                            MatrixPart *parts, size_t stride) {
    int32_t count = loader->sizes[DIM_EXPERTS];
    if (loader->architecture->dummy_recipe != NULL || loader->checkpoint->metadata != NULL ||
        loader_has(loader, stacked)) {
        return find_stacked(loader, stacked, count, parts, stride);
    }
    for (loader->expert = 0; loader->expert < count; loader->expert++) {
        TRY(loader_part(loader, apart, &parts[loader->expert * stride]));
    }
    return STATUS_OK;
}

// Gives `together` neighbouring parts of each expert their biases, which alternate in the tensor.
static Status find_biases(WeightLoader *loader, TensorRole role, int32_t together,
                          MatrixPart *parts, size_t stride) {
    float *stored = NULL;
    size_t count = 0;
    TRY(loader_read(loader, role, &stored, &count));
    int32_t outputs = parts->weights.rows;
    for (int32_t i = 0; i < loader->sizes[DIM_EXPERTS] * together; i++) {
        const float *first = stored + (size_t)(i - i % together) * outputs + i % together;
        float *biases = loader_allocate(loader, outputs, sizeof *biases);
        for (int32_t output = 0; output < outputs; output++) {
            biases[output] = first[output * together];
        }
        parts[i * stride].bias = (HostTensor){parts->weights.name, FORMAT_F32, 1, outputs, biases};
    }
    return STATUS_OK;
}

static Status find_gates_and_ups(WeightLoader *loader, MatrixPart *parts) {
    if (loader_has(loader, ROLE_STACKED_GATE_UP)) {
        TRY(find_stacked(loader, ROLE_STACKED_GATE_UP, 2 * loader->sizes[DIM_EXPERTS], parts, 1));
    } else {
        TRY(find_matrices(loader, ROLE_EXPERT_GATE, ROLE_STACKED_GATE, parts, 2));
        TRY(find_matrices(loader, ROLE_EXPERT_UP, ROLE_STACKED_UP, parts + 1, 2));
    }
    if (!loader_layer(loader)->expert_bias) {
        return STATUS_OK;
    }
    if (loader->checkpoint->metadata == NULL) {
        return find_biases(loader, ROLE_GATE_UP_BIASES, 2, parts, 1);
    }
    TRY(find_biases(loader, ROLE_GATE_BIASES, 1, parts, 2));
    return find_biases(loader, ROLE_UP_BIASES, 1, parts + 1, 2);
}

static bool shared_is_like(const WeightLoader *loader, const MatrixPart *ups,
                           const MatrixPart *downs) {
    const LayerShape *shape = loader_layer(loader);
    return shape->mlp_width == loader->sizes[DIM_EXPERT] && !shape->norms_experts &&
           loader_is_like(loader, ROLE_SHARED_GATE, &ups[0]) &&
           loader_is_like(loader, ROLE_SHARED_UP, &ups[1]) &&
           loader_is_like(loader, ROLE_SHARED_DOWN, downs);
}

Status experts_load(WeightLoader *loader, Moe *experts) {
    int32_t count = loader->sizes[DIM_EXPERTS];
    MatrixPart *ups = loader_allocate(loader, (size_t)2 * (count + 1), sizeof *ups);
    MatrixPart *downs = loader_allocate(loader, (size_t)count + 1, sizeof *downs);
    bool is_gated = experts->activation == ACTIVATION_NONE;
    TRY(is_gated ? find_gates_and_ups(loader, ups)
                 : find_matrices(loader, ROLE_EXPERT_UP, ROLE_STACKED_UP, ups, 1));
    TRY(find_matrices(loader, ROLE_EXPERT_DOWN, ROLE_STACKED_DOWN, downs, 1));
    if (loader_layer(loader)->expert_bias) {
        TRY(find_biases(loader, ROLE_DOWN_BIASES, 1, downs, 1));
    }
    if (is_gated && !loader->architecture->takes_adapters && shared_is_like(loader, ups, downs)) {
        TRY(loader_part(loader, ROLE_SHARED_GATE, &ups[2 * count]));
        TRY(loader_part(loader, ROLE_SHARED_UP, &ups[2 * count + 1]));
        TRY(loader_part(loader, ROLE_SHARED_DOWN, &downs[count++]));
        experts->shared.is_member = loader->needs.has_shared_member = true;
    }
    TRY(loader_group(loader, is_gated ? MATRIX_GATE_UP : MATRIX_STACKED, ups, count,
                     &experts->gate_up));
    return loader_group(loader, MATRIX_STACKED, downs, count, &experts->down);
}
