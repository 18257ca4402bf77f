// gemm_tiled.cu: the tensor-core product with one order of summation, for any GPU from sm_80.
#include "kernels/cuda/gemm.cuh"

namespace {

// Four warps, two by two: each takes half the tile's rows and 64 weight rows.
constexpr uint32_t weight_rows = 128, threads = 128, rows_per_pass = threads / 8;

template <int Fragments>
__device__ void multiply_step(float (&sums)[Fragments][8][4], const char *in, const char *weights,
                              uint32_t first_row) {
    uint32_t lane = lane_id();
    uint32_t own_row = warp_id() % 2 * 64 + lane / 16 * 8 + lane % 8;
#pragma unroll
    for (uint32_t chunk = 0; chunk < 8; chunk += 2) {
        uint32_t a[Fragments][4];
#pragma unroll
        for (int m = 0; m < Fragments; m++)
            load_fragments(a[m], in + swizzled(first_row + 16 * m + lane % 16, chunk + lane / 16));
#pragma unroll
        for (int n = 0; n < 8; n += 2) {
            uint32_t b[4];
            load_fragments(b, weights + swizzled(own_row + 8 * n, chunk + lane / 8 % 2));
#pragma unroll
            for (int m = 0; m < Fragments; m++) {
                mma(sums[m][n], a[m], b[0], b[1]);
                mma(sums[m][n + 1], a[m], b[2], b[3]);
            }
        }
    }
}

// Rows of 8-bit weights are not swizzled. A lane takes 16 neighbouring columns of weights and
// inputs alike, which permutes k within the step.
template <gl_dtype Dtype, int Fragments>
__device__ void multiply_quantized_step(float (&sums)[Fragments][8][4], const char *in,
                                        const char *weights, const float *scales,
                                        uint32_t first_row) {
    uint32_t row = lane_id() / 4;
    uint32_t part = lane_id() % 4;
    uint4 a[Fragments][2][2]; // by half of the columns, then of the rows
#pragma unroll
    for (int i = 0; i < 4 * Fragments; i++)
        a[i / 4][i / 2 % 2][i % 2] = *reinterpret_cast<const uint4 *>(
            in + swizzled(first_row + i / 4 * 16 + i % 2 * 8 + row, 2 * part + i / 2 % 2));
#pragma unroll
    for (int n = 0; n < 8; n++) {
        uint32_t first = warp_id() % 2 * 64 + 8 * n;
        uint4 bytes = reinterpret_cast<const uint4 *>(weights)[(first + row) * 4 + part];
        uint4 b[2] = {widen_chunk<Dtype>(bytes.x, bytes.y), widen_chunk<Dtype>(bytes.z, bytes.w)};
        float2 scale = reinterpret_cast<const float2 *>(scales + first)[part];
#pragma unroll
        for (int m = 0; m < Fragments; m++) {
            float unscaled[4] = {};
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const uint4 &top = a[m][half][0];
                const uint4 &bottom = a[m][half][1];
                mma(unscaled, {top.x, bottom.x, top.y, bottom.y}, b[half].x, b[half].y);
                mma(unscaled, {top.z, bottom.z, top.w, bottom.w}, b[half].z, b[half].w);
            }
#pragma unroll
            for (int i = 0; i < 4; i++)
                sums[m][n][i] = fmaf(i % 2 ? scale.y : scale.x, unscaled[i], sums[m][n][i]);
        }
    }
}

// Shared memory has `Stages` steps of k, then two steps' scales.
template <int Fragments, int Stages, gl_dtype Dtype>
struct tiling {
    static constexpr uint32_t tile_rows = 32 * Fragments;
    static constexpr uint32_t chunk_values = Dtype == GL_BF16 ? 8 : 16;
    static constexpr uint32_t row_chunks = step_depth / chunk_values;
    static constexpr uint32_t in_bytes = tile_rows * row_bytes;
    static constexpr uint32_t stage_bytes = in_bytes + weight_rows * row_chunks * 16;
    static constexpr size_t bytes =
        size_t{Stages} * stage_bytes + (Dtype == GL_BF16 ? 0 : sizeof(float[2][weight_rows]));
};

