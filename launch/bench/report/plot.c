#include "launch/bench/report/plot.h"

#include <stdlib.h>

#include "base/memory.h"

static const char *const COLOURS[] = {"#2563d9", "#e07b16", "#12936a", "#c2378b",
                                      "#7a52d1", "#0e9bb5", "#8c6d1f", "#5b6472"};

static bool have_same_lengths(const gl_case_result *a, const gl_case_result *b) {
    return a->shape.prompt_tokens == b->shape.prompt_tokens &&
           a->shape.output_tokens == b->shape.output_tokens &&
           a->shape.audio_seconds == b->shape.audio_seconds;
}

static int compare_loads(const void *a, const void *b) {
    const gl_bench_case *left = &(*(const gl_case_result *const *)a)->shape;
    const gl_bench_case *right = &(*(const gl_case_result *const *)b)->shape;
    double difference = left->rate + left->concurrency - right->rate - right->concurrency;
    return (difference > 0) - (difference < 0);
}

static gl_curve *curve_for(gl_curve_list *list, const gl_series *series,
                           const gl_case_result *result) {
    for (uint32_t i = 0; i < list->count; i++)
        if (list->items[i].series == series && have_same_lengths(list->items[i].cases[0], result))
            return &list->items[i];
    list->lengths_differ |= result != series->cases;
    list->items = gl_make_room(list->items, list->count, sizeof *list->items);
    list->items[list->count] =
        (gl_curve){.series = series, .colour = COLOURS[list->count % GL_COUNT(COLOURS)]};
    return &list->items[list->count++];
}

gl_curve_list gl_list_curves(const gl_bench_report *report) {
    gl_curve_list list = {0};
    for (const gl_series *s = report->series; s < report->series + report->series_count; s++)
        for (const gl_case_result *result = s->cases; result < s->cases + s->case_count; result++) {
            gl_curve *curve = curve_for(&list, s, result);
            curve->cases[curve->count++] = result;
        }
    for (uint32_t i = 0; i < list.count; i++)
        qsort(list.items[i].cases, list.items[i].count, sizeof *list.items->cases, compare_loads);
    return list;
}

void gl_plot_axes(FILE *to, const gl_plot *plot, const char *x_unit) {
    double ticks[GL_MOST_TICKS];
    for (unsigned i = 0, count = gl_axis_ticks(plot->y, ticks); i < count; i++) {
        double y = gl_axis_place(plot->y, ticks[i]);
        gl_svg_line(to, plot->x.start, y, plot->x.end, y, "#e6e9ee");
        gl_svg_text(to, plot->x.start - 7, y + 4, GL_TEXT_RIGHT, "%.9g", ticks[i]);
    }
    for (unsigned i = 0, count = gl_axis_ticks(plot->x, ticks); i < count; i++) {
        double x = gl_axis_place(plot->x, ticks[i]);
        gl_svg_line(to, x, plot->y.start, x, plot->y.start + 4, "#9aa2af");
        gl_svg_text(to, x, plot->y.start + 18, GL_TEXT_CENTRED, "%.9g", ticks[i]);
    }
    gl_svg_line(to, plot->x.start, plot->y.start, plot->x.end, plot->y.start, "#9aa2af");
    gl_svg_text(to, (plot->x.start + plot->x.end) / 2, plot->y.start + 36, GL_TEXT_CENTRED, "%s",
                x_unit);
}

void gl_plot_line(FILE *to, const gl_plot *plot, const gl_marker *markers, size_t count,
                  const char *colour, bool dashed) {
    fprintf(to, "<g stroke=\"%s\" %s><polyline fill=\"none\"%s points=\"", colour,
            dashed ? "fill=\"#fff\" opacity=\".6\"" : "stroke-width=\"2\"",
            dashed ? " stroke-dasharray=\"4 3\"" : "");
    for (size_t i = 0; i < count; i++)
        fprintf(to, "%.1f,%.1f ", gl_axis_place(plot->x, markers[i].point.x),
                gl_axis_place(plot->y, markers[i].point.y));
    fputs("\"/>\n", to);
    for (size_t i = 0; i < count; i++)
        fprintf(
            to, "<circle cx=\"%.1f\" cy=\"%.1f\" r=\"3\" fill=\"%s\"><title>%s</title></circle>\n",
            gl_axis_place(plot->x, markers[i].point.x), gl_axis_place(plot->y, markers[i].point.y),
            dashed ? "#fff" : colour, markers[i].tip);
    fputs("</g>\n", to);
}

void gl_plot_nothing(FILE *to, const gl_plot *plot) {
    gl_svg_text(to, (plot->x.start + plot->x.end) / 2, (plot->y.start + plot->y.end) / 2,
                GL_TEXT_CENTRED, "no request had enough tokens");
}
