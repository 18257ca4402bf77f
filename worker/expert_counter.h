/* expert_counter.h: how often this worker's rows chose each expert. Routing counts on the device,
 * and the coordinator is told now and then. */
#ifndef GL_WORKER_EXPERT_COUNTER_H
#define GL_WORKER_EXPERT_COUNTER_H
#include "worker/context.h"

typedef struct {
    const gl_worker_context *ctx;
    size_t count;
    uint64_t *on_device; /* as gl_pass has them; NULL if the stage has no experts */
    uint64_t *pinned, *reported;
    double due; /* when steps that have not been reported should be, or 0 if there are none */
} gl_expert_counter;

/* Free it even after a failure. */
gl_status gl_expert_counter_init(gl_expert_counter *self, const gl_worker_context *ctx,
                                 gl_error *err);
void gl_expert_counter_free(gl_expert_counter *self);
/* Call this after each step. */
void gl_expert_counter_note_step(gl_expert_counter *self);
/* Returns the seconds until a report is due, which may be 0 or infinite. */
double gl_expert_counter_wait(const gl_expert_counter *self);
/* Sends what has been counted since the last report, if any step has run. Call it between steps. */
gl_status gl_expert_counter_report(gl_expert_counter *self, gl_control *control, gl_error *err);

#endif
