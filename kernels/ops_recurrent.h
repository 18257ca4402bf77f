/* ops_recurrent.h: operations that carry a state from each token of a sequence to the next.
 * The rules at the top of ops.h hold, and a padding row gives zeros. */
#ifndef GL_KERNELS_OPS_RECURRENT_H
#define GL_KERNELS_OPS_RECURRENT_H
#include "kernels/ops.h"

/* out[t][c] = silu(the sum over j of weights[j][c] * in[t - (taps - 1 - j) * dilation][c]), where t
 * is a position of the row's sequence, and `in` is zero before position 0. */
typedef struct {
    float *out; /* [rows, width]; it does not overlap `in` */
    const float *in;
    const float *weights; /* [taps, width] */
    uint32_t width, in_stride, taps, dilation;
    bool add;         /* to `out` */
    gl_state history; /* gl_history_rows * width */
    gl_batch batch;
} gl_convolve_op;

/* The history is a ring, in which position t's input is row t % this. It is long enough that a span
 * with drafts overwrites nothing that it reads, or that is read after a rewind. */
GL_INLINE uint32_t gl_history_rows(uint32_t taps, uint32_t dilation) {
    return (taps - 1) * dilation + 1 + GL_MAX_DRAFTS;
}

/* Value head h reads key head h / (value_heads / key_heads). */
typedef struct {
    uint32_t key_heads, value_heads, key_dim, value_dim;
} gl_delta_shape;

/* An update of S cannot be undone. So a span of up to 1 + GL_MAX_DRAFTS rows stores only the S of
 * its first row, and logs each later row's update, which is a hundredth of the size. The sequence's
 * next span first applies the updates of the positions before its own.
 *
 * The state has every value head's S, and then every head's log. A log starts with a uint32_t that
 * counts the tokens in S, and has an entry for each of the next GL_MAX_DRAFTS positions. */
enum { GL_DELTA_LOG_HEADER = 4 };

GL_INLINE size_t gl_delta_entry_floats(gl_delta_shape shape) {
    return ((size_t)shape.key_dim + shape.value_dim + 2 + 3) / 4 * 4;
}

/* Returns where a value head's log starts. */
GL_INLINE size_t gl_delta_log_start(gl_delta_shape shape, size_t head) {
    return (size_t)shape.value_heads * shape.key_dim * shape.value_dim +
           head * (GL_DELTA_LOG_HEADER + GL_MAX_DRAFTS * gl_delta_entry_floats(shape));
}

GL_INLINE size_t gl_delta_state_floats(gl_delta_shape shape) {
    return gl_delta_log_start(shape, shape.value_heads);
}

/* Returns how many entries of a log a span at `position` applies. Whatever the log holds, the
 * result is within it. */
GL_INLINE uint32_t gl_delta_kept_entries(uint32_t tokens_in_state, uint32_t position) {
    uint32_t kept = position - tokens_in_state;
    return position > 0 && kept <= GL_MAX_DRAFTS ? kept : 0;
}

/* Returns how many of a span's rows go into S at once. */
GL_INLINE uint32_t gl_delta_settled_rows(uint32_t rows) {
    return rows <= 1 + GL_MAX_DRAFTS ? 1 : rows;
}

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
    gl_state state; /* gl_delta_state_floats */
    gl_batch batch;
} gl_delta_op;

#endif
