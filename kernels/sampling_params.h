/* sampling_params.h: the scalar options with which a request's tokens are sampled. */
#ifndef GL_KERNELS_SAMPLING_PARAMS_H
#define GL_KERNELS_SAMPLING_PARAMS_H
#include <stdint.h>

/* This struct travels whole, as bytes, from a checked request through the scheduler and the control
 * link to the sampling kernel's row, so it must hold no pointer. A new scalar option is a member
 * here, which the request's checks fill and each back end's kernel reads; nothing between them
 * changes. gl_sampling in ops.h says how the options are applied. */
typedef struct {
    float temperature; /* 0 is greedy */
    float top_p, min_p;
    uint32_t top_k; /* 0 keeps all */
    float repetition_penalty, presence_penalty, frequency_penalty;
} gl_sampling_params;

#endif
