// Writes one row of a matrix's part in the form in which it crosses the bus.
#pragma once

#include "kernels/backend.h"

// As the blocks of packing_source(format). A quantised part keeps its own format.
size_t staged_row_bytes(Format format, int32_t inputs);
void stage_row(const MatrixPart *part, int32_t row, Format format, char *destination);

// As bare FP8 codes, which must share one scale. Returns it.
float stage_fp8_row(const MatrixPart *part, int32_t row, char *destination);
