/* ops_residual.h: operations on a residual x that is several copies wide, f32 [rows, copies,
 * width]. The rules at the top of ops.h hold. norm(x, w) treats each copy c alone, and is w[c] *
 * x[c] / sqrt(mean(x[c]^2) + eps). */
#ifndef GL_KERNELS_OPS_RESIDUAL_H
#define GL_KERNELS_OPS_RESIDUAL_H
#include "kernels/ops.h"

typedef struct {
    uint32_t rows, copies, width;
} gl_residual_shape;

/* x[c] += 2 * sigmoid(logits[c] / copies) * addend, or without logits x[c] = addend.
 * Then out = norm(x, weight). */
typedef struct {
    void *out; /* act, the shape of x; NULL only adds */
    float *x;
    const float *addend; /* [rows, width]; NULL leaves x alone */
    const float *logits;
    uint32_t logit_stride;
    const float *weight;
    float eps;
    gl_residual_shape shape;
} gl_residual_norm_op;

/* out = the mean over c of sigmoid(logits[c]) * normed[c]. */
typedef struct {
    void *out;           /* act [rows, width] */
    const void *normed;  /* act, the shape of x */
    const float *logits; /* the shape of x */
    gl_residual_shape shape;
} gl_residual_mix_op;

/* Lets a value into each copy, as far as a key agrees with it:
 *   g[c] = norm(key, key_norm)[c] . norm(x, query_norm)[c] / sqrt(width)
 *   u[c] = sigmoid(sign(g[c]) * sqrt(max(|g[c]|, 1e-6))) * value, where sign(0) = 0
 *   x += u;  out = norm(u, out_norm) */
typedef struct {
    float *out; /* the shape of x */
    float *x;
    const float *projected; /* a row has the key [copies, width], then the value [width] */
    const float *key_norm, *query_norm, *out_norm;
    float eps;
    gl_residual_shape shape;
} gl_residual_gate_op;

#endif
