// gemm_hopper.cu: the product for many rows on sm_90a, dense or grouped, with wgmma.
//
// A block stays on its multiprocessor and takes job after job: a tile of rows by 256 rows of
// weights. One warpgroup fills a ring of stages, running on from one job into the next, and two
// multiply. The weights are wgmma's first operand, because that one may come from registers, where
// 8-bit weights are widened. So the sums come out transposed, and a short tile costs less.
#include "kernels/cuda/gemm.cuh"
#include "kernels/cuda/rounding.cuh"
#include "kernels/cuda/tma.cuh"
#include "kernels/cuda/tma.h"

namespace {

constexpr uint32_t tile_rows = GL_GEMM_HOPPER_ROWS, short_rows = 32;
constexpr uint32_t group_threads = 128, consumer_threads = 2 * group_threads;
// A job's weights are two slabs: gate and up, or two runs of outputs. A consumer has half of each.
constexpr uint32_t slab_rows = GL_GEMM_HOPPER_WEIGHTS / 2, panel_bytes = slab_rows * row_bytes;
// Dense jobs go through the weights in bands of this many tiles, whose rows then stay in L2.
constexpr uint32_t band_tiles = 16;
// So many chunks of 16 columns are widened at a time. Two hide more of that work, but spill
// registers with CUDA 12.
[[maybe_unused]] constexpr uint32_t widened_chunks = CUDART_VERSION < 13000 ? 1 : 2;

static_assert(tile_rows == slab_rows && slab_rows == group_threads && slab_rows == GL_INPUT_GROUP);

struct hopper_args {
    CUtensorMap weights, in;
    gl_gemm gemm;
};

struct job {
    gl_row_tile tile; // no rows after the last job
    uint32_t first_output;
};

// A stage has 128 bytes of each row of weights, which is one group if they have scales.
template <gl_dtype Weights, gl_dtype Inputs>
struct block_memory {
    static constexpr bool scaled = gl_is_quantized(Weights);
    static constexpr uint32_t depth = 8 * row_bytes / gl_format_of(Weights).bits;
    static constexpr uint32_t in_size = gl_code_bytes(Inputs, 1);
    static constexpr uint32_t in_panels = depth * in_size / row_bytes;
    static constexpr uint32_t stages = 12 / (2 + in_panels);
    static_assert(!scaled || (has_byte_codes<Weights> && depth == GL_INPUT_GROUP));

    char weights[stages][2][panel_bytes];
    char in[stages][in_panels][panel_bytes];
    float weight_scales[stages][2][slab_rows], in_scales[stages][tile_rows];
    // Sums are transposed here. Four floats of padding after every 32 avoid bank conflicts.
    float transposed[short_rows][slab_rows + 12];
    mbarrier full[stages], empty[stages];
    job jobs[stages]; // so that the consumers spend no registers on theirs while they multiply
};

template <uint32_t Stages>
struct ring_place {
    uint32_t stage = 0, parity = 0;

