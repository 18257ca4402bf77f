/* chart_curves.c: throughput against latency. */
#include <math.h>
#include <stddef.h>
#include <stdlib.h>

#include "base/memory.h"
#include "launch/bench/report/charts.h"

enum { PLOT_HEIGHT = 230, ABOVE_PLOT = 34, BELOW_PLOT = 46, LEFT_OF_PLOT = 56, KEY_HEIGHT = 20 };
enum { KEYS_IN_ROW = 3 };
static const char *const COLOURS[] = {"#2563d9", "#e07b16", "#12936a", "#c2378b",
                                      "#7a52d1", "#0e9bb5", "#8c6d1f", "#5b6472"};

/* The cases of one series that differ only in their load. */
typedef struct {
    const gl_series *series;
    const gl_case_result *first;
} curve;

typedef struct {
    curve *items;
    uint32_t count;
    bool lengths_differ;
} curve_list;

typedef struct {
    const char *title;
    size_t latency_offset; /* in gl_figures */
    gl_axis x, y;
} plot;

static bool have_same_lengths(const gl_case_result *a, const gl_case_result *b) {
    return a->shape.prompt_tokens == b->shape.prompt_tokens &&
           a->shape.output_tokens == b->shape.output_tokens &&
           a->shape.audio_seconds == b->shape.audio_seconds;
}

static curve_list list_curves(const gl_bench_report *report) {
    curve_list list = {0};
    for (const gl_series *s = report->series; s < report->series + report->series_count; s++)
        for (const gl_case_result *result = s->cases; result < s->cases + s->case_count; result++) {
            const gl_case_result *first = s->cases;
            while (!have_same_lengths(first, result))
                first++;
            if (first != result)
                continue;
            list.lengths_differ |= first != s->cases;
            list.items = gl_make_room(list.items, list.count, sizeof *list.items);
            list.items[list.count++] = (curve){s, first};
        }
    return list;
}

static gl_latency latency_of(const plot *self, const gl_case_result *result) {
    gl_latency latency = *(const gl_latency *)((const char *)&result->warm + self->latency_offset);
    /* Tokens that arrive together can have no time between them, which has no logarithm. */
    return (gl_latency){latency.count, fmax(1e3 * latency.median, 1e-3),
                        fmax(1e3 * latency.p99, 1e-3)};
}

static double throughput_of(const gl_case_result *result) {
    return gl_throughput(&result->warm);
}

/* Returns whether there is anything to draw. */
static bool fit_axes(plot *self, const gl_bench_report *report) {
    double fastest = 0, least = INFINITY, most = 0;
    for (const gl_series *s = report->series; s < report->series + report->series_count; s++)
        for (const gl_case_result *result = s->cases; result < s->cases + s->case_count; result++) {
            gl_latency latency = latency_of(self, result);
            if (latency.count == 0)
                continue;
            fastest = fmax(fastest, throughput_of(result));
            least = fmin(least, latency.median);
            most = fmax(most, latency.p99);
        }
    self->x.high = 1.1 * fastest;
    self->y.logarithmic = most > 10 * least;
    self->y.low = self->y.logarithmic ? least / 1.5 : 0;
    self->y.high = most * (self->y.logarithmic ? 1.5 : 1.15);
    return fastest > 0;
}

static void draw_axes(FILE *to, const plot *self, const char *unit) {
    double ticks[GL_MOST_TICKS];
    for (unsigned i = 0, count = gl_axis_ticks(self->y, ticks); i < count; i++) {
        double y = gl_axis_place(self->y, ticks[i]);
        gl_svg_line(to, self->x.start, y, self->x.end, y, "#e6e9ee");
        gl_svg_text(to, self->x.start - 7, y + 4, GL_TEXT_RIGHT, "%.9g", ticks[i]);
    }
    for (unsigned i = 0, count = gl_axis_ticks(self->x, ticks); i < count; i++) {
        double x = gl_axis_place(self->x, ticks[i]);
        gl_svg_line(to, x, self->y.start, x, self->y.start + 4, "#9aa2af");
        gl_svg_text(to, x, self->y.start + 18, GL_TEXT_CENTRED, "%.9g", ticks[i]);
    }
    gl_svg_line(to, self->x.start, self->y.start, self->x.end, self->y.start, "#9aa2af");
    gl_svg_text(to, (self->x.start + self->x.end) / 2, self->y.start + 36, GL_TEXT_CENTRED, "%s",
                unit);
}

static int compare_loads(const void *a, const void *b) {
    const gl_bench_case *left = &(*(const gl_case_result *const *)a)->shape;
    const gl_bench_case *right = &(*(const gl_case_result *const *)b)->shape;
    double difference = left->rate + left->concurrency - right->rate - right->concurrency;
    return (difference > 0) - (difference < 0);
}

