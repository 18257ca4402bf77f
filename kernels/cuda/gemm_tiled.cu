// gemm_tiled.cu: the tensor-core product for many rows, on any GPU from sm_80.
#include "kernels/cuda/gemm.cuh"

namespace {

// Four warps, two by two: each takes half the tile's rows and 64 weight rows.
constexpr uint32_t weight_rows = 128, threads = 128, rows_per_pass = threads / 8;

// Returns the row of weights that goes to row `row` of a block in shared memory. Runs of 32 are
// shuffled so that a thread ends up with eight neighbouring outputs. The runs of a gated matrix
// alternate gate and up.
__device__ size_t block_weight_row(const gl_gemm &gemm, uint32_t group, uint32_t first_output,
                                   uint32_t row) {
    uint32_t run = row / 32;
    uint32_t within = row % 8 / 2 * 8 + row % 32 / 8 * 2 + row % 2;
    return weight_row(gemm, group, first_output + (gemm.gated ? run / 2 : run) * 32 + within,
                      run % 2);
}

// Stores a warp's sums for 16 rows and two such runs; each of the 8 fragments covers 8 weights.
__device__ void store_two_runs(const gl_gemm &gemm, const gl_row_tile &tile, uint32_t first_row,
                               uint32_t first_output, const float (*sums)[4]) {
    uint32_t output = first_output + lane_id() % 4 * 8;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        uint32_t row = first_row + 8 * half + lane_id() / 4;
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
            store_outputs(gemm, tile, row, output + 32, second);
        }
        store_outputs(gemm, tile, row, output, first);
    }
}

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

// A step's scales are those of the block's weight rows, then those of its input rows.
using step_scales = float[2][weight_rows];

// A lane takes two neighbouring chunks of weights and inputs alike, so each mma gets the same
// values of k, in the same places, as in the few-row kernel. 8-bit rows are not swizzled.
template <gl_dtype Dtype, bool Rounded, int Fragments>
__device__ void multiply_permuted_step(float (&sums)[Fragments][8][4], const char *in,
                                       const char *weights, const step_scales &scales,
                                       uint32_t first_row) {
    uint32_t row = lane_id() / 4;
    uint32_t part = lane_id() % 4;
    auto chunk = [&](const char *rows, uint32_t first, uint32_t half) {
        return *reinterpret_cast<const uint4 *>(rows + swizzled(first + row, 2 * part + half));
    };
    uint4 a[Fragments][2][2]; // by half of the columns, then of the rows
    float in_scales[Fragments][2];
#pragma unroll
    for (int i = 0; i < 4 * Fragments; i++) {
        uint32_t first = first_row + i / 4 * 16 + i % 2 * 8;
        a[i / 4][i / 2 % 2][i % 2] = chunk(in, first, i / 2 % 2);
        in_scales[i / 4][i % 2] = Rounded ? scales[1][first + row] : 1.0F;
    }
#pragma unroll
    for (int n = 0; n < 8; n++) {
        uint32_t first = warp_id() % 2 * 64 + 8 * n;
        if (n == 4)
            __syncwarp(); // or the compiler loads all the weights at once, and spills
        uint4 b[2];
        float2 scale = {};
        if constexpr (Dtype == GL_BF16) {
            b[0] = chunk(weights, first, 0);
            b[1] = chunk(weights, first, 1);
        } else {
            uint4 bytes = reinterpret_cast<const uint4 *>(weights)[(first + row) * 4 + part];
            b[0] = widen_chunk<Dtype>(bytes.x, bytes.y);
            b[1] = widen_chunk<Dtype>(bytes.z, bytes.w);
            scale = reinterpret_cast<const float2 *>(scales[0] + first)[part];
        }
#pragma unroll
        for (int m = 0; m < Fragments; m++) {
            float unscaled[4] = {};
            float(&to)[4] = Dtype == GL_BF16 ? sums[m][n] : unscaled;
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const uint4 &top = a[m][half][0];
                const uint4 &bottom = a[m][half][1];
                mma(to, {top.x, bottom.x, top.y, bottom.y}, b[half].x, b[half].y);
                mma(to, {top.z, bottom.z, top.w, bottom.w}, b[half].z, b[half].w);
            }
#pragma unroll
            for (int i = 0; Dtype != GL_BF16 && i < 4; i++)
                sums[m][n][i] = fmaf((i % 2 ? scale.y : scale.x) * in_scales[m][i / 2], unscaled[i],
                                     sums[m][n][i]);
        }
    }
}

