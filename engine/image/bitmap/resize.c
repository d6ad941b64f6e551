// One axis at a time. Each new point is a weighted mean of the old ones around it, and the filter
// widens when shrinking, so that every old point counts.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "engine/image/bitmap/bitmap.h"

enum {
    // Pillow's figures. Its weights are fixed-point, and it rounds to bytes after each axis.
    WEIGHT_BITS = 22,

    LANES = 32, // Bytes summed together, so that the compiler uses vectors.
};

// The old points that make a new one.
typedef struct {
    int32_t first;
    int32_t count;
    const int32_t *weights;
} Window;

typedef struct {
    Window *windows; // One for each new point.
    int32_t *weights;
} Axis;

static const double RADII[] = {[FILTER_LANCZOS] = 3, [FILTER_BILINEAR] = 1, [FILTER_BICUBIC] = 2};

static double sinc(double x) {
    return x == 0 ? 1 : sin(M_PI * x) / (M_PI * x);
}

static double weigh(Filter filter, double distance) {
    double x = fabs(distance);
    if (x >= RADII[filter]) {
        return 0;
    }
    switch (filter) {
    case FILTER_LANCZOS:
        return sinc(x) * sinc(x / 3);
    case FILTER_BILINEAR:
        return 1 - x;
    default: // Catmull and Rom's spline.
        return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : ((2.5 - 0.5 * x) * x - 4) * x + 2;
    }
}

static Axis axis_create(int32_t from, int32_t to, Filter filter) {
    double step = (double)from / to;
    double spread = fmax(step, 1);
    double radius = RADII[filter] * spread;
    size_t widest = 2 * (size_t)ceil(radius) + 1;
    Axis axis = {memory_allocate(to, sizeof(Window)),
                 memory_allocate(to * widest, sizeof(int32_t))};
    AUTO_FREE double *exact = memory_allocate(widest, sizeof *exact);
    for (int32_t point = 0; point < to; point++) {
        double centre = (point + 0.5) * step;
        int32_t first = MAX((int32_t)(centre - radius + 0.5), 0);
        int32_t count = MIN((int32_t)(centre + radius + 0.5), from) - first;
        double total = 0;
        for (int32_t i = 0; i < count; i++) {
            exact[i] = weigh(filter, (first + i + 0.5 - centre) / spread);
            total += exact[i];
        }
        int32_t *weights = axis.weights + point * widest;
        for (int32_t i = 0; i < count; i++) {
            weights[i] = (int32_t)lround(ldexp(exact[i] / total, WEIGHT_BITS));
        }
        axis.windows[point] = (Window){first, count, weights};
    }
    return axis;
}

static void axis_free(Axis *axis) {
    free(axis->windows);
    free(axis->weights);
}

// `count` bytes side by side, each the mean of those `stride` apart. Inlined for each count.
static inline __attribute__((always_inline)) void mix(const uint8_t *old, size_t stride,
                                                      Window window, int count, uint8_t *mixed) {
    int32_t sums[LANES];
    for (int lane = 0; lane < count; lane++) {
        sums[lane] = 1 << (WEIGHT_BITS - 1);
    }
    old += window.first * stride;
    for (int32_t i = 0; i < window.count; i++, old += stride) {
#pragma GCC unroll 3
        for (int lane = 0; lane < count; lane++) {
            sums[lane] += old[lane] * window.weights[i];
        }
    }
    for (int lane = 0; lane < count; lane++) {
        mixed[lane] = (uint8_t)MIN(MAX(sums[lane] >> WEIGHT_BITS, 0), UINT8_MAX);
    }
}

static void mix_columns(const Bitmap *bitmap, Axis axis, Bitmap *resized) {
    uint8_t *next = resized->pixels;
    for (size_t y = 0; y < (size_t)bitmap->size.height; y++) {
        const uint8_t *row = bitmap->pixels + y * bitmap->size.width * BITMAP_CHANNELS;
        for (int32_t x = 0; x < resized->size.width; x++, next += BITMAP_CHANNELS) {
            mix(row, BITMAP_CHANNELS, axis.windows[x], BITMAP_CHANNELS, next);
        }
    }
}

static void mix_rows(const Bitmap *bitmap, Axis axis, Bitmap *resized) {
    size_t stride = (size_t)bitmap->size.width * BITMAP_CHANNELS;
    for (int32_t y = 0; y < resized->size.height; y++) {
        uint8_t *row = resized->pixels + y * stride;
        size_t done = 0;
        for (; done + LANES <= stride; done += LANES) {
            mix(bitmap->pixels + done, stride, axis.windows[y], LANES, row + done);
        }
        for (; done < stride; done++) {
            mix(bitmap->pixels + done, stride, axis.windows[y], 1, row + done);
        }
    }
}

// `size` differs from the image's in one side at most.
static Bitmap resize_one_side(const Bitmap *bitmap, Size size, Filter filter) {
    Bitmap resized = {size, memory_allocate((size_t)size_area(size), BITMAP_CHANNELS)};
    AUTO(axis_free) Axis axis = {0};
    if (size.width != bitmap->size.width) {
        axis = axis_create(bitmap->size.width, size.width, filter);
        mix_columns(bitmap, axis, &resized);
    } else if (size.height != bitmap->size.height) {
        axis = axis_create(bitmap->size.height, size.height, filter);
        mix_rows(bitmap, axis, &resized);
    } else {
        memcpy(resized.pixels, bitmap->pixels, (size_t)size_area(size) * BITMAP_CHANNELS);
    }
    return resized;
}

Bitmap bitmap_resize(const Bitmap *bitmap, Size size, Filter filter, bool height_first) {
    Size from = bitmap->size;
    if (size.width == from.width || size.height == from.height) {
        return resize_one_side(bitmap, size, filter);
    }
    Size between = height_first ? (Size){from.width, size.height} : (Size){size.width, from.height};
    Bitmap half_done = resize_one_side(bitmap, between, filter);
    Bitmap resized = resize_one_side(&half_done, size, filter);
    free(half_done.pixels);
    return resized;
}

static void mix_point(const float *grid, int32_t width, int32_t depth, Window across, Window down,
                      float *point) {
    memset(point, 0, depth * sizeof *point);
    for (int32_t y = 0; y < down.count; y++) {
        for (int32_t x = 0; x < across.count; x++) {
            float weight =
                ldexpf((float)down.weights[y] * (float)across.weights[x], -2 * WEIGHT_BITS);
            const float *old = grid + ((size_t)(down.first + y) * width + across.first + x) * depth;
            for (int32_t i = 0; i < depth && weight != 0; i++) {
                point[i] += weight * old[i];
            }
        }
    }
}

void grid_resize(const float *grid, Size from, int32_t depth, Size to, Filter filter,
                 float *resized) {
    AUTO(axis_free) Axis across = axis_create(from.width, to.width, filter);
    AUTO(axis_free) Axis down = axis_create(from.height, to.height, filter);
    for (int32_t y = 0; y < to.height; y++) {
        for (int32_t x = 0; x < to.width; x++, resized += depth) {
            mix_point(grid, from.width, depth, across.windows[x], down.windows[y], resized);
        }
    }
}
