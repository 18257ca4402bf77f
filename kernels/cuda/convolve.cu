// convolve.cu: the causal convolution. A warp takes a stretch of one row, and a block the same
// stretch of eight rows, which share their inputs through the L1 cache.
#include "kernels/cuda/fused_product.cuh"

namespace {

constexpr uint32_t block_rows = 8;

struct convolve_args : gl_convolve_op {
    uint32_t depth, ring_rows;
    bool decode; // no span is so long that it overwrites history which it reads

    __device__ float *remembered(uint32_t row, uint32_t position) const {
        return history.values + batch.state_slots[row] * history.slot_stride +
               (size_t)(position % ring_rows) * width;
    }
};

__device__ uint32_t own_row() {
    return blockIdx.x * block_rows + warp_id();
}

template <int N>
__device__ uint32_t own_col() {
    return (blockIdx.y * 32 + lane_id()) * N;
}

template <int N>
__device__ void convolve_pack(const convolve_args &op, uint32_t row, uint32_t col) {
    int32_t position = op.batch.positions[row];
    size_t at = (size_t)row * op.width + col;
    pack<N> out = op.add ? load_pack<N>(op.out, GL_F32, at) : pack<N>{};
    pack<N> sum = {}, values = {};
#pragma unroll 4
    for (uint32_t tap = 0; tap < op.taps; tap++) {
        auto back = (int32_t)(op.depth - tap * op.dilation);
        if (back > position)
            continue;
        values = load_unaligned<N>(back == 0 || gl_batch_has(&op.batch, row, -back)
                                       ? op.in + (size_t)(row - back) * op.in_stride + col
                                       : op.remembered(row, position - back) + col);
        pack<N> weights = load_pack<N>(op.weights, GL_F32, (size_t)tap * op.width + col);
        for (int i = 0; i < N; i++)
            sum.at[i] = fmaf(weights.at[i], values.at[i], sum.at[i]);
    }
    for (int i = 0; i < N; i++)
        out.at[i] = fmaf(sum.at[i], sigmoid(sum.at[i]), out.at[i]);
    store_pack(op.out, GL_F32, at, out);
    if (op.decode && position >= 0)
        store_pack(op.remembered(row, position), GL_F32, col, values);
}

template <int N>
__global__ void __launch_bounds__(32 * block_rows) convolve(convolve_args op) {
    begin_kernel();
    if (own_row() < op.batch.rows && own_col<N>() < op.width)
        convolve_pack<N>(op, own_row(), own_col<N>());
}

struct product_args {
    gl_gemm gemm;
    convolve_args convolve;
};

// A channel needs only its own products, so the block that has those convolves it.
__global__ void __launch_bounds__(32 * product_warps, 3) convolved_product(product_args op) {
    start_next_kernel();
    const convolve_args &filter = op.convolve;
    uint32_t first = blockIdx.x * 16, tap = threadIdx.x % 4, row = threadIdx.x / 4;
    if (first < filter.width && row < filter.batch.rows && tap < filter.taps) {
        prefetch_l2(filter.weights + tap * filter.width + first);
        int32_t earlier = filter.batch.positions[row] - (int32_t)(tap * filter.dilation);
        if (tap > 0 && earlier >= 0)
            prefetch_l2(filter.remembered(row, earlier) + first);
    }
    multiply_run(op.gemm, {0, 0, op.gemm.rows}, blockIdx.x, shared_memory<warp_sums>(),
                 [&](uint32_t own, uint32_t col, float value) {
                     static_cast<float *>(op.gemm.out)[own * op.gemm.outputs + col] = value;
                 });
    __syncthreads();
    for (uint32_t i = threadIdx.x; i < 16 * filter.batch.rows; i += blockDim.x)
        if (first + i % 16 < filter.width)
            convolve_pack<1>(filter, i / 16, first + i % 16);
}

// A span's last rows replace what its first rows read, so they wait for a kernel of their own.
template <int N>
__global__ void __launch_bounds__(32 * block_rows) remember(convolve_args op) {
    begin_kernel();
    uint32_t row = own_row();
    if (row >= op.batch.rows || gl_batch_has(&op.batch, row, (int32_t)op.ring_rows))
        return;
    float *to = op.remembered(row, op.batch.positions[row]);
#pragma unroll 4
    for (uint32_t col = own_col<N>(); col < op.width; col += gridDim.y * 32 * N)
        store_pack(to, GL_F32, col, load_unaligned<N>(op.in + (size_t)row * op.in_stride + col));
}

template <int N>
void run(gl_cuda *cuda, gl_stream stream, const convolve_args &args) {
    dim3 grid = {GL_CEIL_DIV(args.batch.rows, block_rows), GL_CEIL_DIV(args.width, 32 * N)};
    launch(cuda, stream, convolve<N>, grid, 32 * block_rows, 0, args);
    grid.y = GL_CEIL_DIV(grid.y, 8); // most of its blocks have nothing to do
    if (!args.decode)
        launch(cuda, stream, remember<N>, grid, 32 * block_rows, 0, args);
}

convolve_args args_of(const gl_convolve_op &op) {
    bool decode = true;
    for (uint32_t i = 0; i < op.batch.span_count; i++)
        decode &= op.batch.spans[i].rows <= 1 + GL_MAX_DRAFTS;
    return {op, (op.taps - 1) * op.dilation, gl_history_rows(op.taps, op.dilation), decode};
}

} // namespace

void gl_cuda_convolve(gl_device *device, gl_stream stream, const gl_convolve_op *op) {
    (op->width % 8 == 0 ? run<8> : run<1>)(gl_cuda_of(device), stream, args_of(*op));
}

bool gl_cuda_fuse_convolved_product(gl_device *device, gl_stream stream,
                                    const gl_convolved_product_fusion *op) {
    const gl_matmul_op &product = op->product;
    convolve_args filter = args_of(op->convolve);
    if (!gl_cuda_fuses_products(device, product.rows) || !filter.decode || product.bias ||
        !fits_fused_product(product.matrix))
        return false;
    gl_cuda *cuda = gl_cuda_of(device);
    gl_gemm gemm = gl_gemm_of(cuda, product.matrix, product.out, product.in, product.rows);
    launch(cuda, stream, convolved_product, product.rows ? runs_of(gemm) : 0,
           32 * warps_for_depth(gemm.depth), product_warps * sizeof(warp_sums), {gemm, filter});
    return true;
}
