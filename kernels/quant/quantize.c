// One search serves every format: fit each group freely, round the fits to what the format can
// store, and then choose the codes for the numbers as stored.
#include <math.h>

#include "config/base/numbers.h"
#include "kernels/quant/fit.h"

enum {
    FP4_SIZES = 8, // The codes after these are their negatives.
};

static float rounded_scale(const BlockLayout *layout, float scale) {
    const float largest_half = 65504;
    if (layout->scale_kind == SCALE_FLOAT) {
        return scale;
    }
    uint16_t half = 0;
    scale = fminf(fmaxf(scale, -largest_half), largest_half);
    format_pack(FORMAT_F16, &scale, 1, &half);
    format_unpack(FORMAT_F16, &half, 1, &scale);
    return scale;
}

// A model suffers more from an error in a large weight than from the same error in a small one.
static void find_importances(const float *weights, int size, float *importances) {
    double squares = 0;
    for (int i = 0; i < size; i++) {
        squares += (double)weights[i] * weights[i];
    }
    float inverse = squares > 0 ? (float)sqrt(size / squares) : 0;
    for (int i = 0; i < size; i++) {
        importances[i] = 1 + inverse * fabsf(weights[i]);
    }
}

static Grid stored_grid(const Block *block, int sub_scale, int sub_min) {
    return (Grid){block->scale * (float)sub_scale, block->min_scale * (float)sub_min};
}

// How many of `unit` make `value`, within the sub-scales' range.
static int count_units(float value, float unit, int lowest, int highest) {
    return unit == 0 ? 0 : (int)rintf(fminf(fmaxf(value / unit, (float)lowest), (float)highest));
}

// The nearest sub-scale and sub-min need not be the best, since the codes can make up for them.
static void choose_subs(const Group *group, Grid fit, Block *block, int index) {
    const BitArray *subs = &group->layout->subs;
    int lowest = -subs->zero;
    int highest = lowest + (1 << bit_array_width(subs)) - 1;
    int near_scale = count_units(fit.step, block->scale, lowest, highest);
    int near_min = count_units(fit.min, block->min_scale, 0, highest);
    int highest_min = group->layout->has_mins ? MIN(near_min + 1, highest) : 0;
    double least_error = INFINITY;
    for (int scale = MAX(near_scale - 1, lowest); scale <= MIN(near_scale + 1, highest); scale++) {
        for (int min = MAX(near_min - 1, 0); min <= highest_min; min++) {
            Grid grid = stored_grid(block, scale, min);
            LevelSums levels = group_round(group, grid);
            double error = group_error(group, &levels, grid);
            if (error < least_error) {
                least_error = error;
                block->sub_scales[index] = (int8_t)scale;
                block->sub_mins[index] = (int8_t)min;
            }
        }
    }
}

// The widest group gets the outermost sub-scale, and the one that lies lowest the largest sub-min.
static void fit_groups(const BlockLayout *layout, const float *weights, const float *importances,
                       Block *block) {
    int size = layout->group_size;
    Group groups[BLOCK_MAX_GROUPS];
    Grid fits[BLOCK_MAX_GROUPS];
    Grid outermost = {0};
    for (int i = 0; i < block_groups(layout); i++) {
        groups[i] = group_of(layout, weights + i * size, importances + i * size, size);
        fits[i] = group_fit(&groups[i]);
        outermost.step =
            fabsf(fits[i].step) > fabsf(outermost.step) ? fits[i].step : outermost.step;
        outermost.min = fmaxf(fits[i].min, outermost.min);
    }
    const BitArray *subs = &layout->subs;
    int outermost_sub = subs->zero > 0 ? -subs->zero : (1 << bit_array_width(subs)) - 1;
    block->scale = rounded_scale(layout, outermost.step / (float)outermost_sub);
    block->min_scale = rounded_scale(layout, outermost.min / (float)outermost_sub);
    for (int i = 0; i < block_groups(layout); i++) {
        choose_subs(&groups[i], fits[i], block, i);
        Grid grid = stored_grid(block, block->sub_scales[i], block->sub_mins[i]);
        group_write_codes(&groups[i], grid, block->codes + i * size);
    }
}

static void fit_whole(const BlockLayout *layout, const float *weights, const float *importances,
                      Block *block) {
    Group group = group_of(layout, weights, importances, layout->size);
    Grid fit = group_fit(&group);
    block->scale = rounded_scale(layout, fit.step);
    block->min_scale = rounded_scale(layout, -fit.min);
    memset(block->sub_scales, 1, sizeof block->sub_scales);
    memset(block->sub_mins, -layout->has_mins, sizeof block->sub_mins);
    group_write_codes(&group, stored_grid(block, 1, -1), block->codes);
}

// Sets the scales that reach a group's largest weight, and returns its step.
static float choose_fp4_step(const BlockLayout *layout, float largest, int group, Block *block) {
    const float row_scale = 0x1p-10f; // One block cannot know its row's. This suits any model.
    float step = fmaxf(largest / (float)layout->codebook[FP4_SIZES - 1], 0x1p-126f);
    if (!layout->has_fp8_subs) {
        block->sub_scales[group] = 1;
        block->scale = exp2f(ceilf(log2f(step)));
        return block->scale;
    }
    block->scale = row_scale;
    step /= row_scale;
    format_pack(FORMAT_FP8, &step, 1, &block->sub_scales[group]);
    format_unpack(FORMAT_FP8, &block->sub_scales[group], 1, &step);
    return step * row_scale;
}

// Only dummy weights are put in FP4, so there is no search.
static void round_to_fp4(const BlockLayout *layout, const float *weights, Block *block) {
    const int8_t *levels = layout->codebook;
    for (int first = 0; first < layout->size; first += layout->group_size) {
        float largest = 0;
        for (int i = first; i < first + layout->group_size; i++) {
            largest = fmaxf(largest, fabsf(weights[i]));
        }
        float step = choose_fp4_step(layout, largest, first / layout->group_size, block);
        for (int i = first; i < first + layout->group_size; i++) {
            int code = weights[i] < 0 ? FP4_SIZES : 0;
            for (int size = 1; size < FP4_SIZES; size++) {
                code += 2 * fabsf(weights[i]) > step * (float)(levels[size - 1] + levels[size]);
            }
            block->codes[i] = (uint8_t)code;
        }
    }
}

void block_quantize(const BlockLayout *layout, const float *weights, Block *block) {
    float importances[BLOCK_MAX_SIZE];
    find_importances(weights, layout->size, importances);
    *block = (Block){0};
    if (layout->scale_kind == SCALE_POWER || layout->has_fp8_subs) {
        round_to_fp4(layout, weights, block);
    } else if (block_has_subs(layout)) {
        fit_groups(layout, weights, importances, block);
    } else {
        fit_whole(layout, weights, importances, block);
    }
}
