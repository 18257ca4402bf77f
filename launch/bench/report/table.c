/* table.c: the report for a terminal. */
#include "base/memory.h"
#include "launch/bench/report/report.h"

static const char *run_name(const gl_series *series) {
    return series->predicted ? "predicted" : "warm";
}

static void print_share(FILE *to, double share) {
    if (share > 0)
        fprintf(to, " %5.1f%%", 100 * share);
    else
        fprintf(to, " %6s", "-");
}

static void print_lengths(FILE *to, const gl_bench_case *shape) {
    if (shape->prompt_tokens)
        fprintf(to, "%6u %6u", shape->prompt_tokens, shape->output_tokens);
    else
        fprintf(to, "%6s %6s", "file", "file");
}

static void print_phase(FILE *to, gl_phase phase) {
    if (phase.tokens > 0)
        fprintf(to, " | %9.1f", gl_phase_rate(phase));
    else
        fprintf(to, " | %9s", "-");
    print_share(to, phase.bandwidth_share);
    print_share(to, phase.arithmetic_share);
    print_share(to, phase.limit_share);
}

static void print_phase_row(FILE *to, const gl_bench_case *shape, const char *name,
                            const gl_figures *run) {
    print_lengths(to, shape);
    fprintf(to, " %5u  %-9s", shape->concurrency, name);
    print_phase(to, run->prefill);
    print_phase(to, run->decode);
    if (gl_has_memory_counts(run))
        fprintf(to, " | %7llu %5llu\n", (unsigned long long)run->minor_faults,
                (unsigned long long)run->major_faults);
    else
        fprintf(to, " | %7s %5s\n", "-", "-");
}

static void print_phases(FILE *to, const gl_series *series) {
    bool headed = false;
    for (uint32_t i = 0; i < series->case_count; i++) {
        const gl_case_result *result = &series->cases[i];
        if (!result->recording.all_at_once)
            continue;
        if (!headed)
            fprintf(to,
                    "\n%30s | %-30s | %-30s | page faults\n"
                    "prompt output  seqs  run       |  tokens/s memory arith.  limit |"
                    "  tokens/s memory arith.  limit |   minor major\n",
                    "", "prefill", "decode");
        headed = true;
        if (result->warmed)
            print_phase_row(to, &result->shape, "warm-up", &result->warm_up);
        print_phase_row(to, &result->shape, run_name(series), &result->warm);
        if (series->has_design)
            print_phase_row(to, &result->shape, "design", &result->design);
    }
}

static void print_latency(FILE *to, gl_latency latency) {
    if (latency.count)
        fprintf(to, " | %9.2f %9.2f", 1e3 * latency.median, 1e3 * latency.p99);
    else
        fprintf(to, " | %9s %9s", "-", "-");
}

static void print_total_row(FILE *to, const gl_bench_case *shape, const gl_figures *run,
                            const char *note) {
    print_lengths(to, shape);
    fprintf(to, " %8u %13s | %9.1f %9.1f", shape->requests, gl_load_label(shape).text,
            gl_window_rate(&run->whole), gl_phase_rate(run->total));
    print_share(to, run->total.limit_share);
    print_latency(to, run->first_token);
    print_latency(to, run->between_tokens);
    if (run->failed)
        fprintf(to, "  (%u failed)", run->failed);
    if (run->drafts.drafted)
        fprintf(to, "  (%s)", gl_drafts_label(run).text);
    fprintf(to, "%s\n", note);
}

static void print_totals(FILE *to, const gl_series *series) {
    fprintf(to,
            "\n%36s | %-26s | %-19s | between tokens, ms\n"
            "prompt output requests          load |    output       all  limit |"
            "    median       p99 |    median       p99\n",
            "", "end to end, tokens/s", "first token, ms");
    for (uint32_t i = 0; i < series->case_count; i++) {
        const gl_case_result *result = &series->cases[i];
        print_total_row(to, &result->shape, &result->warm, "");
        if (series->has_design)
            print_total_row(to, &result->shape, &result->design, "  design");
    }
}

