/* layout.h: the planner, which decides what each worker holds. A pure function of its numbers. */
#ifndef GL_PARALLEL_PLANNER_LAYOUT_H
#define GL_PARALLEL_PLANNER_LAYOUT_H
#include "parallel/planner/placement.h"

typedef struct {
    char lack[192];   /* which memory is too small, and by how much */
    char advice[160]; /* "it would fit with ..." */
} gl_layout_verdict;

gl_layout_verdict gl_layout_explain(const gl_layout_request *request, const gl_layout *miss);
/* All three. Where nothing fits, `out` has no shares and the message has the verdict. */
gl_status gl_layout_plan(const gl_layout_request *request, gl_layout *out, gl_error *err);

#endif
