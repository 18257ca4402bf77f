/* sample_parts.h: when a GPU's sampler shares each row among many blocks, and the memory for it. */
#ifndef GL_KERNELS_SAMPLE_PARTS_H
#define GL_KERNELS_SAMPLE_PARTS_H
#include "base/memory.h"
#include "kernels/device.h"

/* With more rows, a block for each keeps enough of the GPU busy. With a smaller vocabulary, that
 * block is done before more launches would be. */
enum { GL_MOST_SHARED_ROWS = 16, GL_LEAST_SHARED_VOCAB = 8192 };
enum { GL_SHARED_SAMPLE_LAUNCHES = 4, GL_SHARED_ROW_FLOATS = 10 << 10 };

GL_INLINE bool gl_samples_in_parts(size_t rows, size_t vocab) {
    return rows <= GL_MOST_SHARED_ROWS && vocab >= GL_LEAST_SHARED_VOCAB;
}

/* Every row may need a copy of its logits. A shared row also has what its blocks tell each other,
 * and a list of tokens with their logits. */
GL_INLINE size_t gl_sample_scratch_floats(const gl_work_limits *limits) {
    size_t vocab = limits->vocab, few = GL_MIN(limits->sample_rows, (size_t)GL_MOST_SHARED_ROWS);
    size_t shared = gl_samples_in_parts(few, vocab) ? few * (GL_SHARED_ROW_FLOATS + 3 * vocab) : 0;
    return GL_MAX(limits->sample_rows * vocab, shared);
}

#endif
