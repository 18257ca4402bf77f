/* state_pool.h: a stage's recurrent state, one slot for each sequence or snapshot, and the copies
 * between slots that a step asks for. */
#ifndef GL_WORKER_STEP_STATE_POOL_H
#define GL_WORKER_STEP_STATE_POOL_H
#include "worker/context.h"

typedef struct {
    gl_device *device;
    gl_state state;
    uint32_t slots;
    gl_state_piece *pieces;
    gl_span *piece_spans;
} gl_state_pool;

/* `slot_bytes` is 0 on a stage with no recurrent layer. Free the pool even after a failure. */
gl_status gl_state_pool_init(gl_state_pool *pool, const gl_worker_context *ctx, uint32_t slots,
                             uint64_t slot_bytes, gl_error *err);
void gl_state_pool_free(gl_state_pool *pool);

/* Fails unless the lane's slots are in the pool, and its snapshots in order within their spans. */
gl_status gl_state_pool_check(const gl_state_pool *pool, const gl_lane_message *lane,
                              gl_error *err);
/* Queues the copies that come before the forward pass. */
void gl_state_pool_restore(const gl_state_pool *pool, const gl_lane_message *lane);
/* Gives a pass its state, and cuts its batch at each snapshot inside a chunk of a prompt. */
void gl_state_pool_attach(gl_state_pool *pool, const gl_lane_message *lane, gl_pass *pass);
/* After the forward pass, queues the other snapshots. */
void gl_state_pool_save(const gl_state_pool *pool, const gl_lane_message *lane);

#endif
