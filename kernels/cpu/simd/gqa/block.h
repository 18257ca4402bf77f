/* block.h: attention of some queries over one block of keys. */
#ifndef GL_KERNELS_CPU_SIMD_GQA_BLOCK_H
#define GL_KERNELS_CPU_SIMD_GQA_BLOCK_H
#include "kernels/cpu/simd/gqa/gqa.h"

enum {
    BLOCK_KEYS = 64,
    BLOCK_QUADS = BLOCK_KEYS / QUAD,
    STRIP_VECTORS = LANES == 16 ? 2 : 4,
    STRIP = STRIP_VECTORS * LANES, /* the keys, or the columns of values, that are taken at once */
    STRIP_STEPS = BLOCK_KEYS,
    SCORE_STRIDE = BLOCK_KEYS + GL_CACHE_LINE / sizeof(float),
};

typedef struct {
    const char *quads[BLOCK_QUADS]; /* past `count`, the last one again */
    size_t count;
    bool masked; /* then a query sees only the keys whose `positions` are no later than its own */
    int32_t positions[BLOCK_KEYS];
} gl_key_block;

/* A summary is the attention over some keys, not yet divided by the total. Scores are in base 2. */
typedef struct {
    float *largest; /* [queries] */
    vec *totals;    /* [queries], still to be added across lanes */
    float *values;  /* [queries, value_stride] */
} gl_summary;

/* These are the queries that share a key-value head, and one thread's scratch memory for them. */
typedef struct {
    size_t count, dim, query_stride, value_stride;
    gl_dtype act;
    float scale;
    float *queries;     /* words of attention_operand: [count, query_stride] */
    int32_t *positions; /* [count] */
    float *scores;      /* [count, SCORE_STRIDE] */
    float *kept;        /* [count]: what a block leaves of the values so far */
    vec *strip;         /* [STRIP_STEPS, STRIP_VECTORS] */
} gl_queries;

INLINE gl_dtype attention_operand(gl_dtype act) {
    return HAS_BF16_DOT ? act : GL_F32;
}

void GL_PATH(fetch_block)(const gl_queries *, const gl_key_block *);
/* Adds a block to the summary, or starts it with the `first`. Meanwhile it fetches `next`. */
void GL_PATH(attend_block)(const gl_queries *, const gl_key_block *, const gl_key_block *next,
                           gl_summary, bool first);

#endif
