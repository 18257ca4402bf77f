/* admission.h: decides which sequences run, and in which lane. */
#ifndef GL_COORDINATOR_SCHEDULER_ADMISSION_H
#define GL_COORDINATOR_SCHEDULER_ADMISSION_H
#include "coordinator/scheduler/internal.h"

/* Preempts until every running sequence has its pages, then admits those that there is room for.
 * Returns whether the rest wait only because enough prompts are admitted already. */
bool gl_admit_sequences(gl_scheduler *scheduler);
/* After the workers have failed, runs each sequence that may have caused it alone, one at a time.
 * Returns false once no suspect is left, and others may run. */
bool gl_isolate_suspects(gl_scheduler *scheduler);
/* Returns whether one lane can hold all of the sequence. Its request was checked, but perhaps
 * against an earlier and larger grid; gl_outgrown_error is for that case. */
bool gl_fits_a_lane(const gl_scheduler *scheduler, const gl_sequence *sequence);
extern const gl_error gl_outgrown_error;

#endif
