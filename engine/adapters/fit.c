#include "engine/adapters/fit.h"

#include <fnmatch.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "engine/adapters/placement.h"
#include "kernels/lora.h"

typedef enum {
    UNTAKEN_REFUSED,
    UNTAKEN_IN_VISION, // It is of no account unless the model takes images.
    UNTAKEN_UNUSED,
} Untaken;

// The first that matches the short name of a module that no matrix took.
static const struct {
    const char *pattern;
    Untaken kind;
    const char *cause;
} UNTAKEN[] = {
    {"?(embed_)audio*", UNTAKEN_UNUSED, NULL},
    {"@(vis*|embed_vision*|multi_modal_projector*|connector*)", UNTAKEN_IN_VISION,
     "LoRA in the picture encoder is not supported: --language-model-only serves the rest"},
    {"*.experts?(.*)", UNTAKEN_REFUSED, "LoRA on routed experts is not supported"},
    {"*.kv_b_proj", UNTAKEN_REFUSED, "LoRA on latent attention's kv_b_proj is not supported"},
    {"*conv?(1d)", UNTAKEN_REFUSED, "LoRA on a convolution is not supported"},
    {"*", UNTAKEN_REFUSED, "the model has no such linear layer"},
};

typedef struct {
    const AdapterBase *base;
    Peft *peft;
    Error *error;
} Fitter;

// An embedding is no linear layer, but one that is tied is also the head.
static bool is_linear(const AdapterBase *base, const NamedMatrix *named) {
    bool is_head = base->architecture->tied_embeddings && base->weights->head != NULL;
    return named->roles[0] == ROLE_EMBEDDING ? is_head : named->roles[0] != ROLE_PLE_TABLE;
}

size_t fit_slot_bytes(const AdapterBase *base, int32_t rank) {
    const NamedMatrices *all = &base->weights->named;
    size_t bytes = lora_empty_bytes(base->instance);
    for (const NamedMatrix *named = all->items; named < all->items + all->count; named++) {
        bytes +=
            is_linear(base, named) ? lora_matrix_bytes(base->instance, &named->shape, rank) : 0;
    }
    return ROUND_UP(bytes, BACKEND_ALIGNMENT);
}

static PeftModule *find_module(const Fitter *fitter, int32_t layer, TensorRole role) {
    const Family *family = fitter->base->architecture->family;
    const TensorSpec *spec =
        tensors_find(family->tensors, role == ROLE_EMBEDDING ? ROLE_HEAD : role);
    PeftModule *module = NULL;
    for (int is_aliased = 0; spec != NULL && module == NULL && is_aliased < 2; is_aliased++) {
        TensorName name = loader_module_name(family, spec, layer, is_aliased);
        module = peft_find(fitter->peft, peft_short_name(name.text));
    }
    return module;
}

static float *unpack(const HostTensor *tensor) {
    size_t count = (size_t)tensor->rows * tensor->columns;
    float *values = memory_allocate(count, sizeof *values);
    format_unpack(tensor->format, tensor->data, count, values);
    return values;
}

static float *read_a(const Placement *placement, const HostTensor *a) {
    AUTO_FREE int32_t *inputs = placement_inputs(placement);
    AUTO_FREE float *stored = unpack(a);
    float *values = memory_allocate(a->rows, a->columns * sizeof *values);
    for (size_t row = 0; row < (size_t)a->rows * a->columns; row += a->columns) {
        for (int32_t i = 0; i < a->columns; i++) {
            values[row + i] = stored[row + inputs[i]];
        }
    }
    return values;
}

static float *read_b(const Placement *placement, const HostTensor *b, float scale) {
    AUTO_FREE int32_t *outputs = placement_outputs(placement);
    AUTO_FREE float *stored = unpack(b);
    size_t count = placement->named->shape.part_outputs[placement->part];
    size_t rank = b->columns;
    float *values = memory_allocate(rank * count, sizeof *values);
    for (size_t row = 0; row < rank; row++) {
        for (size_t i = 0; i < count; i++) {
            values[row * count + i] = scale * stored[outputs[i] * rank + row];
        }
    }
    return values;
}

static bool are_finite(const float *values, size_t count) {
    bool all = true;
    for (size_t i = 0; i < count; i++) {
        all &= isfinite(values[i]);
    }
    return all;
}

// `parts` are the matrix's. The caller frees their numbers, even if this fails.
static Status read_part(const Fitter *fitter, const Placement *placement, const PeftModule *module,
                        LoraFactors *parts) {
    const Matrix *matrix = &placement->named->shape;
    int32_t own_outputs = matrix->part_outputs[placement->part];
    int32_t outputs = placement->is_joined ? matrix->outputs : own_outputs;
    if (module->a.columns != matrix->inputs || module->b.rows != outputs) {
        return error_set(fitter->error, STATUS_INVALID,
                         "has %d inputs and %d outputs, but the model's has %d and %d",
                         module->a.columns, module->b.rows, matrix->inputs, outputs);
    }
    double scale = 0;
    TRY(peft_scale(fitter->peft, module, &scale, fitter->error));
    int32_t rank = module->a.rows;
    if (rank > fitter->base->instance->limits.adapter_rank) {
        return error_set(fitter->error, STATUS_TOO_LARGE,
                         "has a rank of %d, but --max-lora-rank is %d", rank,
                         fitter->base->instance->limits.adapter_rank);
    }
    LoraFactors *part = &parts[placement->part];
    part->a = placement->is_joined && part > parts ? parts->a : read_a(placement, &module->a);
    part->b = read_b(placement, &module->b, (float)scale);
    part->rank = rank;
    if (!are_finite(part->a, (size_t)rank * matrix->inputs) ||
        !are_finite(part->b, (size_t)rank * own_outputs)) {
        return error_set(fitter->error, STATUS_INVALID, "has a weight that is not finite");
    }
    return STATUS_OK;
}

