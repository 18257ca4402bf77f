/* token_step.h: a text model's step on one stage: its inputs, caches, forward pass and sampling. */
#ifndef GL_WORKER_STEP_TOKEN_STEP_H
#define GL_WORKER_STEP_TOKEN_STEP_H
#include "worker/step/draft_runner.h"
#include "worker/step/sampler.h"
#include "worker/step/stage_io.h"
#include "worker/step/state_pool.h"
#include "worker/tables/reader.h"

typedef struct {
    const gl_worker_context *ctx;
    const void *weights; /* the family's stage */
    const gl_table_shard *shard;
    gl_stage_io *stage_io;
    gl_table_reader table_reader; /* if the stage's layers read tables */
    gl_step_input input;
    gl_sampler sampler;
    gl_draft_runner draft_runner; /* if the stage has a draft layer */
    /* `x` is the activations, a row for each token, and `cache` is the KV cache. */
    float *x;
    void *cache;
    uint32_t cache_pages;
    gl_state_pool states;
    /* These are of padded decode steps, by rows, span_rows, has_lora and awaits_masks. */
    gl_graph *(*graphs)[2 + GL_MAX_DRAFTS][2][2];
} gl_token_step;

/* Free it even after a failure. */
gl_status gl_token_step_init(gl_token_step *self, const gl_worker_context *ctx, const void *weights,
                             const gl_table_shard *shard, gl_stage_io *stage_io, gl_error *err);
/* Allocates the KV cache and the state pool, in the sizes that Start gives. */
gl_status gl_token_step_allocate(gl_token_step *self, const gl_start_message *sizes, gl_error *err);
/* This is gl_stage_run for a text model. */
gl_status gl_token_step_run(gl_token_step *self, const gl_step_message *step,
                            gl_step_result **result, gl_error *err);
void gl_token_step_free(gl_token_step *self);

#endif
