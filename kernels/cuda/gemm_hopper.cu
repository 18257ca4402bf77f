// gemm_hopper.cu: the grouped product for long prompts on sm_90, with wgmma.
//
// A block stays on its multiprocessor and takes job after job: a tile of rows by a block of
// weights. Its copies run two steps ahead of its arithmetic, from one job into the next.
#include "kernels/cuda/gemm.cuh"
#include "kernels/cuda/wgmma.cuh"

namespace {

constexpr uint32_t tile_rows = GL_GEMM_HOPPER_ROWS, weight_rows = GL_GEMM_HOPPER_WEIGHTS;
constexpr uint32_t threads = 256, rows_per_pass = threads / 8;
constexpr uint32_t stages = 4, stage_bytes = (tile_rows + weight_rows) * row_bytes;

struct job {
    gl_row_tile tile; // no rows after the last job
    uint32_t first_output;
};

__device__ job find_job(const gl_gemm &gemm, uint32_t tiles, uint32_t index) {
    uint32_t outputs = gemm.gated ? weight_rows / 2 : weight_rows;
    uint32_t blocks = gemm.outputs / outputs;
    return {index / blocks < tiles ? gemm.tiles[index / blocks] : gl_row_tile{},
            index % blocks * outputs};
}

// A fetcher does one thread's part of the copies. It looks a job ahead, so that it never waits for
// indices.
class fetcher {
  public:
    __device__ fetcher(const gl_gemm &gemm, uint32_t tiles) : gemm_(gemm), tiles_(tiles) {
        look_ahead();
        advance();
    }

    __device__ void fetch(char *stage) {
        if (rows_) {
            char *to = stage + swizzled(row(), threadIdx.x % 8);
#pragma unroll
            for (uint32_t i = 0; i < weight_rows / rows_per_pass; i++) {
                size_t run = gemm_.gated ? i / 2 * 32 + i % 2 * gemm_.outputs : i * 32;
                copy_async(to + (tile_rows + i * rows_per_pass) * row_bytes,
                           weights_ + run * gemm_.depth + k_, true);
            }
#pragma unroll
            for (uint32_t i = 0; i < passes; i++)
                if (i * rows_per_pass < rows_)
                    copy_async(to + i * rows_per_pass * row_bytes, in_[i] + in_col(gemm_, k_),
                               true);
            k_ += step_depth;
        }
        commit_copies();
        if (k_ == gemm_.depth)
            advance();
    }

  private:
    static constexpr uint32_t passes = tile_rows / rows_per_pass;
    static __device__ uint32_t row() {
        return threadIdx.x / 8;
    }

    __device__ void look_ahead() {
        next_ = find_job(gemm_, tiles_, next_index_);
        next_index_ += gridDim.x;
        if (!next_.tile.rows)
            return;
#pragma unroll
        for (uint32_t i = 0; i < passes; i++) {
            uint32_t slot =
                next_.tile.first_row + min(row() + i * rows_per_pass, next_.tile.rows - 1);
            next_rows_[i] = gemm_.in_rows ? gemm_.in_rows[slot] : slot;
        }
    }

    __device__ void advance() {
        uint32_t col = threadIdx.x % 8 * 8;
        k_ = 0;
        rows_ = next_.tile.rows;
        weights_ =
            static_cast<const gl_bf16 *>(gemm_.weights) + col +
            block_weight_row(gemm_, next_.tile.group, next_.first_output, row()) * gemm_.depth;
#pragma unroll
        for (uint32_t i = 0; i < passes; i++)
            in_[i] = static_cast<const gl_bf16 *>(gemm_.in) + col +
                     (size_t)next_rows_[i] * gemm_.in_stride;
        look_ahead();
    }

    const gl_gemm &gemm_;
    uint32_t tiles_, next_index_ = blockIdx.x, k_ = 0, rows_ = 0;
    const gl_bf16 *weights_ = nullptr, *in_[passes] = {};
    job next_ = {};
    uint32_t next_rows_[passes] = {};
};

__global__ void __launch_bounds__(threads, 1) gemm_hopper(gl_gemm gemm) {
    begin_kernel();
    char *shared = shared_memory<char>();
    uint32_t tiles = *gemm.tile_count;
    fetcher copies(gemm, tiles);
    copies.fetch(shared);
    copies.fetch(shared + stage_bytes);

    // The shuffle tells the compiler that the four warps of a group branch together.
    uint32_t group_row = __shfl_sync(all_lanes, threadIdx.x / 128 * 64, 0);
    uint32_t turn = 0;
    auto await_step = [&] {
        await_copies<1>();
        publish_to_wgmma();
        __syncthreads();
    };
    // By the barrier, every warp has finished with the stage of two steps ago.
    auto fetch_ahead = [&] { copies.fetch(shared + (turn++ + 2) % stages * stage_bytes); };

    float sums[32][4] = {};
    job next = find_job(gemm, tiles, blockIdx.x);
    for (uint32_t index = blockIdx.x + gridDim.x; next.tile.rows; index += gridDim.x) {
        job own = next;
        next = find_job(gemm, tiles, index);
        if (group_row >= own.tile.rows) {
            for (uint32_t k = 0; k < gemm.depth; k += step_depth) {
                await_step();
                fetch_ahead();
            }
            continue;
        }
        for (uint32_t k = 0; k < gemm.depth; k += step_depth) {
            await_step();
            const char *stage = shared + turn % stages * stage_bytes;
            uint64_t in = describe(stage + group_row * row_bytes);
            uint64_t weights = describe(stage + tile_rows * row_bytes);
            begin_wgmmas();
#pragma unroll
            for (uint32_t chunk = 0; chunk < 8; chunk += 2)
                wgmma(sums, in + chunk, weights + chunk, k + chunk > 0);
            commit_wgmmas();
            fetch_ahead();
            await_wgmmas<1>();
        }
        await_wgmmas<0>();
        claim_sums(sums);
#pragma unroll
        for (uint32_t part = 0; part < 4; part++)
            store_two_runs(gemm, own.tile, 16 * warp_id(),
                           own.first_output + part * (gemm.gated ? 32 : 64), sums + 8 * part);
    }
}

} // namespace

void gl_gemm_hopper(gl_cuda *cuda, gl_stream stream, const gl_gemm *gemm, uint32_t rows) {
    dim3 jobs = gemm_grid(*gemm, weight_rows, rows);
    launch(cuda, stream, gemm_hopper, GL_MIN(jobs.x * jobs.y, cuda->multiprocessors), threads,
           (size_t)stages * stage_bytes, *gemm);
}
