// residual.cu: writes to and gates a residual of several copies. A block takes one copy of a row.
#include "kernels/cuda/norm.cuh"

namespace {

constexpr float least_agreement = 1e-6F;

struct residual_args : gl_residual_norm_op {
    gl_dtype act;
};

// Applies the addend to a pack of this block's copy, and returns the pack.
template <int N>
__device__ pack<N> update(const residual_args &op, float *x, uint32_t col) {
    if (!op.addend)
        return load_pack<N>(x, GL_F32, col);
    size_t row = blockIdx.x;
    pack<N> values = load_pack<N>(op.addend, GL_F32, row * op.shape.width + col);
    if (op.logits) {
        pack<N> before = load_pack<N>(x, GL_F32, col);
        float logit = op.logits[row * op.logit_stride + blockIdx.y];
        float share = 2.0F * sigmoid(logit / (float)op.shape.copies);
        for (int i = 0; i < N; i++)
            values.at[i] = fmaf(share, values.at[i], before.at[i]);
    }
    store_pack(x, GL_F32, col, values);
    return values;
}

template <int N>
__global__ void __launch_bounds__(most_threads) residual_norm(residual_args op) {
    start_next_kernel();
    size_t width = op.shape.width;
    size_t start = ((size_t)blockIdx.x * op.shape.copies + blockIdx.y) * width;
    norm_row row = {nullptr, op.x + start, nullptr, op.shape.width, op.eps, op.act};
    if (op.out) {
        row.out = advance(op.out, op.act, start);
        row.weight = op.weight + blockIdx.y * width;
    }
    normalize<N>(row, [&](uint32_t col) { return update<N>(op, op.x + start, col); });
}

// The norms' scales factor out of the dot product, so one pass gives all that the gate needs.
template <int N>
__global__ void __launch_bounds__(most_threads, 1) residual_gate(gl_residual_gate_op op) {
    begin_kernel();
    size_t width = op.shape.width, copies = op.shape.copies;
    size_t copy = blockIdx.y * width, start = blockIdx.x * copies * width + copy;
    const float *keys = op.projected + blockIdx.x * (copies + 1) * width;
    const float *value = keys + copies * width;
    float dot = 0.0F, key_squares = 0.0F, x_squares = 0.0F, value_squares = 0.0F;
    for (uint32_t col = threadIdx.x * N; col < width; col += blockDim.x * N) {
        pack<N> key = load_pack<N>(keys, GL_F32, copy + col);
        pack<N> x = load_pack<N>(op.x, GL_F32, start + col);
        pack<N> key_norm = load_pack<N>(op.key_norm, GL_F32, copy + col);
        pack<N> query_norm = load_pack<N>(op.query_norm, GL_F32, copy + col);
        for (int i = 0; i < N; i++)
            dot += key.at[i] * key_norm.at[i] * (x.at[i] * query_norm.at[i]);
        key_squares += sum_of_squares(key);
        x_squares += sum_of_squares(x);
        value_squares += sum_of_squares(load_pack<N>(value, GL_F32, col));
    }
    auto mean = [&](float own) { return block_reduce(own, add_op()) / (float)width; };
    float agreement = mean(dot) * sqrtf((float)width);
    agreement *= rsqrtf(mean(key_squares) + op.eps);
    agreement *= rsqrtf(mean(x_squares) + op.eps);
    float root = sqrtf(fmaxf(fabsf(agreement), least_agreement));
    float share = sigmoid(agreement > 0.0F ? root : agreement < 0.0F ? -root : agreement);
    float scale = share * rsqrtf(share * share * mean(value_squares) + op.eps);

    norm_row row = {op.out + start, value, op.out_norm + copy, op.shape.width, op.eps, GL_F32};
    for (uint32_t col = threadIdx.x * N; col < width; col += blockDim.x * N) {
        pack<N> values = load_pack<N>(value, GL_F32, col);
        pack<N> x = load_pack<N>(op.x, GL_F32, start + col);
        for (int i = 0; i < N; i++)
            x.at[i] = fmaf(share, values.at[i], x.at[i]);
        store_pack(op.x, GL_F32, start + col, x);
        store_scaled(row, col, values, load_pack<N>(row.weight, GL_F32, col), scale);
    }
}

template <typename Args>
void launch_copies(gl_device *device, gl_stream stream, void (*by_eights)(Args),
                   void (*by_ones)(Args), const Args &args) {
    const gl_residual_shape &shape = args.shape;
    bool by_packs = shape.width % 8 == 0;
    launch(gl_cuda_of(device), stream, by_packs ? by_eights : by_ones, {shape.rows, shape.copies},
           threads_for(shape.width / (by_packs ? 8 : 1)), reduce_bytes, args);
}

} // namespace

void gl_cuda_residual_norm(gl_device *device, gl_stream stream, const gl_residual_norm_op *op) {
    launch_copies(device, stream, residual_norm<8>, residual_norm<1>, {*op, device->dtype});
}

void gl_cuda_residual_gate(gl_device *device, gl_stream stream, const gl_residual_gate_op *op) {
    launch_copies(device, stream, residual_gate<8>, residual_gate<1>, *op);
}
