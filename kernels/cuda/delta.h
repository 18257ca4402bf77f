/* delta.h: the kernels behind `delta`. All run on MAIN.
 *
 * Heads of GL_DELTA_DIM keep their state as [value_dim, key_dim], and others as its transpose. */
#ifndef GL_KERNELS_CUDA_DELTA_H
#define GL_KERNELS_CUDA_DELTA_H
#include "kernels/cuda/context.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Heads of GL_DELTA_DIM keep their state in registers. */
enum { GL_DELTA_DIM = 128, GL_DELTA_CHUNK = 32 };

static inline bool gl_delta_fits_registers(const gl_delta_shape *shape) {
    return shape->key_dim == GL_DELTA_DIM && shape->value_dim == GL_DELTA_DIM;
}

typedef uint16_t gl_f16;

/* These are a chunk's keys and queries as unit vectors, for one key head. Rows are padded as in
 * shared memory. */
typedef struct gl_chunk_keys {
    gl_f16 keys[GL_DELTA_CHUNK][GL_DELTA_DIM + 8], queries[GL_DELTA_CHUNK][GL_DELTA_DIM + 8];
} gl_chunk_keys;

/* How a chunk's tokens act on each other, for one value head. With the state S at its start:
 *   changes = solve . (values - decays * keys . S)
 *   results = decays * queries . S + reads . changes
 *   S = the last of the decays * S + transpose(keys) . (remains * changes) */
typedef struct gl_chunk_mixing {
    gl_f16 solve[GL_DELTA_CHUNK][GL_DELTA_CHUNK + 8], reads[GL_DELTA_CHUNK][GL_DELTA_CHUNK + 8];
    float decays[GL_DELTA_CHUNK], remains[GL_DELTA_CHUNK];
} gl_chunk_mixing;

/* Runs a token at a time, at any size. Without a list, it finds the sequences in the batch. For a
 * span of `least_chunked_rows` or more it only applies the log, and gl_delta_by_chunks must follow.
 */
void gl_delta_by_tokens(gl_cuda *, const gl_delta_op *, const gl_span_list *,
                        uint32_t least_chunked_rows);
/* Runs on tensor cores, for BF16 and GL_DELTA_DIM. The spans' chunks must fit the scratch
 * memory. */
void gl_delta_by_chunks(gl_cuda *, const gl_delta_op *, const gl_span_list *);

#ifdef __cplusplus
}
#endif
#endif