static void print_speed(FILE *to, const gl_series *series, const gl_figures *run) {
    fprintf(to, " | %9.1f %9.1f %9.1f", gl_window_rate(gl_telling_window(run)),
            gl_rate_per_worker(series, run), run->user_rate);
}

static void print_speeds(FILE *to, const gl_series *series) {
    fprintf(to, "\nSteady decoding, with no prompts; output tokens/s\n");
    if (series->has_design)
        fprintf(to, "%13s | %-29s | for the design\n", "", "from measured rates");
    fprintf(to, "context  seqs");
    for (int i = 0; i <= series->has_design; i++)
        fprintf(to, " | %9s %9s %9s", "all", series->deployment->gpus ? "a GPU" : "a worker",
                "a user");
    for (uint32_t i = 0; i < series->case_count; i++) {
        const gl_case_result *result = &series->cases[i];
        fprintf(to, "\n%7u %5u", result->shape.prompt_tokens, result->shape.concurrency);
        print_speed(to, series, &result->warm);
        if (series->has_design)
            print_speed(to, series, &result->design);
    }
    fprintf(to, "\n");
}

static void print_step_row(FILE *to, const gl_bench_case *shape, const char *name,
                           const gl_figures *run) {
    fprintf(to, "%5u %-9s", shape->concurrency, name);
    for (gl_time_part part = 0; part < GL_TIME_PARTS; part++)
        fprintf(to, " %*.2f", (int)GL_MAX(strlen(gl_time_part_name(part)), 6),
                1e3 * gl_step_part(run, part));
    fprintf(to, "\n");
}

static void print_steps(FILE *to, const gl_series *series) {
    fprintf(to, "\nOne step through all stages, ms\n seqs %-9s", "run");
    for (gl_time_part part = 0; part < GL_TIME_PARTS; part++)
        fprintf(to, " %6s", gl_time_part_name(part));
    fprintf(to, "\n");
    for (uint32_t i = 0; i < series->case_count; i++) {
        const gl_case_result *result = &series->cases[i];
        print_step_row(to, &result->shape, run_name(series), &result->warm);
        if (series->has_design)
            print_step_row(to, &result->shape, "design", &result->design);
    }
}

static void print_clips(FILE *to, const gl_series *series) {
    fprintf(to,
            "\n%41s | %9s %6s | %-19s | workers'\n"
            "%18s requests          load | real time arith. |    median       p99 | peak, MB\n",
            "", "times", "", "a clip, ms", "clips");
    for (uint32_t i = 0; i < series->case_count; i++) {
        const gl_case_result *result = &series->cases[i];
        int width = 18 + (result->shape.spread > 0); /* the spread's sign has two bytes */
        fprintf(to, "%*s %8u %13s | %9.1f", width, gl_lengths_label(&result->shape).text,
                result->shape.requests, gl_load_label(&result->shape).text,
                gl_times_real_time(&result->warm));
        print_share(to, result->warm.total.arithmetic_share);
        print_latency(to, result->warm.request);
        fprintf(to, " | %8.0f", (double)result->warm.peak_resident_bytes / 1e6);
        if (result->warm.failed)
            fprintf(to, "  (%u failed)", result->warm.failed);
        fprintf(to, "\n");
    }
}

static void print_time_shares(FILE *to, gl_time_shares shares) {
    for (gl_activity activity = 0; activity < GL_ACTIVITIES; activity++)
        fprintf(to, " %13.1f%%", 100 * shares.of[activity]);
    fprintf(to, "\n");
}

static void print_stages(FILE *to, const gl_series *series, const gl_case_result *result) {
    const gl_window *window = gl_telling_window(&result->warm);
    if (!window->stages)
        return;
    fprintf(to, "\n%s: stages %.1f%% busy", gl_case_label(&result->shape).text,
            100 * (1 - window->mean.of[GL_IDLE]));
    if (window == &result->warm.steady)
        fprintf(to, " under steady load (%.1f output tokens/s), %.1f%% over the whole run",
                gl_window_rate(window), 100 * (1 - result->warm.whole.mean.of[GL_IDLE]));
    fprintf(to, "\n stage");
    for (gl_activity activity = 0; activity < GL_ACTIVITIES; activity++)
        fprintf(to, " %14s", GL_ACTIVITY_NAMES[activity].title);
    fprintf(to, "\n");
    for (uint32_t stage = 0; stage < series->deployment->stages; stage++) {
        fprintf(to, "%6u", stage);
        print_time_shares(to, window->stages[stage]);
    }
}

