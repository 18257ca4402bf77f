// sampling.cuh: what the sampler's two forms share. All their sums are of integers, so a row gets
// the same bits from either.
#ifndef GL_CUDA_SAMPLING_CUH
#define GL_CUDA_SAMPLING_CUH
#include "kernels/cuda/select.cuh"

constexpr float full_mass = 0x1p32F;

// These are the tokens [first, end) of a row. `logits` is the start of the whole row.
struct row_part {
    float *logits;
    uint32_t first, end;

    __device__ bool has(uint32_t token) const { return token >= first && token < end; }

    template <typename Visit>
    __device__ void each(Visit visit) const {
        each_score(logits, first + threadIdx.x, end, blockDim.x, visit);
    }
};

// A rank orders tokens by logit, and then by lower id. No token's is 0.
__device__ inline uint32_t token_of(uint64_t rank) {
    return ~(uint32_t)rank;
}

__device__ inline uint64_t best_rank_below(const row_part &part, uint64_t limit) {
    uint64_t best = 0;
    part.each([&](uint32_t id, float logit) {
        uint64_t rank = (uint64_t)order_key(logit) << 32 | ~id;
        best = rank < limit && rank > best ? rank : best;
    });
    return block_reduce(best, max_op());
}

// The sum behind a log-probability is in fixed point. Its top bit stands for NaN.
constexpr float exponential_unit = 0x1p40F;
constexpr uint64_t nan_sum = 1ULL << 63;

struct add_exponentials {
    __device__ uint64_t operator()(uint64_t a, uint64_t b) const {
        return (a + b) | ((a | b) & nan_sum);
    }
};

__device__ inline uint64_t sum_exponentials(const row_part &part, float largest) {
    uint64_t sum = 0;
    bool numbers = true;
    part.each([&](uint32_t /*id*/, float logit) {
        float value = __expf(logit - largest);
        numbers &= value == value;
        sum += (uint64_t)fmaxf(value * exponential_unit, 0.0F);
    });
    return block_reduce(numbers ? sum : nan_sum, add_exponentials());
}

__device__ inline float log_of_sum(uint64_t sum) {
    return sum & nan_sum ? NAN : logf((float)sum / exponential_unit);
}

// A distribution says which tokens are still candidates, and gives their masses.
struct distribution {
    float largest, temperature, least_mass;
    uint32_t least_key = 0;

    __device__ distribution(const gl_sampling &how, float largest_logit)
        : largest(largest_logit), temperature(how.params.temperature),
          least_mass(how.params.min_p * full_mass) {}

    // Otherwise the best token is taken.
    __device__ bool is_drawn() const { return temperature > 0.0F && fabsf(largest) < INFINITY; }

    __device__ float exponent(float logit) const { return (logit - largest) / temperature; }

    __device__ uint64_t mass(float logit) const {
        if (order_key(logit) < least_key)
            return 0;
        float whole = floorf(full_mass * expf(exponent(logit)));
        return whole >= least_mass ? (uint64_t)whole : 0; // NaN has none
    }
};

__device__ inline bool has_top_k(const gl_sampling &how, uint32_t vocab) {
    return how.params.top_k && how.params.top_k < vocab;
}

// Returns the mass that the running sum from the top exceeds at the last token that top_p keeps.
__device__ inline uint64_t top_p_goal(const gl_sampling &how, uint64_t total) {
    auto wanted = (uint64_t)ceil((double)total * how.params.top_p);
    return wanted ? wanted - 1 : 0;
}

// Applies top_k and top_p. `row` may leave out tokens that top_k drops or that have no mass.
__device__ inline void keep_top(const score_row &row, const gl_sampling &how, uint32_t vocab,
                                distribution &kept) {
    if (has_top_k(how, vocab) && how.params.top_k <= row.count)
        kept.least_key = select_key(row, how.params.top_k - 1, [](float) { return (uint64_t)1; });
    if (how.params.top_p < 1.0F) {
        uint64_t total = 0;
        row.each([&](uint32_t /*id*/, float logit) { total += kept.mass(logit); });
        kept.least_key = select_key(row, top_p_goal(how, block_reduce(total, add_op())),
                                    [&](float logit) { return kept.mass(logit); });
    }
}

// Returns the mass that the running sum by id exceeds at the sampled token.
__device__ inline uint64_t draw_goal(uint64_t total, uint32_t random) {
    return (total >> 32) * random + ((total & UINT32_MAX) * random >> 32);
}

__device__ inline float penalize(float logit, const gl_sampling &how, uint32_t generated) {
    logit = logit > 0.0F ? logit / how.params.repetition_penalty
                         : __fmul_rn(logit, how.params.repetition_penalty);
    if (generated)
        logit -=
            how.params.presence_penalty + __fmul_rn((float)generated, how.params.frequency_penalty);
    return logit;
}

// Counts through the span's seen tokens, and then the row's own.
__device__ inline gl_seen_token seen_token(const gl_sample_op &op, const gl_sampling &how,
                                           uint32_t i) {
    return op
        .seen[i < how.seen_count ? how.seen_start + i : how.own_seen_start + i - how.seen_count];
}

// Returns the part with its mask and biases, in the same place of the row `copy`.
__device__ inline row_part biased_copy(const row_part &part, const gl_sampling &how,
                                       const gl_sample_op &op, float *copy) {
    part.each([&](uint32_t id, float logit) {
        bool allowed = !how.masked || (op.masks[how.mask_start + id / 32] >> id % 32 & 1);
        copy[id] = allowed ? logit : logit - INFINITY;
    });
    __syncthreads();
    for (uint32_t i = how.bias_start + threadIdx.x; i < how.bias_start + how.bias_count;
         i += blockDim.x)
        if (part.has(op.biases[i].token))
            copy[op.biases[i].token] += op.biases[i].bias;
    return {copy, part.first, part.end};
}

// This is in sample_parts.cu, for what gl_samples_in_parts allows.
void gl_sample_in_parts(gl_cuda *cuda, gl_stream stream, const gl_sample_op *op);

#endif
