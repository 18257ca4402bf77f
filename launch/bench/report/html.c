/* html.c: the report as one page that loads nothing else, and as one picture. */
#include <string.h>

#include "launch/bench/report/charts.h"

static const char STYLE[] =
    "body{font:15px/1.5 system-ui,Helvetica,Arial,sans-serif;color:#1b2230;background:#fff;"
    "max-width:960px;margin:32px auto;padding:0 16px}"
    "h1{font-size:26px;margin:0;overflow-wrap:anywhere}h2{font-size:19px;margin:36px 0 8px}"
    "p,li{color:#4a5261;margin:4px 0;overflow-wrap:anywhere}svg{max-width:100%;height:auto}"
    ".predicted{background:#fff4d6;border-left:4px solid #e0a516;color:#5c4300;padding:8px 12px;"
    "margin:16px 0}"
    ".cards{display:flex;flex-wrap:wrap;gap:12px;margin:20px 0 6px}"
    ".cards div{flex:1 1 150px;background:#f4f6f9;border-radius:8px;padding:12px 16px;"
    "font-size:13px;color:#4a5261}.cards b{display:block;font-size:24px;color:#1b2230}"
    ".wide{overflow-x:auto}table{border-collapse:collapse;width:100%;font-size:13px;"
    "font-variant-numeric:tabular-nums;margin:8px 0}"
    "th,td{text-align:right;padding:5px 8px;border-bottom:1px solid #e6e9ee;white-space:nowrap}"
    "th{color:#4a5261;font-weight:600}th[colspan]{text-align:center}.l{text-align:left}"
    "details{border-top:1px solid #e6e9ee;padding:8px 0}summary{cursor:pointer}";

typedef struct {
    const gl_series *series;
    const gl_case_result *result;
    bool design; /* it stands for that prediction of the case */
} entry;

static const gl_figures *figures_of(entry row) {
    return row.design ? &row.result->design : &row.result->warm;
}

/* A measurement goes before its prediction. */
static entry find_fastest(const gl_bench_report *report) {
    entry best = {report->series, report->series->cases, false};
    for (const gl_series *s = report->series; s < report->series + report->series_count; s++)
        for (const gl_case_result *result = s->cases; result < s->cases + s->case_count; result++)
            if (!s->predicts_previous &&
                gl_throughput(&result->warm) > gl_throughput(&best.result->warm))
                best = (entry){s, result, false};
    return best;
}

static const char *model_name(const gl_bench_report *report) {
    const char *slash = strrchr(report->model, '/');
    return slash ? slash + 1 : report->model;
}

static void write_cards(FILE *to, entry best) {
    const gl_figures *warm = &best.result->warm;
    fprintf(to, "<div class=\"cards\"><div><b>%.1f</b>%s</div>", gl_throughput(warm),
            gl_throughput_unit(best.series));
    if (warm->first_token.count && !best.result->shape.decode_only)
        fprintf(to, "<div><b>%.1f ms</b>median first token</div>", 1e3 * warm->first_token.median);
    if (warm->between_tokens.count)
        fprintf(to, "<div><b>%.1f ms</b>median between tokens</div>",
                1e3 * warm->between_tokens.median);
    const gl_window *window = gl_telling_window(warm);
    if (window->stages)
        fprintf(to, "<div><b>%.0f%%</b>stages busy%s</div>", 100 * (1 - window->mean.of[GL_IDLE]),
                window == &warm->steady ? " when steady" : "");
    if (warm->total.limit_share > 0)
        fprintf(to, "<div><b>%.0f%%</b>of the machine's limit</div>",
                100 * warm->total.limit_share);
    fprintf(to, "</div>\n<p>The case with the most output: %s, on %s.</p>\n",
            gl_case_label(&best.result->shape).text, gl_series_label(best.series).text);
}

static void write_cell(FILE *to, bool known, double value, const char *unit) {
    if (known)
        fprintf(to, "<td>%.1f%s</td>", value, unit);
    else
        fputs("<td>-</td>", to);
}

