/* ops_recurrent.h: operations that carry a state from each token of a sequence to the next.
 * The rules at the top of ops.h hold. */
#ifndef GL_KERNELS_OPS_RECURRENT_H
#define GL_KERNELS_OPS_RECURRENT_H
#include "kernels/ops.h"

/* This is one operation's f32 state, in the back end's own order. Row r's starts state_slots[r] *
 * slot_stride floats after `values`. At position 0 it counts as zeros whatever it holds, so nobody
 * has to clear it. A padding row touches no state, and gives zeros. */
typedef struct {
    float *values; /* at a multiple of 64 bytes, in every slot */
    size_t slot_stride;
} gl_state;

/* out[t][c] = silu(the sum over j of weights[j][c] * in[t - (taps - 1 - j) * dilation][c]), where t
 * is a position of the row's sequence, and `in` is zero before position 0. */
typedef struct {
    float *out; /* [rows, width]; it does not overlap `in` */
    const float *in;
    const float *weights; /* [taps, width] */
    uint32_t width, in_stride, taps, dilation;
    bool add;         /* to `out` */
    gl_state history; /* (taps - 1) * dilation * width */
    gl_batch batch;
} gl_convolve_op;

/* Value head h reads key head h / (value_heads / key_heads). */
typedef struct {
    uint32_t key_heads, value_heads, key_dim, value_dim;
} gl_delta_shape;

/* Gated DeltaNet. For each token and value head, with its state S [key_dim, value_dim]:
 *   k = k / sqrt(k . k + 1e-6);  q = q / sqrt(q . q + 1e-6) / sqrt(key_dim)
 *   S *= exp(-exp(a_log) * softplus(a + dt_bias))
 *   S += outer(k, sigmoid(b) * (v - k . S));  o = q . S
 *   out = norm * o / sqrt(mean(o^2) + eps) * gate(z) */
typedef struct {
    void *out;          /* act [rows, value_heads, value_dim] */
    const float *qkv;   /* a row has the query heads, then the key heads, then the value heads */
    const float *gates; /* a row has z [value_heads, value_dim], then b and a [value_heads] */
    uint32_t gate_stride;
    const float *a_log, *dt_bias; /* [value_heads] */
    const float *norm;            /* [value_dim] */
    float eps;
    bool silu_gate; /* or else a sigmoid */
    gl_delta_shape shape;
    gl_state state; /* value_heads * key_dim * value_dim */
    gl_batch batch;
} gl_delta_op;

#endif
