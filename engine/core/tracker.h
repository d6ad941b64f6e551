// The generations that the scheduler has, and the events that tell the client what becomes of them.
// For the engine's thread.
#pragma once

#include "engine/core/event_list.h"
#include "engine/core/generation.h"
#include "kernels/ops.h"

// Start with `(GenerationTracker){.scheduler = ...}`.
typedef struct {
    Scheduler *scheduler;
    LIST_HEAD(, Generation) live;
    LIST_HEAD(, Generation) awaiting; // Held until their masks are found.
    EventList events;                 // Not yet published.
} GenerationTracker;

void tracker_add(GenerationTracker *tracker, Generation *generation);
// The generation's time in the queue is over, unless it already was.
void tracker_end_wait(Generation *generation, double now);
// Gives a live generation its final event, with no token.
void tracker_end(GenerationTracker *tracker, Generation *generation, Finish finish);
// Ends a live generation whose grammar has proved too costly.
void tracker_refuse(GenerationTracker *tracker, Generation *generation);
// Fails every live generation, with an event of this kind.
void tracker_fail_all(GenerationTracker *tracker, EventKind kind);
// Puts a live generation on the list of those awaiting masks, or takes it off.
void tracker_set_awaiting(GenerationTracker *tracker, Generation *generation, bool awaits);

// Turns a step's results into events, and into the outcomes with which its plan is committed.
void tracker_report(GenerationTracker *tracker, const Plan *plan, const StepResult *results,
                    ItemOutcome *outcomes);
