/* hybrid_workloads.h: the operations of Llama and Qwen4-Exp that LongCat lacks. */
#ifndef GL_TESTS_BENCHMARKS_KERNELS_HYBRID_WORKLOADS_H
#define GL_TESTS_BENCHMARKS_KERNELS_HYBRID_WORKLOADS_H
#include "tests/benchmarks/kernels/workloads.h"

typedef struct {
    uint32_t width, copies, ffn_width, turned, taps, table_width, table_heads;
    gl_gqa_shape gqa;
    gl_index_shape index; /* with blocks, attention is also normalised and gated */
    gl_delta_shape delta;
} hybrid_shape;

/* The last `each` of `context` tokens, in every sequence. */
typedef struct {
    uint32_t sequences, each, context;
} step_shape;

typedef timing hybrid_workload_fn(stopwatch *, const hybrid_shape *, step_shape);

hybrid_workload_fn time_gqa_store, time_gqa_select, time_gqa_attend, time_convolve, time_delta,
    time_residual_norm, time_residual_mix, time_residual_gate, time_activate, time_fp8_gather;

#endif
