/* layout.h: the planner, which decides what each worker holds. It is a pure function of the numbers
 * in request.h. placement.h finds the best layout, and this file explains one that does not fit. */
#ifndef GL_PARALLEL_PLANNER_LAYOUT_H
#define GL_PARALLEL_PLANNER_LAYOUT_H
#include "parallel/planner/placement.h"

typedef struct {
    char text[80];
} gl_grid_name;

/* Returns "2 x 4 (stages x lanes)", with a third number if a lane has several workers. */
gl_grid_name gl_name_grid(gl_grid grid);

typedef struct {
    char lack[192];   /* which memory is too small, and by how much */
    char advice[160]; /* "it would fit with ..." */
} gl_layout_verdict;

/* Says why `miss` does not fit, and finds the smallest change that would do. */
gl_layout_verdict gl_layout_explain(const gl_layout_request *request, const gl_layout *miss);
/* Checks the grid and chooses the best layout. If nothing fits, `out` has no shares, and the
 * message says what is lacking and what would fit. */
gl_status gl_layout_plan(const gl_layout_request *request, gl_layout *out, gl_error *err);

#endif
