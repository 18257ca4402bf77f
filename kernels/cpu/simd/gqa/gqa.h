/* gqa.h: the order of a page of keys and values, and the steps that make a head.
 *
 * A page holds each key-value head in turn, as quads of four tokens: the least that sparse
 * attention reads. A quad has its keys and then its values, both as words (see isa.h).
 * - Keys: word 0 of the four tokens, then word 1, and so on. Half a word may be left at the end.
 * - Values: rows of head_dim words, each of one token in f32 or of two in BF16. A quad's first
 *   token clears the others' values, so a quad that has begun is finite throughout. */
#ifndef GL_KERNELS_CPU_SIMD_GQA_GQA_H
#define GL_KERNELS_CPU_SIMD_GQA_GQA_H
#include "kernels/cpu/simd/rows.h"

enum { QUAD = 4, PAGE_QUADS = GL_PAGE_TOKENS / QUAD };

/* Returns the bytes of a quad's keys, which are also those of its values. */
INLINE size_t half_quad_bytes(const gl_gqa_cache *cache, gl_dtype act) {
    return (size_t)QUAD * cache->shape.head_dim * gl_dtype_size(act);
}

INLINE char *quad_at(const gl_gqa_cache *cache, gl_dtype act, const gl_batch *batch, size_t row,
                     size_t kv_head, size_t position) {
    size_t head = page_of(batch, row, position) * cache->shape.kv_heads + kv_head;
    size_t quad = head * PAGE_QUADS + position / QUAD % PAGE_QUADS;
    return (char *)cache->pages + quad * 2 * half_quad_bytes(cache, act);
}

/* Returns the first row from `row` on that starts a sequence or a group of `tokens`. Tasks that are
 * cut there share no such group, so no two threads write to one. */
INLINE size_t group_start(const gl_batch *batch, size_t row, int32_t tokens) {
    while (row < batch->rows && follows_last_row(batch, row) && batch->positions[row] % tokens)
        row++;
    return GL_MIN(row, batch->rows);
}

/* Normalises and rotates heads, in one thread's scratch memory. */
typedef struct {
    size_t dim;
    float eps;
    gl_rotation rotation;
    float *head, *sines, *cosines;
} gl_head_maker;

gl_head_maker GL_PATH(head_maker)(gl_arena *, size_t dim, float eps, gl_rotation);
void GL_PATH(turn_to)(const gl_head_maker *, int32_t position);
/* `norm` may be NULL, `in` may be the maker's own `head`, and `out` may be `in`. */
void GL_PATH(make_head)(const gl_head_maker *, void *out, gl_dtype, const float *in,
                        const float *norm);

#endif
