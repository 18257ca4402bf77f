/* note_step.h: adds a step to the totals that a worker reports. */
#ifndef GL_WORKER_NOTE_STEP_H
#define GL_WORKER_NOTE_STEP_H
#include "parallel/control/usage.h"
#include "worker/tables/shard.h"

/* `shard` may be NULL. */
void gl_note_step(gl_usage *usage, const gl_step_time *step, const gl_worker_context *ctx,
                  const gl_table_shard *shard);

#endif
