// fused_product.cuh: the few-row product as a part of other kernels. It takes up to GL_FUSED_ROWS
// rows, and finds the weights' dtype as it runs, since one kernel may multiply by several.
#ifndef GL_CUDA_FUSED_PRODUCT_CUH
#define GL_CUDA_FUSED_PRODUCT_CUH
#include "kernels/cuda/fusions.h"
#include "kernels/cuda/gemm_few_rows.cuh"

constexpr uint32_t product_warps = 8;

// Lane 4w + p of a warp has weight rows w and w + 8, for rows 2p and 2p + 1.
using warp_sums = float[4][32];

inline bool fits_fused_product(const gl_matrix *matrix) {
    return matrix->dtype != GL_F32 && !matrix->fp8_inputs && matrix->cols % step_depth == 0;
}

// Returns how many warps share a product's depth evenly.
inline uint32_t warps_for_depth(uint32_t depth) {
    uint32_t batches = GL_CEIL_DIV(depth, batch_depth);
    return GL_CEIL_DIV(batches, GL_CEIL_DIV(batches, product_warps));
}

// Returns how many runs of 16 weight rows a product has.
__host__ __device__ inline uint32_t runs_of(const gl_gemm &gemm) {
    return GL_CEIL_DIV(gemm.outputs, gemm.gated ? 8 : 16);
}

// These are the operands of one lane, and the batches of k that its warp takes.
struct warp_task {
    size_t low_row, high_row, in_index;
    uint32_t first_batch, stride;
};

template <gl_dtype Dtype>
__device__ inline void add_batches(const gl_gemm &gemm, const warp_task &task, float (*sums)[4]) {
    weight_batch<Dtype> low(gemm, task.low_row), high(gemm, task.high_row);
    auto prefetch = [&](uint32_t batch) {
        uint32_t k = batch + lane_id() % 4 * 32;
        if (k < gemm.depth) {
            prefetch_l2(low.start(gemm) + k);
            prefetch_l2(high.start(gemm) + k);
        }
    };
    uint32_t in_row = (task.in_index + low.place()) / 8;
    prefetch(task.first_batch + task.stride);
#pragma unroll 1
    for (uint32_t batch = task.first_batch; batch < gemm.depth; batch += task.stride) {
        low.load(gemm, batch);
        high.load(gemm, batch);
        prefetch(batch + 2 * task.stride);
        if (batch == task.first_batch)
            await_inputs();
        multiply<1>(gemm, batch, low, high, &in_row, sums);
    }
}

// A warp adds its batches to `sums`. It awaits the kernel's inputs once weights are on their way.
__device__ inline void run_warp_task(const gl_gemm &gemm, const warp_task &task, float (*sums)[4]) {
    GL_CHOOSES_AMONG_DTYPES(4);
    if (gemm.weight_dtype == GL_BF16)
        add_batches<GL_BF16>(gemm, task, sums);
    else if (gemm.weight_dtype == GL_FP8)
        add_batches<GL_FP8>(gemm, task, sums);
    else
        add_batches<GL_INT8>(gemm, task, sums);
}

// A block multiplies a tile by one run of weight rows, and calls store(row, output, value) once for
// each result. It has warps_for_depth warps, and `parts` has room for each.
template <typename Store>
__device__ void multiply_run(const gl_gemm &gemm, const gl_row_tile &tile, uint32_t run,
                             warp_sums *parts, Store store) {
    uint32_t warps = blockDim.x / 32, output = run * (gemm.gated ? 8 : 16) + lane_id() / 4;
    float sums[1][4] = {};
    run_warp_task(gemm,
                  {weight_row(gemm, tile.group, output, false),
                   weight_row(gemm, tile.group, gemm.gated ? output : output + 8, true),
                   in_index(gemm, tile, lane_id() / 4),
                   __shfl_sync(all_lanes, warp_id(), 0) * batch_depth, warps * batch_depth},
                  sums);
#pragma unroll
    for (int i = 0; i < 4; i++)
        parts[warp_id()][i][lane_id()] = sums[0][i];
    __syncthreads();
    auto total = [&](uint32_t i) {
        float sum = 0.0F;
#pragma unroll
        for (uint32_t warp = 0; warp < product_warps; warp++)
            sum += warp < warps ? parts[warp][i][lane_id()] : 0.0F;
        return sum;
    };
#pragma unroll 1
    for (uint32_t i = warp_id(); i < (gemm.gated ? 2U : 4U); i += warps) {
        uint32_t row = lane_id() % 4 * 2 + i % 2, own = output + i / 2 * 8;
        if (row < tile.rows && own < gemm.outputs)
            store(row, own, gemm.gated ? swiglu(total(i), total(i + 2)) : total(i));
    }
}

#endif
