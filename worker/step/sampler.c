#include "worker/step/sampler.h"

#include <stdlib.h>

#include "base/memory.h"

gl_status gl_sampler_init(gl_sampler *sampler, const gl_worker_context *ctx, gl_error *err) {
    size_t rows = ctx->plan.rows;
    *sampler = (gl_sampler){.ctx = ctx, .result = GRAMLINE__CONTROL__STEP_RESULT__INIT};
    sampler->result.tokens = gl_alloc(rows, sizeof(int32_t));
    sampler->result.logprobs = gl_alloc(rows, sizeof(float));
    sampler->result.top_tokens = gl_alloc(rows * GL_MAX_TOP_LOGPROBS, sizeof(int32_t));
    sampler->result.top_logprobs = gl_alloc(rows * GL_MAX_TOP_LOGPROBS, sizeof(float));
    gl_device *device = ctx->device;
    GL_TRY(device->allocate(device, rows * sizeof(gl_sample), (void **)&sampler->on_device, err));
    return device->allocate_pinned(device, rows * sizeof(gl_sample), (void **)&sampler->pinned,
                                   err);
}

void gl_sampler_free(gl_sampler *sampler) {
    free(sampler->result.tokens);
    free(sampler->result.logprobs);
    free(sampler->result.top_tokens);
    free(sampler->result.top_logprobs);
}

void gl_sampler_queue(gl_sampler *sampler, const void *stage, const gl_pass *pass,
                      const gl_step_input *input) {
    gl_device *device = sampler->ctx->device;
    const gl_model *model = sampler->ctx->model;
    uint32_t samples = input->shape.samples;
    /* A decode step samples every row, so it needs no list. Logits are made a few rows at a time,
     * since a row of them is as long as the vocabulary. */
    const int32_t *sample_rows = input->shape.decode ? NULL : input->device.sample_rows;
    for (uint32_t first = 0; first < samples; first += GL_MAX_LOGIT_ROWS) {
        uint32_t count = GL_MIN(samples - first, GL_MAX_LOGIT_ROWS);
        float *logits = model->family->logits(stage, pass, sample_rows, first, count);
        device->sample(device, GL_STREAM_MAIN,
                       &(gl_sample_op){.samples = sampler->on_device + first,
                                       .logits = logits,
                                       .sampling = input->device.sampling + first,
                                       .seen = input->device.lists,
                                       .rows = count,
                                       .vocab = model->info.vocab,
                                       .biases = input->device.lists,
                                       .masks = input->device.masks});
    }
    if (samples > 0)
        device->download(device, GL_STREAM_MAIN, sampler->pinned, sampler->on_device,
                         samples * sizeof(gl_sample));
}

static void report(gl_step_result *result, const gl_sample *sample, uint32_t top) {
    result->tokens[result->n_tokens++] = sample->token;
    result->logprobs[result->n_logprobs++] = sample->logprob;
    for (uint32_t i = 0; i < top; i++) {
        result->top_tokens[result->n_top_tokens++] = sample->top_tokens[i];
        result->top_logprobs[result->n_top_logprobs++] = sample->top_logprobs[i];
    }
}

void gl_sampler_collect(gl_sampler *sampler, const gl_step_message *step, bool decode) {
    gl_step_result *result = &sampler->result;
    result->id = step->id;
    result->n_tokens = result->n_logprobs = result->n_top_tokens = result->n_top_logprobs = 0;
    const gl_lane_message *lane = step->lanes[sampler->ctx->plan.lane];
    const gl_sample *next = sampler->pinned;
    for (size_t i = 0; i < lane->n_spans; i++) {
        const gl_span_message *span = lane->spans[i];
        for (size_t j = 0; j < span->n_scored_tokens; j++)
            report(result, next++, span->scored_top_logprobs);
        for (size_t j = 0; j < gl_sampled_rows(span); j++)
            report(result, next++, span->sampling->top_logprobs);
        next += decode && !span->sampling;
    }
}