static void print_errors(FILE *to, const gl_series *predicted, const gl_series *measured) {
    fprintf(to, "\n%22s\n  measured   predicted    error\n", "all tokens/s");
    for (uint32_t i = 0; i < predicted->case_count; i++)
        fprintf(to, "%10.1f %11.1f %+7.1f%%  %s\n", gl_phase_rate(measured->cases[i].warm.total),
                gl_phase_rate(predicted->cases[i].warm.total),
                100 * gl_prediction_error(&predicted->cases[i], &measured->cases[i]),
                gl_case_label(&predicted->cases[i].shape).text);
}

static void print_series(FILE *to, const gl_series *series) {
    fprintf(to, "%s%s%s\n", series->predicted ? "PREDICTION for " : "",
            gl_deployment_label(series->deployment).text, gl_stated_drafts_label(series).text);
    gl_peaks peaks = gl_series_peaks(series);
    if (peaks.flops > 0)
        fprintf(to, "%s: memory %.1f GB/s, arithmetic %.0f GFLOP/s\n",
                series->predicted ? "The maker's peaks, for all workers"
                                  : "Highest limits measured beside the runs",
                peaks.bytes_per_second / 1e9, peaks.flops / 1e9);
    if (peaks.fp8_flops > 0 && series->deployment->fp8_activations)
        fprintf(to, "Products in FP8 are held to %.0f GFLOP/s\n", peaks.fp8_flops / 1e9);
    if (series->startup_seconds > 0)
        fprintf(to, "Start to first token: %.2f s; one copy of the model's bytes: %.2f s\n",
                series->startup_seconds, series->copy_seconds);
    bool decode_only = series->cases->shape.decode_only;
    if (gl_is_speech(series)) {
        print_clips(to, series);
    } else if (decode_only) {
        print_speeds(to, series);
        print_steps(to, series);
    } else {
        print_phases(to, series);
        print_totals(to, series);
    }
    for (uint32_t i = 0; i < series->case_count && !decode_only; i++)
        print_stages(to, series, &series->cases[i]);
    if (series->predicts_previous)
        print_errors(to, series, series - 1);
    fprintf(to, "\n");
}

/* Every layout of a report has the same. */
static void print_assumptions(FILE *to, const gl_series *series) {
    if (series->has_design)
        fprintf(to, "Rows that say \"design\" are the design's prediction. The others are from "
                    "measured rates.\n");
    for (gl_prediction kind = 0; kind < GL_PREDICTIONS && series->assumptions[kind].count; kind++) {
        fprintf(to, "%s\n", GL_PREDICTION_TITLES[kind]);
        for (uint32_t i = 0; i < series->assumptions[kind].count; i++)
            fprintf(to, "- %s\n", series->assumptions[kind].items[i]);
    }
}

void gl_write_table(const gl_bench_report *report, FILE *to) {
    for (uint32_t i = 0; i < report->series_count; i++)
        print_series(to, &report->series[i]);
    if (gl_is_speech(report->series)) {
        fprintf(to,
                "\"arith.\" is the encoder's arithmetic, as a share of the peak.\n"
                "The figures are the median of %u.\n",
                report->series[0].cases[0].run_count);
        return;
    }
    if (report->series[report->series_count - 1].assumptions->count > 0)
        print_assumptions(to, &report->series[report->series_count - 1]);
    if (!report->series->cases->shape.decode_only)
        fprintf(
            to,
            "\"limit\" is the least time that the work could take, over the time that it took.\n");
    if (report->series[0].predicted)
        fprintf(to, "All of these are predictions from a cost model. No model ran.\n");
    else
        fprintf(to, "\"warm\" and the end-to-end figures are the median of %u.\n",
                report->series[0].cases[0].run_count);
}
