/* attention.h: the kernels behind mla_attend.
 *
 * Absorbed attention moves queries into the latent space and reads the cache as it is. Expanded
 * attention rebuilds each head's keys and values first, and then needs 30% of the arithmetic. */
#ifndef GL_KERNELS_CUDA_ATTENTION_H
#define GL_KERNELS_CUDA_ATTENTION_H
#include "kernels/cuda/context.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The tensor-core kernels are written for these head sizes. */
enum { GL_MLA_KV_RANK = 512, GL_MLA_ROPE_DIM = 64, GL_MLA_NOPE_DIM = 128, GL_MLA_V_DIM = 128 };
/* One launch of absorbed attention on tensor cores takes up to this many rows. */
enum { GL_MLA_ROUND_ROWS = 256 };
/* A block of it takes this many heads of a row with mma.sync, and this many queries with wgmma. */
enum { GL_MLA_BLOCK_HEADS = 32, GL_MLA_BLOCK_QUERIES = 64 };

typedef struct {
    void *out;           /* act [rows, heads, kv_rank] */
    const void *latents; /* the same shape: the absorbed queries */
    const void *queries; /* as given, for their rotary part */
    float scale;
    gl_dtype act;
    gl_mla_cache cache;
    gl_batch batch;

    /* The rest is for tensor cores. attention_plan.cuh says what tiles and stretches are. */
    bool fixed_parts;
    uint32_t tile_rows;   /* at most */
    uint32_t part_stride; /* slots from one part of a row to the next */
    gl_bf16 *parts;       /* these three are as in gl_attention_scratch */
    float *part_weights;
    gl_row_parts *row_parts;
} gl_absorbed_attention;

/* This kernel takes any size and dtype. */
void gl_attend_any(gl_cuda *, const gl_absorbed_attention *);
/* These two take BF16 and the sizes above, on a grid of stretches by blocks of a tile's queries.
 * The first takes tiles of one row. The merge must follow. */
void gl_attend_absorbed(gl_cuda *, const gl_absorbed_attention *, uint32_t stretches,
                        uint32_t tile_blocks);
void gl_attend_absorbed_hopper(gl_cuda *, const gl_absorbed_attention *, uint32_t stretches,
                               uint32_t tile_blocks);
void gl_attend_merge(gl_cuda *, const gl_absorbed_attention *);
/* Fills in the fields for tensor cores, and runs those kernels. `whole` has some rows of `step`. */
void gl_attend_in_rounds(gl_cuda *, gl_absorbed_attention whole, const gl_batch *step);

/* This is one span and `heads` of its heads. `out` and `queries` point at the first of those. */
typedef struct {
    gl_bf16 *out;
    const gl_bf16 *queries;
    const gl_bf16 *keys, *values; /* [tokens, heads, dim] */
    const gl_bf16 *slots;         /* the sequence's cache, in order */
    const float *frequencies;
    uint32_t rows, first_position, heads, all_heads;
    float scale;
} gl_expanded_attention;

/* Copies a sequence's first `tokens` slots to the scratch latents. */
void gl_attend_collect(gl_cuda *, const void *slots, const int32_t *pages, uint32_t tokens);
void gl_attend_expanded(gl_cuda *, const gl_expanded_attention *);
void gl_attend_expanded_hopper(gl_cuda *, const gl_expanded_attention *);

#ifdef __cplusplus
}
#endif
#endif
