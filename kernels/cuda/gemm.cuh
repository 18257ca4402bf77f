// gemm.cuh: how the GEMM kernels find their operands and store their results.
#ifndef GL_CUDA_GEMM_CUH
#define GL_CUDA_GEMM_CUH
#include "kernels/cuda/gemm.h"
#include "kernels/cuda/quantized.cuh"

// Blocks along x take outputs, and along y tiles of rows. Along z they take the groups of an
// untiled product.
inline dim3 gemm_grid(const gl_gemm &gemm, uint32_t weight_rows, uint32_t tile_rows) {
    constexpr uint32_t most_y = 65535;
    uint32_t blocks = GL_CEIL_DIV(gemm.outputs, gemm.gated ? weight_rows / 2 : weight_rows);
    if (gemm.tiles)
        return {blocks, GL_MIN(gemm.likely_tiles, most_y)};
    return {blocks, GL_CEIL_DIV(gemm.rows, tile_rows), gemm.groups};
}

// Calls multiply(tile) for this block's tiles. Blocks take turns with listed tiles, which are
// inputs and so are awaited. Without `Turns` there must be a block for each of `most_tiles`.
template <bool Turns = true, typename Multiply>
__device__ inline void each_tile(const gl_gemm &gemm, uint32_t tile_rows, Multiply multiply) {
#pragma unroll 1
    for (uint32_t index = blockIdx.y;; index += gridDim.y) {
        uint32_t first = index * tile_rows;
        gl_row_tile tile = {blockIdx.z, first, min(tile_rows, gemm.rows - first)};
        if (gemm.tiles) {
            await_inputs();
            uint32_t count = *gemm.tile_count;
            tile = gemm.tiles[index];
            if (index >= count)
                return;
        }
        multiply(tile);
        if (!Turns || index + gridDim.y >= gemm.most_tiles)
            return;
        __syncthreads();
    }
}

// Returns the row of weights for an output. One past the end repeats the last, and is not stored.
__device__ inline size_t weight_row(const gl_gemm &gemm, uint32_t group, uint32_t output, bool up) {
    size_t matrix = gemm.gated ? 2 * group + up : group;
    return matrix * gemm.outputs + min(output, gemm.outputs - 1);
}

// These two find the scale that covers column `k` of a row.
__device__ inline const float *weight_scale(const gl_gemm &gemm, uint32_t row, uint32_t k) {
    return gemm.scales + (k / scale_depth * gemm.weight_rows + row);
}

__device__ inline const float *in_scale(const gl_gemm &gemm, uint32_t row, uint32_t k) {
    return gemm.in_scales + (k / GL_INPUT_GROUP * gemm.in_scale_stride + row);
}

// Returns the input row for a row of a tile. One past the end repeats the last.
__device__ inline uint32_t in_row(const gl_gemm &gemm, const gl_row_tile &tile, uint32_t row) {
    row = tile.first_row + min(row, tile.rows - 1);
    return gemm.in_rows ? gemm.in_rows[row] : row;
}

__device__ inline size_t in_index(const gl_gemm &gemm, const gl_row_tile &tile, uint32_t row) {
    return (size_t)in_row(gemm, tile, row) * gemm.in_stride +
           (size_t)tile.group * gemm.in_group_stride;
}

__device__ inline size_t out_index(const gl_gemm &gemm, const gl_row_tile &tile, uint32_t row,
                                   uint32_t output) {
    return (size_t)(tile.first_row + row) * gemm.out_stride +
           (size_t)tile.group * gemm.out_group_stride + output;
}

__device__ inline uint32_t in_col(const gl_gemm &gemm, uint32_t k) {
    // k % cols, for the three parts of a split row. A difference below zero wraps, and loses.
    return min(k, min(k - gemm.cols, k - 2 * gemm.cols));
}

// values = activation(values + bias_scale * bias), for the outputs from `first` on.
template <int N>
__device__ inline void finish_product(pack<N> &values, const float *bias, uint32_t first,
                                      float bias_scale, gl_activation activation) {
    if (bias) {
        pack<N> biases = load_pack<N>(bias, GL_F32, first);
        for (int i = 0; i < N; i++)
            values.at[i] = fmaf(bias_scale, biases.at[i], values.at[i]);
    }
    if (activation != GL_IDENTITY)
        for (float &value : values.at)
            value = activation == GL_SILU ? swiglu(value, 1.0F) : relu(value);
}

// Returns what the epilogue adds to. A kernel may load it early, to hide the wait.
template <int N>
__device__ inline pack<N> load_addends(const gl_gemm &gemm, const gl_row_tile &tile, uint32_t row,
                                       uint32_t output) {
    if (gemm.epilogue != GL_ADD_F32 || row >= tile.rows || output >= gemm.outputs)
        return {};
    return load_pack<N>(gemm.out, GL_F32, out_index(gemm, tile, row, output));
}

template <int N>
__device__ inline void store_outputs(const gl_gemm &gemm, const gl_row_tile &tile, uint32_t row,
                                     uint32_t output, pack<N> values, const pack<N> &addends) {
    if (row >= tile.rows || output >= gemm.outputs)
        return;
    finish_product(values, gemm.bias, output, 1.0F, gemm.activation);
    if (gemm.epilogue == GL_ADD_F32 || gemm.epilogue == GL_SCALE_F32)
        for (int i = 0; i < N; i++)
            values.at[i] = fmaf(gemm.add_scale, values.at[i], addends.at[i]);
    store_pack(gemm.out, gemm.epilogue == GL_STORE_ACT ? gemm.act : GL_F32,
               out_index(gemm, tile, row, output), values);
}

template <int N>
__device__ inline void store_outputs(const gl_gemm &gemm, const gl_row_tile &tile, uint32_t row,
                                     uint32_t output, pack<N> values) {
    store_outputs(gemm, tile, row, output, values, load_addends<N>(gemm, tile, row, output));
}

// The tensor-core kernels keep rows of 64 values in shared memory. Their 16-byte chunks are
// swizzled, so that eight rows' reads of one chunk fall in different banks.
constexpr uint32_t step_depth = 64, row_bytes = 2 * step_depth;

__device__ inline uint32_t swizzled(uint32_t row, uint32_t chunk) {
    return row * row_bytes + (chunk ^ row % 8) * 16;
}

#endif
