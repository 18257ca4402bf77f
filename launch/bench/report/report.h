/* report.h: all that one `bench` found, and the forms in which it is written. */
#ifndef GL_LAUNCH_BENCH_REPORT_REPORT_H
#define GL_LAUNCH_BENCH_REPORT_REPORT_H
#include <stdio.h>

#include "launch/bench/measure/figures.h"
#include "launch/bench/measure/target.h"

/* One load on one layout. */
typedef struct {
    gl_bench_case shape;
    bool warmed;
    gl_figures warm_up;
    gl_figures *runs;
    uint32_t run_count;
    /* The run of median throughput, but with the median of each phase and the most faults of any.
     * It points into `runs`. */
    gl_figures warm;
    gl_recording recording; /* of that run */
    gl_figures design; /* if the series has that prediction; the others are from measured rates */
} gl_case_result;

/* All the loads on one layout, measured or predicted. */
typedef struct {
    gl_deployment *deployment;
    bool predicted;
    bool predicts_previous; /* it simulates the series before it, run for run */
    bool has_design;
    gl_stated_drafts stated_drafts;
    gl_assumptions assumptions[GL_PREDICTIONS];
    /* Seconds from the start to the first token, and to copy the model's bytes once; or 0. */
    double startup_seconds, copy_seconds;
    gl_case_result *cases;
    uint32_t case_count;
} gl_series;

typedef struct {
    char *model;
    const char *input; /* the batch file, or NULL */
    gl_series *series;
    uint32_t series_count;
} gl_bench_report;

void gl_case_result_free(gl_case_result *result);
void gl_bench_report_free(gl_bench_report *report);

static inline bool gl_is_speech(const gl_series *series) {
    return series->cases[0].warm.audio_seconds > 0;
}

static inline const char *gl_throughput_unit(const gl_series *series) {
    return gl_is_speech(series) ? "times real time" : "output tokens/s";
}

static inline const char *gl_worker_word(const gl_series *series) {
    return series->deployment->gpus ? "GPU" : "worker";
}

/* Returns one worker's share of the output tokens a second, under steady load if there was any. */
static inline double gl_rate_per_worker(const gl_series *series, const gl_figures *figures) {
    return gl_window_rate(gl_telling_window(figures)) /
           gl_grid_workers(gl_deployment_grid(series->deployment));
}

/* Returns a simulated run's mean seconds in one part of a step, through all stages. */
static inline double gl_step_part(const gl_figures *figures, gl_time_part part) {
    return figures->forecast.seconds[part] / (double)figures->steps;
}

/* These head the assumptions of each prediction. */
extern const char *const GL_PREDICTION_TITLES[GL_PREDICTIONS];

typedef struct {
    char text[200];
} gl_label;

/* "2 x 4", or with tensor parallelism "2 x 4 x 8". */
gl_label gl_grid_label(gl_grid grid);
/* "2 x 4", and "2 x 4, predicted". */
gl_label gl_series_label(const gl_series *series);
/* "H100 SXM, bf16, 2 x 4 (stages x lanes)". */
gl_label gl_deployment_label(const gl_deployment *deployment);
/* ", if 90% of 1 draft a step are kept (stated, not measured)", or nothing. */
gl_label gl_stated_drafts_label(const gl_series *series);
/* "85 of 100 drafts kept", or nothing if there were none. */
gl_label gl_drafts_label(const gl_figures *run);
/* "16 at once", or "2.5/s". */
gl_label gl_load_label(const gl_bench_case *shape);
/* "256 + 64 tokens (+-50%)", or "30 s". */
gl_label gl_lengths_label(const gl_bench_case *shape);
/* "64 requests of 256 + 64 tokens, 16 at once". */
gl_label gl_case_label(const gl_bench_case *shape);
/* The highest limits beside any of its runs. */
gl_peaks gl_series_peaks(const gl_series *series);
/* The median over the runs of a prediction's throughput over the measured, less 1. */
double gl_prediction_error(const gl_case_result *predicted, const gl_case_result *measured);

typedef void gl_report_writer(const gl_bench_report *report, FILE *to);
gl_report_writer gl_write_table, gl_write_json, gl_write_html, gl_write_svg, gl_write_trace;

#endif
