/* chart_curves.c: throughput against latency, and the keys to every curve. */
#include <math.h>
#include <stddef.h>
#include <stdlib.h>

#include "base/memory.h"
#include "launch/bench/report/charts.h"

enum { PLOT_HEIGHT = 230, ABOVE_PLOT = 34, BELOW_PLOT = 46, LEFT_OF_PLOT = 56, KEY_HEIGHT = 20 };
enum { KEYS_IN_ROW = 3 };

typedef struct {
    const char *title;
    size_t latency_offset; /* in gl_figures */
    gl_plot axes;
} latency_plot;

static gl_latency latency_of(const latency_plot *self, const gl_case_result *result) {
    gl_latency latency = *(const gl_latency *)((const char *)&result->warm + self->latency_offset);
    /* Tokens that arrive together can have no time between them, which has no logarithm. */
    return (gl_latency){latency.count, fmax(1e3 * latency.median, 1e-3),
                        fmax(1e3 * latency.p99, 1e-3)};
}

/* Returns whether there is anything to draw. */
static bool fit_axes(latency_plot *self, const gl_bench_report *report) {
    double fastest = 0, least = INFINITY, most = 0;
    for (const gl_series *s = report->series; s < report->series + report->series_count; s++)
        for (const gl_case_result *result = s->cases; result < s->cases + s->case_count; result++) {
            gl_latency latency = latency_of(self, result);
            if (latency.count == 0)
                continue;
            fastest = fmax(fastest, gl_throughput(&result->warm));
            least = fmin(least, latency.median);
            most = fmax(most, latency.p99);
        }
    gl_axis *y = &self->axes.y;
    self->axes.x.high = 1.1 * fastest;
    y->logarithmic = most > 10 * least;
    y->low = y->logarithmic ? least / 1.5 : 0;
    y->high = most * (y->logarithmic ? 1.5 : 1.15);
    return fastest > 0;
}

static void draw_line(FILE *to, const latency_plot *self, const gl_curve *curve, bool p99,
                      bool labelled) {
    gl_marker markers[GL_MOST_CASES];
    size_t count = 0;
    for (size_t i = 0; i < curve->count; i++) {
        const gl_bench_case *shape = &curve->cases[i]->shape;
        gl_latency latency = latency_of(self, curve->cases[i]);
        if (latency.count == 0)
            continue;
        gl_point point = {gl_throughput(&curve->cases[i]->warm),
                          p99 ? latency.p99 : latency.median};
        markers[count].point = point;
        snprintf(markers[count++].tip, sizeof markers->tip,
                 "%.60s: %.120s: %.1f %s; median %.2f ms, p99 %.2f ms",
                 gl_series_label(curve->series).text, gl_case_label(shape).text, point.x,
                 gl_throughput_unit(curve->series), latency.median, latency.p99);
        if (labelled)
            gl_svg_text(to, gl_axis_place(self->axes.x, point.x) + 6,
                        gl_axis_place(self->axes.y, point.y) + 14, GL_TEXT_LEFT, "%.9g%s",
                        shape->rate + shape->concurrency, shape->rate > 0 ? "/s" : "");
    }
    gl_plot_line(to, &self->axes, markers, count, curve->colour, p99);
}

static void draw_plot(FILE *to, latency_plot self, const gl_bench_report *report,
                      const gl_curve_list *curves) {
    gl_svg_text(to, self.axes.x.start - LEFT_OF_PLOT + 8, self.axes.y.end - 16, GL_TEXT_HEADING,
                "%s", self.title);
    if (!fit_axes(&self, report)) {
        gl_plot_nothing(to, &self.axes);
        return;
    }
    gl_plot_axes(to, &self.axes, gl_throughput_unit(report->series));
    for (uint32_t i = curves->count; i-- > 0;) { /* so that the first is on top */
        draw_line(to, &self, &curves->items[i], true, false);
        draw_line(to, &self, &curves->items[i], false, i == 0);
    }
}

/* Steady decoding has no first token, and its time between tokens is the speed that is drawn. */
static bool has_latencies(const gl_bench_report *report) {
    return !report->series->cases->shape.decode_only;
}

static void draw_latencies(FILE *to, const gl_bench_report *report, const gl_curve_list *curves,
                           double top) {
    double half = GL_CHART_WIDTH / 2.0;
    gl_axis y = {.start = top + ABOVE_PLOT + PLOT_HEIGHT, .end = top + ABOVE_PLOT};
    gl_plot left = {{.start = LEFT_OF_PLOT, .end = half - 20}, y};
    gl_plot right = {{.start = half + LEFT_OF_PLOT, .end = GL_CHART_WIDTH - 20}, y};
    if (gl_is_speech(report->series)) {
        left.x.end = right.x.end;
        draw_plot(to, (latency_plot){"Time for a clip, ms", offsetof(gl_figures, request), left},
                  report, curves);
        return;
    }
    draw_plot(to,
              (latency_plot){"Time between tokens, ms", offsetof(gl_figures, between_tokens), left},
              report, curves);
    draw_plot(to,
              (latency_plot){"Time to first token, ms", offsetof(gl_figures, first_token), right},
              report, curves);
}

static void draw_keys(FILE *to, const gl_bench_report *report, const gl_curve_list *curves,
                      double top) {
    for (uint32_t i = 0; i < curves->count; i++) {
        const gl_curve *curve = &curves->items[i];
        char *name = gl_format(
            "%s%s%s", gl_series_label(curve->series).text, curves->lengths_differ ? ", " : "",
            curves->lengths_differ ? gl_lengths_label(&curve->cases[0]->shape).text : "");
        uint32_t row = i / KEYS_IN_ROW;
        gl_svg_key(to, LEFT_OF_PLOT + (i % KEYS_IN_ROW) * 280.0, top + row * KEY_HEIGHT + 14,
                   curve->colour, name);
        free(name);
    }
    uint32_t rows = GL_CEIL_DIV(curves->count, KEYS_IN_ROW);
    gl_svg_text(to, LEFT_OF_PLOT, top + rows * KEY_HEIGHT + 14, GL_TEXT_LEFT,
                "Layouts are stages x lanes (x workers a lane).%s",
                has_latencies(report) ? " Times are solid for the median and dashed for p99. "
                                        "Numbers are the first curve's loads."
                                      : "");
}

static double plots_height(const gl_bench_report *report) {
    return gl_speed_height(report) +
           (has_latencies(report) ? ABOVE_PLOT + PLOT_HEIGHT + BELOW_PLOT : 0);
}

double gl_curves_height(const gl_bench_report *report) {
    gl_curve_list curves = gl_list_curves(report);
    free(curves.items);
    uint32_t rows = GL_CEIL_DIV(curves.count, KEYS_IN_ROW) + 1;
    return plots_height(report) + rows * KEY_HEIGHT + 8;
}

void gl_draw_curves(FILE *to, const gl_bench_report *report, double top) {
    gl_curve_list curves = gl_list_curves(report);
    if (!gl_is_speech(report->series))
        gl_draw_speed(to, report, &curves, top);
    if (has_latencies(report))
        draw_latencies(to, report, &curves, top + gl_speed_height(report));
    draw_keys(to, report, &curves, top + plots_height(report));
    free(curves.items);
}
