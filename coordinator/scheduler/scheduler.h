/* scheduler.h: decides what each step computes. Requests and results go in; steps and updates come
 * out. It has no I/O, thread or clock of its own, and an update's callback must not call it. */
#ifndef GL_COORDINATOR_SCHEDULER_SCHEDULER_H
#define GL_COORDINATOR_SCHEDULER_SCHEDULER_H
#include "coordinator/scheduler/config.h"
#include "coordinator/scheduler/sequence.h"

typedef struct gl_scheduler gl_scheduler;

gl_scheduler *gl_scheduler_create(const gl_scheduler_config *config);
/* Every request must have ended, but steps may be in flight. */
void gl_scheduler_destroy(gl_scheduler *scheduler);
gl_engine_status gl_scheduler_status(const gl_scheduler *scheduler);
uint32_t gl_scheduler_steps_in_flight(const gl_scheduler *scheduler);

/* Takes the request's arrays. */
void gl_scheduler_submit(gl_scheduler *scheduler, const gl_submission *submission);
/* Sorts `numbers`, and ignores any whose request has ended. */
void gl_scheduler_cancel(gl_scheduler *scheduler, uint64_t *numbers, size_t count);
/* Ends the requests whose deadline has come. Returns when to call again, or INFINITY. */
double gl_scheduler_expire(gl_scheduler *scheduler, double now);
void gl_scheduler_fail_all(gl_scheduler *scheduler, const gl_error *error);

/* The next step for all workers, valid until the next call; or NULL while there is nothing to do
 * or the pipeline is full. Within a lane, spans of one token come first, and within each of
 * the two kinds those of one adapter are together. */
gl_step_message *gl_scheduler_plan(gl_scheduler *scheduler);
/* Takes a lane's answer to its oldest step. Fails, changing nothing, if it is not that. */
gl_status gl_scheduler_complete(gl_scheduler *scheduler, uint32_t lane,
                                const gl_step_result *result, gl_error *err);

/* A request fails if the workers do so this many times at one point of it, the last two while it
 * runs alone. */
enum { GL_FATAL_FAILURES = 4 };

/* For when the workers have failed: forgets the steps in flight, and has every request wait.
 * Returns whether it ended one for causing that. Plan nothing until gl_scheduler_regrid. */
bool gl_scheduler_abandon_steps(gl_scheduler *scheduler, const gl_error *cause);
/* Starts over on new workers, whose caches are empty. A request that they cannot hold fails. */
void gl_scheduler_regrid(gl_scheduler *scheduler, const gl_scheduler_config *config);

#endif
