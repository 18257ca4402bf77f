/* expert_loads.h: how often each expert of each layer has been chosen. The counts outlast the
 * workers, so that the next ones are placed by them.
 *
 * Threads: any may add or read at any time. */
#ifndef GL_COORDINATOR_CLUSTER_EXPERT_LOADS_H
#define GL_COORDINATOR_CLUSTER_EXPERT_LOADS_H
#include <stdatomic.h>
#include <stddef.h>

#include "parallel/planner/experts.h"

/* The arrays are [layers, experts]. */
typedef struct {
    uint32_t layers, experts;
    uint64_t *given;           /* by the user, from earlier runs */
    _Atomic uint64_t *counted; /* in this run */
} gl_expert_loads;

gl_expert_loads gl_expert_loads_create(uint32_t layers, uint32_t experts);
/* Accepts one that is all zeros. */
void gl_expert_loads_free(gl_expert_loads *loads);
/* Adds a worker's report, which has `count` numbers from the start of `first_layer` on. */
void gl_expert_loads_add(gl_expert_loads *loads, uint32_t first_layer, const uint64_t *counts,
                         size_t count);

/* Returns a table for each layer, as experts.h has them, by all that is known. `loads` may be
 * NULL. The caller frees the result. */
int32_t *gl_expert_loads_place(const gl_expert_loads *loads, uint32_t layers, gl_expert_room room);
/* Returns what the busiest worker of each layer in [first, end) has had to do in this run under
 * such tables, over what an even share would have been. It is 1 before anything is counted. */
double gl_expert_imbalance(const gl_expert_loads *loads, gl_expert_room room, const int32_t *tables,
                           uint32_t first, uint32_t end);

#endif
