/* sampler.h: on the last stage, turns a step's rows into tokens and log-probabilities. */
#ifndef GL_WORKER_STEP_SAMPLER_H
#define GL_WORKER_STEP_SAMPLER_H
#include "worker/step/step_input.h"

typedef struct {
    const gl_worker_context *ctx;
    gl_sample *on_device, *pinned;
    gl_step_result result;
} gl_sampler;

/* Free it even after a failure. */
gl_status gl_sampler_init(gl_sampler *sampler, const gl_worker_context *ctx, gl_error *err);
void gl_sampler_free(gl_sampler *sampler);
/* After the forward pass of `stage`, queues the logits, the sampling and the download on MAIN. */
void gl_sampler_queue(gl_sampler *sampler, const void *stage, const gl_pass *pass,
                      const gl_step_input *input);
/* Fills `result`, once the queued work has run. */
void gl_sampler_collect(gl_sampler *sampler, const gl_step_message *step, bool decode);

#endif
