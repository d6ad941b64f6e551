// A matrix that a checkpoint holds as several tensors: small integers or FP4 numbers packed into
// words, a scale for each group of inputs, and perhaps zero points. Each method names and orders
// these in its own way. Loading puts them together, exactly, into the blocks of one of block.h's
// formats, which every backend takes.
#pragma once

#include "engine/architecture/quantization.h"
#include "kernels/thread_pool.h"

// Along one axis of a tensor, `run` numbers share a word, and the next word is `stride` bits on.
typedef struct {
    int32_t run;
    size_t stride;
} CodeAxis;

// Numbers for each output, and each input or group.
typedef struct {
    const uint8_t *data; // NULL if there are none.
    int32_t bits;
    bool is_signed;   // Otherwise a number is stored with half of its range added.
    bool is_shuffled; // As in AWQ, a word has its even outputs and then its odd ones.
    CodeAxis outputs;
    CodeAxis inputs;
} CodeArray;

typedef struct {
    HostTensor weights; // What it becomes, with no data.
    CodeArray codes;
    CodeArray zero_points;
    uint32_t zero_word_bias; // Is added to each word of them.
    CodeArray scales;
    const char *scale_name;
    Format scale_format;
    float global_scale; // NVFP4's.
    int32_t group_size;
    const uint8_t *groups; // If not NULL, an int32 for each input, in place of that.
    int32_t *input_order;  // As in MatrixPart.
} CodedMatrix;

// Of a matrix's name, less any ".weight".
size_t coded_stem_length(const char *name);

// `name` is the one that the matrix would have unquantised.
bool coded_matrix_exists(const Checkpoint *checkpoint, const Quantization *quantization,
                         const char *name);
// Of one that does not: fails if the checkpoint has it in some method all the same.
Status coded_matrix_refuse_stray(const Checkpoint *checkpoint, const char *name, Error *error);
// Of one that exists. `matrix->weights` comes with the shape that it must have, and the rest
// zeroed. The caller frees `input_order`, even if this fails.
Status coded_matrix_find(const Checkpoint *checkpoint, const Quantization *quantization,
                         const char *name, CodedMatrix *matrix, Error *error);

// The group of the input that a column of the blocks is for.
int32_t coded_matrix_group(const CodedMatrix *matrix, int32_t column);

// In transcode.c.
Status coded_matrix_transcode(const CodedMatrix *matrix, ThreadPool *threads, void *blocks,
                              Error *error);
