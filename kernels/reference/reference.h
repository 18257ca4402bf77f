/* reference.h: the operations of ops.h as plain loops, against which the other back ends are
 * tested. Sums are f64, and a matrix is held as if all its rows were staged together. */
#ifndef GL_KERNELS_REFERENCE_REFERENCE_H
#define GL_KERNELS_REFERENCE_REFERENCE_H
#include <math.h>

#include "kernels/device.h"

/* Most of what device.h passes, the stream above all, means nothing to plain loops. */
#pragma GCC diagnostic ignored "-Wunused-parameter"

#define GL_DECLARE(name) gl_##name##_fn gl_reference_##name;
GL_OPERATIONS(GL_DECLARE)
#undef GL_DECLARE

/* The rest are steps that several operations share. This one converts values to f64. */
void gl_reference_widen(double *out, const void *values, gl_dtype, size_t first, size_t count);
/* out = the product of one group of the matrix and the vector `in`, with no gate applied. `in`
 * is rounded first if the matrix asks for that. */
void gl_reference_project(double *out, const gl_matrix *, uint32_t group, const double *in);
/* Leaves silu(gate) * up, rounded to `act`, in the first half of `products`. */
void gl_reference_gate(double *products, uint32_t half, gl_dtype act);
/* Writes `width` normalised values to out[first...]. */
void gl_reference_rms_norm(void *out, gl_dtype, size_t first, const float *x, const float *weight,
                           uint32_t width, float eps);
/* Returns the ids of `scores`, best first, the lower id on a tie and NaN last. Release with
 * free. */
int32_t *gl_reference_rank(const float *scores, uint32_t count);
/* Returns the natural logarithm of the sum of exp(logits). */
double gl_reference_log_total(const float *logits, uint32_t count);

static inline double gl_reference_sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

static inline double gl_reference_relu(double x) {
    return x < 0 ? 0 : x;
}

#endif