// A warp has `Fragments` fragments of 16 rows.
template <int Fragments, int Stages, gl_dtype Dtype>
__global__ void __launch_bounds__(threads) gemm_tiled(gl_gemm gemm) {
    using shape = tiling<Fragments, Stages, Dtype>;
    constexpr uint32_t tile_rows = shape::tile_rows, stage_bytes = shape::stage_bytes;
    constexpr uint32_t row_chunks = shape::row_chunks;
    begin_kernel();
    gl_row_tile tile = own_tile(gemm, tile_rows);
    if (!tile.rows)
        return;
    uint32_t first_output = blockIdx.x * (gemm.gated ? weight_rows / 2 : weight_rows);

    // Offsets count chunks of 16 bytes, which keeps them to one register each.
    uint32_t copy_row = threadIdx.x / 8;
    uint32_t copy_chunk = threadIdx.x % 8;
    uint32_t depth_chunks = gemm.depth / shape::chunk_values;
    const auto *weights = static_cast<const uint4 *>(gemm.weights) +
                          weight_row(gemm, tile.group, 0, false) * depth_chunks +
                          threadIdx.x % row_chunks;
    const auto *in = static_cast<const uint4 *>(gemm.in) + copy_chunk;
    uint32_t weight_starts[row_chunks];
    uint32_t in_starts[tile_rows / rows_per_pass];
#pragma unroll
    for (uint32_t i = 0; i < row_chunks; i++)
        weight_starts[i] =
            block_weight_row(gemm, 0, first_output, (threadIdx.x + i * threads) / row_chunks) *
            depth_chunks;
#pragma unroll
    for (uint32_t i = 0; i < tile_rows / rows_per_pass; i++)
        in_starts[i] = in_index(gemm, tile, copy_row + i * rows_per_pass) / 8;

    char *shared = shared_memory<char>();
    uint32_t steps = gemm.depth / step_depth;
    auto fetch = [&](uint32_t step) {
        if (step < steps) {
            char *stage = shared + step % Stages * stage_bytes;
            char *to = stage + swizzled(copy_row, copy_chunk);
            uint32_t k = step * step_depth;
#pragma unroll
            for (uint32_t i = 0; i < tile_rows / rows_per_pass; i++)
                copy_async(to + i * rows_per_pass * row_bytes,
                           in + in_starts[i] + in_col(gemm, k) / 8,
                           copy_row + i * rows_per_pass < tile.rows);
            to = (Dtype == GL_BF16 ? to : stage + 16 * threadIdx.x) + shape::in_bytes;
#pragma unroll
            for (uint32_t i = 0; i < row_chunks; i++)
                copy_async(to + i * threads * 16, weights + weight_starts[i] + step * row_chunks,
                           true);
        }
        commit_copies();
    };

    float sums[Fragments][8][4] = {};
    uint32_t first_row = warp_id() / 2 * (tile_rows / 2);
    for (uint32_t step = 0; step < Stages - 1; step++)
        fetch(step);
    // Each thread brings one weight row's scale, a step ahead.
    auto *scales = reinterpret_cast<float(*)[weight_rows]>(shared + Stages * stage_bytes);
    uint32_t own_scales = 0;
    float next_scale = 0;
    if constexpr (Dtype != GL_BF16) {
        size_t row = block_weight_row(gemm, tile.group, first_output, threadIdx.x);
        own_scales = scales_of(gemm, row) - gemm.scales;
        next_scale = gemm.scales[own_scales];
    }
    for (uint32_t step = 0; step < steps; step++) {
        if constexpr (Dtype != GL_BF16) {
            scales[step % 2][threadIdx.x] = next_scale;
            next_scale =
                gemm.scales[own_scales + min(step + 1, steps - 1) * step_depth / GL_SCALE_COLS];
        }
        await_copies<Stages - 2>();
        __syncthreads();
        fetch(step + Stages - 1);
        const char *stage = shared + step % Stages * stage_bytes;
        if (first_row >= tile.rows)
            continue;
        if constexpr (Dtype == GL_BF16)
            multiply_step(sums, stage, stage + shape::in_bytes, first_row);
        else
            multiply_quantized_step<Dtype>(sums, stage, stage + shape::in_bytes, scales[step % 2],
                                           first_row);
    }
    first_output += warp_id() % 2 * (gemm.gated ? 32 : 64);
#pragma unroll
    for (int m = 0; m < Fragments; m++)
        store_two_runs<Fragments == 1>(gemm, tile, first_row + 16 * m, first_output, sums[m]);
}

template <int Fragments, int Stages, gl_dtype Dtype>
void run(gl_cuda *cuda, gl_stream stream, const gl_gemm *gemm) {
    using shape = tiling<Fragments, Stages, Dtype>;
    launch(cuda, stream, gemm_tiled<Fragments, Stages, Dtype>,
           gemm_grid(*gemm, weight_rows, shape::tile_rows), threads, shape::bytes, *gemm);
}

template <gl_dtype Dtype>
void run_tiles_of(gl_cuda *cuda, gl_stream stream, const gl_gemm *gemm, uint32_t tile_rows) {
    if (tile_rows == 32)
        run<1, 4, Dtype>(cuda, stream, gemm);
    else if (tile_rows == 64)
        run<2, 4, Dtype>(cuda, stream, gemm);
    else if constexpr (Dtype == GL_BF16)
        run<4, 3, Dtype>(cuda, stream, gemm);
}

} // namespace

void gl_gemm_tiled(gl_cuda *cuda, gl_stream stream, const gl_gemm *gemm, uint32_t tile_rows) {
    GL_CHOOSES_AMONG_DTYPES(4);
    if (gemm->weight_dtype == GL_INT8)
        run_tiles_of<GL_INT8>(cuda, stream, gemm, tile_rows);
    else if (gemm->weight_dtype == GL_FP8)
        run_tiles_of<GL_FP8>(cuda, stream, gemm, tile_rows);
    else
        run_tiles_of<GL_BF16>(cuda, stream, gemm, tile_rows);
}