static Status read_parts(const Fitter *fitter, const NamedMatrix *named, LoraFactors *parts) {
    const AdapterBase *base = fitter->base;
    TensorRole role = placement_joined_role(named->roles[0]);
    PeftModule *joined = role != named->roles[0] ? find_module(fitter, named->layer, role) : NULL;
    for (int32_t i = 0; i < named->shape.part_count; i++) {
        PeftModule *module =
            joined != NULL ? joined : find_module(fitter, named->layer, named->roles[i]);
        if (module != NULL) {
            Placement placement = {base->architecture, named, i, joined != NULL};
            TRY(error_wrap(fitter->error, read_part(fitter, &placement, module, parts), "%s",
                           module->name));
            module->is_taken = true;
        }
    }
    return STATUS_OK;
}

static Status fit_matrix(const Fitter *fitter, const NamedMatrix *named, Bytes *adapter) {
    LoraFactors parts[MATRIX_MAX_PARTS] = {0};
    Status status = read_parts(fitter, named, parts);
    if (status == STATUS_OK) {
        lora_append(fitter->base->instance, &named->shape, parts, adapter);
    }
    for (int32_t i = MATRIX_MAX_PARTS - 1; i >= 0; i--) {
        free(i == 0 || parts[i].a != parts->a ? (float *)parts[i].a : NULL);
        free((float *)parts[i].b);
    }
    return status;
}

// Forgets the adapter's copy of the module, if it is the same as the base's.
static void check_copy(const Fitter *fitter, const NamedMatrix *named, TensorRole role) {
    const Family *family = fitter->base->architecture->family;
    TensorName module =
        loader_module_name(family, tensors_find(family->tensors, role), LOADER_NO_LAYER, true);
    const char *name = json_string_value(json_object_get(fitter->peft->copies, module.text));
    HostTensor copy;
    if (name != NULL &&
        checkpoint_find(&fitter->peft->checkpoint, name, &copy, &(Error){0}) == STATUS_OK &&
        checkpoint_fingerprint(&copy) == named->fingerprint) {
        json_object_del(fitter->peft->copies, module.text);
    }
}

Status fit_adapter(const AdapterBase *base, Peft *peft, Bytes *adapter, Error *error) {
    const NamedMatrices *all = &base->weights->named;
    Fitter fitter = {base, peft, error};
    lora_begin(base->instance, adapter);
    for (const NamedMatrix *named = all->items; named < all->items + all->count; named++) {
        TRY(is_linear(base, named) ? fit_matrix(&fitter, named, adapter) : STATUS_OK);
        if (named->fingerprint != 0) {
            bool is_tied = named->roles[0] == ROLE_EMBEDDING && base->architecture->tied_embeddings;
            check_copy(&fitter, named, named->roles[0]);
            check_copy(&fitter, named, is_tied ? ROLE_HEAD : named->roles[0]);
        }
    }
    bytes_shrink(adapter);
    return STATUS_OK;
}

// B starts as zeros, and stays so in a module that training never reached.
static bool is_untrained(const PeftModule *module) {
    size_t count = (size_t)module->b.rows * module->b.columns;
    float value = 0;
    for (size_t i = 0; i < count && value == 0; i++) {
        format_unpack(module->b.format, tensor_address(&module->b, i), 1, &value);
    }
    return value == 0;
}

Status fit_check_rest(const Peft *peft, bool takes_images, Error *error) {
    const json_t *copy = json_object_iter_value(json_object_iter(peft->copies));
    if (copy != NULL) {
        return error_set(error, STATUS_UNSUPPORTED,
                         "tensor %s would replace the base's, which is not supported; if it was "
                         "not trained, save the adapter with save_embedding_layers=False",
                         json_string_value(copy));
    }
    bool has_taken = false;
    for (size_t i = 0; i < peft->modules.count; i++) {
        const PeftModule *module = &peft->modules.items[i];
        has_taken |= module->is_taken;
        if (module->is_taken || is_untrained(module)) {
            continue;
        }
        size_t rule = 0;
        while (fnmatch(UNTAKEN[rule].pattern, peft_short_name(module->name), FNM_EXTMATCH) != 0) {
            rule++;
        }
        Untaken kind = UNTAKEN[rule].kind;
        if (kind == UNTAKEN_REFUSED || (kind == UNTAKEN_IN_VISION && takes_images)) {
            return error_set(error, STATUS_UNSUPPORTED, "%s: %s", module->name,
                             UNTAKEN[rule].cause);
        }
    }
    return has_taken ? STATUS_OK
                     : error_set(error, STATUS_INVALID, "it adapts none of the model's layers");
}
