#include "engine/quantize/arrange.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"
#include "engine/architecture/quant_recipe.h"
#include "engine/layers/experts.h"

// One of the model's tensors, on its way into the arrangement.
typedef struct {
    Arrangement *arrangement;
    const Model *model;
    const QuantRecipe *recipe;
    const UsedTensor *item;
} Arranger;

static PackedTensor *add_tensor(Arrangement *arrangement, const char *name) {
    arrangement->tensors = memory_grow(arrangement->tensors, &arrangement->capacity,
                                       arrangement->count + 1, sizeof(PackedTensor));
    PackedTensor *tensor = &arrangement->tensors[arrangement->count++];
    *tensor = (PackedTensor){.format = FORMAT_F32, .matrices = 1};
    snprintf(tensor->name.text, sizeof tensor->name.text, "%s", name);
    return tensor;
}

static void add_piece(PackedTensor *tensor, HostTensor piece) {
    MEMORY_APPEND(tensor->pieces, tensor->piece_count, tensor->piece_capacity, piece);
}

// Begins the tensor that has this role in the item's layer.
static PackedTensor *begin(const Arranger *arranger, TensorRole role, int32_t matrices,
                           int32_t columns) {
    const UsedTensor *item = arranger->item;
    const TensorSpec *spec = tensors_find(arranger->model->architecture.family->tensors, role);
    TensorName name =
        role == item->spec->role ? item->gguf_name : loader_gguf_name(spec, item->layer, "weight");
    PackedTensor *tensor = add_tensor(arranger->arrangement, name.text);
    tensor->matrices = matrices;
    if (item->is_matrix) {
        HostTensor listed = {name.text, item->host.format, item->host.rows, columns, NULL};
        tensor->format =
            quant_recipe_choose(arranger->recipe, &arranger->model->architecture, &listed);
    }
    return tensor;
}

// The item is cut into `count` equal runs of rows. Adds `rows` of each, from its row `first`.
static void add_slices(PackedTensor *tensor, const UsedTensor *item, int32_t count, int32_t first,
                       int32_t rows) {
    const HostTensor *whole = &item->host;
    for (int32_t i = 0; i < count; i++) {
        HostTensor slice = *whole;
        slice.rows = rows;
        slice.data =
            tensor_address(whole, (size_t)(i * (whole->rows / count) + first) * whole->columns);
        add_piece(tensor, slice);
    }
}

// Gives the tensor numbers of its own, for the caller to fill in.
static float *add_computed(PackedTensor *tensor, const UsedTensor *item, int32_t rows,
                           int32_t columns) {
    tensor->computed = memory_allocate((size_t)rows * columns, sizeof(float));
    add_piece(tensor, (HostTensor){item->host.name, FORMAT_F32, rows, columns, tensor->computed});
    return tensor->computed;
}

static void part_gate_and_up(const Arranger *arranger) {
    const ModelShape *shape = &arranger->model->architecture.shape;
    for (int32_t i = 0; i < 2; i++) {
        PackedTensor *tensor =
            begin(arranger, ROLE_STACKED_GATE + i, shape->experts, shape->hidden);
        add_slices(tensor, arranger->item, shape->experts, i * shape->expert_width,
                   shape->expert_width);
    }
}

// Into `parts` stacks, whose roles begin with `first`.
static void unweave(const Arranger *arranger, TensorRole first, int32_t parts) {
    const HostTensor *stack = &arranger->item->host;
    int32_t experts = arranger->model->architecture.shape.experts;
    for (int32_t part = 0; part < parts; part++) {
        PackedTensor *tensor = begin(arranger, first + part, experts, stack->columns);
        for (int32_t i = part; i < experts * parts; i += parts) {
            add_piece(tensor, experts_unweave(arranger->item->spec, stack, experts, parts, i,
                                              &tensor->strides));
        }
    }
}

static void part_biases(const Arranger *arranger) {
    const ModelShape *shape = &arranger->model->architecture.shape;
    const HostTensor *both = &arranger->item->host;
    for (int32_t part = 0; part < 2; part++) {
        PackedTensor *tensor = begin(arranger, ROLE_GATE_BIASES + part, 1, shape->expert_width);
        float *biases = add_computed(tensor, arranger->item, shape->experts, shape->expert_width);
        for (size_t i = 0; i < (size_t)shape->experts * shape->expert_width; i++) {
            format_unpack(both->format, tensor_address(both, 2 * i + part), 1, &biases[i]);
        }
    }
}

