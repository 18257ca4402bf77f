/* attention_parts.h: how attention cuts a row's keys where bits must not depend on the batch.
 *
 * The cuts follow from the row's own number of keys, and from nothing else. Any block may then take
 * any part, and the parts are merged in a fixed order. Scratch memory holds a fixed number of
 * parts, so a step with more takes its rows in several rounds. */
#ifndef GL_KERNELS_CUDA_ATTENTION_PARTS_H
#define GL_KERNELS_CUDA_ATTENTION_PARTS_H
#include "kernels/cuda/context.h"

enum {
    GL_FIXED_PART_KEYS = 256, /* a part has a multiple of this many keys, unless it is the last */
    GL_MOST_FIXED_PARTS = 32, /* of one row */
    GL_ROUND_FIXED_PARTS = 2048,
};

/* Returns the most parts that a row of up to `keys` keys may have. */
static inline uint32_t gl_most_fixed_parts(uint32_t keys) {
    uint32_t parts = GL_CEIL_DIV(keys, GL_FIXED_PART_KEYS), most = GL_MOST_FIXED_PARTS;
    return GL_MAX(GL_MIN(parts, most), 1);
}

/* Returns the most keys of any row. A decode step must be ready for any context. */
static inline uint32_t gl_longest_context(const gl_cuda *cuda, const gl_batch *batch) {
    uint32_t keys = batch->span_count ? 0 : cuda->limits.context;
    for (uint32_t i = 0; i < batch->span_count; i++)
        keys = GL_MAX(keys, batch->spans[i].first_position + batch->spans[i].rows);
    return keys;
}

#endif
