/* recording.h: all that happened in one run, measured or simulated. Every figure comes from this.
 * Times are seconds from the run's start. Threads: one at a time. */
#ifndef GL_LAUNCH_BENCH_MEASURE_RECORDING_H
#define GL_LAUNCH_BENCH_MEASURE_RECORDING_H
#include <stdbool.h>

#include "base/status.h"
#include "kernels/key_mask.h"
#include "model/cost/step_time.h"
#include "proto/profiler.h"

/* A server from before tensor parallelism leaves that field 0. */
static inline gl_grid gl_deployment_grid(const gl_deployment *deployment) {
    return (gl_grid){deployment->stages, deployment->lanes,
                     deployment->tensor_parallel ? deployment->tensor_parallel : 1};
}

typedef struct {
    uint32_t prompt, output, cached;
} gl_token_counts;

typedef struct {
    double sent, first_token, last_token, ended;
    gl_token_counts tokens;
    gl_status status;
    double audio_seconds; /* 0 for text. A clip's frames count as its prompt's tokens. */
    gl_key_mask mask;
} gl_request_record;

/* A token after its request's first. */
typedef struct {
    double time;
    float gap; /* since the token before, so 0 for all but the first of those that come together */
    uint32_t request;
} gl_token_record;

/* Consecutive steps. All workers have as many: the run's, or its latest. A speech model's lanes
 * go their own ways, so those with fewer steps end with empty ones. */
typedef struct {
    gl_step_time *steps;
    size_t count;
} gl_worker_record;

typedef struct {
    uint64_t drafted, accepted;
} gl_draft_counts;

/* Only a simulation knows these. They are sums over its steps. */
typedef struct {
    double seconds[GL_TIME_PARTS]; /* of each stage's slowest lane */
    gl_step_traffic traffic;
} gl_forecast;

typedef struct {
    gl_request_record *requests;
    uint32_t request_count, ended, failed;
    bool all_at_once; /* every request was sent at the start */
    uint32_t context; /* as in gl_workload */
    gl_error first_failure;
    gl_token_record *tokens;
    size_t token_count;
    gl_draft_counts drafts;

    gl_grid grid;
    gl_worker_record *workers; /* by rank */
    uint64_t steps_lost;       /* before the first that the workers still had */
    uint64_t minor_faults, major_faults, peak_resident_bytes; /* summed over the workers */
    gl_forecast forecast;
} gl_recording;

gl_recording gl_recording_create(uint32_t requests, gl_grid grid);
void gl_recording_free(gl_recording *recording);

/* `time` is when the request was due, so that a late client cannot hide a slow server. */
void gl_record_sent(gl_recording *recording, uint32_t request, double time);
void gl_record_tokens(gl_recording *recording, uint32_t request, uint32_t count, double time);
/* A piece of a clip's transcript, whose tokens have no time between them. */
void gl_record_transcript(gl_recording *recording, uint32_t request, uint32_t tokens, double time);
/* `failure` is NULL for a request that succeeded. */
void gl_record_end(gl_recording *recording, uint32_t request, uint32_t prompt_tokens,
                   uint32_t cached_tokens, const gl_error *failure, double time);
void gl_record_step(gl_recording *recording, uint32_t rank, const gl_step_time *step);

#endif
