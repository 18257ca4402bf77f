// attention_prompts.cuh: causal flash attention with wgmma, for any source of queries and keys.
//
// A block stays on its multiprocessor and takes job after job: 128 queries that share their keys.
// Each computing warpgroup has 64 of them. It scores the next keys while it still adds the values
// before, and the two groups take turns to start their products, so that one's softmax runs beside
// the other's products. The fetching warps run ahead, from one job into the next.
//
// A `Source` is made from the kernel's arguments, and stands at one job:
//   key_dim, value_dim, step_keys    the sizes
//   seek(index)                      moves on to a later job, and says whether there is one
//   queries(), end()                 how many queries the job has, and how many keys
//   query(i), position(i)            where query i is, and the last key that it sees
//   prepare(panels, row, i)          finishes the 16 queries from i on that a warp has fetched
//   locate(key)                      a number by which to find that key and its value
//   fetch_keys, fetch_values         (panels, row, that number, valid keys), a quarter of a step
//   hide_more(scores, key, low)      hides keys that the queries `low` and low + 8 do not choose
//   store(i, chunks)                 takes the lane's part of query i's result
// Jobs should come longest first. Numbers past the last query stand for the last.
#ifndef GL_CUDA_ATTENTION_PROMPTS_CUH
#define GL_CUDA_ATTENTION_PROMPTS_CUH
#include "kernels/cuda/attention_hopper.cuh"

constexpr uint32_t job_queries = 2 * group_queries;

template <typename Source>
struct prompt_memory {
    handover key_turns, value_turns;
    panels<group_queries, Source::key_dim> queries[2];
    panels<Source::step_keys, Source::key_dim> keys[2];
    panels<Source::step_keys, Source::value_dim> values[2];
};

// Blocks take the jobs back and forth, which evens out falling lengths.
__device__ inline uint32_t job_index(uint32_t round) {
    return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
}

// A warp has a quarter of each step. Keys go a step ahead of values, as they are used.
template <typename Source>
__device__ void fetch_prompts(Source source) {
    constexpr uint32_t step_keys = Source::step_keys, warp_keys = step_keys / 4;
    auto &shared = *shared_memory<prompt_memory<Source>>();
    uint32_t row = warp_id() % 4 * warp_keys, turn = 0;
    for (uint32_t round = 0; source.seek(job_index(round)); round++) {
        uint32_t end = source.end(), last = (end - 1) / warp_keys * warp_keys, place_before = 0;
        for (uint32_t key = 0; key < end + step_keys; key += step_keys) {
            uint32_t place = source.locate(min(key + row, last));
            auto valid = (int32_t)(end - key - row);
            if (key < end)
                shared.key_turns.fill(
                    turn, [&] { source.fetch_keys(shared.keys[turn % 2], row, place, valid); });
            if (key > 0)
                shared.value_turns.fill(turn - 1, [&] {
                    source.fetch_values(shared.values[(turn - 1) % 2], row, place_before,
                                        valid + (int32_t)step_keys);
                });
            place_before = place;
            turn += key < end;
        }
    }
    finish_fetching();
}

// This is one computing thread's part of a block.
template <typename Source>
class prompt_group {
  public:
    __device__ prompt_group(uint32_t group, float scale)
        : shared_(*shared_memory<prompt_memory<Source>>()), group_(group), scale_(scale) {}

    __device__ void run(Source next) {
        if (group_ == 1)
            pass_tensor_cores();
        bool more = next.seek(job_index(0));
        if (more)
            fetch_queries(next);
        for (uint32_t round = 1; more; round++) {
            Source job = next;
            await_copies<0>();
            job.prepare(shared_.queries[group_], warp_id() % 4 * 16, warp_id() * 16);
            publish_to_wgmma();
            sync_threads_at(own_group + group_, group_threads);
            running_softmax softmax;
            float sums[Source::value_dim / 8][4] = {};
            attend(job, softmax, sums);

            // The next queries arrive while the results leave.
            sync_threads_at(own_group + group_, group_threads);
            more = next.seek(job_index(round));
            if (more)
                fetch_queries(next);
            store(job, softmax, sums);
        }
        if (group_ == 0)
            take_tensor_cores();
    }

  private:
    static constexpr uint32_t step_keys = Source::step_keys;
    static constexpr uint32_t tensor_cores = 1, own_group = 3; // named barriers, two of each
    using value_sums = float[Source::value_dim / 8][4];

