/* charts.h: a report's pictures, as parts of an SVG. Each starts at `top`. */
#ifndef GL_LAUNCH_BENCH_REPORT_CHARTS_H
#define GL_LAUNCH_BENCH_REPORT_CHARTS_H
#include "launch/bench/report/plot.h"

enum { GL_CHART_WIDTH = 960 };

/* Throughput for each worker against each user's speed. Speech has none. */
double gl_speed_height(const gl_bench_report *report);
void gl_draw_speed(FILE *to, const gl_bench_report *report, const gl_curve_list *curves,
                   double top);

/* That, and throughput against both latencies: a curve for each layout and choice of lengths. */
double gl_curves_height(const gl_bench_report *report);
void gl_draw_curves(FILE *to, const gl_bench_report *report, double top);

/* Each stage's time over the whole run. */
double gl_overview_height(const gl_case_result *result);
void gl_draw_overview(FILE *to, const gl_case_result *result, double top);

/* A few dozen steps from the middle of the run, one by one. */
double gl_close_up_height(const gl_case_result *result);
void gl_draw_close_up(FILE *to, const gl_case_result *result, double top);

#endif
