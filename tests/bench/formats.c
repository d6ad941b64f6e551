// Times the CPU's product with weights of each format, on one thread and from main memory.
//
//     bench-formats [GENERATIONS]      how many instruction sets to rule out: 1 leaves AVX2
#include "tests/bench/timing.h"

enum {
    WIDTH = 2048,
    MATRICES = 32, // Of two parts each. Taken in turn, so that none stays in the cache.
    MOST_ROWS = 256,
    TRIES = 5,
};

// `rows` copies of one random row.
static void *make_noise(Format format, size_t rows) {
    float values[WIDTH];
    for (int32_t i = 0; i < WIDTH; i++) {
        values[i] = (float)(sampling_uniform(i, 0) - 0.5);
    }
    size_t row_bytes = format_bytes(format, WIDTH);
    char *noise = memory_allocate(rows, row_bytes);
    pack_noise(format, values, WIDTH, noise);
    for (size_t row = 1; row < rows; row++) {
        memcpy(noise + row * row_bytes, noise, row_bytes);
    }
    return noise;
}

static View make_rows(Instance *instance) {
    size_t bytes = format_bytes(instance->activation_format, (size_t)MOST_ROWS * WIDTH);
    void *noise = make_noise(instance->activation_format, MOST_ROWS);
    View view;
    Error error;
    require(instance_allocate(instance, bytes, &view, &error), &error);
    instance_upload(instance, view, noise, bytes);
    free(noise);
    return view;
}

// Returns the seconds that one matrix takes, at best.
static double load_matrices(Instance *instance, Format format, Matrix **matrices) {
    void *noise = make_noise(format, WIDTH);
    MatrixPart parts[2] = {{.weights = {"noise", format, WIDTH, WIDTH, noise}}};
    parts[1] = parts[0];
    double least = INFINITY;
    for (int32_t i = 0; i < MATRICES; i++) {
        Error error;
        double start = clock_seconds();
        require(instance_load_matrix(instance, MATRIX_GATE_UP, parts, 2, &matrices[i], &error),
                &error);
        least = fmin(least, clock_seconds() - start);
    }
    free(noise);
    return least;
}

// Returns the seconds that one matrix takes, at best.
static double multiply(Instance *instance, Matrix **matrices, int32_t rows) {
    static const int32_t zeros[MOST_ROWS] = {0};
    StepSequence sequence = {0, rows, rows, {zeros}, .state_slot = BACKEND_NULL_STATE};
    StepBatch batch = {zeros, .sequences = &sequence, .row_count = rows, .sequence_count = 1};
    instance_plan(instance, &batch);
    View input = make_rows(instance);
    View output = make_rows(instance);
    int32_t calls = rows < MOST_ROWS ? MATRICES : 1;
    double least = INFINITY;
    for (int32_t try = 0; try < TRIES; try++) {
        double start = clock_seconds();
        for (int32_t i = 0; i < calls; i++) {
            op_project_glu(instance, input, matrices[(try + i) % MATRICES], GLU_SWIGLU, output);
        }
        least = fmin(least, (clock_seconds() - start) / calls);
    }
    return least;
}

static void measure(DeviceOptions options, Format format) {
    Instance *instance = open_instance(DEVICE_CPU, options, format);
    Error error;
    StepLimits limits = {MOST_ROWS, 1, MOST_ROWS, .width = 2 * WIDTH, .block_size = 16};
    require(instance_prepare(instance, &limits, &error), &error);
    Matrix *matrices[MATRICES];
    double billions = 2e-9 * WIDTH * WIDTH;
    printf("%-9s %5.1f", format_name(format), billions / load_matrices(instance, format, matrices));
    for (int32_t rows = 1; rows <= MOST_ROWS; rows *= 16) {
        printf(" %8.0f", rows * billions / multiply(instance, matrices, rows));
    }
    printf("  %s\n", instance->description);
    instance_close(instance);
}

int main(int argument_count, char **arguments) {
    DeviceOptions options = {.threads = 1};
    options.kernel_generations_back = argument_count > 1 ? atoi(arguments[1]) : 0;
    printf("Billions of weights loaded, and of products, a second\n");
    printf("%-9s %5s %8s %8s %8s\n", "format", "load", "1 row", "16 rows", "256 rows");
    for (Format format = FORMAT_BF16; (int)format < FORMAT_COUNT; format++) {
        if (format != FORMAT_FP8) { // The CPU widens it.
            measure(options, format);
        }
    }
    return EXIT_SUCCESS;
}
