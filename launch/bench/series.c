#include "launch/bench/series.h"

#include <math.h>
#include <stddef.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "launch/bench/measure/roofline.h"

/* A host's limits drift, so they are measured again unless they are this fresh. */
static const double FRESH_SECONDS = 0.25;

typedef struct {
    gl_bench_target *target;
    gl_peaks peaks;     /* zeros if unknown */
    double measured_at; /* in gl_seconds */
    bool wants_limits, warned;
    gl_case_result result;
    gl_recording *recordings; /* of each of the result's runs */
} runner;

/* A server that is in use, or whose memory is full, cannot measure its limits. The runs go on. */
static gl_status refresh_peaks(runner *self, gl_error *err) {
    if (!self->wants_limits || gl_seconds() - self->measured_at < FRESH_SECONDS)
        return GL_OK;
    gl_status status = self->target->measure_peaks(self->target, &self->peaks, err);
    self->measured_at = gl_seconds();
    if (status != GL_FAILED_PRECONDITION && status != GL_RESOURCE_EXHAUSTED)
        return status;
    if (!self->warned)
        gl_log("some shares of the limits will be missing: %s", err->message);
    self->warned = true;
    gramline__v1__peaks__init(&self->peaks);
    return GL_OK;
}

/* A run is held to the higher of the limits just before and just after it, so that a moment's noise
 * cannot flatter it. Free `recording` and `figures` even after a failure. */
static gl_status run_once(runner *self, bool design, const gl_workload *workload,
                          gl_recording *recording, gl_figures *figures, gl_error *err) {
    gl_bench_target *target = self->target;
    GL_TRY(refresh_peaks(self, err));
    gl_peaks peaks = self->peaks;
    GL_TRY((design ? target->run_design : target->run)(target, workload, recording, err));
    if (recording->failed == recording->request_count) {
        *err = recording->first_failure;
        return gl_fail_within(err, "every request failed");
    }
    GL_TRY(refresh_peaks(self, err));
    recording->all_at_once = workload->concurrency >= workload->list.count;
    *figures = gl_figures_of(recording);
    peaks.bytes_per_second = fmax(peaks.bytes_per_second, self->peaks.bytes_per_second);
    peaks.flops = fmax(peaks.flops, self->peaks.flops);
    peaks.fp8_flops = fmax(peaks.fp8_flops, self->peaks.fp8_flops);
    return peaks.flops > 0 ? gl_figures_add_limits(figures, recording, target, peaks, err) : GL_OK;
}

static gl_status warm_up(runner *self, gl_series_plan *plan, gl_error *err) {
    gl_workload workload = gl_workload_make(&plan->source, &self->result.shape);
    gl_recording recording = {0};
    gl_status status = run_once(self, false, &workload, &recording, &self->result.warm_up, err);
    self->result.warmed = true;
    gl_recording_free(&recording);
    gl_workload_free(&workload);
    return status;
}

static gl_status add_run(runner *self, const gl_workload *workload, gl_error *err) {
    uint32_t run = self->result.run_count++;
    GL_TRY(run_once(self, false, workload, &self->recordings[run], &self->result.runs[run], err));
    if (run > 0 || !self->target->run_design)
        return GL_OK;
    gl_recording recording = {0};
    gl_status status = run_once(self, true, workload, &recording, &self->result.design, err);
    gl_recording_free(&recording);
    return status;
}

static gl_phase phase_at(const gl_figures *figures, size_t offset) {
    return *(const gl_phase *)((const char *)figures + offset);
}

/* Of the two middle runs of an even number, this takes the slower. */
static uint32_t median_run(const gl_case_result *result, size_t phase_offset) {
    double *rates = gl_alloc(result->run_count, sizeof *rates);
    for (uint32_t run = 0; run < result->run_count; run++)
        rates[run] = gl_phase_rate(phase_at(&result->runs[run], phase_offset));
    double median = gl_percentile(rates, result->run_count, 50);
    free(rates);
    uint32_t run = 0;
    while (gl_phase_rate(phase_at(&result->runs[run], phase_offset)) != median)
        run++;
    return run;
}

