/* ops.h: the arguments and meaning of each operation that a device runs.
 *
 * Pointers are device addresses unless marked "host". Arrays are dense and row-major, and an
 * array whose rows are a multiple of 16 bytes starts at a multiple of 16, unless it comes with a
 * stride: then it may start anywhere in a wider row. `act` is the device's dtype. Sums are f32. Any
 * size is valid, and zero rows do nothing. On a deterministic device a row's result has the same
 * bits whatever the other rows are. No operation writes weights or a gl_batch's arrays, so a GPU
 * may read those while the operation before still runs. */
#ifndef GL_KERNELS_OPS_H
#define GL_KERNELS_OPS_H
#include <stdbool.h>

#include "kernels/formats.h"
#include "kernels/sampling_params.h"

enum { GL_PAGE_TOKENS = 32, GL_MAX_TOP_LOGPROBS = 20 };

/* A span has at most this many drafts. Every kind of cache commits and rewinds them by position:
 * after a span of up to 1 + GL_MAX_DRAFTS rows, the sequence's next span may start just after any
 * of them. It then gives the bits that it would if the later rows had never run. */
enum { GL_MAX_DRAFTS = 7 };

/* Inputs that are rounded to FP8 get a scale for every GL_INPUT_GROUP columns of each row. */
enum { GL_INPUT_GROUP = 128 };
#define GL_FP8_LARGEST 448.0F

/* This is `groups` weight matrices of [rows, cols], packed as the back end likes. formats.h says
 * what the weights of a quantized one are. GL_INT8 values lie within +-127, and a product with them
 * may round its input to scaled integers.
 *
 * With `fp8_inputs`, every product with a GL_FP8 matrix first rounds its input, which is `act`. A
 * group of inputs has the scale max(its largest magnitude, 2^-100) / GL_FP8_LARGEST, and each input
 * becomes the FP8 value nearest to input * (1 / scale), with ties to even. These are f32
 * operations, each rounded on its own. A group that has a NaN or an infinity makes its row's sums
 * NaN. */
typedef struct {
    uint32_t groups, rows, cols;
    gl_dtype dtype; /* any, whatever `act` is */
    bool gated;     /* the first half of the rows is a gate, the second its up projection */
    void *data;     /* matrix_bytes long */
    bool fp8_inputs;
} gl_matrix;

/* out[r] = scale * table[index[r]], or zeros where index[r] < 0. An FP8 table may also be copied to
 * an FP8 `out`, without the scale. */
typedef struct {
    void *out;
    const void *table;
    const int32_t *index;
    gl_dtype out_dtype, table_dtype; /* the table may be GL_FP8 */
    uint32_t rows, width;
    float scale;
} gl_gather_op;

/* x += addend, then out = weight * x / sqrt(mean(x^2) + eps). */
typedef struct {
    void *out; /* act; NULL only adds */
    float *x;
    const float *addend; /* may be NULL */
    const float *weight;
    uint32_t rows, width;
    float eps;
} gl_norm_op;

typedef enum {
    GL_IDENTITY,
    GL_SILU,
    GL_SILU_GATE, /* silu(in[c]) * in[width + c], as a gated matrix does */
    GL_RELU,      /* for matmul only; it keeps a NaN */
} gl_activation;

typedef enum {
    GL_STORE_ACT, /* for a gated matrix, the only choice: silu(gate) * up, half as wide */
    GL_STORE_F32,
    GL_ADD_F32,   /* out += add_scale * product: the residual connection */
    GL_SCALE_F32, /* out = add_scale * product */
} gl_epilogue;

/* Multiplies `in`, act [rows, cols], by the transpose of a matrix of one group. Unless the matrix
 * is gated, activation(product + bias) takes the product's place. */
typedef struct {
    void *out;
    const void *in;
    const gl_matrix *matrix; /* host */
    uint32_t rows;
    gl_epilogue epilogue;
    float add_scale;
    const float *bias;        /* may be NULL */
    gl_activation activation; /* GL_SILU and GL_RELU need GL_STORE_ACT */
    uint32_t out_stride;      /* 0 for dense rows; with any other, `out` is aligned to 16 bytes */
} gl_matmul_op;

/* out = activation(scale * in). With owners, an element is zero unless its row's owner is also its
 * column's. */
typedef struct {
    void *out; /* act [rows, width] */
    const float *in;
    const int32_t *row_owners, *column_owners; /* both may be NULL */
    uint32_t rows, width, in_stride;
    gl_activation activation;
    float scale;
    uint32_t out_stride; /* as in gl_matmul_op */
} gl_activate_op;

GL_INLINE uint32_t gl_stride_or(uint32_t stride, uint32_t width) {
    return stride ? stride : width;
}

/* A span is consecutive rows that hold consecutive tokens of one sequence. A sequence has at most
 * one span in a step. */
typedef struct {
    uint32_t first_row, rows, first_position;
    uint32_t page_start; /* as page_starts[first_row] */
} gl_span;

/* A batch says where each of a step's rows stands in its sequence. Position p of row r's sequence
 * is cached in slot p % GL_PAGE_TOKENS of page pages[page_starts[r] + p / GL_PAGE_TOKENS]. */
