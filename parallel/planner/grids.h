/* grids.h: the grids that a request allows, whatever the memory. It does not read the workers. */
#ifndef GL_PARALLEL_PLANNER_GRIDS_H
#define GL_PARALLEL_PLANNER_GRIDS_H
#include "base/status.h"
#include "parallel/planner/request.h"

bool gl_allows_grid(const gl_layout_request *request, gl_grid grid);
/* Fails, with the cause, if the request allows no grid. */
gl_status gl_find_grid_fault(const gl_layout_request *request, gl_error *err);
/* Returns the most similar request that allows one. It has no split and no more workers. */
gl_layout_request gl_nearest_possible(const gl_layout_request *request);

#endif
