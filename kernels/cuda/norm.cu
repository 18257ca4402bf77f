// norm.cu: RMS norms, fused with the residual sum, with each other, or with RoPE and the cache
// write.
#include "kernels/cuda/norm.cuh"

#include "kernels/cuda/fusions.h"

namespace {

struct norm_args : gl_norm_op {
    gl_dtype act;
};

template <int N>
__global__ void __launch_bounds__(most_threads) norm(norm_args op) {
    start_next_kernel();
    size_t start = (size_t)blockIdx.x * op.width;
    float *x = op.x + start;
    void *out = op.out ? advance(op.out, op.act, start) : nullptr;
    normalize<N>({out, x, op.weight, op.width, op.eps, op.act}, [&](uint32_t col) {
        pack<N> values = load_pack<N>(x, GL_F32, col);
        if (op.addend) {
            pack<N> addend = load_pack<N>(op.addend, GL_F32, start + col);
            for (int i = 0; i < N; i++)
                values.at[i] += addend.at[i];
            store_pack(x, GL_F32, col, values);
        }
        return values;
    });
}

struct joined_args : gl_joined_norms_fusion {
    gl_dtype act;
};

// A block takes one half of a row. Each thread has one pack at most, so no input is read again.
__global__ void __launch_bounds__(most_threads) joined_norms(joined_args op) {
    start_next_kernel();
    size_t start = (size_t)blockIdx.x * op.width;
    bool second = blockIdx.y == 1;
    void *out = advance(op.out, op.act, 2 * start + (second ? op.width : 0));
    normalize<8>(
        {out, op.x + start, second ? op.state_weight : op.x_weight, op.width, op.eps, op.act},
        [&](uint32_t col) {
            return second ? load_pack<8>(op.state, op.act, start + col)
                          : load_pack<8>(op.x, GL_F32, start + col);
        });
}

struct store_args : gl_mla_store_op {
    gl_dtype act;
};

// Of a row's three blocks, one makes the query latent, one the cached latent and one the key.
template <int N>
__global__ void __launch_bounds__(most_threads) mla_store(store_args op) {
    start_next_kernel();
    const gl_mla_shape &shape = op.cache.shape;
    size_t row = blockIdx.x;
    uint32_t slot_width = shape.kv_rank + shape.rope_dim;
    const float *in = op.latents + row * (shape.q_rank + slot_width);
    if (blockIdx.y == 0) {
        normalize<N>({advance(op.q_latent, op.act, row * shape.q_rank), in, op.q_norm, shape.q_rank,
                      op.eps, op.act});
        return;
    }
    int32_t position = op.batch.positions[row];
    if (position < 0)
        return;
    size_t page = op.batch.pages[op.batch.page_starts[row] + position / GL_PAGE_TOKENS];
    void *slot = advance(op.cache.slots, op.act,
                         (page * GL_PAGE_TOKENS + position % GL_PAGE_TOKENS) * slot_width);
    in += shape.q_rank;
    if (blockIdx.y == 1) {
        normalize<N>({slot, in, op.kv_norm, shape.kv_rank, op.eps, op.act});
        return;
    }
    for (uint32_t pair = threadIdx.x; pair < shape.rope_dim / 2; pair += blockDim.x) {
        uint32_t col = shape.kv_rank + 2 * pair;
        float frequency = op.cache.frequencies[pair];
        await_inputs();
        float2 turned = rotate_pair(in[col], in[col + 1], position, frequency);
        gl_store(slot, op.act, col, turned.x);
        gl_store(slot, op.act, col + 1, turned.y);
    }
}

} // namespace

void gl_cuda_norm(gl_device *device, gl_stream stream, const gl_norm_op *op) {
    bool by_packs = op->width % 8 == 0;
    launch(gl_cuda_of(device), stream, by_packs ? norm<8> : norm<1>, op->rows,
           threads_for(op->width / (by_packs ? 8 : 1)), reduce_bytes, {*op, device->dtype});
}

bool gl_cuda_fuse_joined_norms(gl_device *device, gl_stream stream,
                               const gl_joined_norms_fusion *op) {
    if (op->width % 8 != 0 || op->width > 8 * most_threads)
        return false;
    launch(gl_cuda_of(device), stream, joined_norms, {op->rows, 2}, threads_for(op->width / 8),
           reduce_bytes, {*op, device->dtype});
    return true;
}

void gl_cuda_mla_store(gl_device *device, gl_stream stream, const gl_mla_store_op *op) {
    const gl_mla_shape &shape = op->cache.shape;
    bool by_packs = (shape.q_rank | shape.kv_rank | shape.rope_dim) % 8 == 0;
    launch(gl_cuda_of(device), stream, by_packs ? mla_store<8> : mla_store<1>, {op->batch.rows, 3},
           threads_for(GL_MAX(shape.q_rank, shape.kv_rank) / (by_packs ? 8 : 1)), reduce_bytes,
           {*op, device->dtype});
}
