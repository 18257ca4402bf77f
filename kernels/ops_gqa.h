/* ops_gqa.h: grouped-query attention, over all keys or over the blocks that an indexer chooses.
 * The rules at the top of ops.h hold. norm(x, w) is w * x / sqrt(mean(x^2) + eps). */
#ifndef GL_KERNELS_OPS_GQA_H
#define GL_KERNELS_OPS_GQA_H
#include "kernels/ops.h"

/* Query head h reads key-value head h / (heads / kv_heads). */
typedef struct {
    uint32_t heads, kv_heads, head_dim;
} gl_gqa_shape;

/* For i < dims / 2, turns the pair (i, i + dims / 2) of a head by the f32 product of the position
 * and frequencies[i]. `dims` is even, and the rest of the head stays as it is. */
typedef struct {
    const float *frequencies;
    uint32_t dims;
} gl_rotation;

/* A page is GL_PAGE_TOKENS * 2 * kv_heads * head_dim of act, in the back end's own order. Slots
 * that were never written may hold anything, NaN included. */
typedef struct {
    gl_gqa_shape shape;
    void *pages;
} gl_gqa_cache;

/* Normalises each query and key head if there are weights, and rotates it. Writes the queries, and
 * caches the keys and values of each row that is not padding. */
typedef struct {
    void *queries; /* act [rows, heads, head_dim] */
    /* A row has the query heads, `query_stride` apart, then the key heads, then the value heads. */
    const float *projected;
    uint32_t row_stride, query_stride;
    const float *q_norm, *k_norm; /* [head_dim]; both may be NULL */
    float eps;
    gl_rotation rotation;
    gl_gqa_cache cache;
    gl_batch batch;
} gl_gqa_store_op;

/* The indexer chooses among blocks of tokens. Block b starts at token b * block_tokens, and
 * block_tokens divides GL_PAGE_TOKENS. */
typedef struct {
    uint32_t heads, head_dim, block_tokens, most_blocks;
} gl_index_shape;

/* First caches the key of each block that a row completes: the mean of its tokens' raw keys, added
 * in f32 in their order, normalised, rotated by the block's first position and rounded to act.
 * Then each row's query heads are normalised, rotated and rounded to act, and each block that is
 * complete at its position scores the sum over heads of max(0, query . key). The row gets its
 * `most_blocks` best, or all, in rising order. The lower block wins a tie, and blocks stay in range
 * even if scores are NaN. The rest of the row, and a padding row, may hold anything. */
typedef struct {
    int32_t *blocks;        /* [rows, most_blocks]; NULL only caches the keys */
    const float *projected; /* a row has the query heads, then one raw key */
    uint32_t row_stride;
    const float *q_norm, *k_norm; /* [head_dim] */
    float eps;
    gl_rotation rotation;
    gl_index_shape shape;
    void *pages; /* each is the blocks' keys, act [GL_PAGE_TOKENS / block_tokens, head_dim] */
    gl_batch batch;
    /* This is a ring of gl_raw_key_rows * head_dim, with the latest raw keys by position. Blocks
     * are built from it, so a sequence may go back to any of its last GL_MAX_DRAFTS positions,
     * however many calls wrote them. A span that starts a block reads none of it. */
    gl_state raw_keys;
} gl_gqa_select_op;

GL_INLINE uint32_t gl_raw_key_rows(gl_index_shape shape) {
    return shape.block_tokens + GL_MAX_DRAFTS;
}

/* Each row attends causally to its sequence's cache. With `blocks` it sees only those, and the
 * tokens after its last complete block. A padding row gives zeros. */
typedef struct {
    void *out;           /* act [rows, heads, head_dim] */
    const void *queries; /* as gqa_store wrote them */
    /* The result is multiplied by sigmoid(gates[r * row_stride + h * gate_stride + i]), unless
     * `gates` is NULL. */
    const float *gates;
    uint32_t row_stride, gate_stride;
    const int32_t *blocks; /* as gqa_select wrote them; may be NULL */
    uint32_t block_tokens, most_blocks;
    float scale; /* of the scores; positive */
    gl_gqa_cache cache;
    gl_batch batch;
} gl_gqa_attend_op;

#endif
