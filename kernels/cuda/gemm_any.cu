// gemm_any.cu: the product for F32 activations and for sizes that tensor cores cannot take.
#include "kernels/cuda/gemm.cuh"

namespace {

// A thread sums 4 rows by 4 weight rows; in a gated product the last two are the up rows.
constexpr uint32_t tile_rows = GL_GEMM_ANY_ROWS, weight_rows = 64, depth = 32, threads = 128;

// The operands are transposed, and padded against bank conflicts.
struct operands {
    alignas(16) float in[depth][tile_rows + 4];
    alignas(16) float weights[depth][weight_rows + 4];
};

__device__ float load_weight(const gl_gemm &gemm, size_t row, uint32_t k) {
    size_t index = row * gemm.depth + k;
    if (!gemm.scales)
        return gl_load(gemm.weights, gemm.weight_dtype, index);
    return widen_one(static_cast<const uint8_t *>(gemm.weights)[index], gemm.weight_dtype) *
           *weight_scale(gemm, row, k);
}

__device__ float load_input(const gl_gemm &gemm, const gl_row_tile &tile, uint32_t row,
                            uint32_t k) {
    float value = gl_load(gemm.in, gemm.act, in_index(gemm, tile, row) + in_col(gemm, k));
    return gemm.in_scales ? value * *in_scale(gemm, in_row(gemm, tile, row), k) : value;
}

__device__ void load_step(const gl_gemm &gemm, const gl_row_tile &tile, uint32_t first_k,
                          operands *shared) {
    uint32_t k = first_k + lane_id();
    bool inside = k < gemm.depth;
#pragma unroll 8
    for (uint32_t row = warp_id(); row < tile_rows; row += threads / 32)
        shared->in[lane_id()][row] =
            inside && row < tile.rows ? load_input(gemm, tile, row, k) : 0.0F;
#pragma unroll 8
    for (uint32_t row = warp_id(); row < weight_rows; row += threads / 32) {
        uint32_t output = gemm.gated ? blockIdx.x * (weight_rows / 2) + row / 4 * 2 + row % 2
                                     : blockIdx.x * weight_rows + row;
        shared->weights[lane_id()][row] =
            inside ? load_weight(gemm, weight_row(gemm, tile.group, output, row % 4 >= 2), k)
                   : 0.0F;
    }
}

__device__ inline void multiply_tile(const gl_gemm &gemm, const gl_row_tile &tile) {
    operands *shared = shared_memory<operands>();
    uint32_t own_row = threadIdx.x / 16 * 4;
    uint32_t own_weight = threadIdx.x % 16 * 4;
    float sums[4][4] = {};
    for (uint32_t first_k = 0; first_k < gemm.depth; first_k += depth) {
        load_step(gemm, tile, first_k, shared);
        __syncthreads();
        if (own_row < tile.rows) {
#pragma unroll
            for (uint32_t k = 0; k < depth; k++)
                for (int r = 0; r < 4; r++)
                    for (int w = 0; w < 4; w++)
                        sums[r][w] = fmaf(shared->in[k][own_row + r],
                                          shared->weights[k][own_weight + w], sums[r][w]);
        }
        __syncthreads();
    }
    uint32_t output = blockIdx.x * weight_rows + own_weight;
#pragma unroll
    for (int r = 0; r < 4; r++)
#pragma unroll
        for (int w = 0; w < 4; w++) {
            if (!gemm.gated)
                store_outputs<1>(gemm, tile, own_row + r, output + w, {{sums[r][w]}});
            else if (w < 2)
                store_outputs<1>(gemm, tile, own_row + r, output / 2 + w,
                                 {{swiglu(sums[r][w], sums[r][w + 2])}});
        }
}

__global__ void __launch_bounds__(threads, 4) gemm_any(gl_gemm gemm) {
    begin_kernel();
    each_tile(gemm, tile_rows, [&](const gl_row_tile &tile) { multiply_tile(gemm, tile); });
}

} // namespace

void gl_gemm_any(gl_cuda *cuda, gl_stream stream, const gl_gemm *gemm, uint32_t rows) {
    launch(cuda, stream, gemm_any, gemm_grid(*gemm, weight_rows, rows), threads, sizeof(operands),
           *gemm);
}
