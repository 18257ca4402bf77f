/* request_metrics.h: counts and times requests, from the updates that they get. Threads: the engine
 * guards it with the same lock as the scheduler. */
#ifndef GL_COORDINATOR_ENGINE_REQUEST_METRICS_H
#define GL_COORDINATOR_ENGINE_REQUEST_METRICS_H
#include "coordinator/scheduler/sequence.h"

typedef enum {
    /* These are in seconds. The first two are observed as tokens come, and all others when a
       request succeeds. */
    GL_TO_FIRST_TOKEN,
    GL_BETWEEN_TOKENS,
    GL_PER_OUTPUT_TOKEN,
    GL_END_TO_END,
    GL_IN_QUEUE,
    GL_IN_PREFILL,
    GL_IN_DECODE,
    GL_IN_INFERENCE,
    /* These are in tokens. */
    GL_PROMPT_LENGTH,
    GL_OUTPUT_LENGTH,
    GL_MEASURE_COUNT
} gl_measure;

enum { GL_MOST_BUCKETS = 26, GL_STATUS_CODES = 17 };

/* Returns the upper bound of each bucket. The last is INFINITY. */
const double *gl_bucket_bounds(gl_measure measure);

typedef struct {
    uint64_t counts[GL_MOST_BUCKETS]; /* not cumulative */
    double sum;
} gl_histogram;

typedef struct gl_metric_values {
    gl_histogram histograms[GL_MEASURE_COUNT];
    uint64_t prompt_tokens, cached_tokens; /* of the prompts that have been computed */
    uint64_t generated_tokens;
    uint64_t successes[GL_FINISH_ERROR]; /* by gl_finish */
    uint64_t failures[GL_STATUS_CODES];  /* see gl_engine_count_failures */
} gl_metric_values;

/* Zero it to start. */
typedef struct {
    /* The engine sets this once an iteration, which spares each token a reading of the clock. */
    double now;
    gl_metric_values readings;
} gl_request_metrics;

/* Wraps the callback of a request that arrives now, so that each of its updates is measured on the
 * way. Any thread may call it. */
void gl_request_metrics_watch(gl_request_metrics *metrics, gl_submission *submission);
/* Returns when a watched request arrived, in gl_seconds. */
double gl_request_metrics_arrival(const gl_submission *submission);

#endif
