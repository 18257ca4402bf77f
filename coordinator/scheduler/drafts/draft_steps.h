/* draft_steps.h: adds drafts to the step being planned, and learns from its results. Drafts come
 * last: they take only the rows and pages that the spans have left. */
#ifndef GL_COORDINATOR_SCHEDULER_DRAFTS_DRAFT_STEPS_H
#define GL_COORDINATOR_SCHEDULER_DRAFTS_DRAFT_STEPS_H
#include "coordinator/scheduler/internal.h"

/* Gives the decode spans their drafts, and asks the draft layer for the next ones. */
void gl_plan_drafts(gl_scheduler *scheduler);
/* Returns whether lookup is likely to give the sequence drafts that pay, after those in flight. */
bool gl_expects_lookup(gl_scheduler *scheduler, gl_sequence *sequence);
/* Call these when the step is planned, and when the last of its results is in. */
void gl_time_step_begin(gl_scheduler *scheduler);
void gl_time_step_end(gl_scheduler *scheduler, uint64_t id);

#endif