static void summarise(runner *self) {
    gl_case_result *result = &self->result;
    uint32_t median = median_run(result, offsetof(gl_figures, total));
    gl_figures *warm = &result->warm;
    *warm = result->runs[median];
    warm->prefill = result->runs[median_run(result, offsetof(gl_figures, prefill))].prefill;
    warm->decode = result->runs[median_run(result, offsetof(gl_figures, decode))].decode;
    for (uint32_t run = 0; run < result->run_count; run++) {
        warm->minor_faults = GL_MAX(warm->minor_faults, result->runs[run].minor_faults);
        warm->major_faults = GL_MAX(warm->major_faults, result->runs[run].major_faults);
        if (self->recordings[run].failed > 0)
            gl_log("%u of %u requests failed; the first was %s", self->recordings[run].failed,
                   self->recordings[run].request_count,
                   self->recordings[run].first_failure.message);
    }
    if (warm->cached_tokens > 0 && !result->shape.decode_only)
        gl_log("the prefix cache supplied %llu of %llu prompt tokens",
               (unsigned long long)warm->cached_tokens, (unsigned long long)warm->prompt_tokens);
    result->recording = self->recordings[median];
    self->recordings[median] = (gl_recording){0};
}

static void begin_case(runner *self, gl_bench_case shape, uint32_t runs) {
    self->result = (gl_case_result){.shape = shape, .runs = gl_alloc(runs, sizeof(gl_figures))};
    self->recordings = gl_alloc(runs, sizeof *self->recordings);
}

static void end_case(runner *self, gl_series *series, bool complete) {
    if (complete)
        summarise(self);
    for (uint32_t run = 0; run < self->result.run_count; run++)
        gl_recording_free(&self->recordings[run]);
    free(self->recordings);
    if (complete)
        series->cases[series->case_count++] = self->result;
    else
        gl_case_result_free(&self->result);
}

static gl_status run_case(runner *runners, uint32_t count, gl_series_plan *plan, gl_error *err) {
    bool predicted = runners[0].target->predicted;
    gl_log("%s %s", predicted ? "simulating" : "timing",
           gl_case_label(&runners[0].result.shape).text);
    gl_status status = plan->warm_up ? warm_up(&runners[0], plan, err) : GL_OK;
    for (uint32_t run = 0; run < plan->runs && status == GL_OK; run++) {
        gl_workload workload = gl_workload_make(&plan->source, &runners[0].result.shape);
        for (uint32_t i = 0; i < count && status == GL_OK; i++)
            status = add_run(&runners[i], &workload, err);
        gl_workload_free(&workload);
    }
    return status;
}

gl_status gl_run_series(gl_series_plan *plan, gl_bench_target *target, gl_bench_target *simulation,
                        gl_bench_report *report, gl_error *err) {
    runner fresh = {
        .peaks = GRAMLINE__V1__PEAKS__INIT, .measured_at = -INFINITY, .wants_limits = plan->limits};
    runner runners[] = {fresh, fresh};
    runners[0].target = target;
    runners[1].target = simulation;
    uint32_t count = simulation ? 2 : 1;
    if (!report->model)
        report->model = gl_format("%s", target->model);
    report->series = gl_resize(report->series, report->series_count + count, sizeof(gl_series));
    gl_series *series = report->series + report->series_count;
    for (uint32_t i = 0; i < count; i++)
        series[i] = (gl_series){.predicted = runners[i].target->predicted,
                                .predicts_previous = i > 0,
                                .cases = gl_alloc(plan->case_count, sizeof(gl_case_result))};

    gl_status status = GL_OK;
    plan->source.vocab = target->vocab;
    for (uint32_t c = 0; c < plan->case_count && status == GL_OK; c++) {
        for (uint32_t i = 0; i < count; i++)
            begin_case(&runners[i], plan->cases[c], plan->runs);
        status = run_case(runners, count, plan, err);
        for (uint32_t i = 0; i < count; i++)
            end_case(&runners[i], &series[i], status == GL_OK);
    }
    for (uint32_t i = 0; i < count; i++) {
        if (series[i].case_count == 0) {
            free(series[i].cases);
            continue;
        }
        series[i].deployment = gl_message_copy(&runners[i].target->deployment->base);
        series[i].stated_drafts = runners[i].target->stated_drafts;
        series[i].has_design = runners[i].target->run_design != NULL;
        memcpy(series[i].assumptions, runners[i].target->assumptions, sizeof series[i].assumptions);
        if (!series[i].has_design)
            series[i].assumptions[GL_FOR_THE_DESIGN].count = 0;
        report->series_count++;
    }
    return status;
}
