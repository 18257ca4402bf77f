/* reference.h: the operations of ops.h as plain loops, against which the other back ends are
 * tested. Sums are f64 and matrices are row-major, group after group. */
#ifndef GL_KERNELS_REFERENCE_REFERENCE_H
#define GL_KERNELS_REFERENCE_REFERENCE_H
#include <math.h>

#include "kernels/device.h"

/* Most of what device.h passes, the stream above all, means nothing to plain loops. */
#pragma GCC diagnostic ignored "-Wunused-parameter"

void gl_reference_gather(gl_device *, gl_stream, const gl_gather_op *);
void gl_reference_norm(gl_device *, gl_stream, const gl_norm_op *);
void gl_reference_matmul(gl_device *, gl_stream, const gl_matmul_op *);
void gl_reference_activate(gl_device *, gl_stream, const gl_activate_op *);
void gl_reference_mla_store(gl_device *, gl_stream, const gl_mla_store_op *);
void gl_reference_mla_attend(gl_device *, gl_stream, const gl_mla_attend_op *);
void gl_reference_gqa_store(gl_device *, gl_stream, const gl_gqa_store_op *);
void gl_reference_gqa_select(gl_device *, gl_stream, const gl_gqa_select_op *);
void gl_reference_gqa_attend(gl_device *, gl_stream, const gl_gqa_attend_op *);
void gl_reference_convolve(gl_device *, gl_stream, const gl_convolve_op *);
void gl_reference_delta(gl_device *, gl_stream, const gl_delta_op *);
void gl_reference_residual_norm(gl_device *, gl_stream, const gl_residual_norm_op *);
void gl_reference_residual_mix(gl_device *, gl_stream, const gl_residual_mix_op *);
void gl_reference_residual_gate(gl_device *, gl_stream, const gl_residual_gate_op *);
void gl_reference_route(gl_device *, gl_stream, const gl_route_op *);
void gl_reference_experts(gl_device *, gl_stream, const gl_experts_op *);
void gl_reference_combine(gl_device *, gl_stream, const gl_combine_op *);
void gl_reference_sample(gl_device *, gl_stream, const gl_sample_op *);
void gl_reference_layer_norm(gl_device *, gl_stream, const gl_layer_norm_op *);
void gl_reference_glu_convolve(gl_device *, gl_stream, const gl_glu_convolve_op *);
void gl_reference_sinusoids(gl_device *, gl_stream, const gl_sinusoids_op *);
void gl_reference_relative_attend(gl_device *, gl_stream, const gl_relative_attend_op *);
void gl_reference_subsample_conv(gl_device *, gl_stream, const gl_subsample_conv_op *);
void gl_reference_flatten(gl_device *, gl_stream, const gl_flatten_op *);
void gl_reference_best_token(gl_device *, gl_stream, const gl_best_token_op *);
void gl_reference_lstm(gl_device *, gl_stream, const gl_lstm_op *);
void gl_reference_tdt_join(gl_device *, gl_stream, const gl_tdt_join_op *);
void gl_reference_tdt_advance(gl_device *, gl_stream, const gl_tdt_advance_op *);

/* Shared by the files of this folder. */
void gl_reference_widen(double *out, const void *values, gl_dtype, size_t first, size_t count);
/* out = the product of one group of the matrix and the vector `in`, with no gate applied. */
void gl_reference_project(double *out, const gl_matrix *, uint32_t group, const double *in);
/* Writes `width` normalised values to out[first...]. */
void gl_reference_rms_norm(void *out, gl_dtype, size_t first, const float *x, const float *weight,
                           uint32_t width, float eps);
/* The ids of `scores`, best first, the lower id on a tie and NaN last. Release with free. */
int32_t *gl_reference_rank(const float *scores, uint32_t count);
/* The natural logarithm of the sum of exp(logits). */
double gl_reference_log_total(const float *logits, uint32_t count);

/* The scales of a quantized matrix follow all its values. `row` counts through the groups. */
static inline size_t gl_reference_scales_offset(const gl_matrix *matrix, size_t row) {
    return gl_staged_scales_offset(matrix->groups * matrix->rows, matrix->cols) +
           row * gl_scales_in_row(matrix->cols) * sizeof(float);
}

static inline float *gl_reference_scales(const gl_matrix *matrix, size_t row) {
    return (float *)((char *)matrix->data + gl_reference_scales_offset(matrix, row));
}

static inline double gl_reference_sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

static inline double gl_reference_relu(double x) {
    return x < 0 ? 0 : x;
}

#endif
