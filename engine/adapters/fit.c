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

// [rank][input_count]
static float *read_a(const Placement *placement, const HostTensor *a) {
    size_t count = placement->input_count;
    AUTO_FREE float *stored = memory_allocate(count, sizeof *stored);
    float *values = memory_allocate(a->rows * count, sizeof *values);
    for (size_t row = 0; row < (size_t)a->rows; row++) {
        format_unpack(a->format, tensor_address(a, row * count), count, stored);
        for (size_t i = 0; i < count; i++) {
            values[row * count + i] = stored[placement->inputs[i]];
        }
    }
    return values;
}

// [rank][output_count]
static float *read_b(const Placement *placement, const HostTensor *b, float scale) {
    size_t count = placement->output_count;
    size_t rank = b->columns;
    AUTO_FREE float *stored = memory_allocate(count * rank, sizeof *stored);
    for (size_t i = 0; i < count; i++) {
        format_unpack(b->format, tensor_address(b, placement->outputs[i] * rank), rank,
                      stored + i * rank);
    }
    float *values = memory_allocate(rank * count, sizeof *values);
    for (size_t row = 0; row < rank; row++) {
        for (size_t i = 0; i < count; i++) {
            values[row * count + i] = scale * stored[i * rank + row];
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

// `shared` is an A that has been read already, or NULL. The caller frees the part's numbers, even
// if this fails.
static Status read_part(const Fitter *fitter, const Placement *placement, const PeftModule *module,
                        const float *shared, LoraFactors *part) {
    if (module->a.columns != placement->input_count ||
        module->b.rows != placement->module_outputs) {
        return error_set(fitter->error, STATUS_INVALID,
                         "has %d inputs and %d outputs, but the model's has %d and %d",
                         module->a.columns, module->b.rows, placement->input_count,
                         placement->module_outputs);
    }
    int32_t rank = module->a.rows;
    int32_t most = fitter->base->instance->limits.adapter_rank;
    if (rank > most) {
        return error_set(fitter->error, STATUS_TOO_LARGE,
                         "has a rank of %d, but --max-lora-rank is %d", rank, most);
    }
    const float *a = shared != NULL ? shared : read_a(placement, &module->a);
    const float *b = read_b(placement, &module->b, module->scale);
    *part = placement->is_transposed ? (LoraFactors){b, a, rank} : (LoraFactors){a, b, rank};
    if (!are_finite(a, (size_t)rank * placement->input_count) ||
        !are_finite(b, (size_t)rank * placement->output_count)) {
        return error_set(fitter->error, STATUS_INVALID, "has a weight that is not finite");
    }
    return STATUS_OK;
}

static Status read_parts(const Fitter *fitter, const NamedMatrix *named, LoraFactors *parts) {
    TensorRole role = placement_joined_role(named->roles[0]);
    PeftModule *joined = role != named->roles[0] ? find_module(fitter, named->layer, role) : NULL;
    for (int32_t i = 0; i < named->shape.part_count; i++) {
        PeftModule *module =
            joined != NULL ? joined : find_module(fitter, named->layer, named->roles[i]);
        if (module == NULL) {
            continue;
        }
        AUTO(placement_free)
        Placement placement = placement_of(fitter->base->architecture, named, i, joined != NULL);
        Status status = peft_take(fitter->peft, module, fitter->error);
        if (status == STATUS_OK) {
            status =
                read_part(fitter, &placement, module, joined != NULL ? parts->a : NULL, &parts[i]);
        }
        TRY(error_wrap(fitter->error, status, "%s", module->name));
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
