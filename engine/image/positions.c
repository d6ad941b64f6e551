// An encoder has learnt embeddings for the places of a square, or for rows and columns apart.
#include <math.h>
#include <stdlib.h>

#include "config/base/numbers.h"
#include "engine/image/encoder.h"

// Each point lies between four of the square's, and its corners are the square's.
static void stretch(const float *square, int32_t side, int32_t depth, Size to, float *stretched) {
    for (int64_t point = 0; point < size_area(to); point++, stretched += depth) {
        lldiv_t place = lldiv(point, to.width);
        double x = (double)place.rem * (side - 1) / MAX(to.width - 1, 1);
        double y = (double)place.quot * (side - 1) / MAX(to.height - 1, 1);
        for (int32_t row = (int32_t)y; row < y + 1; row++) {
            for (int32_t column = (int32_t)x; column < x + 1; column++) {
                float weight = (float)((1 - fabs(x - column)) * (1 - fabs(y - row)));
                const float *source = square + ((size_t)row * side + column) * depth;
                for (int32_t i = 0; i < depth; i++) {
                    stretched[i] += weight * source[i];
                }
            }
        }
    }
}

static void add_axes(const float *axes, int32_t side, size_t depth, Size shape, float *grid) {
    for (int32_t y = 0; y < shape.height; y++) {
        for (int32_t x = 0; x < shape.width; x++) {
            for (size_t i = 0; i < depth; i++) {
                *grid++ = axes[x * depth + i] + axes[(side + y) * depth + i];
            }
        }
    }
}

void encoder_find_positions(const EncoderDescription *description, const EncoderWeights *weights,
                            Size shape, float *grid) {
    int32_t side = weights->position_side;
    int32_t hidden = description->hidden;
    if (weights->has_axes) {
        add_axes(weights->positions, side, hidden, shape, grid);
    } else if (description->family->aligns_corners) {
        stretch(weights->positions, side, hidden, shape, grid);
    } else {
        grid_resize(weights->positions, (Size){side, side}, hidden, shape, FILTER_BILINEAR, grid);
    }
}
