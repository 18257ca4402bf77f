/* target.h: what a benchmark runs on: a server, or a simulation of one. */
#ifndef GL_LAUNCH_BENCH_MEASURE_TARGET_H
#define GL_LAUNCH_BENCH_MEASURE_TARGET_H
#include "launch/bench/measure/recording.h"
#include "launch/bench/measure/workload.h"
#include "model/cost/assumptions.h"

/* A simulation takes this percentage of so many drafts a step to be kept. Both may be 0. */
typedef struct {
    uint32_t tokens, acceptance;
} gl_stated_drafts;

/* An implementation embeds this as its first member. */
typedef struct gl_bench_target gl_bench_target;
struct gl_bench_target {
    const gl_deployment *deployment;
    const char *model;
    uint32_t vocab, max_context;
    double max_audio_seconds; /* 0 for a text model */
    bool predicted;
    gl_stated_drafts stated_drafts;
    gl_assumptions assumptions[GL_PREDICTIONS]; /* of simulated GPUs */

    /* Fills a new recording, which the caller frees even after a failure. A request that fails is
     * recorded; this fails if the target has. */
    gl_status (*run)(gl_bench_target *, const gl_workload *, gl_recording *, gl_error *);
    /* Simulated GPUs have this too, which is the same with the design's rates. */
    gl_status (*run_design)(gl_bench_target *, const gl_workload *, gl_recording *, gl_error *);
    /* They also say how many sequences, up to `room`, decode at --user-speed, if that was given. */
    uint32_t (*most_at_speed)(const gl_bench_target *, gl_prediction, uint32_t context,
                              uint32_t room);
    gl_status (*measure_peaks)(gl_bench_target *, gl_peaks *, gl_error *);
    gl_status (*step_limit)(gl_bench_target *, const gl_step_limit_request *, gl_step_limit *,
                            gl_error *);
    void (*close)(gl_bench_target *);
};

#endif
