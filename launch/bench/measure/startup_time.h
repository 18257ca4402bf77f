/* startup_time.h: the time from a start to a first token, and what to compare it with. */
#ifndef GL_LAUNCH_BENCH_MEASURE_STARTUP_TIME_H
#define GL_LAUNCH_BENCH_MEASURE_STARTUP_TIME_H
#include "launch/bench/measure/target.h"

/* Asks a target that has just started for one token. `started` is in gl_seconds. */
gl_status gl_time_first_token(gl_bench_target *target, double started, double *seconds,
                              gl_error *err);
/* The time for `threads` to copy so many bytes into fresh memory, scaled from a sample; 0 if there
 * is no memory for that. */
double gl_time_copy(uint64_t bytes, uint32_t threads);

#endif