static void write_lead_cells(FILE *to, entry row) {
    const gl_bench_case *shape = &row.result->shape;
    fprintf(to, "<tr><td class=\"l\">%s%s</td><td class=\"l\">", gl_series_label(row.series).text,
            row.design               ? " for the design"
            : row.series->has_design ? " from measured rates"
                                     : "");
    if (shape->decode_only)
        fprintf(to, "decoding at %u", shape->prompt_tokens);
    else if (shape->prompt_tokens)
        fprintf(to, "%u + %u", shape->prompt_tokens, shape->output_tokens);
    else if (shape->audio_seconds)
        fprintf(to, "%u s", shape->audio_seconds);
    else
        fputs("file", to);
    fprintf(to, "</td><td>%s</td>", gl_load_label(shape).text);
}

static void write_request_cells(FILE *to, entry row) {
    const gl_figures *warm = figures_of(row);
    write_lead_cells(to, row);
    fprintf(to, "<td>%u", warm->requests);
    if (warm->failed)
        fprintf(to, " (%u failed)", warm->failed);
    if (warm->drafts.drafted)
        fprintf(to, " (%s)", gl_drafts_label(warm).text);
    fputs("</td>", to);
}

static void write_total_row(FILE *to, entry row) {
    const gl_figures *warm = figures_of(row);
    write_request_cells(to, row);
    write_cell(to, true, gl_window_rate(&warm->whole), "");
    write_cell(to, true, gl_phase_rate(warm->total), "");
    const gl_latency latencies[] = {warm->first_token, warm->between_tokens};
    for (size_t i = 0; i < 2; i++) {
        write_cell(to, latencies[i].count, 1e3 * latencies[i].median, "");
        write_cell(to, latencies[i].count, 1e3 * latencies[i].p99, "");
    }
    write_cell(to, warm->total.limit_share > 0, 100 * warm->total.limit_share, "%");
    fputs("</tr>\n", to);
}

static void write_clip_row(FILE *to, entry row) {
    const gl_figures *warm = figures_of(row);
    write_request_cells(to, row);
    write_cell(to, true, gl_times_real_time(warm), "");
    write_cell(to, true, 1e3 * warm->request.median, "");
    write_cell(to, true, 1e3 * warm->request.p99, "");
    write_cell(to, warm->total.arithmetic_share > 0, 100 * warm->total.arithmetic_share, "%");
    fputs("</tr>\n", to);
}

static void write_phase_row(FILE *to, entry row) {
    if (!row.result->recording.all_at_once)
        return;
    write_lead_cells(to, row);
    const gl_phase phases[] = {figures_of(row)->prefill, figures_of(row)->decode};
    for (const gl_phase *phase = phases; phase < phases + 2; phase++) {
        write_cell(to, phase->tokens > 0, gl_phase_rate(*phase), "");
        write_cell(to, phase->limit_share > 0, 100 * phase->bandwidth_share, "%");
        write_cell(to, phase->limit_share > 0, 100 * phase->arithmetic_share, "%");
        write_cell(to, phase->limit_share > 0, 100 * phase->limit_share, "%");
    }
    fputs("</tr>\n", to);
}

static void write_speed_row(FILE *to, entry row) {
    const gl_figures *figures = figures_of(row);
    write_lead_cells(to, row);
    write_cell(to, true, gl_rate_per_worker(row.series, figures), "");
    write_cell(to, figures->user_rate > 0, figures->user_rate, "");
    fputs("</tr>\n", to);
}

static void write_shares_row(FILE *to, uint32_t stage, gl_time_shares shares) {
    fprintf(to, "<tr><td class=\"l\">stage %u</td>", stage);
    for (gl_activity activity = 0; activity < GL_ACTIVITIES; activity++)
        write_cell(to, true, 100 * shares.of[activity], "%");
    fputs("</tr>\n", to);
}

