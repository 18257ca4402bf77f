// gemm.cuh: how the GEMM kernels find their operands and store their results.
#ifndef GL_CUDA_GEMM_CUH
#define GL_CUDA_GEMM_CUH
#include "kernels/cuda/gemm.h"
#include "kernels/cuda/quantized.cuh"

// Blocks along x take outputs, and along y tiles of rows. Along z they take the groups of an
// untiled product, or the listed tiles that y has no room for.
inline dim3 gemm_grid(const gl_gemm &gemm, uint32_t weight_rows, uint32_t tile_rows) {
    constexpr uint32_t most_y = 65535;
    uint32_t blocks = GL_CEIL_DIV(gemm.outputs, gemm.gated ? weight_rows / 2 : weight_rows);
    if (gemm.tiles)
        return {blocks, GL_MIN(gemm.most_tiles, most_y), GL_CEIL_DIV(gemm.most_tiles, most_y)};
    return {blocks, GL_CEIL_DIV(gemm.rows, tile_rows), gemm.groups};
}

// Returns this block's rows, of which there may be none. Listed tiles are inputs, so they are
// awaited.
__device__ inline gl_row_tile own_tile(const gl_gemm &gemm, uint32_t tile_rows) {
    if (gemm.tiles) {
        await_inputs();
        uint32_t count = *gemm.tile_count;
        uint32_t index = blockIdx.z * gridDim.y + blockIdx.y;
        gl_row_tile tile = gemm.tiles[min(index, gemm.most_tiles - 1)];
        return index < count ? tile : gl_row_tile{};
    }
    uint32_t first = blockIdx.y * tile_rows;
    return {blockIdx.z, first, min(tile_rows, gemm.rows - first)};
}

// Returns the row of weights for an output. One past the end repeats the last, and is not stored.
__device__ inline size_t weight_row(const gl_gemm &gemm, uint32_t group, uint32_t output, bool up) {
    size_t matrix = gemm.gated ? 2 * group + up : group;
    return matrix * gemm.outputs + min(output, gemm.outputs - 1);
}

__device__ inline const float *scales_of(const gl_gemm &gemm, size_t row) {
    return gemm.scales + row * GL_CEIL_DIV(gemm.cols, GL_SCALE_COLS);
}

__device__ inline size_t in_index(const gl_gemm &gemm, const gl_row_tile &tile, uint32_t row) {
    row = tile.first_row + min(row, tile.rows - 1);
    return (size_t)(gemm.in_rows ? gemm.in_rows[row] : row) * gemm.in_stride +
           (size_t)tile.group * gemm.in_group_stride;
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

template <int N>
__device__ inline void store_outputs(const gl_gemm &gemm, const gl_row_tile &tile, uint32_t row,
                                     uint32_t output, pack<N> values) {
    if (row >= tile.rows || output >= gemm.outputs)
        return;
    size_t index = (size_t)(tile.first_row + row) * gemm.out_stride +
                   (size_t)tile.group * gemm.out_group_stride + output;
    finish_product(values, gemm.bias, output, 1.0F, gemm.activation);
    if (gemm.epilogue == GL_ADD_F32 || gemm.epilogue == GL_SCALE_F32) {
        pack<N> before =
            gemm.epilogue == GL_ADD_F32 ? load_pack<N>(gemm.out, GL_F32, index) : pack<N>{};
        for (int i = 0; i < N; i++)
            values.at[i] = fmaf(gemm.add_scale, values.at[i], before.at[i]);
    }
    store_pack(gemm.out, gemm.epilogue == GL_STORE_ACT ? gemm.act : GL_F32, index, values);
}

// The tensor-core kernels keep rows of 64 values in shared memory. Their 16-byte chunks are
// swizzled, so that eight rows' reads of one chunk fall in different banks.
constexpr uint32_t step_depth = 64, row_bytes = 2 * step_depth;

__device__ inline uint32_t swizzled(uint32_t row, uint32_t chunk) {
    return row * row_bytes + (chunk ^ row % 8) * 16;
}

// Returns the row of weights that goes to row `row` of a block in shared memory. Runs of 32 are
// shuffled so that a thread ends up with eight neighbouring outputs. The runs of a gated matrix
// alternate gate and up.
__device__ inline size_t block_weight_row(const gl_gemm &gemm, uint32_t group,
                                          uint32_t first_output, uint32_t row) {
    uint32_t run = row / 32;
    uint32_t within = row % 8 / 2 * 8 + row % 32 / 8 * 2 + row % 2;
    return weight_row(gemm, group, first_output + (gemm.gated ? run / 2 : run) * 32 + within,
                      run % 2);
}

// Stores a warp's sums for 16 rows and two such runs; each of the 8 fragments covers 8 weights.
// With `Ragged` the outputs need not fit packs.
template <bool Ragged = false>
__device__ inline void store_two_runs(const gl_gemm &gemm, const gl_row_tile &tile,
                                      uint32_t first_row, uint32_t first_output,
                                      const float (*sums)[4]) {
    uint32_t output = first_output + lane_id() % 4 * 8;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        uint32_t row = first_row + 8 * half + lane_id() / 4;
        auto store = [&](uint32_t at, const pack<8> &values) {
            if (Ragged && !gl_gemm_stores_packs(&gemm)) {
#pragma unroll
                for (int i = 0; i < 8; i++)
                    store_outputs<1>(gemm, tile, row, at + i, {{values.at[i]}});
            } else {
                store_outputs(gemm, tile, row, at, values);
            }
        };
        pack<8> first;
        pack<8> second;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            first.at[i] = sums[i / 2][2 * half + i % 2];
            second.at[i] = sums[4 + i / 2][2 * half + i % 2];
        }
        if (gemm.gated) {
#pragma unroll
            for (int i = 0; i < 8; i++)
                first.at[i] = swiglu(first.at[i], second.at[i]);
        } else {
            store(output + 32, second);
        }
        store(output, first);
    }
}

#endif
