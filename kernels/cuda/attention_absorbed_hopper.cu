// attention_absorbed_hopper.cu: paged latent attention with wgmma.
//
// A block takes 64 queries of a tile, which are the heads of one or more rows, through two pages at
// a step. Their sums fill the registers of two warpgroups, which have 256 columns each. The first
// also scores the keys, and hands its weights to the second.
#include "kernels/cuda/attention_hopper.cuh"
#include "kernels/cuda/attention_plan.cuh"

namespace {

constexpr uint32_t step_keys = 2 * GL_PAGE_TOKENS, group_cols = kv_rank / 2;
constexpr uint32_t latent_panels = kv_rank / 64, warp_queries = 8, warp_keys = step_keys / 4;
static_assert(group_queries == GL_MLA_BLOCK_QUERIES && step_keys == 64);

enum named_barrier : uint32_t { queries_ready = 1, keys_scored };

struct workspace : absorbed_plan {
    handover turns;
    mbarrier weighed[2];
    float4 factors[2][group_threads]; // a thread's two fades, and its two totals so far
    panels<group_queries, slot_width> queries;
    panels<step_keys, slot_width> slots[2];
};

using planner = absorbed_planner<step_keys>;

// Returns how many queries of the tile are left from this block's first on.
__device__ int32_t queries_left(const gl_absorbed_attention &op, const absorbed_job &job) {
    return (int32_t)(job.rows * op.cache.shape.heads - blockIdx.y * group_queries);
}

// Numbers past the block's last query stand for the last.
__device__ int32_t position_of(const gl_absorbed_attention &op, const absorbed_job &job,
                               uint32_t query) {
    uint32_t row = (blockIdx.y * group_queries + query) / op.cache.shape.heads;
    return (int32_t)(job.keys - job.rows + min(row, job.rows - 1));
}

// A warp has half a page of each step.
__device__ void fetch_pages(const gl_absorbed_attention &op, const absorbed_job &job,
                            uint32_t &turn) {
    workspace &shared = *shared_memory<workspace>();
    const int32_t *pages = op.batch.pages + op.batch.page_starts[job.first_row];
    uint32_t row = warp_id() % 4 * warp_keys;
    for (uint32_t step = job.first_step; step < job.end_step; step++, turn++) {
        uint32_t key = step * step_keys + row;
        size_t page = pages[min(key, job.keys - 1) / GL_PAGE_TOKENS];
        const gl_bf16 *from = static_cast<const gl_bf16 *>(op.cache.slots) +
                              (page * GL_PAGE_TOKENS + row % GL_PAGE_TOKENS) * slot_width;
        await_inputs();
        shared.turns.fill(turn, [&] {
            shared.slots[turn % 2].fetch<warp_keys>(
                row, (int32_t)(job.keys - key), [&](uint32_t i) { return from + i * slot_width; });
        });
    }
}

// Every warp has seen the last scores of the job before come to an end, so the buffer is free.
__device__ void load_queries(const gl_absorbed_attention &op, const absorbed_job &job) {
    auto &queries = shared_memory<workspace>()->queries;
    const gl_mla_shape &shape = op.cache.shape;
    uint32_t first = warp_id() * warp_queries;
    int32_t left = queries_left(op, job), valid = left - (int32_t)first;
    auto index = [&](uint32_t i) {
        return (size_t)job.first_row * shape.heads + blockIdx.y * group_queries +
               min(first + i, (uint32_t)left - 1);
    };
    await_inputs();
    queries.fetch<warp_queries, 1>(
        first, valid,
        [&](uint32_t i) {
            return static_cast<const gl_bf16 *>(op.queries) +
                   index(i) * (shape.nope_dim + rope_dim) + shape.nope_dim;
        },
        latent_panels);
    commit_copies();
    queries.fetch<warp_queries, latent_panels>(first, valid, [&](uint32_t i) {
        return static_cast<const gl_bf16 *>(op.latents) + index(i) * kv_rank;
    });
    commit_copies();
    await_copies<1>();
    if (valid > 0)
        queries.rotate<warp_queries>(first, op.cache.frequencies,
                                     [&](uint32_t i) { return position_of(op, job, first + i); });
    await_copies<0>();
    publish_to_wgmma();
    sync_threads_at(queries_ready, computing_threads);
}

using step_weights = uint32_t[step_keys / 16][4];

// Weights travel in the keys' rotary panel, which no value needs. A thread's go to the thread that
// has the same queries in the other warpgroup.
__device__ uint4 &parked_weights(uint32_t turn, uint32_t i) {
    auto *panel = reinterpret_cast<uint4 *>(
        shared_memory<workspace>()->slots[turn % 2].chunks[latent_panels]);
    return panel[i * group_threads + threadIdx.x % group_threads];
}

// `low` and `high` are the last keys of the step that the lane's queries see. Returns the fades.
__device__ float2 weigh_keys(step_weights &weights, running_softmax &softmax, uint32_t turn,
                             float scale, int32_t low, int32_t high) {
    workspace &shared = *shared_memory<workspace>();
    float scores[step_keys / 8][4] = {};
    shared.turns.await(turn);
    start_scores(scores, shared.queries, shared.slots[turn % 2]);
    await_wgmmas<0>();
    claim_sums(scores);
    if (low < (int32_t)step_keys - 1)
        running_softmax::hide(scores, low, high);
    float2 fades = softmax.weigh(scores, scale);
    pack_weights(weights, scores);

    sync_threads_at(keys_scored, group_threads);
#pragma unroll
    for (uint32_t i = 0; i < step_keys / 16; i++)
        parked_weights(turn, i) = {weights[i][0], weights[i][1], weights[i][2], weights[i][3]};
    shared.factors[turn % 2][threadIdx.x] = {fades.x, fades.y, softmax.totals[0],
                                             softmax.totals[1]};
    arrive(shared.weighed + turn % 2);
    return fades;
}

__device__ float2 receive_weights(step_weights &weights, running_softmax &softmax, uint32_t turn) {
    workspace &shared = *shared_memory<workspace>();
    shared.turns.await(turn);
    await_phase(shared.weighed + turn % 2, turn / 2 % 2);
#pragma unroll
    for (uint32_t i = 0; i < step_keys / 16; i++) {
        uint4 parked = parked_weights(turn, i);
        weights[i][0] = parked.x;
        weights[i][1] = parked.y;
        weights[i][2] = parked.z;
        weights[i][3] = parked.w;
    }
    float4 factors = shared.factors[turn % 2][threadIdx.x % group_threads];
    softmax.totals[0] = factors.z;
    softmax.totals[1] = factors.w;
    return {factors.x, factors.y};
}

__device__ void attend_steps(const gl_absorbed_attention &op, const absorbed_job &job,
                             uint32_t group, uint32_t &turn) {
    workspace &shared = *shared_memory<workspace>();
    uint32_t query = warp_id() % 4 * 16 + lane_id() / 4;
    int32_t low = position_of(op, job, query), high = position_of(op, job, query + 8);
    running_softmax softmax;
    float sums[group_cols / 8][4] = {};
    for (uint32_t step = job.first_step; step < job.end_step; step++, turn++) {
        // The shuffle lets the compiler keep wgmma's descriptors in uniform registers.
        turn = __shfl_sync(all_lanes, turn, 0);
        auto key = (int32_t)(step * step_keys);
        step_weights weights;
        float2 fades = group == 0 ? weigh_keys(weights, softmax, turn, op.scale * log2_e, low - key,
                                               high - key)
                                  : receive_weights(weights, softmax, turn);
        scale_rows(sums, fades.x, fades.y);
        start_values(sums, weights, shared.slots[turn % 2], group * latent_panels / 2);
        await_values(sums, weights);
        shared.turns.release(turn);
    }

#pragma unroll
    for (int half = 0; half < 2; half++) {
        bool real = (int32_t)query + 8 * half < queries_left(op, job);
        size_t index = blockIdx.y * group_queries + query + 8 * half;
        // A tile's earlier rows may see nothing of its last step.
        float total = warp_reduce<4>(softmax.totals[half], add_op());
        if (real && job.log_weights && group == 0 && lane_id() % 4 == 0)
            job.log_weights[index] = softmax.largest[half] + log2f(total);
        auto chunks = round_row(sums, half, total == 0.0F ? 0.0F : __fdividef(1.0F, total));
        if (real)
            chunks.store(job.out + index * kv_rank + group * group_cols);
    }
}

__global__ void __launch_bounds__(hopper_threads, 1)
    attend_absorbed_hopper(gl_absorbed_attention op) {
    if constexpr (compiles_wgmma) {
        start_next_kernel();
        workspace &shared = *shared_memory<workspace>();
        if (threadIdx.x == 0) {
            shared.turns.init();
            for (mbarrier &barrier : shared.weighed)
                init_barrier(&barrier, group_threads);
        }
        planner plan(op);
        uint32_t group = warpgroup_id(), turn = 0;
        if (group == 2) {
            lower_registers_to<fetching_registers>();
            plan.for_each_job([&](const absorbed_job &job) {
                if (queries_left(op, job) > 0)
                    fetch_pages(op, job, turn);
            });
            finish_fetching();
        } else {
            raise_registers_to<computing_registers>();
            uint32_t loaded_row = UINT32_MAX;
            plan.for_each_job([&](const absorbed_job &job) {
                if (queries_left(op, job) <= 0)
                    return;
                if (job.first_row != loaded_row)
                    load_queries(op, job);
                loaded_row = job.first_row;
                attend_steps(op, job, group, turn);
            });
            plan.record();
        }
    }
}

} // namespace

void gl_attend_absorbed_hopper(gl_cuda *cuda, const gl_absorbed_attention *op, uint32_t stretches,
                               uint32_t tile_blocks) {
    launch(cuda, GL_STREAM_MAIN, attend_absorbed_hopper, {stretches, tile_blocks}, hopper_threads,
           sizeof(workspace), *op);
}