    __device__ void advance() {
        if (++stage == Stages) {
            stage = 0;
            parity ^= 1;
        }
    }
};

__host__ __device__ uint32_t job_outputs(const gl_gemm &gemm) {
    return gemm.gated ? slab_rows : 2 * slab_rows;
}

[[maybe_unused]] __device__ job find_job(const gl_gemm &gemm, uint32_t index) {
    uint32_t blocks = GL_CEIL_DIV(gemm.outputs, job_outputs(gemm));
    uint32_t tiles = gemm.tiles ? *gemm.tile_count : GL_CEIL_DIV(gemm.rows, tile_rows);
    if (index >= tiles * blocks)
        return {};
    if (gemm.tiles)
        return {gemm.tiles[index / blocks], index % blocks * job_outputs(gemm)};
    uint32_t band = index / (band_tiles * blocks) * band_tiles;
    uint32_t height = min(band_tiles, tiles - band), within = index - band * blocks;
    uint32_t first_row = (band + within % height) * tile_rows;
    return {{0, first_row, min(tile_rows, gemm.rows - first_row)},
            within / height * job_outputs(gemm)};
}

// Past its last output a slab has other rows of the matrix, or zeros. Their sums are not stored.
[[maybe_unused]] __device__ uint32_t slab_row(const gl_gemm &gemm, const job &own, uint32_t slab,
                                              uint32_t row) {
    uint32_t output = own.first_output + (gemm.gated ? 0 : slab * slab_rows) + row;
    return weight_row(gemm, own.tile.group, output, slab);
}

// One thread starts the TMA copies of a stage. Inputs come in short runs, to skip absent rows.
template <typename Memory>
__device__ void load_panels(const hopper_args &args, const job &own, uint32_t k, uint32_t stage) {
    const gl_gemm &gemm = args.gemm;
    Memory &shared = *shared_memory<Memory>();
    uint32_t rows = gemm.in_rows ? 0 : GL_ROUND_UP(own.tile.rows, short_rows);
    mbarrier *full = &shared.full[stage];
    shared.jobs[stage] = own;
    arrive_expecting(full, 2 * panel_bytes + Memory::in_panels * rows * row_bytes);
    for (uint32_t slab = 0; slab < 2; slab++)
        load_panel(shared.weights[stage][slab], &args.weights, slab_row(gemm, own, slab, 0),
                   k / Memory::depth * row_bytes, full);
#pragma unroll 1
    for (uint32_t row = 0; row < rows; row += short_rows)
        for (uint32_t panel = 0; panel < Memory::in_panels; panel++)
            load_panel(shared.in[stage][panel] + row * row_bytes, &args.in,
                       own.tile.first_row + row,
                       in_col(gemm, k) * Memory::in_size + panel * row_bytes, full);
}

// TMA cannot gather, so each warp copies 32 listed rows, four at a time. A lane knows one of them.
template <typename Memory>
__device__ void gather_rows(const gl_gemm &gemm, const job &own, uint32_t listed, uint32_t k,
                            uint32_t stage) {
    const char *in = static_cast<const char *>(gemm.in) +
                     (in_col(gemm, k) * Memory::in_size + lane_id() % 8 * 16);
    char *to = shared_memory<Memory>()->in[stage][0];
#pragma unroll 4
    for (uint32_t first = 0; first < 32; first += 4) {
        uint32_t row = warp_id() * 32 + first + lane_id() / 8;
        const char *from =
            in + (size_t)__shfl_sync(all_lanes, listed, row) * (gemm.in_stride * Memory::in_size);
        for (uint32_t panel = 0; row < own.tile.rows && panel < Memory::in_panels; panel++)
            copy_async(to + panel * panel_bytes + swizzled(row, lane_id() % 8),
                       from + panel * row_bytes, true);
    }
}

// Each of the producer's threads also brings the scales of one row of inputs and of each slab.
template <typename Memory>
__device__ void produce(const hopper_args &args) {
    const gl_gemm &gemm = args.gemm;
    Memory &shared = *shared_memory<Memory>();
    ring_place<Memory::stages> at;
    for (uint32_t index = blockIdx.x;; index += gridDim.x) {
        job own = find_job(gemm, index);
        if (!own.tile.rows)
            break;
        uint32_t listed = in_row(gemm, own.tile, threadIdx.x);
#pragma unroll 1
        for (uint32_t k = 0; k < gemm.depth; k += Memory::depth, at.advance()) {
            await_phase(&shared.empty[at.stage], at.parity ^ 1);
            if (threadIdx.x == 0)
                load_panels<Memory>(args, own, k, at.stage);
            if (gemm.in_rows)
                gather_rows<Memory>(gemm, own, listed, k, at.stage);
            for (uint32_t slab = 0; Memory::scaled && slab < 2; slab++)
                copy_async(&shared.weight_scales[at.stage][slab][threadIdx.x],
                           weight_scale(gemm, slab_row(gemm, own, slab, threadIdx.x), k));
            if (Memory::in_size == 1)
                copy_async(&shared.in_scales[at.stage][threadIdx.x], in_scale(gemm, listed, k));
            arrive_after_copies(&shared.full[at.stage]);
        }
        // The consumers are a few stages from adding to these.
        if (gemm.epilogue == GL_ADD_F32 && threadIdx.x < own.tile.rows) {
            uint32_t end = min(own.first_output + job_outputs(gemm), gemm.outputs);
#pragma unroll 1
            for (uint32_t output = own.first_output; output < end; output += 32)
                prefetch_l2(static_cast<float *>(gemm.out) +
                            out_index(gemm, own.tile, threadIdx.x, output));
        }
    }
    // An empty stage tells the consumers that there are no more jobs.
    await_phase(&shared.empty[at.stage], at.parity ^ 1);
    if (threadIdx.x == 0) {
        shared.jobs[at.stage] = {};
        arrive(&shared.full[at.stage]);
    }
    arrive(&shared.full[at.stage]);
    commit_copies();
    await_copies<0>();
}

// Gathered rows do not come from the copy engine, so wgmma sees them only after a fence.
[[maybe_unused]] __device__ void await_stage(const gl_gemm &gemm, mbarrier *full, uint32_t parity) {
    await_phase(full, parity);
    if (gemm.in_rows)
        publish_to_wgmma();
}

// A consumer has `Rows` columns of sums for each slab. Lane 4w + p of a warp has weight rows w and
// w + 8 of the warp's 16, and of every 8 input rows it has rows 2p and 2p + 1.
template <gl_dtype Weights, gl_dtype Inputs, uint32_t Rows>
class consumer {
    using memory = block_memory<Weights, Inputs>;
    using slab_sums = float[Rows / 8][4];

