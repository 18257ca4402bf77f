#include "launch/bench/report/report.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

#define LABEL(label, ...) snprintf((label).text, sizeof(label).text, __VA_ARGS__)

const char *const GL_PREDICTION_TITLES[GL_PREDICTIONS] = {
    "The prediction from measured rates assumes:",
    "The prediction for the design assumes instead, none of it measured:"};

void gl_case_result_free(gl_case_result *result) {
    for (uint32_t run = 0; run < result->run_count; run++)
        gl_figures_free(&result->runs[run]);
    gl_figures_free(&result->warm_up);
    gl_figures_free(&result->design);
    gl_recording_free(&result->recording);
    free(result->runs);
}

void gl_bench_report_free(gl_bench_report *report) {
    for (uint32_t s = 0; s < report->series_count; s++) {
        gl_series *series = &report->series[s];
        for (uint32_t i = 0; i < series->case_count; i++)
            gl_case_result_free(&series->cases[i]);
        free(series->cases);
        gl_message_free(series->deployment);
    }
    free(report->series);
    free(report->model);
}

gl_label gl_grid_label(gl_grid grid) {
    gl_label label;
    if (grid.tp_size > 1)
        LABEL(label, "%u x %u x %u", grid.stages, grid.lanes, grid.tp_size);
    else
        LABEL(label, "%u x %u", grid.stages, grid.lanes);
    return label;
}

gl_label gl_series_label(const gl_series *series) {
    gl_label label;
    LABEL(label, "%.40s%s", gl_grid_label(gl_deployment_grid(series->deployment)).text,
          series->predicted ? ", predicted" : "");
    return label;
}

gl_label gl_deployment_label(const gl_deployment *deployment) {
    gl_label label;
    char threads[32] = "";
    if (!deployment->gpus)
        snprintf(threads, sizeof threads, ", %u thread%s a worker", deployment->threads,
                 deployment->threads == 1 ? "" : "s");
    bool quantized = strcmp(deployment->quantize, "none") != 0;
    LABEL(label, "%.64s, %.8s%s%.8s%s, %.20s (stages x lanes%s)%s", deployment->device,
          deployment->dtype, quantized ? " with " : "", quantized ? deployment->quantize : "",
          deployment->fp8_activations ? ", fp8 activations" : "",
          gl_grid_label(gl_deployment_grid(deployment)).text,
          deployment->tensor_parallel > 1 ? " x workers a lane" : "", threads);
    return label;
}

gl_label gl_stated_drafts_label(const gl_series *series) {
    gl_label label = {""};
    gl_stated_drafts stated = series->stated_drafts;
    if (stated.tokens > 0)
        LABEL(label, ", if %u%% of %u draft%s a step are kept (stated, not measured)",
              stated.acceptance, stated.tokens, stated.tokens > 1 ? "s" : "");
    return label;
}

gl_label gl_drafts_label(const gl_figures *run) {
    gl_label label = {""};
    if (run->drafts.drafted > 0)
        LABEL(label, "%llu of %llu drafts kept", (unsigned long long)run->drafts.accepted,
              (unsigned long long)run->drafts.drafted);
    return label;
}

gl_label gl_load_label(const gl_bench_case *shape) {
    gl_label label;
    if (shape->rate > 0)
        LABEL(label, "%g/s", shape->rate);
    else
        LABEL(label, "%u at once", shape->concurrency);
    return label;
}

gl_label gl_lengths_label(const gl_bench_case *shape) {
    gl_label label = {"a batch file"};
    char spread[24] = "";
    if (shape->spread)
        snprintf(spread, sizeof spread, " (±%u%%)", shape->spread);
    if (shape->prompt_tokens)
        LABEL(label, "%u + %u tokens%s", shape->prompt_tokens, shape->output_tokens, spread);
    if (shape->decode_only)
        LABEL(label, "steady decoding at a context of %u", shape->prompt_tokens);
    if (shape->audio_seconds)
        LABEL(label, "%u s%s", shape->audio_seconds, spread);
    return label;
}

gl_label gl_case_label(const gl_bench_case *shape) {
    gl_label label;
    if (shape->decode_only)
        LABEL(label, "%.64s, %.32s", gl_lengths_label(shape).text, gl_load_label(shape).text);
    else
        LABEL(label, "%u request%s of %.64s, %.32s", shape->requests,
              shape->requests == 1 ? "" : "s", gl_lengths_label(shape).text,
              gl_load_label(shape).text);
    return label;
}

gl_peaks gl_series_peaks(const gl_series *series) {
    gl_peaks peaks = GRAMLINE__V1__PEAKS__INIT;
    for (const gl_case_result *result = series->cases; result < series->cases + series->case_count;
         result++)
        for (const gl_figures *run = result->runs; run < result->runs + result->run_count; run++) {
            peaks.bytes_per_second = fmax(peaks.bytes_per_second, run->bytes_per_second);
            peaks.flops = fmax(peaks.flops, run->flops);
            peaks.fp8_flops = fmax(peaks.fp8_flops, run->fp8_flops);
        }
    return peaks;
}

double gl_prediction_error(const gl_case_result *predicted, const gl_case_result *measured) {
    double *ratios = gl_alloc(predicted->run_count, sizeof *ratios);
    for (uint32_t run = 0; run < predicted->run_count; run++)
        ratios[run] =
            gl_phase_rate(predicted->runs[run].total) / gl_phase_rate(measured->runs[run].total);
    double median = gl_percentile(ratios, predicted->run_count, 50);
    free(ratios);
    return median - 1;
}
