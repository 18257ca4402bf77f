// gqa_any.cu: grouped-query attention for F32 and for any head size. One warp takes a head of a
// row, and walks its keys in order, 32 at a step.
#include "kernels/cuda/gqa.cuh"
#include "kernels/cuda/warp_attention.cuh"

namespace {

struct any_args : gl_gqa_attend_op {
    gl_dtype act;
};

// This is the start of shared memory. The query and the sums follow it.
struct key_step {
    float weights[32];
    uint32_t rows[32];
};

__global__ void __launch_bounds__(32) attend_any(any_args op) {
    begin_kernel();
    const gl_gqa_shape &shape = op.cache.shape;
    uint32_t row = blockIdx.x, head = blockIdx.y, kv_head = head / (shape.heads / shape.kv_heads);
    size_t dim = shape.head_dim, start = ((size_t)row * shape.heads + head) * dim;
    key_step *step = shared_memory<key_step>();
    auto *query = reinterpret_cast<float *>(step + 1);
    for (uint32_t col = lane_id(); col < dim; col += 32)
        query[col] = gl_load(op.queries, op.act, start + col);

    visible_tokens tokens(op, row);
    warp_attention attention(step->weights, query + dim, shape.head_dim);
    for (uint32_t first = 0; first < tokens.count; first += 32) {
        auto own_score = [&] {
            uint32_t key = key_row(shape, op.batch.pages + op.batch.page_starts[row], kv_head,
                                   tokens[first + lane_id()]);
            step->rows[lane_id()] = key + GL_PAGE_TOKENS;
            float score = 0.0F;
            for (uint32_t col = 0; col < dim; col++)
                score += query[col] * gl_load(op.cache.pages, op.act, key * dim + col);
            return score * op.scale;
        };
        auto value = [&](uint32_t key, uint32_t col) {
            return gl_load(op.cache.pages, op.act, step->rows[key] * dim + col);
        };
        attention.add_keys(min(tokens.count - first, 32U), own_score, value);
    }
    attention.finish([&](uint32_t col, float result) {
        pack<1> value = {};
        if (tokens.count) {
            value.at[0] = result;
            apply_gates(value, op, row, head, col);
        }
        store_pack(op.out, op.act, start + col, value);
    });
}

} // namespace

void gl_gqa_attend_any(gl_cuda *cuda, const gl_gqa_attend_op *op) {
    const gl_gqa_shape &shape = op->cache.shape;
    launch(cuda, GL_STREAM_MAIN, attend_any, {op->batch.rows, shape.heads}, 32,
           sizeof(key_step) + 2 * sizeof(float) * shape.head_dim, {*op, cuda->device.dtype});
}