static void write_stages(FILE *to, entry row, bool open) {
    const gl_case_result *result = row.result;
    const gl_window *window = gl_telling_window(&result->warm);
    if (!window->stages)
        return;
    fprintf(to, "<details%s><summary><b>%s</b>: %s; %.0f%% busy", open ? " open" : "",
            gl_series_label(row.series).text, gl_case_label(&result->shape).text,
            100 * (1 - window->mean.of[GL_IDLE]));
    if (row.series->predicts_previous)
        fprintf(to, "; throughput off by %+.1f%%",
                100 *
                    gl_prediction_error(result, &row.series[-1].cases[result - row.series->cases]));
    fputs("</summary>\n", to);
    double overview = gl_overview_height(result);
    gl_svg_begin(to, GL_CHART_WIDTH, overview + gl_close_up_height(result), "Stage timeline");
    gl_draw_overview(to, result, 0);
    gl_draw_close_up(to, result, overview);
    gl_svg_end(to);
    fprintf(to, "<div class=\"wide\"><table><tr><th class=\"l\">%s, %.3g s to %.3g s</th>",
            window == &result->warm.steady ? "steady load" : "whole run", window->time.from,
            window->time.to);
    for (gl_activity activity = 0; activity < GL_ACTIVITIES; activity++)
        fprintf(to, "<th>%s</th>", GL_ACTIVITY_NAMES[activity].title);
    fputs("</tr>\n", to);
    for (uint32_t stage = 0; stage < result->recording.grid.stages; stage++)
        write_shares_row(to, stage, window->stages[stage]);
    fputs("</table></div></details>\n", to);
}

static void write_table(FILE *to, const gl_bench_report *report, const char *groups,
                        const char *columns, void (*write_row)(FILE *, entry)) {
    fprintf(to,
            "<div class=\"wide\"><table><tr>%s</tr>\n<tr><th class=\"l\">layout</th>"
            "<th class=\"l\">%s</th><th>load</th>%s</tr>\n",
            groups, gl_is_speech(report->series) ? "clips" : "in + out", columns);
    for (const gl_series *s = report->series; s < report->series + report->series_count; s++)
        for (const gl_case_result *result = s->cases; result < s->cases + s->case_count; result++)
            for (int design = 0; design <= s->has_design; design++)
                write_row(to, (entry){s, result, design});
    fputs("</table></div>\n", to);
}

static void write_results(FILE *to, const gl_bench_report *report) {
    fputs("<h2>Results</h2>\n", to);
    if (gl_is_speech(report->series)) {
        write_table(to, report, "<th colspan=\"5\"></th><th colspan=\"2\">a clip, ms</th><th></th>",
                    "<th>requests</th><th>times real time</th><th>median</th><th>p99</th>"
                    "<th>of peak arithmetic</th>",
                    write_clip_row);
        return;
    }
    write_table(to, report, "<th colspan=\"3\"></th><th colspan=\"2\">output tokens/s</th>",
                report->series->deployment->gpus ? "<th>a GPU</th><th>a user</th>"
                                                 : "<th>a worker</th><th>a user</th>",
                write_speed_row);
    if (report->series->cases->shape.decode_only)
        return;
    write_table(to, report,
                "<th colspan=\"4\"></th><th colspan=\"2\">tokens/s</th><th colspan=\"2\">first "
                "token, ms</th><th colspan=\"2\">between tokens, ms</th><th></th>",
                "<th>requests</th><th>output</th><th>all</th><th>median</th><th>p99</th>"
                "<th>median</th><th>p99</th><th>of limit</th>",
                write_total_row);
    bool has_phases = false;
    for (uint32_t i = 0; i < report->series->case_count; i++)
        has_phases |= report->series->cases[i].recording.all_at_once;
#define PHASE_COLUMNS "<th>tokens/s</th><th>memory</th><th>arithmetic</th><th>of limit</th>"
    if (has_phases)
        write_table(
            to, report,
            "<th colspan=\"3\"></th><th colspan=\"4\">prefill</th><th colspan=\"4\">decode</th>",
            PHASE_COLUMNS PHASE_COLUMNS, write_phase_row);
    fputs(
        "<p>The share of the limit is the least time that the work could take, over the time that "
        "it took.</p>\n",
        to);
}

static void write_setup(FILE *to, const gl_bench_report *report) {
    fputs("<h2>Setup</h2>\n<ul><li>Gramline " GL_VERSION ", model ", to);
    gl_write_escaped(to, report->model);
    if (report->input) {
        fputs(", requests from ", to);
        gl_write_escaped(to, report->input);
    }
    fputs("</li>\n", to);
    for (const gl_series *s = report->series; s < report->series + report->series_count; s++) {
        gl_peaks peaks = gl_series_peaks(s);
        fputs(s->predicted ? "<li>Predicted: " : "<li>Measured: ", to);
        gl_write_escaped(to, gl_deployment_label(s->deployment).text);
        fprintf(to, ". A lane has %u tokens a step and %u of KV cache.",
                s->deployment->max_batch_tokens, s->deployment->kv_tokens);
        if (peaks.flops > 0)
            fprintf(to, " Limits: %.1f GB/s and %.0f GFLOP/s.", peaks.bytes_per_second / 1e9,
                    peaks.flops / 1e9);
        if (peaks.fp8_flops > 0 && s->deployment->fp8_activations)
            fprintf(to, " Products in FP8 are held to %.0f GFLOP/s.", peaks.fp8_flops / 1e9);
        if (s->startup_seconds > 0)
            fprintf(to, " Start to first token: %.2f s.", s->startup_seconds);
        fprintf(to, " Runs of each case: %u.</li>\n", s->cases->run_count);
    }
    fputs("</ul>\n", to);
}