// Goes through the steps of k, leaf by leaf; see gl_gemm_leaves.
struct step_order {
    uint32_t depth, leaves, k = 0, leaf = 0;

    __device__ bool has_ended() const { return leaf >= leaves; }

    // Returns whether a leaf has ended.
    __device__ bool advance() {
        k += step_depth;
        if (k % GL_BATCH_DEPTH == 0)
            k += (leaves - 1) * GL_BATCH_DEPTH;
        if (k < depth)
            return false;
        k = ++leaf * GL_BATCH_DEPTH;
        return true;
    }
};

// Shared memory has `Stages` steps of k, then their scales.
template <int Fragments, int Stages, gl_dtype Dtype>
struct tiling {
    static constexpr uint32_t tile_rows = 32 * Fragments;
    static constexpr uint32_t row_chunks = gl_code_bytes(Dtype, step_depth) / 16;
    static constexpr uint32_t in_bytes = tile_rows * row_bytes;
    static constexpr uint32_t stage_bytes = in_bytes + weight_rows * row_chunks * 16;
    static constexpr size_t bytes =
        Stages * (stage_bytes + (Dtype == GL_BF16 ? 0 : sizeof(step_scales)));
};

// A warp has `Fragments` fragments of 16 rows. With `Leaves` it sums as the few-row kernel does.
template <int Fragments, int Stages, gl_dtype Dtype, bool Leaves>
__device__ inline void multiply_tile(const gl_gemm &gemm, const gl_row_tile &tile) {
    using shape = tiling<Fragments, Stages, Dtype>;
    constexpr uint32_t tile_rows = shape::tile_rows, stage_bytes = shape::stage_bytes;
    constexpr uint32_t row_chunks = shape::row_chunks;
    uint32_t first_output = blockIdx.x * (gemm.gated ? weight_rows / 2 : weight_rows);
    bool rounded = Dtype == GL_FP8 && gemm.in_scales;

    // Offsets count chunks of 16 bytes, which keeps them to one register each. A lane of the
    // few-row kernel has BF16 chunks c and c + 4, so with leaves those are put side by side.
    uint32_t copy_row = threadIdx.x / 8;
    uint32_t copy_chunk = threadIdx.x % 8;
    uint32_t place = Leaves && Dtype == GL_BF16 ? copy_chunk % 4 * 2 + copy_chunk / 4 : copy_chunk;
    uint32_t depth_chunks = gemm.depth / step_depth * row_chunks;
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
    uint32_t scaled_weights = block_weight_row(gemm, tile.group, first_output, threadIdx.x);
    uint32_t scaled_input = rounded ? in_row(gemm, tile, threadIdx.x) : 0;

    char *shared = shared_memory<char>();
    auto *scales = reinterpret_cast<step_scales *>(shared + Stages * stage_bytes);
    step_order fetched = {gemm.depth, Leaves ? gl_gemm_leaves(gemm.depth, GL_MOST_LEAVES) : 1};
    step_order multiplied = fetched;
    auto fetch = [&](uint32_t stage) {
        if (!fetched.has_ended()) {
            uint32_t k = fetched.k;
            char *first = shared + stage * stage_bytes, *to = first + swizzled(copy_row, place);
#pragma unroll
            for (uint32_t i = 0; i < tile_rows / rows_per_pass; i++)
                copy_async(to + i * rows_per_pass * row_bytes,
                           in + in_starts[i] + in_col(gemm, k) / 8,
                           copy_row + i * rows_per_pass < tile.rows);
            to = (Dtype == GL_BF16 ? to : first + 16 * threadIdx.x) + shape::in_bytes;
#pragma unroll
            for (uint32_t i = 0; i < row_chunks; i++)
                copy_async(to + i * threads * 16,
                           weights + weight_starts[i] + k / step_depth * row_chunks, true);
            if (Dtype != GL_BF16)
                copy_async(&scales[stage][0][threadIdx.x], weight_scale(gemm, scaled_weights, k));
            if (rounded && threadIdx.x < tile_rows)
                copy_async(&scales[stage][1][threadIdx.x], in_scale(gemm, scaled_input, k));
            fetched.advance();
        }
        commit_copies();
    };

    float sums[Fragments][8][4] = {}, totals[Fragments][8][4] = {};
    uint32_t first_row = warp_id() / 2 * (tile_rows / 2);
    for (uint32_t step = 0; step < Stages - 1; step++)
        fetch(step);
    for (uint32_t step = 0; step < gemm.depth / step_depth; step++) {
        await_copies<Stages - 2>();
        __syncthreads();
        fetch((step + Stages - 1) % Stages);
        if (first_row >= tile.rows)
            continue;
        const char *rows = shared + step % Stages * stage_bytes, *block = rows + shape::in_bytes;
        if constexpr (Dtype == GL_BF16 && !Leaves)
            multiply_step(sums, rows, block, first_row);
        else if (rounded)
            multiply_permuted_step<Dtype, true>(sums, rows, block, scales[step % Stages],
                                                first_row);
        else
            multiply_permuted_step<Dtype, false>(sums, rows, block, scales[step % Stages],
                                                 first_row);
        if (Leaves && multiplied.advance()) {
#pragma unroll
            for (int i = 0; i < 32 * Fragments; i++) {
                totals[i / 32][i / 4 % 8][i % 4] += sums[i / 32][i / 4 % 8][i % 4];
                sums[i / 32][i / 4 % 8][i % 4] = 0.0F;
            }
        }
    }
    first_output += warp_id() % 2 * (gemm.gated ? 32 : 64);
#pragma unroll
    for (int m = 0; m < Fragments; m++)
        store_two_runs(gemm, tile, first_row + 16 * m, first_output, Leaves ? totals[m] : sums[m]);
}

