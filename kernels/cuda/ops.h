/* ops.h: the CUDA back end's entries in gl_device, by the file that defines them. */
#ifndef GL_KERNELS_CUDA_OPS_H
#define GL_KERNELS_CUDA_OPS_H
#include "kernels/cuda/context.h"

#ifdef __cplusplus
extern "C" {
#endif

/* memory.c and streams.c fill in their own entries. `close` undoes any part of `open`. */
void gl_cuda_memory_open(gl_cuda *);
void gl_cuda_memory_close(gl_cuda *);
void gl_cuda_streams_open(gl_cuda *);
void gl_cuda_streams_close(gl_cuda *);
void gl_cuda_marks_open(gl_cuda *);
void gl_cuda_marks_close(gl_cuda *);
/* None may be replayed afterwards. One that is running is freed when it ends. */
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
/* Ending waits for no peer, so it can be given up sooner than a step. */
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
void gl_cuda_split_rows(gl_cuda *, gl_bf16 *to, const float *from, uint32_t rows, uint32_t cols);

/* rows.cu */
void gl_cuda_gather(gl_device *, gl_stream, const gl_gather_op *);
void gl_cuda_activate(gl_device *, gl_stream, const gl_activate_op *);
void gl_cuda_residual_mix(gl_device *, gl_stream, const gl_residual_mix_op *);
void gl_cuda_combine(gl_device *, gl_stream, const gl_combine_op *);
void gl_cuda_sum_experts(gl_cuda *, gl_stream, const gl_experts_op *);
void gl_cuda_swiglu(gl_cuda *, void *out, uint32_t rows, uint32_t width); /* of gate_and_up */

/* norm.cu */
void gl_cuda_norm(gl_device *, gl_stream, const gl_norm_op *);
void gl_cuda_mla_store(gl_device *, gl_stream, const gl_mla_store_op *);

/* residual.cu */
void gl_cuda_residual_norm(gl_device *, gl_stream, const gl_residual_norm_op *);
void gl_cuda_residual_gate(gl_device *, gl_stream, const gl_residual_gate_op *);

/* routing.cu */
void gl_cuda_route(gl_device *, gl_stream, const gl_route_op *);
void gl_cuda_sort_choices(gl_cuda *, gl_stream, const gl_experts_op *, uint32_t tile_rows);

/* sample.cu */
void gl_cuda_sample(gl_device *, gl_stream, const gl_sample_op *);

/* gemm.c */
void gl_cuda_matmul(gl_device *, gl_stream, const gl_matmul_op *);

/* experts.c */
void gl_cuda_reserve_experts(gl_cuda *);
void gl_cuda_experts(gl_device *, gl_stream, const gl_experts_op *);

/* attention.c */
void gl_cuda_reserve_attention(gl_cuda *);
void gl_cuda_mla_attend(gl_device *, gl_stream, const gl_mla_attend_op *);

/* gqa_store.cu */
void gl_cuda_gqa_store(gl_device *, gl_stream, const gl_gqa_store_op *);

/* gqa.c */
void gl_cuda_reserve_gqa(gl_cuda *);
void gl_cuda_gqa_select(gl_device *, gl_stream, const gl_gqa_select_op *);
void gl_cuda_gqa_attend(gl_device *, gl_stream, const gl_gqa_attend_op *);

/* convolve.cu */
void gl_cuda_convolve(gl_device *, gl_stream, const gl_convolve_op *);

/* delta.c */
void gl_cuda_reserve_delta(gl_cuda *);
void gl_cuda_delta(gl_device *, gl_stream, const gl_delta_op *);

/* conformer.cu */
void gl_cuda_layer_norm(gl_device *, gl_stream, const gl_layer_norm_op *);
void gl_cuda_glu_convolve(gl_device *, gl_stream, const gl_glu_convolve_op *);
void gl_cuda_sinusoids(gl_device *, gl_stream, const gl_sinusoids_op *);

/* relative.cu */
void gl_cuda_relative_attend(gl_device *, gl_stream, const gl_relative_attend_op *);

/* halve.cu */
void gl_cuda_subsample_conv(gl_device *, gl_stream, const gl_subsample_conv_op *);
void gl_cuda_flatten(gl_device *, gl_stream, const gl_flatten_op *);

/* transducer.cu */
void gl_cuda_best_token(gl_device *, gl_stream, const gl_best_token_op *);
void gl_cuda_lstm(gl_device *, gl_stream, const gl_lstm_op *);
void gl_cuda_tdt_join(gl_device *, gl_stream, const gl_tdt_join_op *);
void gl_cuda_tdt_advance(gl_device *, gl_stream, const gl_tdt_advance_op *);

#ifdef __cplusplus
}
#endif
#endif
