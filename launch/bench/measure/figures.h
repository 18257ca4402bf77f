/* figures.h: one run in numbers. Requests that failed count in `failed` alone. */
#ifndef GL_LAUNCH_BENCH_MEASURE_FIGURES_H
#define GL_LAUNCH_BENCH_MEASURE_FIGURES_H
#include "launch/bench/measure/stage_time.h"

typedef struct {
    size_t count;
    double median, p99; /* seconds */
} gl_latency;

/* With no tokens, the run had no such phase. */
typedef struct {
    double seconds, tokens;
    /* These shares of the limits count the work that the model needs, and not what the engine
     * spent. They are 0 if the limits are unknown. */
    double bandwidth_share, arithmetic_share, limit_share;
} gl_phase;

typedef struct {
    gl_interval time;
    double output_tokens;
    gl_time_shares *stages; /* NULL if the run had no such window */
    gl_time_shares mean;
} gl_window;

typedef struct {
    uint32_t requests, failed;
    uint64_t prompt_tokens, cached_tokens, output_tokens; /* prompt tokens include the cached */
    gl_draft_counts drafts;
    double audio_seconds;
    gl_latency first_token, between_tokens, request;
    double user_rate; /* the median request's tokens a second after its first, or 0 */
    /* Only requests that are all sent at once have the first two. Prefill lasts until every one has
     * a token, and decode from then to the end. `total` has the tokens computed, in and out. */
    gl_phase prefill, decode, total;
    /* The load is steady from the end of the first request to the sending of the last. One that
     * only decodes is steady for as long as every request is decoding. */
    gl_window whole, steady;
    double bytes_per_second, flops, fp8_flops; /* the limits beside this run, or 0 */
    uint64_t steps, minor_faults, major_faults, peak_resident_bytes;
    gl_forecast forecast;
} gl_figures;

/* Sorts the values, of which there are some. It goes by nearest rank, so it is one of them. */
double gl_percentile(double *values, size_t count, uint32_t percent);

/* Works out every figure but the limits and the shares of them, which roofline.h adds. */
gl_figures gl_figures_of(const gl_recording *recording);
void gl_figures_free(gl_figures *figures);

static inline double gl_phase_rate(gl_phase phase) {
    return phase.seconds > 0 ? phase.tokens / phase.seconds : 0;
}

static inline double gl_window_rate(const gl_window *window) {
    double seconds = window->time.to - window->time.from;
    return seconds > 0 ? window->output_tokens / seconds : 0;
}

/* Returns the seconds of audio heard in a second, or 0 for text. */
static inline double gl_times_real_time(const gl_figures *figures) {
    return figures->total.seconds > 0 ? figures->audio_seconds / figures->total.seconds : 0;
}

/* Returns the one figure by which runs are ranked. */
static inline double gl_throughput(const gl_figures *figures) {
    return figures->audio_seconds > 0 ? gl_times_real_time(figures)
                                      : gl_window_rate(&figures->whole);
}

/* A simulated worker has no process to count them in. */
static inline bool gl_has_memory_counts(const gl_figures *figures) {
    return figures->peak_resident_bytes > 0;
}

/* Returns the window in which the stages' time is best judged: the steady one, if there is one. */
static inline const gl_window *gl_telling_window(const gl_figures *figures) {
    return figures->steady.stages ? &figures->steady : &figures->whole;
}

#endif