// With leaves there are no registers left for a loop over tiles.
template <int Fragments, int Stages, gl_dtype Dtype, bool Leaves>
__global__ void __launch_bounds__(threads, 2) gemm_tiled(gl_gemm gemm) {
    begin_kernel();
    each_tile<!Leaves>(gemm, tiling<Fragments, Stages, Dtype>::tile_rows,
                       [&](const gl_row_tile &tile) {
                           multiply_tile<Fragments, Stages, Dtype, Leaves>(gemm, tile);
                       });
}

template <int Fragments, int Stages, gl_dtype Dtype, bool Leaves = false>
void run(gl_cuda *cuda, gl_stream stream, const gl_gemm *gemm) {
    using shape = tiling<Fragments, Stages, Dtype>;
    gl_gemm sized = *gemm;
    sized.likely_tiles = Leaves ? gemm->most_tiles : gemm->likely_tiles;
    launch(cuda, stream, gemm_tiled<Fragments, Stages, Dtype, Leaves>,
           gemm_grid(sized, weight_rows, shape::tile_rows), threads, shape::bytes, *gemm);
}

template <gl_dtype Dtype>
void run_tiles_of(gl_cuda *cuda, gl_stream stream, const gl_gemm *gemm, uint32_t tile_rows) {
    if (cuda->device.deterministic)
        run<2, 4, Dtype, true>(cuda, stream, gemm);
    else if (tile_rows == 32)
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
