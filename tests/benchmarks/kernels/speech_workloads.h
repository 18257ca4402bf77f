/* speech_workloads.h: the operations of Parakeet that the language models lack. */
#ifndef GL_TESTS_BENCHMARKS_KERNELS_SPEECH_WORKLOADS_H
#define GL_TESTS_BENCHMARKS_KERNELS_SPEECH_WORKLOADS_H
#include "tests/benchmarks/kernels/workloads.h"

typedef struct {
    uint32_t heads, head_dim, ffn_width, taps, bins, channels, vocab;
} speech_shape;

/* A workload times an operation on one clip. */
typedef timing speech_workload_fn(stopwatch *, const speech_shape *, gl_clip_span);

speech_workload_fn time_relative_attend, time_glu_convolve, time_layer_norm, time_feed_forward,
    time_subsample, time_best_token;

#endif
