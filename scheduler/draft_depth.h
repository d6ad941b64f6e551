// Chooses how many tokens a drafter on the device drafts in a step: the depth that gives the most
// tokens a second, by how often each place of a draft has been accepted and by what steps have
// cost.
#pragma once

#include <stdint.h>

enum {
    DRAFT_DEPTH_MOST = 7,
    DRAFT_DEPTH_LOADS = 10,
};

// Steps whose counts of decodes have the same highest bit.
typedef struct {
    double unit_seconds; // A plain step's time, over `weight_rows` and its own rows. 0 until timed.
    double cost;         // Of each place of depth, in plain steps.
    int32_t since_plain; // Steps.
    int32_t since_draft;
} DraftLoad;

typedef struct {
    int32_t weight_rows;
    double rates[DRAFT_DEPTH_MOST]; // That a place is accepted, if all before it were.
    int32_t seen[DRAFT_DEPTH_MOST]; // Times that each was, as far as that still counts.
    DraftLoad loads[DRAFT_DEPTH_LOADS];
} DraftDepth;

// The arguments are as in SchedulerLimits.
DraftDepth draft_depth_create(int32_t weight_rows, double drafter_cost);
// For a step of `decodes`, of which `drafted` can take drafts. At most `most`.
int32_t draft_depth_choose(DraftDepth *state, int32_t decodes, int32_t drafted, int32_t most);
void draft_depth_observe(DraftDepth *state, int32_t depth, int32_t accepted);
void draft_depth_time(DraftDepth *state, int32_t decodes, int32_t depth, double seconds);