    static __device__ uint32_t low_query() { return warp_id() * 16 + lane_id() / 4; }

    __device__ void take_tensor_cores() const {
        sync_threads_at(tensor_cores + group_, computing_threads);
    }
    __device__ void pass_tensor_cores() const {
        arrive_at(tensor_cores + (group_ ^ 1), computing_threads);
    }

    __device__ void fetch_queries(const Source &job) {
        shared_.queries[group_].template fetch<16>(
            warp_id() % 4 * 16, 16, [&](uint32_t i) { return job.query(warp_id() * 16 + i); });
        commit_copies();
    }

    __device__ void attend(const Source &job, running_softmax &softmax, value_sums &sums) {
        int32_t low = job.position(low_query()), high = job.position(low_query() + 8);
        uint32_t end = job.end();
        float scores[step_keys / 8][4] = {};
        uint32_t weights[step_keys / 16][4];
        auto start_keys = [&] {
            take_tensor_cores();
            start_scores(scores, shared_.queries[group_], shared_.keys[turn_ % 2]);
        };
        auto weigh = [&](uint32_t key) {
            claim_sums(scores);
            shared_.key_turns.release(turn_);
            job.hide_more(scores, key, low_query());
            if (low - (int32_t)key < (int32_t)step_keys - 1)
                running_softmax::hide(scores, low - (int32_t)key, high - (int32_t)key);
            float2 fades = softmax.weigh(scores, scale_);
            // The assembler cannot move the wait for the values above this one, so the exponentials
            // run beside their product.
            claim_sums(scores);
            if (key + step_keys < end)
                shared_.key_turns.await(turn_ + 1);
            return fades;
        };
        auto start_values_before = [&] {
            shared_.value_turns.await(turn_ - 1);
            start_values(sums, weights, shared_.values[(turn_ - 1) % 2]);
        };
        auto finish_values_before = [&] {
            await_values(sums, weights);
            shared_.value_turns.release(turn_ - 1);
        };

        shared_.key_turns.await(turn_);
        start_keys();
        pass_tensor_cores();
        await_wgmmas<0>();
        weigh(0);
        pack_weights(weights, scores);
        turn_++;
        for (uint32_t key = step_keys; key < end; key += step_keys, turn_++) {
            start_keys();
            start_values_before();
            pass_tensor_cores();
            await_wgmmas<1>();
            float2 fades = weigh(key);
            finish_values_before();
            scale_rows(sums, fades.x, fades.y);
            pack_weights(weights, scores);
        }
        start_values_before();
        finish_values_before();
    }

    static __device__ void store(const Source &job, const running_softmax &softmax,
                                 const value_sums &sums) {
        auto round = [&](int half) {
            float total = warp_reduce<4>(softmax.totals[half], add_op());
            return round_row(sums, half, __fdividef(1.0F, total));
        };
        // Rounding both rows first frees registers for the source.
        auto low = round(0), high = round(1);
        if (low_query() < job.queries())
            job.store(low_query(), low);
        if (low_query() + 8 < job.queries())
            job.store(low_query() + 8, high);
    }

    prompt_memory<Source> &shared_;
    uint32_t group_;
    float scale_;
    uint32_t turn_ = 0;
};

template <typename Source, typename Args>
__global__ void __launch_bounds__(hopper_threads, 1) attend_prompts_hopper(Args op) {
    if constexpr (compiles_wgmma) {
        auto &shared = *shared_memory<prompt_memory<Source>>();
        if (threadIdx.x == 0) {
            shared.key_turns.init();
            shared.value_turns.init();
        }
        __syncthreads();
        begin_kernel();
        uint32_t group = warpgroup_id();
        if (group == 2) {
            lower_registers_to<fetching_registers>();
            fetch_prompts(Source(op));
        } else {
            raise_registers_to<computing_registers>();
            prompt_group<Source>(group, op.scale * log2_e).run(Source(op));
        }
    }
}

template <typename Source, typename Args>
void attend_prompts(gl_cuda *cuda, const Args &op, uint32_t jobs) {
    launch(cuda, GL_STREAM_MAIN, attend_prompts_hopper<Source, Args>,
           GL_MIN(jobs, cuda->multiprocessors), hopper_threads, sizeof(prompt_memory<Source>), op);
}

#endif
