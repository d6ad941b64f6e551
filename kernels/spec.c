#include "kernels/spec.h"

#include "config/base/numbers.h"

size_t step_page_numbers(const StepLimits *limits) {
    size_t most = 0;
    for (int32_t i = 0; i < limits->attention_count; i++) {
        most = MAX(most, limits->attention[i].offset + spec_token_numbers(&limits->attention[i]));
    }
    return most * limits->block_size;
}

AttentionSpec step_largest_mla(const StepLimits *limits) {
    AttentionSpec most = {0};
    for (int32_t i = 0; i < limits->attention_count; i++) {
        const AttentionSpec *spec = &limits->attention[i];
        most.query_heads = MAX(most.query_heads, spec->latent_size > 0 ? spec->query_heads : 0);
        most.latent_size = MAX(most.latent_size, spec->latent_size);
    }
    return most;
}
