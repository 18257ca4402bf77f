// gqa_store.cuh: makes queries, and caches keys and values. A warp takes one head of a row.
#ifndef GL_CUDA_GQA_STORE_CUH
#define GL_CUDA_GQA_STORE_CUH
#include "kernels/cuda/gqa.cuh"

__host__ __device__ inline uint32_t stored_heads(const gl_gqa_store_op &op) {
    return op.cache.shape.heads + 2 * op.cache.shape.kv_heads;
}

// Query heads come first, then key heads, then value heads. Any past those do nothing.
__device__ inline void store_gqa_head(const gl_gqa_store_op &op, gl_dtype act, size_t row,
                                      uint32_t head) {
    const gl_gqa_shape &shape = op.cache.shape;
    size_t dim = shape.head_dim;
    const float *in = op.projected + row * op.row_stride;
    head_form form = {shape.head_dim, op.q_norm, op.eps, op.rotation, op.batch.positions[row]};
    if (head < shape.heads) {
        store_head(op.queries, act, (row * shape.heads + head) * dim, in + head * op.query_stride,
                   form);
        return;
    }
    head -= shape.heads;
    if (head >= 2 * shape.kv_heads || form.position < 0)
        return;
    size_t to = key_row(shape, op.batch.pages + op.batch.page_starts[row], head % shape.kv_heads,
                        form.position);
    form.norm = op.k_norm;
    if (head >= shape.kv_heads) {
        to += GL_PAGE_TOKENS;
        form.norm = nullptr;
        form.rotation.dims = 0;
    }
    store_head(op.cache.pages, act, to * dim, in + shape.heads * op.query_stride + head * dim,
               form);
}

#endif
