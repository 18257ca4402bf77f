/* split.h: cuts a model's layers, which may all differ in cost, into stages. */
#ifndef GL_PARALLEL_PLANNER_SPLIT_H
#define GL_PARALLEL_PLANNER_SPLIT_H
#include "parallel/planner/request.h"

/* Writes the layer at which each stage ends. The stages are as even in time as the GPUs'
 * memory allows. */
void gl_split_layers(const gl_layout_request *request, const gl_layout_layer *layers, gl_grid grid,
                     uint32_t *ends);

#endif
