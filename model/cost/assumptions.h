/* assumptions.h: what a prediction for GPUs takes on trust, in sentences for its reader. */
#ifndef GL_MODEL_COST_ASSUMPTIONS_H
#define GL_MODEL_COST_ASSUMPTIONS_H
#include "model/cost/rates.h"

enum { GL_MOST_ASSUMPTIONS = 12 };

typedef struct {
    uint32_t count;
    char items[GL_MOST_ASSUMPTIONS][200];
} gl_assumptions;

/* Takes what gl_gpu_rates does. The design's list has only what differs from the other's. */
gl_assumptions gl_list_assumptions(const gl_gpu *gpu, gl_device_traits device,
                                   gl_prediction prediction);

#endif
