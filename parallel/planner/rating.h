/* rating.h: a layout's predicted speed under different numbers of users. */
#ifndef GL_PARALLEL_PLANNER_RATING_H
#define GL_PARALLEL_PLANNER_RATING_H
#include "parallel/planner/placement.h"

gl_layout_rating gl_rate_layout(const gl_layout_speeds *speeds, const gl_layout *layout);
/* Returns the tokens a second that are decoded for the rating's users, for each worker. */
double gl_rated_throughput(const gl_layout_rating *rating);
/* Returns whether `a` takes at most `ratio` times as long as `b` at every load from a lone user to
 * a full one, prompts included. */
bool gl_keeps_up(const gl_layout_speeds *speeds, const gl_layout *a, const gl_layout *b,
                 double ratio);

#endif
