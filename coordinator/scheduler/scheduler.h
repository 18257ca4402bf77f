/* scheduler.h: decides what each step computes. Requests and results go in; steps and updates come
 * out. It has no I/O, thread or clock of its own, and an update's callback must not call it. */
#ifndef GL_COORDINATOR_SCHEDULER_SCHEDULER_H
#define GL_COORDINATOR_SCHEDULER_SCHEDULER_H
#include "coordinator/scheduler/pacing.h"
#include "coordinator/scheduler/sequence.h"

typedef Gramline__Control__Step gl_step_message;

typedef struct {
    uint32_t stages, lanes;
    uint32_t pages;                           /* of one lane */
    uint32_t max_batch_tokens, max_sequences; /* in one lane's step */
    uint32_t history;                         /* ids before a span that the model needs */
    bool prefix_cache;
    const gl_tokenizer *tokenizer; /* may be NULL */
    uint32_t state_slots;          /* of one lane; 0 if the model has no recurrent state */
    uint64_t max_seen_tokens; /* summed over the penalised picks of one lane's step; 0 for any */
    bool read_ahead;          /* steps tell of the prompt tokens that come next */
    gl_attention_weights attention;
    /* NULL unless requests are clips. Tokens are then frames, and the pages are not handed out:
     * they only say how long a whole clip may be. */
    const gl_model_info *speech_model;
} gl_scheduler_config;

/* The most steps in flight in a lane: one a stage, and one to spare while prompts are queued. */
static inline uint32_t gl_scheduler_depth(const gl_scheduler_config *config) {
    return config->stages + (config->stages > 1);
}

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
