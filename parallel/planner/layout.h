/* layout.h: the planner, which decides what each worker holds. It is a pure function of the numbers
 * in request.h. choice.h finds the best layout, and this file answers a request that is impossible
 * or does not fit. */
#ifndef GL_PARALLEL_PLANNER_LAYOUT_H
#define GL_PARALLEL_PLANNER_LAYOUT_H
#include "base/status.h"
#include "parallel/planner/choice.h"

typedef struct {
    char text[80];
} gl_grid_name;

/* Returns "2 x 4 (stages x lanes)", with a third number if a lane has several workers. */
gl_grid_name gl_name_grid(gl_grid grid);

typedef struct {
    char lack[192];   /* which memory is too small, and by how much */
    char advice[160]; /* "it would fit with ..." */
} gl_layout_verdict;

/* Refuses a grid that no amount of memory would allow, and names the nearest that is possible. The
 * request may lack its workers and its model's callbacks. With them, the named layout also fits. */
gl_status gl_layout_check_grid(const gl_layout_request *request, gl_error *err);
/* Says why `miss` does not fit, and finds the smallest change that would do. */
gl_layout_verdict gl_layout_explain(const gl_layout_request *request, const gl_layout *miss);
/* Checks the grid and chooses the best layout. If nothing fits, `out` has no shares, and the
 * message says what is lacking and what would fit. */
gl_status gl_layout_plan(const gl_layout_request *request, gl_layout *out, gl_error *err);

#endif
