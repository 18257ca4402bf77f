/* gqa.h: the kernels behind gqa_select and gqa_attend. All run on MAIN.
 *
 * A page of the cache is act [kv_heads, 2, GL_PAGE_TOKENS, head_dim]: keys, and then values. */
#ifndef GL_KERNELS_CUDA_GQA_H
#define GL_KERNELS_CUDA_GQA_H
#include "kernels/cuda/context.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Tensor cores take this many queries at once. */
enum { GL_GQA_TILE_QUERIES = 16 };

/* A row's mask has a multiple of this many bits. */
enum { GL_GQA_MASK_KEYS = 128 };

/* This kernel takes any size and dtype. */
void gl_gqa_attend_any(gl_cuda *, const gl_gqa_attend_op *);
/* These two take BF16 heads of 64, 128 or 256. The first takes each row alone, with its keys in up
 * to `most_parts` parts that `splits` blocks share. The second ignores `blocks`. */
void gl_gqa_attend_rows(gl_cuda *, const gl_gqa_attend_op *, uint32_t first_row, uint32_t rows,
                        uint32_t most_parts, uint32_t splits);
void gl_gqa_attend_spans(gl_cuda *, const gl_gqa_attend_op *, const gl_span_list *);
/* This is gl_gqa_attend_spans with wgmma. It heeds `blocks`, so a sparse row that it takes may have
 * no more keys than the scratch memory's `masked_keys`. */
void gl_gqa_attend_spans_hopper(gl_cuda *, const gl_gqa_attend_op *, const gl_span_list *);

/* Updates the blocks' keys, and writes the queries to the scratch memory. */
void gl_index_store(gl_cuda *, const gl_gqa_select_op *);
/* Chooses every row's blocks and fills the ring of raw keys, once gl_index_store has run. */
void gl_gqa_choose_blocks(gl_cuda *, const gl_gqa_select_op *);
/* Chooses the blocks of some rows, none of which has more than `blocks` complete ones. */
void gl_index_choose(gl_cuda *, const gl_gqa_select_op *, uint32_t first_row, uint32_t rows,
                     uint32_t blocks);

#ifdef __cplusplus
}
#endif
#endif