/* Every layout of a report has the same. */
static void write_assumptions(FILE *to, const gl_series *series) {
    fputs("<h2>Assumptions</h2>\n", to);
    for (gl_prediction kind = 0; kind < GL_PREDICTIONS && series->assumptions[kind].count; kind++) {
        fprintf(to, "<p>%s</p>\n<ul>", GL_PREDICTION_TITLES[kind]);
        for (uint32_t i = 0; i < series->assumptions[kind].count; i++) {
            fputs("<li>", to);
            gl_write_escaped(to, series->assumptions[kind].items[i]);
            fputs("</li>\n", to);
        }
        fputs("</ul>\n", to);
    }
}

static const char *kind_of(const gl_bench_report *report) {
    return report->series->predicted ? "prediction" : "benchmark";
}

void gl_write_html(const gl_bench_report *report, FILE *to) {
    fprintf(to,
            "<!DOCTYPE html>\n<html lang=\"en\"><head><meta charset=\"utf-8\"><meta "
            "name=\"viewport\" content=\"width=device-width,initial-scale=1\">\n<style>%s</style>\n"
            "<title>Gramline %s: ",
            STYLE, kind_of(report));
    gl_write_escaped(to, model_name(report));
    fputs("</title></head>\n<body><h1>", to);
    gl_write_escaped(to, model_name(report));
    fprintf(to, "</h1>\n<p>Gramline %s: ", kind_of(report));
    gl_write_escaped(to, report->series->deployment->device);
    fprintf(to, "%s</p>\n", gl_stated_drafts_label(report->series).text);
    if (report->series->predicted)
        fputs("<p class=\"predicted\"><b>Prediction.</b> The real scheduler and planner ran on a "
              "cost model of the devices and links. No model ran. A figure is from measured rates "
              "unless it says that it is for the design.</p>\n",
              to);
    entry best = find_fastest(report);
    write_cards(to, best);
    fputs("<h2>Throughput and latency</h2>\n", to);
    gl_svg_begin(to, GL_CHART_WIDTH, gl_curves_height(report), "Throughput against latency");
    gl_draw_curves(to, report, 0);
    gl_svg_end(to);
    write_results(to, report);
    fputs("<h2>Where the time goes</h2>\n", to);
    for (const gl_series *s = report->series; s < report->series + report->series_count; s++)
        for (const gl_case_result *result = s->cases; result < s->cases + s->case_count; result++)
            write_stages(to, (entry){s, result, false}, result == best.result);
    write_setup(to, report);
    if (report->series[report->series_count - 1].assumptions->count > 0)
        write_assumptions(to, &report->series[report->series_count - 1]);
    fputs("</body></html>\n", to);
}

void gl_write_svg(const gl_bench_report *report, FILE *to) {
    enum { HEADER = 34 };
    const gl_case_result *best = find_fastest(report).result;
    double timeline = HEADER + gl_curves_height(report);
    gl_svg_begin(to, GL_CHART_WIDTH, timeline + gl_close_up_height(best),
                 "Throughput against latency, and a stage timeline");
    gl_svg_text(to, 8, 22, GL_TEXT_LEFT, "%s %.80s on %.40s: %s%s",
                report->series->predicted ? "PREDICTION for" : "Measured:", model_name(report),
                report->series->deployment->device, gl_lengths_label(&best->shape).text,
                gl_stated_drafts_label(report->series).text);
    gl_svg_line(to, 8, HEADER - 3, GL_CHART_WIDTH - 8, HEADER - 3, "#e6e9ee");
    gl_draw_curves(to, report, HEADER);
    gl_draw_close_up(to, best, timeline);
    gl_svg_end(to);
}
