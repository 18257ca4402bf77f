/* series.h: runs every case on one layout. */
#ifndef GL_LAUNCH_BENCH_SERIES_H
#define GL_LAUNCH_BENCH_SERIES_H
#include "launch/bench/measure/target.h"
#include "launch/bench/report/report.h"

typedef struct {
    const gl_bench_case *cases;
    uint32_t case_count, runs;
    bool warm_up, limits;
    gl_request_source source;
} gl_series_plan;

/* Adds a series to the report, with the cases that ended even if a later one fails. A `simulation`
 * adds a second: it simulates each run just after the target has made it. */
gl_status gl_run_series(gl_series_plan *plan, gl_bench_target *target, gl_bench_target *simulation,
                        gl_bench_report *report, gl_error *err);

#endif