  public:
    // `warp` counts from the first consumer's.
    __device__ consumer(const gl_gemm &gemm, uint32_t warp) : gemm_(gemm), warp_(warp) {}

    // Does the job whose first stage is full at `at`, and moves that on to the next job.
    __device__ void run(ring_place<memory::stages> &at) {
        if constexpr (memory::scaled)
            multiply_groups(at);
        else
            multiply_plain(at);
        job own = shared().jobs[at.stage];
        release(at.stage);
        at.advance();
        store(own);
    }

  private:
    // Stores 32 input rows by one slab at a time.
    __device__ void store(const job &own) {
        if (gemm_.gated) {
#pragma unroll
            for (uint32_t i = 0; i < Rows / 2; i++)
                sums_[0][i / 4][i % 4] = swiglu(sums_[0][i / 4][i % 4], sums_[1][i / 4][i % 4]);
        }
        constexpr uint32_t parts = Rows / short_rows;
        uint32_t thread = warp_ * 32 + lane_id(), col = thread % 16 * 8;
#pragma unroll 1
        for (uint32_t turn = 0; turn < (gemm_.gated ? 1 : 2) * parts; turn++) {
            uint32_t first_row = turn % parts * short_rows;
            uint32_t first_output = own.first_output + turn / parts * slab_rows;
            if (first_row >= own.tile.rows || first_output >= gemm_.outputs)
                continue;
            uint32_t row = first_row + thread / 16, output = first_output + col;
            pack<8> before[2] = {load_addends<8>(gemm_, own.tile, row, output),
                                 load_addends<8>(gemm_, own.tile, row + 16, output)};
            sync_threads_at(1, consumer_threads);
#pragma unroll
            for (uint32_t i = 0; i < 2 * parts; i++)
                if (i == turn)
                    transpose(sums_[i / parts] + i % parts * (short_rows / 8));
            sync_threads_at(1, consumer_threads);
#pragma unroll
            for (uint32_t i = 0; i < 2; i++) {
                pack<8> values = load_pack<8>(transposed(thread / 16 + 16 * i, col), GL_F32, 0);
                if (gemm_.out_scales)
                    store_rounded(own.tile, row + 16 * i, output, values);
                else
                    store_outputs(gemm_, own.tile, row + 16 * i, output, values, before[i]);
            }
        }
    }

    static __device__ memory &shared() {
        return *shared_memory<memory>();
    }

    __device__ uint32_t own_row() const {
        return 16 * warp_ + lane_id() / 4;
    }

    __device__ uint64_t describe_weights(uint32_t stage, uint32_t slab) const {
        return describe(shared().weights[stage][slab] + warp_ / 4 * 64 * row_bytes);
    }

    static __device__ void release(uint32_t stage) {
        __syncwarp();
        if (lane_id() == 0)
            arrive(&shared().empty[stage]);
    }

    __device__ void await_next(ring_place<memory::stages> &at) const {
        at.advance();
        await_stage(gemm_, &shared().full[at.stage], at.parity);
    }

    // One stage's wgmmas are queued before those of the stage before are awaited.
    __device__ void multiply_plain(ring_place<memory::stages> &at) {
        claim_sums(sums_[0]);
        claim_sums(sums_[1]);
#pragma unroll 1
        for (uint32_t k = 0, before = 0;;) {
            uint64_t in = describe(shared().in[at.stage]);
            begin_wgmmas();
#pragma unroll
            for (uint32_t i = 0; i < 8; i++)
                wgmma(sums_[i % 2], describe_weights(at.stage, i % 2) + i / 2 * 2, in + i / 2 * 2,
                      true);
            commit_wgmmas();
            await_wgmmas<1>();
            if (k)
                release(before);
            k += memory::depth;
            if (k >= gemm_.depth)
                break;
            before = at.stage;
            await_next(at);
        }
        await_wgmmas<0>();
        claim_sums(sums_[0]);
        claim_sums(sums_[1]);
    }

