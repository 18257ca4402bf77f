// sample.cu: samples tokens and reports log-probabilities. One block takes a row.
#include "kernels/cuda/select.cuh"

namespace {

constexpr unsigned most_threads = 1024;
constexpr float full_mass = 4294967296.0F;

// A rank orders tokens by logit, and then by lower id.
__device__ uint32_t token_of(uint64_t rank) {
    return ~(uint32_t)rank;
}

__device__ uint64_t best_rank_below(const score_row &row, uint64_t limit) {
    uint64_t best = 0;
    row.each([&](uint32_t id, float logit) {
        uint64_t rank = (uint64_t)order_key(logit) << 32 | ~id;
        best = rank < limit && rank > best ? rank : best;
    });
    return block_reduce(best, max_op());
}

// A distribution says which tokens are still candidates, and gives their masses.
struct distribution {
    float largest, temperature, least_mass;
    uint32_t least_key;

    __device__ uint64_t mass(float logit) const {
        if (order_key(logit) < least_key)
            return 0;
        float whole = floorf(full_mass * expf((logit - largest) / temperature));
        return whole >= least_mass ? (uint64_t)whole : 0; // NaN has none
    }
};

__device__ void keep_top(const score_row &row, const gl_sampling &how, distribution &kept) {
    if (how.params.top_k && how.params.top_k < row.count)
        kept.least_key = select_key(row, how.params.top_k - 1, [](float) { return (uint64_t)1; });
    if (how.params.top_p < 1.0F) {
        uint64_t total = 0;
        row.each([&](uint32_t /*id*/, float logit) { total += kept.mass(logit); });
        auto wanted = (uint64_t)ceil((double)block_reduce(total, add_op()) * how.params.top_p);
        kept.least_key =
            select_key(row, wanted ? wanted - 1 : 0, [&](float logit) { return kept.mass(logit); });
    }
}

// Finds first the warp's stretch of ids, and then the id, at which the draw lands.
__device__ uint32_t draw(const score_row &row, const distribution &kept, uint32_t random) {
    uint32_t stretch = GL_CEIL_DIV(row.count, blockDim.x / 32);
    uint32_t first = warp_id() * stretch;
    uint64_t own = 0;
    each_score(row.scores, first + lane_id(), min(first + stretch, row.count), 32,
               [&](uint32_t /*id*/, float logit) { own += kept.mass(logit); });
    uint64_t total = block_reduce(own, add_op());
    uint64_t of_warp = warp_reduce(own, add_op());
    uint64_t goal = (total >> 32) * random + ((total & UINT32_MAX) * random >> 32);
    first = stretch *
            (locate(blockDim.x, goal, [&](uint32_t) { return lane_id() ? 0 : of_warp; }) / 32);
    return first + locate(min(stretch, row.count - first), goal,
                          [&](uint32_t i) { return kept.mass(row.scores[first + i]); });
}

__device__ float penalize(float logit, const gl_sampling &how, uint32_t generated) {
    logit = logit > 0.0F ? logit / how.params.repetition_penalty
                         : __fmul_rn(logit, how.params.repetition_penalty);
    if (generated)
        logit -=
            how.params.presence_penalty + __fmul_rn((float)generated, how.params.frequency_penalty);
    return logit;
}

__device__ score_row biased_copy(const score_row &row, const gl_sampling &how,
                                 const gl_sample_op &op, float *copy) {
    row.each([&](uint32_t id, float logit) {
        bool allowed = !how.masked || (op.masks[how.mask_start + id / 32] >> id % 32 & 1);
        copy[id] = allowed ? logit : logit - INFINITY;
    });
    __syncthreads();
    for (uint32_t i = how.bias_start + threadIdx.x; i < how.bias_start + how.bias_count;
         i += blockDim.x)
        copy[op.biases[i].token] += op.biases[i].bias;
    return {copy, row.count};
}

// Leaves the logits as it found them. A row that has only the shared seen tokens is changed in
// place, with their logits kept in `saved`. Any other is changed in a copy in `saved`.
__device__ uint32_t sample_token(score_row row, const gl_sampling &how, const gl_sample_op &op,
                                 float *saved, uint32_t best) {
    const gl_seen_token *seen = op.seen;
    bool in_place = how.bias_count == 0 && how.own_seen_count == 0 && !how.masked;
    if (!in_place)
        row = biased_copy(row, how, op, saved);
    if (how.seen_count || !in_place) {
        __syncthreads();
        for (uint32_t i = threadIdx.x; i < how.seen_count + how.own_seen_count; i += blockDim.x) {
            gl_seen_token token =
                seen[i < how.seen_count ? how.seen_start + i
                                        : how.own_seen_start + i - how.seen_count];
            float logit = row.scores[token.token];
            if (in_place)
                saved[i] = logit;
            row.scores[token.token] = penalize(logit, how, token.generated);
        }
        __syncthreads();
        best = token_of(best_rank_below(row, UINT64_MAX));
    }
    float largest = row.scores[best];
    if (how.params.temperature > 0.0F && fabsf(largest) < INFINITY) {
        distribution kept = {largest, how.params.temperature, how.params.min_p * full_mass, 0};
        keep_top(row, how, kept);
        best = draw(row, kept, how.random);
    }
    if (how.seen_count && in_place) {
        __syncthreads();
        for (uint32_t i = threadIdx.x; i < how.seen_count; i += blockDim.x)
            row.scores[seen[how.seen_start + i].token] = saved[i];
        __syncthreads();
    }
    return best;
}

struct sample_args : gl_sample_op {
    float *saved_logits;
};

__global__ void __launch_bounds__(most_threads) sample(sample_args op) {
    begin_kernel();
    size_t start = (size_t)blockIdx.x * op.vocab;
    score_row row = {op.logits + start, op.vocab};
    const gl_sampling &how = op.sampling[blockIdx.x];
    gl_sample *out = &op.samples[blockIdx.x];

    uint64_t rank = best_rank_below(row, UINT64_MAX);
    uint32_t best = token_of(rank);
    float largest = row.scores[best];
    float total = 0.0F;
    row.each([&](uint32_t /*id*/, float logit) { total += __expf(logit - largest); });
    float log_total = logf(block_reduce(total, add_op()));

    for (uint32_t i = 0; i < how.top_logprobs; i++) {
        rank = i ? best_rank_below(row, rank) : rank;
        if (threadIdx.x == 0) {
            out->top_tokens[i] = (int32_t)token_of(rank);
            out->top_logprobs[i] = row.scores[token_of(rank)] - largest - log_total;
        }
    }
    int32_t token = how.forced_token;
    if (token < 0)
        token = (int32_t)sample_token(row, how, op, op.saved_logits + start, best);
    if (threadIdx.x == 0) {
        out->token = token;
        out->logprob = row.scores[token] - largest - log_total;
    }
}

} // namespace

void gl_cuda_sample(gl_device *device, gl_stream stream, const gl_sample_op *op) {
    gl_cuda *cuda = gl_cuda_of(device);
    unsigned threads = GL_MIN(GL_ROUND_UP(op->vocab / 8 + 1, 32), most_threads);
    launch(cuda, stream, sample, op->rows, threads, sizeof(select_memory),
           {*op, cuda->unpenalized_logits});
}
