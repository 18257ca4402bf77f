/* target.h: what a benchmark runs on: a server, or a simulation of one. */
#ifndef GL_LAUNCH_BENCH_MEASURE_TARGET_H
#define GL_LAUNCH_BENCH_MEASURE_TARGET_H
#include "launch/bench/measure/recording.h"
#include "launch/bench/measure/workload.h"

/* An implementation embeds this as its first member. */
typedef struct gl_bench_target gl_bench_target;
struct gl_bench_target {
    const gl_deployment *deployment;
    const char *model;
    uint32_t vocab, max_context;
    double max_audio_seconds; /* 0 for a text model */
    bool predicted;

    /* Fills a new recording, which the caller frees even after a failure. A request that fails is
     * recorded; this fails if the target has. */
    gl_status (*run)(gl_bench_target *, const gl_workload *, gl_recording *, gl_error *);
    gl_status (*measure_peaks)(gl_bench_target *, gl_peaks *, gl_error *);
    gl_status (*step_limit)(gl_bench_target *, const gl_step_limit_request *, gl_step_limit *,
                            gl_error *);
    void (*close)(gl_bench_target *);
};

#endif
