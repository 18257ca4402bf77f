/* sampling_params.h: the scalar options with which a request's tokens are sampled. */
#ifndef GL_KERNELS_SAMPLING_PARAMS_H
#define GL_KERNELS_SAMPLING_PARAMS_H
#include <stdint.h>
#include <string.h>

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

/* Returns the options that leave the model's distribution as it is. Code that builds its own starts
 * from these, since the neutral value of a new option may not be 0. */
static inline gl_sampling_params gl_neutral_sampling(void) {
    gl_sampling_params neutral;
    memset(&neutral, 0, sizeof neutral);
    neutral.temperature = neutral.top_p = neutral.repetition_penalty = 1;
    return neutral;
}

#endif
