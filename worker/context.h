/* context.h: what Setup tells a worker, which all its parts share, and the check of each step
 * against it. It never changes once the worker has loaded. */
#ifndef GL_WORKER_CONTEXT_H
#define GL_WORKER_CONTEXT_H
#include "base/memory.h"
#include "model/tables.h"
#include "parallel/control/control.h"
#include "parallel/transport/mpi_job.h"
#include "worker/inbox.h"
#include "worker/step_timer.h"

/* This is longer than any step, and than the difference between two workers' loading times. */
#define GL_PEER_TIMEOUT_SECONDS 900.0

typedef struct {
    gl_job *job;
    gl_device *device;
    gl_step_timer *timer;
    gl_inbox *inbox;        /* in which a step's masks come */
    uint64_t *expert_loads; /* on the device; see expert_counter.h */
    const gl_model *model;
    const gl_setup_message *setup;
    uint32_t rank, threads;
    gl_grid grid;
    gl_stage_plan plan;
    gl_table_range tables; /* that its layers read */
} gl_worker_context;

/* Returns how many positions a span needs in its pages, those of the draft layer included. */
static inline size_t gl_span_reach(const gl_span_message *span) {
    return span->first_position + span->n_tokens + (GL_MAX(span->next_drafts, 1) - 1);
}

/* Fills `grid`, `plan` and `tables` from the rest, and fails if Setup is inconsistent. */
gl_status gl_context_plan(gl_worker_context *ctx, gl_error *err);
/* Returns how many seen tokens and biases, together, one lane's step may have. */
uint64_t gl_context_most_seen_tokens(const gl_worker_context *ctx);
/* Fails unless every lane fits the buffers, and every token is in the vocabulary. */
gl_status gl_context_check_step(const gl_worker_context *ctx, const gl_step_message *step,
                                gl_error *err);

#endif
