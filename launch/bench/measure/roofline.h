/* roofline.h: how near a run came to the least time that its work could take. */
#ifndef GL_LAUNCH_BENCH_MEASURE_ROOFLINE_H
#define GL_LAUNCH_BENCH_MEASURE_ROOFLINE_H
#include "launch/bench/measure/figures.h"
#include "launch/bench/measure/target.h"

/* Fills in the limits, and each phase's shares of them. */
gl_status gl_figures_add_limits(gl_figures *figures, const gl_recording *recording,
                                gl_bench_target *target, gl_peaks peaks, gl_error *err);

#endif
