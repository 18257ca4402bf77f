/* plot.h: two axes, and the lines on them that a report's cases make. */
#ifndef GL_LAUNCH_BENCH_REPORT_PLOT_H
#define GL_LAUNCH_BENCH_REPORT_PLOT_H
#include "launch/bench/report/report.h"
#include "launch/bench/report/svg.h"

/* The cases of one series that differ only in their load, by rising load. */
typedef struct {
    const gl_series *series;
    const char *colour;
    const gl_case_result *cases[GL_MOST_CASES];
    size_t count;
} gl_curve;

typedef struct {
    gl_curve *items; /* the caller frees them */
    uint32_t count;
    bool lengths_differ;
} gl_curve_list;

gl_curve_list gl_list_curves(const gl_bench_report *report);

typedef struct {
    gl_axis x, y;
} gl_plot;

typedef struct {
    double x, y;
} gl_point;

typedef struct {
    gl_point point; /* in the axes' units */
    char tip[320];
} gl_marker;

void gl_plot_axes(FILE *to, const gl_plot *plot, const char *x_unit);
void gl_plot_line(FILE *to, const gl_plot *plot, const gl_marker *markers, size_t count,
                  const char *colour, bool dashed);
/* Says, in place of the axes, that there is nothing to draw. */
void gl_plot_nothing(FILE *to, const gl_plot *plot);

#endif