    // While one warpgroup scales a group's sums, the other has the tensor cores.
    __device__ void multiply_groups(ring_place<memory::stages> &at) {
        slab_sums unscaled = {};
#pragma unroll 1
        for (uint32_t k = memory::depth;; k += memory::depth) {
#pragma unroll
            for (uint32_t slab = 0; slab < 2; slab++) {
                claim_sums(unscaled);
                if constexpr (Inputs == GL_FP8)
                    start_fp8(unscaled, at.stage, slab);
                else
                    start_widened(unscaled, at.stage, slab);
                const float *scales = shared().weight_scales[at.stage][slab] + own_row();
                float low = scales[0], high = scales[8];
                await_wgmmas<0>();
                claim_sums(unscaled);
                add_scaled(sums_[slab], unscaled, low, high, shared().in_scales[at.stage]);
                claim_sums(sums_[slab]);
            }
            if (k >= gemm_.depth)
                break;
            release(at.stage);
            await_next(at);
        }
    }

    __device__ void start_fp8(slab_sums &to, uint32_t stage, uint32_t slab) const {
        uint64_t weights = describe_weights(stage, slab), in = describe(shared().in[stage]);
        begin_wgmmas();
#pragma unroll
        for (uint32_t i = 0; i < 4; i++)
            wgmma<wgmma_e4m3>(to, weights + 2 * i, in + 2 * i, i > 0);
        commit_wgmmas();
    }

    // Widens some chunks of weights while those before them are multiplied.
    __device__ void start_widened(slab_sums &to, uint32_t stage, uint32_t slab) const {
        // With the stage inside the XOR, the compiler cannot keep a register for each chunk.
        const char *weights = shared().weights[0][0];
        uint32_t first =
            (2 * stage + slab) * panel_bytes + swizzled(own_row(), 0) + lane_id() % 4 * 2;
        uint64_t in = describe(shared().in[stage]);
#pragma unroll
        for (uint32_t chunk = 0; chunk < 8; chunk += widened_chunks) {
            uint32_t a[widened_chunks][4];
#pragma unroll
            for (uint32_t i = 0; i < 4 * widened_chunks; i++) {
                const char *pair = weights + (first ^ (chunk + i / 4) * 16) +
                                   i % 2 * 8 * row_bytes + i / 2 % 2 * 8;
                a[i / 4][i % 4] = widen_pair<Weights>(*reinterpret_cast<const uint16_t *>(pair), 0);
            }
            claim_operands(a);
            begin_wgmmas();
#pragma unroll
            for (uint32_t i = chunk; i < chunk + widened_chunks; i++)
                wgmma(to, a[i - chunk], in + i / 4 * (panel_bytes / 16) + i % 4 * 2, i > 0);
            commit_wgmmas();
            if (chunk && chunk + widened_chunks < 8)
                await_wgmmas<1>();
        }
    }

    static __device__ void add_scaled(slab_sums &to, const slab_sums &unscaled, float low,
                                      float high, const float *in_scales) {
#pragma unroll
        for (uint32_t n = 0; n < Rows / 8; n++) {
            float2 in = {1.0F, 1.0F};
            if constexpr (Inputs == GL_FP8)
                in = reinterpret_cast<const float2 *>(in_scales + 8 * n)[lane_id() % 4];
#pragma unroll
            for (uint32_t i = 0; i < 4; i++)
                to[n][i] =
                    fmaf((i < 2 ? low : high) * (i % 2 ? in.y : in.x), unscaled[n][i], to[n][i]);
        }
    }

    static __device__ float *transposed(uint32_t row, uint32_t col) {
        return &shared().transposed[row][col + col / 32 * 4];
    }

    __device__ void transpose(const float (*sums)[4]) const {
        float *first = transposed(lane_id() % 4 * 2, own_row());
        constexpr uint32_t stride = sizeof shared().transposed[0] / sizeof(float);
#pragma unroll
        for (uint32_t i = 0; i < short_rows / 2; i++)
            first[(i / 4 * 8 + i % 2) * stride + i % 4 / 2 * 8] = sums[i / 4][i % 4];
    }

