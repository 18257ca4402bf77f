/* internal.h: what the planner's files share. */
#ifndef GL_PARALLEL_PLANNER_INTERNAL_H
#define GL_PARALLEL_PLANNER_INTERNAL_H
#include "parallel/planner/layout.h"

/* Where part `index` of `parts` begins. The first parts are the larger. */
static inline uint64_t gl_cut(uint64_t total, uint32_t parts, uint32_t index) {
    return total / parts * index + (index < total % parts ? index : total % parts);
}

/* Writes where each of `stages` ends: as even in time as the GPUs' memory allows. */
void gl_split_layers(const gl_layout_request *request, const gl_layout_layer *layers,
                     uint32_t stages, uint32_t *ends);

/* The GPU or host that is the furthest from having room for the request. */
typedef struct {
    double needed, available;
    uint32_t rank;
    bool is_host;
} gl_tightest;

gl_tightest gl_find_tightest(const gl_layout_request *request, const gl_layout *layout);

#endif
