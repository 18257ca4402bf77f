/* scheduler.h: decides what each step computes. Requests and results go in; steps and updates come
 * out. It has no I/O, thread or clock of its own, so tests and the simulator drive the code that
 * serves. An update's callback must not call it.
 *
 * A step has a list of spans for each lane. A span is a run of consecutive tokens of one sequence:
 * a chunk of its prompt (prefill), or its newest token and any drafts (decode). A span may ask for
 * a sampled token, and for scored tokens, which are the log-probabilities of prompt tokens.
 * parallel/README.md defines stages and lanes.
 *
 * scheduler.c takes requests in and ends them, and leaves steps to token_steps.c or, for speech,
 * clip_steps.c. Those take sequences from waiting.c through admission.c into a lane.c, which holds
 * their pages and slots in cache/. in_flight.c remembers what each step asked for, and sequence.c
 * turns the results into updates. drafts/ guesses tokens, and decides how many guesses pay. */
#ifndef GL_COORDINATOR_SCHEDULER_SCHEDULER_H
#define GL_COORDINATOR_SCHEDULER_SCHEDULER_H
#include "coordinator/scheduler/config.h"
#include "coordinator/scheduler/sequence.h"

typedef struct gl_scheduler gl_scheduler;

gl_scheduler *gl_scheduler_create(const gl_scheduler_config *config);
/* Every request must have ended, but steps may be in flight. */
void gl_scheduler_destroy(gl_scheduler *scheduler);
gl_engine_status gl_scheduler_status(const gl_scheduler *scheduler);
/* Shows `visit` up to `running` sequences of the lanes, and then the first `waiting` of the queue.
 * `lane` is -1 for those. */
void gl_scheduler_visit(const gl_scheduler *scheduler, size_t running, size_t waiting,
                        void (*visit)(void *context, const gl_sequence *sequence, int32_t lane),
                        void *context);
uint32_t gl_scheduler_steps_in_flight(const gl_scheduler *scheduler);

/* Queues a request, and takes over its arrays. One that cannot run gets its last update at once. */
void gl_scheduler_submit(gl_scheduler *scheduler, const gl_submission *submission);
/* Ends these requests with GL_CANCELLED. It sorts `numbers`, and ignores any whose request has
 * ended. */
void gl_scheduler_cancel(gl_scheduler *scheduler, uint64_t *numbers, size_t count);
/* Ends the requests whose deadline has come. Returns when to call again, or INFINITY. Steps are
 * timed by this clock too, so call it before results are taken and steps planned. */
double gl_scheduler_expire(gl_scheduler *scheduler, double now);
void gl_scheduler_fail_all(gl_scheduler *scheduler, const gl_error *error);

/* Returns the next step for all workers, which is valid until the next call, or NULL while there is
 * nothing to do or the pipeline is full. Within a lane, spans of one token come first, then those
 * with drafts, and within each of the three kinds those of one LoRA are together. */
gl_step_message *gl_scheduler_plan(gl_scheduler *scheduler);
/* Lists, lane by lane, the masks that the latest step needs, once, and otherwise returns 0. Those
 * of a step that follows another wait for that one's results. Call it before and after each plan.
 */
size_t gl_scheduler_due_masks(gl_scheduler *scheduler, const gl_mask_query **queries);
/* Takes a lane's result for its oldest step, and delivers the updates. It fails, and changes
 * nothing, if the result does not match that step. */
gl_status gl_scheduler_complete(gl_scheduler *scheduler, uint32_t lane,
                                const gl_step_result *result, gl_error *err);

/* A request is ended if the workers fail this many times at one point of it, the last two while it
 * runs alone. */
enum { GL_FATAL_FAILURES = 4 };

/* Call this when the workers have failed. It forgets the steps in flight, and puts every request
 * back in the queue. Returns whether it ended one for causing the failure, which it never does for
 * one `from_outside`. Plan nothing until gl_scheduler_regrid. */
bool gl_scheduler_abandon_steps(gl_scheduler *scheduler, const gl_error *cause, bool from_outside);
/* Starts over on new workers, whose caches are empty. A request that they cannot hold fails. */
void gl_scheduler_regrid(gl_scheduler *scheduler, const gl_scheduler_config *config);

#endif
