#include "engine/layers/positions.h"

#include "config/base/numbers.h"

Status positions_load(WeightLoader *loader, View *table) {
    const ModelShape *shape = &loader->architecture->shape;
    float *positions = NULL;
    float *types = NULL;
    size_t count = 0;
    loader->sizes[DIM_POSITIONS] = shape->positions;
    loader->sizes[DIM_TOKEN_TYPES] = shape->token_types;
    TRY(loader_read(loader, ROLE_TOKEN_TYPES, &types, &count));
    TRY(loader_read(loader, ROLE_POSITIONS, &positions, &count));
    size_t total = MIN(shape->token_types, 2) * count;
    float *sums = loader_allocate(loader, total, sizeof *sums);
    for (size_t i = 0; i < total && loader->instance != NULL; i++) {
        sums[i] = positions[i % count] + types[i / count * shape->hidden + i % shape->hidden];
    }
    return loader_upload(loader, sums, total, table);
}

void positions_place(const ModelShape *shape, const int32_t *tokens, int32_t count,
                     int32_t second_text, StepPlace *places) {
    int32_t padding = shape->padding_token;
    int32_t next = padding + 1;
    for (int32_t i = 0; i < count; i++) {
        bool is_second = shape->token_types > 1 && second_text > 0 && i >= second_text;
        int32_t position = tokens[i] == padding ? padding : next++;
        places[i] = step_text_place(position + (is_second ? shape->positions : 0));
    }
}
