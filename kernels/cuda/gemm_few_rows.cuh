// gemm_few_rows.cuh: how a warp multiplies 16 rows of weights by a few rows, a batch of k at a
// time.
#ifndef GL_CUDA_GEMM_FEW_ROWS_CUH
#define GL_CUDA_GEMM_FEW_ROWS_CUH
#include "kernels/cuda/gemm.cuh"

// A warp has two steps of k in flight, and a lane two chunks of each.
constexpr uint32_t batch_steps = 2, batch_depth = batch_steps * step_depth;

static_assert(batch_depth == GL_BATCH_DEPTH && batch_depth == scale_depth &&
              batch_depth == GL_INPUT_GROUP);

struct chunks {
    uint4 at[2 * batch_steps];
};

// Only the last step of a batch can lie past the end.
__device__ inline bool has_step(const gl_gemm &gemm, uint32_t batch, uint32_t step) {
    return step == 0 || batch + step_depth < gemm.depth;
}

// This is a lane's part of a batch of one row of quantized weights.
template <gl_dtype Dtype>
struct weight_batch {
    uint4 bytes[batch_steps] = {};
    float scale = 0;
    uint32_t row;

    __device__ weight_batch(const gl_gemm & /*gemm*/, size_t own_row) : row(own_row) {}

    __device__ const char *start(const gl_gemm &gemm) const {
        return static_cast<const char *>(gemm.weights) + (size_t)row * gemm.depth;
    }

    // Where in a step the lane's first chunk lies, and how many chunks on its second.
    static __device__ uint32_t place() { return lane_id() % 4 * 16; }
    static constexpr uint32_t chunk_gap = 1;

    __device__ void load(const gl_gemm &gemm, uint32_t batch) {
        const char *from = start(gemm) + batch;
#pragma unroll
        for (uint32_t step = 0; step < batch_steps; step++)
            bytes[step] = has_step(gemm, batch, step)
                              ? load_streaming(from + step * step_depth + place())
                              : uint4{};
        scale = *weight_scale(gemm, row, batch);
    }

    __device__ uint4 chunk(uint32_t i) const {
        const uint4 &step = bytes[i / 2];
        return i % 2 ? widen_chunk<Dtype>(step.z, step.w) : widen_chunk<Dtype>(step.x, step.y);
    }
};

template <>
struct weight_batch<GL_BF16> {
    chunks loaded = {};
    const gl_bf16 *weights;

    __device__ weight_batch(const gl_gemm &gemm, size_t row)
        : weights(static_cast<const gl_bf16 *>(gemm.weights) + row * gemm.depth) {}

    __device__ const gl_bf16 *start(const gl_gemm & /*gemm*/) const { return weights; }

    static __device__ uint32_t place() { return lane_id() % 4 * 8; }
    static constexpr uint32_t chunk_gap = 4;

    __device__ void load(const gl_gemm &gemm, uint32_t batch) {
        const gl_bf16 *from = weights + batch;
#pragma unroll
        for (uint32_t i = 0; i < 2 * batch_steps; i++)
            loaded.at[i] =
                has_step(gemm, batch, i / 2) ? load_streaming(from + i * 32 + place()) : uint4{};
    }

    __device__ uint4 chunk(uint32_t i) const {
        return loaded.at[i];
    }
};

// `in_rows` has the first chunk that the lane loads for each tile. If the inputs are `Rounded`,
// `scale_rows` has their rows. gemm_tiled.cu repeats this arithmetic for deterministic devices.
template <int Tiles, bool Rounded = false, gl_dtype Dtype>
__device__ void multiply(const gl_gemm &gemm, uint32_t batch, const weight_batch<Dtype> &low,
                         const weight_batch<Dtype> &high, const uint32_t *in_rows, float (*sums)[4],
                         const uint32_t *scale_rows = nullptr) {
    // A step past the end loads the inputs of the one before, which spares the loads a branch.
    uint32_t cols[batch_steps] = {in_col(gemm, batch),
                                  in_col(gemm, min(batch + step_depth, gemm.depth - step_depth))};
    chunks in[Tiles];
    float in_scales[Tiles][2];
#pragma unroll
    for (int t = 0; t < Tiles; t++) {
#pragma unroll
        for (uint32_t i = 0; i < 2 * batch_steps; i++)
            in[t].at[i] = (static_cast<const uint4 *>(gemm.in) +
                           (in_rows[t] + cols[i / 2] / 8))[i % 2 * low.chunk_gap];
        in_scales[t][0] = in_scales[t][1] = Rounded ? *in_scale(gemm, scale_rows[t], batch) : 1.0F;
    }
    __syncwarp(); // or the compiler saves registers by waiting for each load in turn
    if constexpr (Rounded) {
        // A lane loads one row of a tile, but has the sums of two others.
#pragma unroll
        for (int i = 0; i < 2 * Tiles; i++)
            in_scales[i / 2][i % 2] =
                __shfl_sync(all_lanes, in_scales[i / 2][i % 2], lane_id() % 4 * 8 + i % 2 * 4);
    }
#pragma unroll
    for (uint32_t step = 0; step < batch_steps; step++) {
        if (!has_step(gemm, batch, step))
            break;
        float unscaled[Tiles][4] = {};
        float(*to)[4] = Dtype == GL_BF16 ? sums : unscaled;
#pragma unroll
        for (uint32_t i = 2 * step; i < 2 * step + 2; i++) {
            uint4 a = low.chunk(i);
            uint4 b = high.chunk(i);
#pragma unroll
            for (int t = 0; t < Tiles; t++) {
                mma(to[t], {a.x, b.x, a.y, b.y}, in[t].at[i].x, in[t].at[i].y);
                mma(to[t], {a.z, b.z, a.w, b.w}, in[t].at[i].z, in[t].at[i].w);
            }
        }
        if constexpr (Dtype != GL_BF16) {
#pragma unroll
            for (int i = 0; i < 4 * Tiles; i++)
                sums[i / 4][i % 4] =
                    fmaf((i % 4 < 2 ? low.scale : high.scale) * in_scales[i / 4][i % 2],
                         unscaled[i / 4][i % 4], sums[i / 4][i % 4]);
        }
    }
}

#endif