static void remove_offset(const Arranger *arranger) {
    const UsedTensor *item = arranger->item;
    int32_t width = item->host.columns;
    float *weights = add_computed(begin(arranger, item->spec->role, 1, width), item, 1, width);
    format_unpack(item->host.format, item->host.data, width, weights);
    for (int32_t i = 0; i < width; i++) {
        weights[i] += 1;
    }
}

static void part_mlp(const Arranger *arranger, TensorRole gate) {
    const HostTensor *both = &arranger->item->host;
    for (int32_t i = 0; i < 2; i++) {
        add_slices(begin(arranger, gate + i, 1, both->columns), arranger->item, 1,
                   i * both->rows / 2, both->rows / 2);
    }
}

// An expert's own matrix follows the one before it.
static void stack_experts(const Arranger *arranger) {
    const UsedTensor *item = arranger->item;
    PackedTensor *tensor = &arranger->arrangement->tensors[arranger->arrangement->count - 1];
    if (strcmp(tensor->name.text, item->gguf_name.text) != 0) {
        int32_t experts = arranger->model->architecture.shape.experts;
        tensor = begin(arranger, arranger->item->spec->role, experts, item->host.columns);
    }
    add_piece(tensor, item->host);
}

static const LayerShape *layer_of(const Arranger *arranger) {
    return &arranger->model->architecture.layers[arranger->item->layer];
}

static void part_latent_maps(const Arranger *arranger) {
    const LayerShape *layer = layer_of(arranger);
    const UsedTensor *item = arranger->item;
    int32_t heads = layer->query_heads;
    int32_t latent = layer->latent_size;
    int32_t own = layer->own_key_size;
    float *both = memory_allocate((size_t)item->host.rows * latent, sizeof *both);
    format_unpack(item->host.format, item->host.data, (size_t)item->host.rows * latent, both);
    PackedTensor *keys = begin(arranger, ROLE_MLA_KEY_MAPS, heads, own);
    latent_key_maps(layer, both, add_computed(keys, item, heads * latent, own));
    free(both);
    PackedTensor *values = begin(arranger, ROLE_MLA_VALUE_MAPS, heads, latent);
    add_slices(values, item, heads, own, layer->value_size);
}

static void part_convolution(const Arranger *arranger) {
    const UsedTensor *item = arranger->item;
    int32_t width = item->host.rows / 3;
    for (int32_t i = 0; i < 3; i++) {
        add_slices(begin(arranger, ROLE_KDA_QUERY_CONV + i, width, item->host.columns), item, 1,
                   i * width, width);
    }
}

// As it is, but listed as `matrices` runs of rows.
static PackedTensor *keep(const Arranger *arranger, int32_t matrices) {
    const UsedTensor *item = arranger->item;
    PackedTensor *tensor = begin(arranger, item->spec->role, matrices, item->host.columns);
    add_piece(tensor, item->host);
    return tensor;
}

static PackedTensor *compute_rates(const Arranger *arranger) {
    const UsedTensor *item = arranger->item;
    int32_t heads = layer_of(arranger)->query_heads;
    int32_t columns = item->spec->role == ROLE_KDA_RATES ? 1 : item->host.columns;
    PackedTensor *tensor = begin(arranger, item->spec->role, 1, columns);
    float *rates = add_computed(tensor, item, heads / columns, columns);
    format_unpack(item->host.format, item->host.data, heads, rates);
    for (int32_t head = 0; head < heads && arranger->model->checkpoint.metadata == NULL; head++) {
        rates[head] = -expf(rates[head]);
    }
    return tensor;
}

// Each group has a run of rows with all four inputs. GGUF has the gates apart, and each input
// whole. Keys and values are of one size.
static void part_linear_inputs(const Arranger *arranger) {
    static const LinearInput inputs[] = {LINEAR_QUERY, LINEAR_KEY, LINEAR_VALUE, LINEAR_GATE};
    const UsedTensor *item = arranger->item;
    LinearLayout layout = {.shape = arranger->model->architecture.shape.linear};
    linear_arrange(&layout, inputs, COUNT_OF(inputs), true);
    PackedTensor *tensor = begin(arranger, ROLE_LINEAR_QKV, 1, item->host.columns);
    for (LinearInput input = LINEAR_QUERY; input <= LINEAR_GATE; input++) {
        if (input == LINEAR_GATE) {
            tensor = begin(arranger, ROLE_LINEAR_GATES, 1, item->host.columns);
        }
        int32_t step = input <= LINEAR_KEY ? linear_group_heads(&layout.shape) : 1;
        for (int32_t head = 0; head < layout.shape.heads; head += step) {
            add_slices(tensor, item, 1, linear_column(&layout, input, head), layout.shape.key_size);
        }
    }
}

