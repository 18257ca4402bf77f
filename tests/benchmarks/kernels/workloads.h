/* workloads.h: each operation as a model uses it, with BF16 activations. */
#ifndef GL_TESTS_BENCHMARKS_KERNELS_WORKLOADS_H
#define GL_TESTS_BENCHMARKS_KERNELS_WORKLOADS_H
#include "tests/benchmarks/kernels/stopwatch.h"

#define ACT_BYTES 2.0
#define F32_BYTES 4.0

typedef struct {
    uint32_t width, dense_width, vocab, max_context;
    uint32_t experts, expert_width, route_options, top_k, real_choices;
    gl_mla_shape mla;
} model_shape;

/* Bytes and flops are the least that the operation needs, however the back end goes about it. */
typedef struct {
    double seconds, bytes, flops;
} timing;

typedef timing workload_fn(stopwatch *, const model_shape *, uint32_t rows);

workload_fn time_experts, time_mla_prefill, time_mla_store, time_norm, time_route, time_combine,
    time_greedy, time_top_p;
timing time_matmul(stopwatch *, gl_matrix shape, gl_epilogue, uint32_t rows);
/* Each of `sequences` has its last `each` rows in the step. */
timing time_mla_decode(stopwatch *, const model_shape *, uint32_t sequences, uint32_t each,
                       uint32_t context);

const void *upload_and_free(stopwatch *, void *values, size_t bytes);
/* The last `each` tokens of `sequences` sequences, whose pages are scattered. It has no spans. */
gl_batch make_batch(stopwatch *, uint32_t sequences, uint32_t each, uint32_t context);

#endif