static void draw_line(FILE *to, const plot *self, const curve *line,
                      const gl_case_result *const *points, size_t count, const char *colour,
                      bool p99) {
    fprintf(to, "<g stroke=\"%s\" %s><polyline fill=\"none\"%s points=\"", colour,
            p99 ? "fill=\"#fff\" opacity=\".6\"" : "stroke-width=\"2\"",
            p99 ? " stroke-dasharray=\"4 3\"" : "");
    for (size_t i = 0; i < count; i++) {
        gl_latency latency = latency_of(self, points[i]);
        fprintf(to, "%.1f,%.1f ", gl_axis_place(self->x, throughput_of(points[i])),
                gl_axis_place(self->y, p99 ? latency.p99 : latency.median));
    }
    fputs("\"/>\n", to);
    for (size_t i = 0; i < count; i++) {
        gl_latency latency = latency_of(self, points[i]);
        fprintf(to,
                "<circle cx=\"%.1f\" cy=\"%.1f\" r=\"3\" fill=\"%s\"><title>%s: %s: %.1f %s; "
                "median %.2f ms, p99 %.2f ms</title></circle>\n",
                gl_axis_place(self->x, throughput_of(points[i])),
                gl_axis_place(self->y, p99 ? latency.p99 : latency.median), p99 ? "#fff" : colour,
                gl_series_label(line->series).text, gl_case_label(&points[i]->shape).text,
                throughput_of(points[i]), gl_throughput_unit(line->series), latency.median,
                latency.p99);
    }
    fputs("</g>\n", to);
}

static void draw_curve(FILE *to, const plot *self, const curve *line, const char *colour,
                       bool labelled) {
    const gl_series *series = line->series;
    const gl_case_result **points = gl_alloc(series->case_count, sizeof *points);
    size_t count = 0;
    for (uint32_t i = 0; i < series->case_count; i++)
        if (have_same_lengths(&series->cases[i], line->first) &&
            latency_of(self, &series->cases[i]).count > 0)
            points[count++] = &series->cases[i];
    qsort(points, count, sizeof *points, compare_loads);
    draw_line(to, self, line, points, count, colour, true);
    draw_line(to, self, line, points, count, colour, false);
    for (size_t i = 0; labelled && i < count; i++) {
        const gl_bench_case *shape = &points[i]->shape;
        gl_svg_text(to, gl_axis_place(self->x, throughput_of(points[i])) + 6,
                    gl_axis_place(self->y, latency_of(self, points[i]).median) + 14, GL_TEXT_LEFT,
                    "%.9g%s", shape->rate + shape->concurrency, shape->rate > 0 ? "/s" : "");
    }
    free(points);
}

static void draw_plot(FILE *to, plot self, const gl_bench_report *report,
                      const curve_list *curves) {
    gl_svg_text(to, self.x.start - LEFT_OF_PLOT + 8, self.y.end - 16, GL_TEXT_HEADING, "%s",
                self.title);
    if (!fit_axes(&self, report)) {
        gl_svg_text(to, (self.x.start + self.x.end) / 2, (self.y.start + self.y.end) / 2,
                    GL_TEXT_CENTRED, "no request had enough tokens");
        return;
    }
    draw_axes(to, &self, gl_throughput_unit(report->series));
    for (uint32_t i = curves->count; i-- > 0;) /* so that the first is on top */
        draw_curve(to, &self, &curves->items[i], COLOURS[i % GL_COUNT(COLOURS)], i == 0);
}

static void draw_keys(FILE *to, const curve_list *curves, double top) {
    for (uint32_t i = 0; i < curves->count; i++) {
        const curve *line = &curves->items[i];
        const gl_bench_case *shape = &line->first->shape;
        char lengths[48] = "";
        if (curves->lengths_differ && shape->audio_seconds)
            snprintf(lengths, sizeof lengths, ", %u s", shape->audio_seconds);
        else if (curves->lengths_differ)
            snprintf(lengths, sizeof lengths, ", %u + %u tokens", shape->prompt_tokens,
                     shape->output_tokens);
        char *name = gl_format("%s%s", gl_series_label(line->series).text, lengths);
        uint32_t row = i / KEYS_IN_ROW;
        gl_svg_key(to, LEFT_OF_PLOT + (i % KEYS_IN_ROW) * 280.0, top + row * KEY_HEIGHT + 14,
                   COLOURS[i % GL_COUNT(COLOURS)], name);
        free(name);
    }
    uint32_t rows = GL_CEIL_DIV(curves->count, KEYS_IN_ROW);
    gl_svg_text(to, LEFT_OF_PLOT, top + rows * KEY_HEIGHT + 14, GL_TEXT_LEFT,
                "Layouts are stages x lanes. Solid: median. Dashed: p99. Numbers: the load on the "
                "first curve.");
}

double gl_curves_height(const gl_bench_report *report) {
    curve_list curves = list_curves(report);
    free(curves.items);
    uint32_t rows = GL_CEIL_DIV(curves.count, KEYS_IN_ROW) + 1;
    return ABOVE_PLOT + PLOT_HEIGHT + BELOW_PLOT + rows * KEY_HEIGHT + 8;
}

void gl_draw_curves(FILE *to, const gl_bench_report *report, double top) {
    curve_list curves = list_curves(report);
    double half = GL_CHART_WIDTH / 2.0, bottom = top + ABOVE_PLOT + PLOT_HEIGHT;
    gl_axis left = {.start = LEFT_OF_PLOT, .end = half - 20};
    gl_axis right = {.start = half + LEFT_OF_PLOT, .end = GL_CHART_WIDTH - 20};
    gl_axis y = {.start = bottom, .end = top + ABOVE_PLOT};
    if (gl_is_speech(report->series)) {
        left.end = right.end;
        draw_plot(to, (plot){"Time for a clip, ms", offsetof(gl_figures, request), left, y}, report,
                  &curves);
    } else {
        draw_plot(to,
                  (plot){"Time between tokens, ms", offsetof(gl_figures, between_tokens), left, y},
                  report, &curves);
        draw_plot(to,
                  (plot){"Time to first token, ms", offsetof(gl_figures, first_token), right, y},
                  report, &curves);
    }
    draw_keys(to, &curves, bottom + BELOW_PLOT);
    free(curves.items);
}
