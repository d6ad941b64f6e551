// Prints a checkpoint's coded matrix in float32, as a backend gets it, for test_checkpoints.py.
//
//     driver-matrix FOLDER NAME ROWS COLUMNS
#include <stdio.h>
#include <stdlib.h>

#include "config/base/memory.h"
#include "engine/architecture/coded_matrix.h"
#include "engine/load/safetensors.h"

static Status print_matrix(const CodedMatrix *matrix, Error *error) {
    size_t count = (size_t)matrix->weights.rows * matrix->weights.columns;
    void *blocks = memory_allocate(1, format_bytes(matrix->weights.format, count));
    float *values = memory_allocate(count, sizeof *values);
    ThreadPool *threads = thread_pool_create(2);
    Status status = coded_matrix_transcode(matrix, threads, blocks, error);
    MatrixPart part = {matrix->weights, .input_order = matrix->input_order};
    part.weights.data = blocks;
    quantization_dequantize(&part, values);
    printf("%s\n", format_name(part.weights.format));
    fwrite(values, sizeof *values, count, stdout);
    thread_pool_destroy(threads);
    free(values);
    free(blocks);
    return status;
}

static Status run(char **arguments, Checkpoint *checkpoint, CodedMatrix *matrix, Error *error) {
    Quantization quantization;
    TRY(safetensors_open(arguments[1], checkpoint, error));
    TRY(quantization_read(checkpoint->config, &quantization, error));
    TRY(coded_matrix_find(checkpoint, &quantization, arguments[2], matrix, error));
    return print_matrix(matrix, error);
}

int main(int count, char **arguments) {
    INVARIANT(count == 5);
    Checkpoint checkpoint = {0};
    CodedMatrix matrix = {.weights = {.rows = atoi(arguments[3]), .columns = atoi(arguments[4])}};
    Error error;
    Status status = run(arguments, &checkpoint, &matrix, &error);
    if (status != STATUS_OK) {
        fprintf(stderr, "%s\n", error.message);
    }
    free(matrix.input_order);
    checkpoint_close(&checkpoint);
    return status != STATUS_OK;
}
