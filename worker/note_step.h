/* note_step.h: adds a step to the totals that a worker reports. */
#ifndef GL_NOTE_STEP_H
#define GL_NOTE_STEP_H
#include "parallel/control/usage.h"
#include "worker/tables/shard.h"

/* `shard` may be NULL. */
void gl_note_step(gl_usage *usage, const gl_step_time *step, const gl_cell *cell,
                  const gl_table_shard *shard);

#endif