typedef struct {
    uint32_t rows;
    const int32_t *positions; /* -1 marks a padding row, in decode steps only */
    const int32_t *page_starts;
    const int32_t *pages;
    const int32_t *state_slots; /* of each row's sequence, if the model has recurrent state */
    /* The spans are on the host, and cover the rows in order. A decode step has none, so that its
     * graph can be replayed for other sequences. */
    const gl_span *spans;
    uint32_t span_count;
    /* Without spans, this is 0 if each row is a sequence of its own. Otherwise a sequence may have
     * up to 1 + GL_MAX_DRAFTS neighbouring rows, and the value is only a hint of how many. */
    uint32_t span_rows;
} gl_batch;

/* Returns whether row + distance holds the token that is `distance` after this row's. It reads the
 * batch's arrays, so it is for kernels. */
GL_INLINE bool gl_batch_has(const gl_batch *batch, uint32_t row, int32_t distance) {
    uint32_t other = row + (uint32_t)distance;
    return (batch->span_count || batch->span_rows) && other < batch->rows &&
           batch->positions[row] >= 0 && batch->positions[other] >= 0 &&
           batch->positions[other] - batch->positions[row] == distance &&
           batch->page_starts[other] == batch->page_starts[row];
}

/* This is one operation's f32 state, in the back end's own order. Row r's starts state_slots[r] *
 * slot_stride floats after `values`. At position 0 it counts as zeros whatever it holds, so nobody
 * has to clear it. A padding row touches no state. A copy can be rewound just as the original. */
typedef struct {
    float *values; /* at a multiple of 64 bytes, in every slot */
    size_t slot_stride;
} gl_state;

typedef struct {
    uint32_t heads, q_rank, kv_rank, nope_dim, rope_dim, v_dim;
} gl_mla_shape;

/* This is the KV cache of one latent attention. RoPE turns the pair (2j, 2j+1) by the f32 product
 * of the position and frequencies[j]. Slots that were never written may hold anything, NaN
 * included. */
typedef struct {
    gl_mla_shape shape;
    void *slots; /* act [pages, GL_PAGE_TOKENS, kv_rank + rope_dim] */
    const float *frequencies;
} gl_mla_cache;

/* Normalises the query latent into q_latent. Caches the normalised key-value latent, followed by
 * the rotated key, for each row that is not padding. */
typedef struct {
    void *q_latent;       /* act [rows, q_rank] */
    const float *latents; /* [rows, q_rank + kv_rank + rope_dim] */
    const float *q_norm, *kv_norm;
    float eps;
    gl_mla_cache cache;
    gl_batch batch;
} gl_mla_store_op;

/* Each row attends causally to its sequence's cache. A padding row gives zeros. */
typedef struct {
    void *out;                 /* act [rows, heads, v_dim] */
    const void *queries;       /* act [rows, heads, nope_dim + rope_dim], not yet rotated */
    const gl_matrix *key_up;   /* host; heads groups of [kv_rank, nope_dim] */
    const gl_matrix *value_up; /* host; heads groups of [v_dim, kv_rank] */
    float scale;
    gl_mla_cache cache;
    gl_batch batch;
} gl_mla_attend_op;

typedef struct {
    int32_t token;
    uint32_t generated; /* times in the output; 0 for a token seen only in the prompt */
} gl_seen_token;

typedef struct {
    int32_t token;
    float bias; /* -infinity forbids the token */
} gl_token_bias;

/* At most this many tokens of one row may have a bias. */
enum { GL_MAX_BIASES = 1 << 14 };

/* One row's token is sampled in this order:
 * 1. Biases are added, and -infinity to each token that the mask lacks. Then a seen token's logit
 *    is divided by repetition_penalty if positive, else multiplied. If it was generated, it then
 *    loses presence_penalty, and frequency_penalty for each time.
 * 2. Temperature 0 takes the largest logit, and the lowest id on a tie.
 * 3. Otherwise a token has the integer mass floor(2^32 * exp((logit - largest) / temperature)).
 *    min_p drops masses under min_p * 2^32. top_k keeps logits no less than the k-th largest. top_p
 *    keeps those no less than the one at which the mass left, from the top, reaches top_p.
 * 4. The sampled token is the first at which the running mass exceeds floor(total * random / 2^32).
 * Masses are integers so that their sum does not depend on the order of adding. */
typedef struct {
    int32_t forced_token; /* >= 0: score this token, and sample none */
    uint32_t random;
    gl_sampling_params params;
    uint32_t seen_start, seen_count; /* in `seen`; the tokens are distinct */
    uint32_t top_logprobs;
    uint32_t bias_start, bias_count; /* in `biases`; the tokens are distinct */
    /* The rows of a span share the seen tokens above. These are the row's others, also in `seen`:
     * those that are among the span's drafts, and so have other counts from row to row. */
    uint32_t own_seen_start, own_seen_count;
    bool masked;
    uint32_t mask_start; /* in `masks`; the mask has token t if bit t % 32 of word t / 32 is set */
} gl_sampling;

/* Log-probabilities are those of the logits as given, before biases, penalties and temperature.
 * Tokens stay in range even if the logits are NaN; `logprob` is then NaN. */
typedef struct {
    int32_t token;
    float logprob;
    int32_t top_tokens[GL_MAX_TOP_LOGPROBS]; /* best first, the lower id on a tie */
    float top_logprobs[GL_MAX_TOP_LOGPROBS];
} gl_sample;

typedef struct {
    gl_sample *samples;
    float *logits;               /* [rows, vocab]; may be overwritten */
    const gl_sampling *sampling; /* top_logprobs <= vocab */
    const gl_seen_token *seen;
    uint32_t rows, vocab;
    const gl_token_bias *biases;
    const uint32_t *masks;
} gl_sample_op;

#endif
