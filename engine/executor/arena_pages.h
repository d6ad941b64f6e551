// Where a model's blocks lie in the shared arena.
//
// A slab is [row][block] pages of the model whose it is. A backend finds a page at
// `row * blocks + block`, so it is told that a row has a slab's blocks, and is given as a block's
// number that of its first page in the whole arena. No kernel knows of slabs.
#pragma once

#include "engine/executor/runner.h"

// Makes the arena if need be, and sets the blocks of a slab. They stay 0 if the model has no KV.
Status arena_pages_fit(Runner *runner, Error *error);
// In place of pools of their own.
void arena_pages_give(Runner *runner);

// The batch with the stage's numbers for its blocks. It lasts until the next call.
StepBatch arena_pages_of_batch(Runner *runner, const Stage *stage, const StepBatch *batch);
int32_t arena_page_at(const Stage *stage, BlockPlace place);
// The number that the stage's backend knows a block by.
int32_t arena_page_of(const Runner *runner, const Stage *stage, int32_t block);
