// vLLM's names, from its releases 0.10 to 0.36, as lists of words. See vllm.h.
#pragma once

#include <stdbool.h>

// In `flags`, `--name` is a switch, `--name=` takes a value and `--name=...` takes several. A flag
// that is refused is still taken where it asks for nothing: a switch that is off, one of the values
// in `--name=one|other`, or a JSON object whose other members than those are empty. They may
// be false only if `false` is among those, since it may turn off what is on by default.
typedef struct {
    bool is_refused;
    const char *reason;
    const char *flags;
} VllmFlags;

extern const VllmFlags vllm_flags[]; // Ends with a row of zeros.

extern const char vllm_parsers[];
extern const char vllm_draft_methods[]; // Besides ngram, and those whose names end in mtp.
// The values of --quantization that only repeat what a quantised model's files say.
extern const char vllm_stored_quantizations[];
