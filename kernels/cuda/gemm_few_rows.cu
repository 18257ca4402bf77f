// gemm_few_rows.cu: the product for decode steps, where reading the weights is all the cost.
//
// A block takes 16 weight rows and its warps share k out. Weights go from memory straight into
// mma fragments, 16 bytes at a time; that permutes k, so the inputs are loaded the same way.
#include "kernels/cuda/gemm_few_rows.cuh"

namespace {

constexpr uint32_t weight_rows = 16;

// Four tiles need more registers than two blocks of eight warps can have.
template <int Tiles>
constexpr uint32_t most_warps = Tiles == 4 ? 6 : GL_MOST_LEAVES;

// Adds the warps' sums. Lane 4w + p has weight rows w and w + 8, for rows 2p and 2p + 1.
template <int Tiles>
__device__ void reduce_and_store(const gl_gemm &gemm, const gl_row_tile &tile, uint32_t output,
                                 const float (&sums)[Tiles][4]) {
    auto *parts = shared_memory<float[4 * Tiles][32]>();
#pragma unroll
    for (int i = 0; i < 4 * Tiles; i++)
        parts[warp_id()][i][lane_id()] = sums[i / 4][i % 4];
    __syncthreads();
    uint32_t warps = blockDim.x / 32;
    auto total = [&](uint32_t i) {
        float sum = 0.0F;
#pragma unroll
        for (uint32_t warp = 0; warp < most_warps<Tiles>; warp++)
            sum += warp < warps ? parts[warp][i][lane_id()] : 0.0F;
        return sum;
    };
#pragma unroll 1
    for (uint32_t i = warp_id(); i < 4 * Tiles; i += warps) {
        uint32_t row = i / 4 * 8 + lane_id() % 4 * 2 + i % 2;
        if (!gemm.gated)
            store_outputs<1>(gemm, tile, row, output + i % 4 / 2 * 8, {{total(i)}});
        else if (i % 4 < 2)
            store_outputs<1>(gemm, tile, row, output, {{swiglu(total(i), total(i + 2))}});
    }
}

struct few_args : gl_gemm {
    uint32_t prefetch_depth;
};

template <int Tiles, gl_dtype Dtype, bool Rounded>
__device__ inline void multiply_tile(const few_args &gemm, const gl_row_tile &tile) {
    uint32_t output = blockIdx.x * (gemm.gated ? 8 : 16) + lane_id() / 4;
    weight_batch<Dtype> low(gemm, weight_row(gemm, tile.group, output, false));
    weight_batch<Dtype> high(gemm,
                             weight_row(gemm, tile.group, gemm.gated ? output : output + 8, true));

    // While the kernel before still runs, fetch the first weights, and the next ones into L2.
    uint32_t stride = blockDim.x / 32 * batch_depth;
    uint32_t batch = __shfl_sync(all_lanes, warp_id(), 0) * batch_depth;
    low.load(gemm, batch);
    high.load(gemm, batch);
    for (uint32_t k = stride + batch + lane_id() % 4 * 32; k < gemm.prefetch_depth; k += stride) {
        prefetch_l2(low.start(gemm) + k);
        prefetch_l2(high.start(gemm) + k);
    }
    uint32_t in_rows[Tiles]; // in chunks, which keeps them to one register each
    uint32_t scale_rows[Tiles];
#pragma unroll
    for (int t = 0; t < Tiles; t++) {
        in_rows[t] = (in_index(gemm, tile, 8 * t + lane_id() / 4) + low.place()) / 8;
        scale_rows[t] = in_row(gemm, tile, 8 * t + lane_id() / 4);
    }
    await_inputs();

    constexpr int together = Tiles == 1 ? 1 : 2; // as many as the registers hold
    float sums[Tiles][4] = {};
    while (true) {
#pragma unroll
        for (int t = 0; t < Tiles; t += together)
            multiply<together, Rounded>(gemm, batch, low, high, in_rows + t, sums + t,
                                        scale_rows + t);
        batch += stride;
        if (batch >= gemm.depth)
            break;
        low.load(gemm, batch);
        high.load(gemm, batch);
    }
    reduce_and_store(gemm, tile, output, sums);
}

// A block takes `Tiles` tiles of 8 rows.
template <int Tiles, gl_dtype Dtype, bool Rounded = false>
__global__ void __launch_bounds__(most_warps<Tiles> * 32, Tiles == 1 ? 3 : 2)
    gemm_few_rows(few_args gemm) {
    start_next_kernel();
    each_tile(gemm, 8 * Tiles,
              [&](const gl_row_tile &tile) { multiply_tile<Tiles, Dtype, Rounded>(gemm, tile); });
}

template <int Tiles>
void run(gl_cuda *cuda, gl_stream stream, const gl_gemm *gemm) {
    uint32_t warps = gl_gemm_leaves(gemm->depth, most_warps<Tiles>);
    GL_CHOOSES_AMONG_DTYPES(4);
    auto kernel = gemm->in_scales                 ? gemm_few_rows<Tiles, GL_FP8, true>
                  : gemm->weight_dtype == GL_INT8 ? gemm_few_rows<Tiles, GL_INT8>
                  : gemm->weight_dtype == GL_FP8  ? gemm_few_rows<Tiles, GL_FP8>
                                                  : gemm_few_rows<Tiles, GL_BF16>;
    launch(cuda, stream, kernel, gemm_grid(*gemm, weight_rows, 8 * Tiles), warps * 32,
           sizeof(float[4 * Tiles][32]) * warps, {*gemm, gemm->depth});
}

} // namespace

void gl_gemm_few_rows(gl_cuda *cuda, gl_stream stream, const gl_gemm *gemm, uint32_t tile_rows) {
    if (tile_rows == 8)
        run<1>(cuda, stream, gemm);
    else if (tile_rows == 16)
        run<2>(cuda, stream, gemm);
    else
        run<4>(cuda, stream, gemm);
}
