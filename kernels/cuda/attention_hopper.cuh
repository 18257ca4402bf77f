// attention_hopper.cuh: what the attention kernels for sm_90a share.
//
// A block has two warpgroups that compute with wgmma, and a third that fetches keys and values for
// them. It fetches with copy_async and not with TMA, because pages are small and scattered, and
// slots that were never written may hold NaN, which must arrive as zeros.
#ifndef GL_CUDA_ATTENTION_HOPPER_CUH
#define GL_CUDA_ATTENTION_HOPPER_CUH
#include "kernels/cuda/flash.cuh"
#include "kernels/cuda/tma.cuh"

constexpr uint32_t group_threads = 128, group_queries = 64, computing_threads = 2 * group_threads;
constexpr uint32_t hopper_threads = computing_threads + group_threads;
constexpr int computing_registers = 224, fetching_registers = 56;

// The shuffle tells the compiler that the four warps of a group branch together.
__device__ inline uint32_t warpgroup_id() {
    return __shfl_sync(all_lanes, threadIdx.x / group_threads, 0);
}

// These are BF16 rows as wgmma reads them, in panels of 64 columns.
template <uint32_t Rows, uint32_t Cols>
struct alignas(1024) panels {
    static constexpr uint32_t count = Cols / 64;
    uint4 chunks[count][Rows][8];

    // In each pass over four rows, eight lanes have a row, and a lane has a chunk of each panel.
    __device__ uint4 &own_chunk(uint32_t panel, uint32_t first, uint32_t i) {
        return chunks[panel][first + i][lane_id() % 8 ^ i % 8];
    }

    // A warp starts to copy `Count` rows from `first` on, which is a multiple of 8, into `Panels`
    // panels. Row first + i comes from source(i) if i < valid, and is zeros otherwise.
    template <uint32_t Count, uint32_t Panels = count, typename Source>
    __device__ void fetch(uint32_t first, int32_t valid, Source source, uint32_t first_panel = 0) {
#pragma unroll
        for (uint32_t pass = 0; pass < Count; pass += 4) {
            uint32_t i = pass + lane_id() / 8;
            const gl_bf16 *from = source(i) + lane_id() % 8 * 8;
            uint4 *to = &own_chunk(first_panel, first, pass % 8 + lane_id() / 8) + pass / 8 * 64;
#pragma unroll
            for (uint32_t panel = 0; panel < Panels; panel++)
                copy_async(to + panel * Rows * 8, from + panel * 64, (int32_t)i < valid);
        }
    }

    // Applies RoPE to the last panel of rows that this warp has fetched. Row first + i stands at
    // position(i).
    template <uint32_t Count, typename Position>
    __device__ void rotate(uint32_t first, const float *frequencies, Position position) {
        float own[4];
#pragma unroll
        for (uint32_t pair = 0; pair < 4; pair++)
            own[pair] = frequencies[lane_id() % 8 * 4 + pair];
#pragma unroll 2
        for (uint32_t i = lane_id() / 8; i < Count; i += 4) {
            int32_t at = position(i);
            auto turn = [&](uint32_t pair, float frequency) {
                float2 turned = rotate_pair(low_bf16(pair), high_bf16(pair), at, frequency);
                return pack_bf16(turned.x, turned.y);
            };
            uint4 &chunk = own_chunk(count - 1, first, i), was = chunk;
            chunk = {turn(was.x, own[0]), turn(was.y, own[1]), turn(was.z, own[2]),
                     turn(was.w, own[3])};
        }
    }
};

// A handover passes two buffers in turn from the fetching warps to the computing ones, and back.
// Both sides count the turns, and turn t uses buffer t % 2.
struct handover {
    mbarrier filled[2], drained[2];

    __device__ void init() {
        for (int i = 0; i < 2; i++) {
            init_barrier(filled + i, group_threads);
            init_barrier(drained + i, computing_threads / 32);
        }
    }

    // Every fetching thread calls this, and fetch() starts its copies.
    template <typename Fetch>
    __device__ void fill(uint32_t turn, Fetch fetch) {
        await_phase(drained + turn % 2, ~turn / 2 % 2);
        fetch();
        arrive_after_copies(filled + turn % 2);
    }