static void arrange_linear(const Arranger *arranger) {
    const Model *model = arranger->model;
    const LinearShape *shape = &model->architecture.shape.linear;
    const TensorSpec *spec = arranger->item->spec;
    TensorRole role = spec->role;
    bool is_folder = model->checkpoint.metadata == NULL;
    if (is_folder && role == ROLE_LINEAR_INPUTS && (spec->flags & TENSOR_BY_GROUP)) {
        part_linear_inputs(arranger);
        return;
    }
    PackedTensor *tensor = role == ROLE_LINEAR_RATES ? compute_rates(arranger) : keep(arranger, 1);
    if (is_folder && model->architecture.family->gguf.tiles_heads && spec->cut != DIM_NONE) {
        tensor->tiling = (HeadTiling){shape, spec->cut == DIM_HEADS ? 1 : shape->value_size,
                                      .moves_columns = role == ROLE_LINEAR_OUTPUT};
    }
}

static void arrange_item(const Arranger *arranger) {
    const UsedTensor *item = arranger->item;
    const Model *model = arranger->model;
    TensorRole role = item->spec->role;
    bool joins_gate_up = model->architecture.family->gguf.joins_gate_up;
    if (item->is_offset) {
        remove_offset(arranger);
    } else if (item->is_woven) {
        bool is_down = role == ROLE_STACKED_DOWN;
        unweave(arranger, is_down ? role : ROLE_STACKED_GATE, is_down ? 1 : 2);
    } else if (role == ROLE_GATE_UP_BIASES) {
        part_biases(arranger);
    } else if (role == ROLE_STACKED_GATE_UP && !joins_gate_up) {
        part_gate_and_up(arranger);
    } else if ((role == ROLE_GATE_UP || role == ROLE_SHARED_GATE_UP) && !joins_gate_up) {
        part_mlp(arranger, role == ROLE_GATE_UP ? ROLE_GATE : ROLE_SHARED_GATE);
    } else if (role_is_expert(role)) {
        stack_experts(arranger);
    } else if (role == ROLE_MLA_MAPS) {
        part_latent_maps(arranger);
    } else if (role == ROLE_MLA_KEY_MAPS || role == ROLE_MLA_VALUE_MAPS) {
        keep(arranger, layer_of(arranger)->query_heads);
    } else if (role == ROLE_KDA_CONV) {
        part_convolution(arranger);
    } else if (role >= ROLE_KDA_QUERY_CONV && role <= ROLE_KDA_VALUE_CONV) {
        keep(arranger, item->host.rows);
    } else if (role >= ROLE_LINEAR_INPUTS && role <= ROLE_LINEAR_OUTPUT) {
        arrange_linear(arranger);
    } else if (role == ROLE_KDA_RATES) {
        compute_rates(arranger);
    } else if ((item->spec->flags & TENSOR_PAIRED) && model->checkpoint.metadata == NULL &&
               model->architecture.family->gguf.interleaves_pairs) {
        keep(arranger, 1)->head_size = layer_of(arranger)->head_size;
    } else {
        keep(arranger, 1);
    }
}

void arrange_vector(Arrangement *arrangement, const HostTensor *vector) {
    add_piece(add_tensor(arrangement, vector->name), *vector);
}

void arrange_model(Arrangement *arrangement, const Model *model, const QuantRecipe *recipe) {
    for (size_t i = 0; i < model->tensors.count; i++) {
        arrange_item(&(Arranger){arrangement, model, recipe, &model->tensors.items[i]});
    }
}

void arrangement_free(Arrangement *arrangement) {
    for (size_t i = 0; i < arrangement->count; i++) {
        free(arrangement->tensors[i].pieces);
        free(arrangement->tensors[i].computed);
    }
    free(arrangement->tensors);
}
