/* ops.h: the CUDA back end's entries in gl_device, and what its files call of each other. */
#ifndef GL_KERNELS_CUDA_OPS_H
#define GL_KERNELS_CUDA_OPS_H
#include "kernels/cuda/context.h"

#ifdef __cplusplus
extern "C" {
#endif

#define GL_DECLARE(name) gl_##name##_fn gl_cuda_##name;
GL_OPERATIONS(GL_DECLARE)
#undef GL_DECLARE

/* memory.c and streams.c fill in their own entries. `close` undoes any part of `open`. */
void gl_cuda_memory_open(gl_cuda *);
void gl_cuda_memory_close(gl_cuda *);
void gl_cuda_streams_open(gl_cuda *);
void gl_cuda_streams_close(gl_cuda *);
void gl_cuda_marks_open(gl_cuda *);
void gl_cuda_marks_close(gl_cuda *);
/* No graph may be replayed after this. One that is running is freed when it ends. */
void gl_cuda_destroy_graphs(gl_cuda *);

/* deadline.c */
/* Sleeps between two looks at the GPU, unless the wait has only just begun. */
void gl_cuda_pause(double waited_seconds);
/* Takes the answer to a query of a stream or event, and returns whether to ask again. An error or a
 * time-out is kept as the device's failure. */
bool gl_cuda_keep_waiting(gl_cuda *, cudaError_t answer, double began, const char *doing);
/* Runs a call that may block for ever on a thread of its own, and returns whether it ended in time.
 * If not, the device is `abandoned`: `context` must stay allocated, and no later call is run. */
bool gl_cuda_run_within(gl_cuda *, double seconds, void (*run)(void *), void *context);
/* Closing waits for no peer, so it can be given up sooner than a step. */
static inline double gl_cuda_closing_seconds(const gl_cuda *cuda) {
    return GL_MIN(cuda->timeout_seconds, 30.0);
}

/* target.cu */
/* Sets has_wgmma and starts_early. It fails the device if no kernel was built for this GPU. */
void gl_cuda_find_target(gl_cuda *);

/* measure.c */
gl_status gl_cuda_measure(gl_device *, gl_device_peaks *, gl_error *);

/* weights.cu */
void gl_cuda_randomize(gl_device *, void *to, gl_dtype, size_t count, uint64_t key, uint64_t first,
                       float bound);
void gl_cuda_randomize_matrix(gl_device *, const gl_matrix *, uint32_t group, uint64_t key,
                              float bound);
/* Gives `rows` rows their staged scales, or `otherwise` if `from` is NULL. `to` is the first's. */
void gl_cuda_place_scales(gl_cuda *, const gl_matrix *, float *to, uint32_t rows, const float *from,
                          float otherwise);
void gl_cuda_split_rows(gl_cuda *, gl_bf16 *to, const float *from, uint32_t rows, uint32_t cols);

/* These allocate the scratch memory of their operations, for the device's `limits`. */
void gl_cuda_reserve_products(gl_cuda *);
void gl_cuda_reserve_experts(gl_cuda *);
void gl_cuda_reserve_attention(gl_cuda *);
void gl_cuda_reserve_gqa(gl_cuda *);
void gl_cuda_reserve_delta(gl_cuda *);

/* routing.cu and records.cu have the first and the last step of a wave of `experts`. */
void gl_cuda_sort_choices(gl_cuda *, gl_stream, const gl_experts_op *, const gl_wave *);
void gl_cuda_sum_experts(gl_cuda *, gl_stream, const gl_experts_op *, gl_row_list wave);
/* rows.cu: applies the gate to the product that cuBLAS left in `gate_and_up`. */
void gl_cuda_swiglu(gl_cuda *, void *out, uint32_t rows, uint32_t width, uint32_t out_stride);

#ifdef __cplusplus
}
#endif
#endif
