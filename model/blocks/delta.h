/* delta.h: gated DeltaNet, a short convolution followed by a recurrent state for each head.
 * A lane's workers split its heads, with their convolution and state, and its output projection. */
#ifndef GL_MODEL_BLOCKS_DELTA_H
#define GL_MODEL_BLOCKS_DELTA_H
#include "model/blocks/linear.h"

typedef struct {
    uint32_t width, taps;
    gl_delta_shape shape;
    bool silu_gate;
    double eps;
} gl_delta_config;

/* All the DeltaNets of a stage share this working memory. */
typedef struct {
    gl_delta_config config; /* with this worker's heads alone */
    float *projected, *convolved;
    gl_head_outputs heads;
} gl_delta_work;

typedef struct {
    gl_linear input, output;
    const float *filter, *a_log, *dt_bias, *norm;
} gl_delta;

gl_context_cost gl_delta_cost(const gl_delta_config *whole, gl_tp tp);

gl_delta_work gl_load_delta_work(gl_loader *loader, const gl_delta_config *whole, uint32_t rows);
gl_delta gl_load_delta(gl_loader *loader, const char *name, const gl_delta_config *config);
/* Writes f32 [rows, width]. Its state starts `state_offset` floats into each slot. */
void gl_run_delta_net(const gl_delta *delta, const gl_delta_work *work, const gl_pass *pass,
                      size_t state_offset, const void *in, float *out);

#endif