    // PTX wants a proxy fence between copy_async's writes and wgmma's reads. The fetching threads
    // do not wait for their copies, so every warp that reads a buffer must call this.
    __device__ void await(uint32_t turn) {
        await_phase(filled + turn % 2, turn / 2 % 2);
        publish_to_wgmma();
    }

    // This must follow the warp's wait for the wgmmas that read the buffer.
    __device__ void release(uint32_t turn) {
        if (lane_id() == 0)
            arrive(drained + turn % 2);
    }
};

// A fetching thread must not end with copies in flight.
__device__ inline void finish_fetching() {
    commit_copies();
    await_copies<0>();
}

// A warpgroup starts to score its queries against some keys.
template <uint32_t Keys, uint32_t Dim>
__device__ inline void start_scores(float (&scores)[Keys / 8][4],
                                    const panels<group_queries, Dim> &queries,
                                    const panels<Keys, Dim> &keys) {
    uint64_t a = describe(&queries), b = describe(&keys);
    claim_sums(scores);
    begin_wgmmas();
#pragma unroll
    for (uint32_t chunk = 0; chunk < Dim / 8; chunk += 2)
        wgmma(scores, a + (chunk / 8 * group_queries * 8 + chunk % 8),
              b + (chunk / 8 * Keys * 8 + chunk % 8), chunk > 0);
    commit_wgmmas();
}

// A warpgroup starts to add weighted values to its sums, from panel `first_panel` on.
template <int Fragments, uint32_t Keys, uint32_t Dim>
__device__ inline void start_values(float (&sums)[Fragments][4], uint32_t (&weights)[Keys / 16][4],
                                    const panels<Keys, Dim> &values, uint32_t first_panel = 0) {
    uint64_t b = describe_transposed(values.chunks[first_panel], sizeof values.chunks[0]);
    claim_sums(sums);
    claim_operands(weights);
    begin_wgmmas();
#pragma unroll
    for (uint32_t key = 0; key < Keys; key += 16)
        wgmma<wgmma_bf16_transposed>(sums, weights[key / 16], b + key * 8, true);
    commit_wgmmas();
}

// Waits for all that the warpgroup has started.
template <int Fragments, int Steps>
__device__ inline void await_values(float (&sums)[Fragments][4], uint32_t (&weights)[Steps][4]) {
    await_wgmmas<0>();
    claim_sums(sums);
    claim_operands(weights);
}

template <int Steps>
__device__ inline void pack_weights(uint32_t (&weights)[Steps][4],
                                    const float (&scores)[2 * Steps][4]) {
#pragma unroll
    for (int i = 0; i < Steps; i++)
        pack_operand(weights[i], scores + 2 * i);
}

// A lane has every fourth chunk of 16 bytes of a row of results.
template <int Count>
struct row_chunks {
    uint4 at[Count];

    static __device__ uint32_t col(int i) { return 32 * i + lane_id() % 4 * 8; }

    __device__ void store(gl_bf16 *row) const {
#pragma unroll
        for (int i = 0; i < Count; i++)
            *reinterpret_cast<uint4 *>(row + col(i)) = at[i];
    }
};

// Multiplies the sums' low or high row by `factor`, and rounds it. The row's four lanes then trade
// pairs, so that each has neighbouring columns.
template <int Fragments>
__device__ inline row_chunks<Fragments / 4> round_row(const float (&sums)[Fragments][4], int half,
                                                      float factor) {
    row_chunks<Fragments / 4> chunks;
#pragma unroll
    for (int first = 0; first < Fragments; first += 4) {
        uint32_t pairs[4];
#pragma unroll
        for (int i = 0; i < 4; i++)
            pairs[i] = pack_bf16(sums[first + i][2 * half] * factor,
                                 sums[first + i][2 * half + 1] * factor);
        auto trade = [&](uint32_t &low, uint32_t &high, int distance) {
            bool upper = lane_id() & distance;
            uint32_t got = __shfl_xor_sync(all_lanes, upper ? low : high, distance);
            low = upper ? got : low;
            high = upper ? high : got;
        };
        trade(pairs[0], pairs[1], 1);
        trade(pairs[2], pairs[3], 1);
        trade(pairs[0], pairs[2], 2);
        trade(pairs[1], pairs[3], 2);
        chunks.at[first / 4] = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
    return chunks;
}

#endif
