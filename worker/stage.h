/* stage.h: a worker's weights and links, on which it runs steps of tokens or of clips. */
#ifndef GL_WORKER_STAGE_H
#define GL_WORKER_STAGE_H
#include "worker/tables/shard.h"

typedef struct gl_stage gl_stage;

/* Opens the links to other workers, and loads the weights and table rows. All workers call it
 * together. Destroy *out even after a failure. */
gl_status gl_stage_load(const gl_worker_context *ctx, gl_stage **out, gl_error *err);
/* Returns the size of the weights on the device. */
uint64_t gl_stage_weight_bytes(const gl_stage *stage);
const gl_table_shard *gl_stage_shard(const gl_stage *stage);
gl_status gl_stage_allocate_cache(gl_stage *stage, const gl_start_message *sizes, gl_error *err);
/* Returns when the step has run. *result is NULL except on the last stage, and lives until the
 * next step. */
gl_status gl_stage_run(gl_stage *stage, const gl_step_message *step, gl_step_result **result,
                       gl_error *err);
/* Waits until the next stage has what the last step sent it. */
gl_status gl_stage_finish_sending(gl_stage *stage, gl_error *err);
/* Accepts NULL. Its device memory goes with the device. */
void gl_stage_destroy(gl_stage *stage);

#endif