    // Stores what rounding these outputs as BF16 inputs would give. Sixteen lanes have a group.
    __device__ void store_rounded(const gl_row_tile &tile, uint32_t row, uint32_t output,
                                  pack<8> values) const {
#pragma unroll
        for (uint32_t i = 0; i < 8; i += 2) {
            uint32_t pair = pack_bf16(values.at[i], values.at[i + 1]);
            values.at[i] = low_bf16(pair);
            values.at[i + 1] = high_bf16(pair);
        }
        float scale = scale_to_fp8(values);
        if (row >= tile.rows)
            return;
        store_fp8(gemm_.out, out_index(gemm_, tile, row, output), values);
        if (output % GL_INPUT_GROUP == 0)
            gemm_.out_scales[output / GL_INPUT_GROUP * gemm_.out_scale_stride + tile.first_row +
                             row] = scale;
    }

    const gl_gemm &gemm_;
    uint32_t warp_;
    slab_sums sums_[2] = {};
};

template <gl_dtype Weights, gl_dtype Inputs>
__device__ void consume(const gl_gemm &gemm, uint32_t warp) {
    using memory = block_memory<Weights, Inputs>;
    memory &shared = *shared_memory<memory>();
    ring_place<memory::stages> at;
    while (true) {
        await_stage(gemm, &shared.full[at.stage], at.parity);
        // The shuffle tells the compiler that a warp's lanes branch together.
        uint32_t rows = __shfl_sync(all_lanes, shared.jobs[at.stage].tile.rows, 0);
        if (!rows)
            return;
        if (rows > short_rows)
            consumer<Weights, Inputs, tile_rows>(gemm, warp).run(at);
        else
            consumer<Weights, Inputs, short_rows>(gemm, warp).run(at);
    }
}

template <gl_dtype Weights, gl_dtype Inputs>
__global__ void __launch_bounds__(group_threads + consumer_threads, 1)
    gemm_hopper(const __grid_constant__ hopper_args args) {
    if constexpr (compiles_wgmma) {
        using memory = block_memory<Weights, Inputs>;
        for (uint32_t stage = 0; threadIdx.x == 0 && stage < memory::stages; stage++) {
            // Each of the producer's threads arrives after its copies, and the first also for TMA.
            init_barrier(&shared_memory<memory>()->full[stage], group_threads + 1);
            init_barrier(&shared_memory<memory>()->empty[stage], consumer_threads / 32);
        }
        __syncthreads();
        begin_kernel();
        uint32_t warp = __shfl_sync(all_lanes, warp_id(), 0);
        if (warp < group_threads / 32) {
            lower_registers_to<40>();
            produce<memory>(args);
        } else {
            raise_registers_to<232>();
            consume<Weights, Inputs>(args.gemm, warp - group_threads / 32);
        }
    }
}

template <gl_dtype Weights, gl_dtype Inputs>
void run(gl_cuda *cuda, gl_stream stream, const gl_gemm &gemm) {
    size_t tiles = gemm.tiles ? gemm.most_tiles : GL_CEIL_DIV(gemm.rows, tile_rows);
    size_t jobs = tiles * GL_CEIL_DIV(gemm.outputs, job_outputs(gemm));
    if (!jobs || !gl_cuda_ready(cuda, stream))
        return;
    hopper_args args = {{}, {}, gemm};
    size_t weight_bytes = gl_code_bytes(Weights, gemm.depth);
    gl_cuda_check(cuda,
                  gl_cuda_map_matrix(&args.weights, gemm.weights, gemm.weight_rows, weight_bytes,
                                     weight_bytes, slab_rows),
                  "describing weights to its copy engine");
    if (!gemm.in_rows)
        gl_cuda_check(cuda,
                      gl_cuda_map_matrix(&args.in, gemm.in, gemm.rows,
                                         gl_code_bytes(Inputs, gemm.cols),
                                         gl_code_bytes(Inputs, gemm.in_stride), short_rows),
                      "describing rows to its copy engine");
    launch(cuda, stream, gemm_hopper<Weights, Inputs>, GL_MIN(jobs, cuda->multiprocessors),
           group_threads + consumer_threads, sizeof(block_memory<Weights, Inputs>), args);
}

} // namespace

void gl_gemm_hopper(gl_cuda *cuda, gl_stream stream, const gl_gemm *gemm, uint32_t /*tile_rows*/) {
    GL_CHOOSES_AMONG_DTYPES(4);
    if (gemm->in_scales)
        run<GL_FP8, GL_FP8>(cuda, stream, *gemm);
    else if (gemm->weight_dtype == GL_FP8)
        run<GL_FP8, GL_BF16>(cuda, stream, *gemm);
    else if (gemm->weight_dtype == GL_INT8)
        run<GL_INT8, GL_BF16>(cuda, stream, *gemm);
    else
        run<GL_BF16, GL_BF16>(cuda, stream, *gemm);
}
