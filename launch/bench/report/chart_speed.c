/* chart_speed.c: throughput for each worker against each user's speed. */
#include <math.h>

#include "launch/bench/report/charts.h"

enum { PLOT_HEIGHT = 260, ABOVE_PLOT = 34, BELOW_PLOT = 46, LEFT_OF_PLOT = 56 };

static gl_point point_of(const gl_series *series, const gl_figures *figures) {
    return (gl_point){figures->user_rate, gl_rate_per_worker(series, figures)};
}

static void widen(gl_plot *plot, gl_point point) {
    plot->x.high = fmax(plot->x.high, 1.08 * point.x);
    plot->y.high = fmax(plot->y.high, 1.08 * point.y);
}

static bool fit_axes(gl_plot *plot, const gl_bench_report *report) {
    for (const gl_series *s = report->series; s < report->series + report->series_count; s++)
        for (const gl_case_result *result = s->cases; result < s->cases + s->case_count; result++) {
            widen(plot, point_of(s, &result->warm));
            if (s->has_design)
                widen(plot, point_of(s, &result->design));
        }
    return plot->x.high > 0 && plot->y.high > 0;
}

static void draw_line(FILE *to, const gl_plot *plot, const gl_curve *curve, bool design) {
    gl_marker markers[GL_MOST_CASES];
    size_t count = 0;
    for (size_t i = 0; i < curve->count; i++) {
        const gl_case_result *result = curve->cases[i];
        gl_point point = point_of(curve->series, design ? &result->design : &result->warm);
        if (point.x <= 0)
            continue;
        markers[count].point = point;
        snprintf(markers[count++].tip, sizeof markers->tip,
                 "%.60s%s: %.120s: %.1f tokens/s a %s at %.1f a user",
                 gl_series_label(curve->series).text, design ? " for the design" : "",
                 gl_case_label(&result->shape).text, point.y, gl_worker_word(curve->series),
                 point.x);
    }
    gl_plot_line(to, plot, markers, count, curve->colour, design);
}

double gl_speed_height(const gl_bench_report *report) {
    return gl_is_speech(report->series) ? 0 : ABOVE_PLOT + PLOT_HEIGHT + BELOW_PLOT;
}

void gl_draw_speed(FILE *to, const gl_bench_report *report, const gl_curve_list *curves,
                   double top) {
    gl_plot plot = {{.start = LEFT_OF_PLOT, .end = GL_CHART_WIDTH - 20},
                    {.start = top + ABOVE_PLOT + PLOT_HEIGHT, .end = top + ABOVE_PLOT}};
    gl_svg_text(to, 8, plot.y.end - 16, GL_TEXT_HEADING, "Output tokens/s a %s%s",
                gl_worker_word(report->series),
                report->series->cases->shape.decode_only ? ", without prompts" : "");
    if (!fit_axes(&plot, report)) {
        gl_plot_nothing(to, &plot);
        return;
    }
    if (report->series[report->series_count - 1].has_design)
        gl_svg_text(to, plot.x.end, plot.y.end - 16, GL_TEXT_RIGHT,
                    "Solid: %s. Dashed: for the design, with untimed kernels.",
                    report->series->predicted ? "from measured rates" : "as labelled");
    else if (report->series->predicted && report->series->deployment->gpus)
        gl_svg_text(to, plot.x.end, plot.y.end - 16, GL_TEXT_RIGHT,
                    "From measured kernel rates and published link rates.");
    gl_plot_axes(to, &plot, "tokens/s a user");
    for (uint32_t i = curves->count; i-- > 0;) { /* so that the first is on top */
        if (curves->items[i].series->has_design)
            draw_line(to, &plot, &curves->items[i], true);
        draw_line(to, &plot, &curves->items[i], false);
    }
}
