/* recurrent.h: runs the operations that carry state, and takes the snapshots that fall inside a
 * span, so that the prefix cache costs a prompt no extra step. */
#ifndef GL_MODEL_BLOCKS_RECURRENT_H
#define GL_MODEL_BLOCKS_RECURRENT_H
#include "model/pass.h"
#include "model/weights/loader.h"

/* Returns the state that starts `offset` floats into each slot of the pass. */
static inline gl_state gl_state_at(const gl_pass *pass, size_t offset) {
    return (gl_state){pass->state.values + offset, pass->state.slot_stride};
}

/* Returns how many floats of a slot a state takes, rounded up so that the next one is aligned
 * too. */
static inline size_t gl_state_room(size_t floats) {
    return (floats + 15) / 16 * 16;
}

/* Loads some channels of `name`.conv1d, as gl_convolve_op takes them. */
const float *gl_load_filter(gl_loader *loader, const char *name, uint32_t width, uint32_t taps,
                            gl_ranges channels);

gl_context_cost gl_convolve_cost(uint32_t width, uint32_t taps, uint32_t dilation);

/* Each queues its operation on MAIN for all the rows of the pass. `op.batch` is not read. */
void gl_run_convolve(const gl_pass *pass, gl_convolve_op op);
void gl_run_delta(const gl_pass *pass, gl_delta_op op);

#endif
