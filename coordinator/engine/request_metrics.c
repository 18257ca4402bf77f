#include "coordinator/engine/request_metrics.h"

#include <math.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/memory.h"

static const double SECONDS[GL_MOST_BUCKETS] = {
    0.001, 0.0025, 0.005, 0.0075, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1,
    2.5,   5,      7.5,   10,     25,   50,    75,   100,   250, 500,  750, 1000, INFINITY};
static const double TOKENS[GL_MOST_BUCKETS] = {
    1, 2, 5, 10, 20, 50, 100, 200, 500, 1e3, 2e3, 5e3, 1e4, 2e4, 5e4, 1e5, 2e5, 5e5, 1e6, INFINITY};

typedef struct {
    gl_request_metrics *metrics;
    gl_update_fn *on_update;
    void *context;
    double arrived, first_token, last_token;
    uint32_t generated;
} watched_request;

const double *gl_bucket_bounds(gl_measure measure) {
    return measure < GL_PROMPT_LENGTH ? SECONDS : TOKENS;
}

static void observe(gl_request_metrics *metrics, gl_measure measure, double value) {
    const double *bounds = gl_bucket_bounds(measure);
    gl_histogram *histogram = &metrics->readings.histograms[measure];
    size_t bucket = 0;
    while (value > bounds[bucket])
        bucket++;
    histogram->counts[bucket]++;
    histogram->sum += value;
}

static void count_prompt(gl_request_metrics *metrics, const gl_update *update) {
    metrics->readings.prompt_tokens += update->prompt_tokens;
    metrics->readings.cached_tokens += update->cached_tokens;
}

static void note_token(watched_request *request, const gl_update *update) {
    gl_request_metrics *metrics = request->metrics;
    if (request->generated++ == 0) {
        count_prompt(metrics, update);
        observe(metrics, GL_TO_FIRST_TOKEN, metrics->now - request->arrived);
        request->first_token = metrics->now;
    } else {
        observe(metrics, GL_BETWEEN_TOKENS, metrics->now - request->last_token);
    }
    request->last_token = metrics->now;
    metrics->readings.generated_tokens++;
}

static void note_success(watched_request *request, const gl_update *update) {
    gl_request_metrics *metrics = request->metrics;
    if (request->generated == 0) { /* it scored a prompt, or transcribed a clip */
        count_prompt(metrics, update);
        metrics->readings.generated_tokens += update->completion_tokens;
        request->first_token = metrics->now;
    }
    double decoding = metrics->now - request->first_token;
    metrics->readings.successes[update->finish]++;
    observe(metrics, GL_PROMPT_LENGTH, update->prompt_tokens);
    observe(metrics, GL_OUTPUT_LENGTH, update->completion_tokens);
    observe(metrics, GL_END_TO_END, metrics->now - request->arrived);
    if (request->generated > 1)
        observe(metrics, GL_PER_OUTPUT_TOKEN, decoding / (request->generated - 1));
    if (update->admitted == 0)
        return;
    observe(metrics, GL_IN_QUEUE, update->admitted - request->arrived);
    observe(metrics, GL_IN_PREFILL, request->first_token - update->admitted);
    observe(metrics, GL_IN_DECODE, decoding);
    observe(metrics, GL_IN_INFERENCE, metrics->now - update->admitted);
}

static void pass_on(void *context, const gl_update *update) {
    watched_request *request = context;
    if (update->generated)
        note_token(request, update);
    if (update->finish == GL_FINISH_STOP || update->finish == GL_FINISH_LENGTH)
        note_success(request, update);
    request->on_update(request->context, update);
    if (update->finish != GL_UNFINISHED)
        free(request);
}

void gl_request_metrics_watch(gl_request_metrics *metrics, gl_submission *submission) {
    watched_request *request = gl_alloc(1, sizeof *request);
    *request = (watched_request){metrics, submission->on_update, submission->context,
                                 .arrived = gl_seconds()};
    submission->on_update = pass_on;
    submission->context = request;
}

double gl_request_metrics_arrival(const gl_submission *submission) {
    return ((const watched_request *)submission->context)->arrived;
}
