#include "worker/expert_counter.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/memory.h"

static const double REPORT_SECONDS = 2;

static size_t options_of(const gl_model_info *info) {
    return (size_t)info->experts + info->identity_experts;
}

gl_status gl_expert_counter_init(gl_expert_counter *self, const gl_worker_context *ctx,
                                 gl_error *err) {
    gl_device *device = ctx->device;
    size_t count = (ctx->plan.end_layer - ctx->plan.first_layer) * options_of(&ctx->model->info);
    *self = (gl_expert_counter){ctx, count, .reported = gl_alloc(count, sizeof(uint64_t))};
    if (count == 0)
        return GL_OK;
    size_t bytes = count * sizeof(uint64_t);
    GL_TRY(device->allocate_pinned(device, bytes, (void **)&self->pinned, err));
    GL_TRY(device->allocate(device, bytes, (void **)&self->on_device, err));
    memset(self->pinned, 0, bytes);
    device->upload(device, GL_STREAM_MAIN, self->on_device, self->pinned, bytes);
    return device->finish(device, GL_STREAM_MAIN, err);
}

void gl_expert_counter_free(gl_expert_counter *self) {
    free(self->reported);
}

void gl_expert_counter_note_step(gl_expert_counter *self) {
    if (self->on_device && self->due == 0)
        self->due = gl_seconds() + REPORT_SECONDS;
}

double gl_expert_counter_wait(const gl_expert_counter *self) {
    return self->due > 0 ? fmax(self->due - gl_seconds(), 0) : INFINITY;
}

gl_status gl_expert_counter_report(gl_expert_counter *self, gl_control *control, gl_error *err) {
    if (self->due == 0)
        return GL_OK;
    self->due = 0;
    gl_device *device = self->ctx->device;
    const gl_model_info *info = &self->ctx->model->info;
    device->download(device, GL_STREAM_MAIN, self->pinned, self->on_device,
                     self->count * sizeof(uint64_t));
    GL_TRY(device->finish(device, GL_STREAM_MAIN, err));
    /* The differences take the totals' place, without the identity experts, which nobody holds. */
    Gramline__Control__ExpertLoads loads = GRAMLINE__CONTROL__EXPERT_LOADS__INIT;
    loads.counts = self->pinned;
    for (size_t first = 0; first < self->count; first += options_of(info))
        for (size_t i = first; i < first + info->experts; i++) {
            uint64_t total = self->pinned[i];
            loads.counts[loads.n_counts++] = total - self->reported[i];
            self->reported[i] = total;
        }
    return gl_control_send(control, GL_TO_COORDINATOR(EXPERT_LOADS, expert_loads, &loads), err);
}
