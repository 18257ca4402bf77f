/* choice.h: tries each grid that the request allows, keeps the best, and says why. */
#ifndef GL_PARALLEL_PLANNER_CHOICE_H
#define GL_PARALLEL_PLANNER_CHOICE_H
#include "parallel/planner/placement.h"

/* Returns the best layout, or else the nearest miss. The request's grid must have been checked. */
gl_layout gl_layout_choose(const gl_layout_request *request);
/* Returns whether any layout fits, and if so gives one's grid and place for the tables. It predicts
 * no speed, and `out` gets no shares. */
bool gl_layout_find_fit(const gl_layout_request *request, gl_layout *out);

#endif
