// sample.cu: samples tokens and reports log-probabilities. One block takes a row, unless the rows
// are few and long.
#include "kernels/cuda/sampling.cuh"
#include "kernels/sample_parts.h"

namespace {

constexpr unsigned most_threads = 1024;

// Finds first the warp's stretch of ids, and then the id, at which the draw lands.
__device__ uint32_t draw(const score_row &row, const distribution &kept, uint32_t random) {
    uint32_t stretch = GL_CEIL_DIV(row.count, blockDim.x / 32);
    uint32_t first = warp_id() * stretch;
    uint64_t own = 0;
    each_score(row.scores, first + lane_id(), min(first + stretch, row.count), 32,
               [&](uint32_t /*id*/, float logit) { own += kept.mass(logit); });
    uint64_t goal = draw_goal(block_reduce(own, add_op()), random);
    uint64_t of_warp = warp_reduce(own, add_op());
    first = stretch *
            (locate(blockDim.x, goal, [&](uint32_t) { return lane_id() ? 0 : of_warp; }) / 32);
    return first + locate(min(stretch, row.count - first), goal,
                          [&](uint32_t i) { return kept.mass(row.scores[first + i]); });
}

// Leaves the logits as it found them. A row that has only the shared seen tokens is changed in
// place, with their logits kept in `saved`. Any other is changed in a copy in `saved`.
__device__ uint32_t sample_token(row_part row, const gl_sampling &how, const gl_sample_op &op,
                                 float *saved, uint32_t best) {
    bool in_place = how.bias_count == 0 && how.own_seen_count == 0 && !how.masked;
    if (!in_place)
        row = biased_copy(row, how, op, saved);
    if (how.seen_count || !in_place) {
        __syncthreads();
        for (uint32_t i = threadIdx.x; i < how.seen_count + how.own_seen_count; i += blockDim.x) {
            gl_seen_token token = seen_token(op, how, i);
            float logit = row.logits[token.token];
            if (in_place)
                saved[i] = logit;
            row.logits[token.token] = penalize(logit, how, token.generated);
        }
        __syncthreads();
        best = token_of(best_rank_below(row, UINT64_MAX));
    }
    distribution kept(how, row.logits[best]);
    if (kept.is_drawn()) {
        keep_top({row.logits, op.vocab}, how, op.vocab, kept);
        best = draw({row.logits, op.vocab}, kept, how.random);
    }
    if (how.seen_count && in_place) {
        __syncthreads();
        for (uint32_t i = threadIdx.x; i < how.seen_count; i += blockDim.x)
            row.logits[op.seen[how.seen_start + i].token] = saved[i];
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
    row_part row = {op.logits + start, 0, op.vocab};
    const gl_sampling &how = op.sampling[blockIdx.x];
    gl_sample *out = &op.samples[blockIdx.x];

    uint64_t rank = best_rank_below(row, UINT64_MAX);
    uint32_t best = token_of(rank);
    float largest = row.logits[best];
    float log_total = log_of_sum(sum_exponentials(row, largest));

    for (uint32_t i = 0; i < how.top_logprobs; i++) {
        rank = i ? best_rank_below(row, rank) : rank;
        if (threadIdx.x == 0) {
            out->top_tokens[i] = (int32_t)token_of(rank);
            out->top_logprobs[i] = row.logits[token_of(rank)] - largest - log_total;
        }
    }
    int32_t token = how.forced_token;
    if (token < 0)
        token = (int32_t)sample_token(row, how, op, op.saved_logits + start, best);
    if (threadIdx.x == 0) {
        out->token = token;
        out->logprob = row.logits[token] - largest - log_total;
    }
}

} // namespace

void gl_cuda_sample(gl_device *device, gl_stream stream, const gl_sample_op *op) {
    gl_cuda *cuda = gl_cuda_of(device);
    if (gl_samples_in_parts(op->rows, op->vocab)) {
        gl_sample_in_parts(cuda, stream, op);
        return;
    }
    unsigned threads = GL_MIN(GL_ROUND_UP(op->vocab / 8 + 1, 32), most_threads);
    launch(cuda, stream, sample, op->rows, threads, sizeof(select_memory),
           {*op, cuda->unpenalized_logits});
}
