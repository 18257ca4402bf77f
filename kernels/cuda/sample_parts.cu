// sample_parts.cu: the sampler for a few long rows, in which a block takes a part of a row.
//
// Each of the four kernels needs what all blocks of the one before have found, so no block waits
// for another. A graph fixes the launches, and so a row's settings only say what its blocks skip.
//
// The cut of top_k or top_p is found in two steps. A histogram, by distance from the largest logit,
// gives the bin in which it lies. The few tokens that are then in doubt are listed, and one block
// selects among those exactly.
#include "kernels/cuda/sampling.cuh"
#include "kernels/sample_parts.h"

namespace {

constexpr uint32_t threads = 256, most_parts = 128, least_part_tokens = 8 * threads;
// A token with a lower exponent has no mass, since exp(-23) is under 2^-32.
constexpr float least_exponent = -23.0F;

// This is what the blocks of a row leave for the later kernels.
struct findings {
    uint64_t top_ranks[GL_MAX_TOP_LOGPROBS][most_parts]; // of the logits as given
    uint64_t best_ranks[most_parts];                     // after masks, biases and penalties
    uint64_t exponentials[most_parts];
    uint64_t masses[most_parts]; // of the tokens that are sure to be kept
    histogram sizes;             // counts if the row has a top_k, or else masses
    uint64_t goal;               // without a top_k, what is left of top_p's for the list
    uint32_t listed;
};

static_assert(sizeof(findings) <= GL_SHARED_ROW_FLOATS * sizeof(float) && most_parts <= threads);

struct parts_args : gl_sample_op {
    findings *found;
    float *copies, *listed_logits; // these three are [rows, vocab]
    uint32_t *listed_tokens;
    uint32_t parts, part_tokens;
};

// This is the row of the block that makes it.
struct shared_row {
    const parts_args &op;
    const gl_sampling &how;
    findings &found;
    size_t start;

    __device__ explicit shared_row(const parts_args &args)
        : op(args), how(args.sampling[blockIdx.y]), found(args.found[blockIdx.y]),
          start((size_t)blockIdx.y * args.vocab) {}

    __device__ bool is_sampled() const { return how.forced_token < 0; }
    __device__ bool is_adjusted() const {
        return is_sampled() &&
               (how.masked || how.bias_count || how.seen_count || how.own_seen_count);
    }
    __device__ bool is_counted() const { return has_top_k(how, op.vocab); }
    __device__ bool is_cut() const { return is_counted() || how.params.top_p < 1.0F; }

    __device__ float *given() const { return op.logits + start; }
    __device__ float *adjusted() const { return is_adjusted() ? op.copies + start : given(); }

    __device__ row_part part(float *logits, uint32_t number = blockIdx.x) const {
        return {logits, number * op.part_tokens, min((number + 1) * op.part_tokens, op.vocab)};
    }

    // Each thread gets the value of the part that has its number, or 0.
    __device__ uint64_t own(const uint64_t *of_parts) const {
        return threadIdx.x < op.parts ? of_parts[threadIdx.x] : 0;
    }

    __device__ uint32_t best_of(const uint64_t *ranks) const {
        return token_of(block_reduce(own(ranks), max_op()));
    }

    __device__ distribution uncut() const { return {how, adjusted()[best_of(found.best_ranks)]}; }
};

// A larger logit never has a later bin. A token that is too far to have mass gets `bins`.
__device__ uint32_t bin_of(const distribution &kept, float logit) {
    float exponent = kept.exponent(logit);
    return exponent > least_exponent ? (uint32_t)(exponent * ((bins - 1) / least_exponent)) : bins;
}

// Finds a part's best tokens, and makes its adjusted copy if the row needs one.
__global__ void __launch_bounds__(threads) sample_rank(parts_args op) {
    begin_kernel();
    shared_row row(op);
    const gl_sampling &how = row.how;
    row_part part = row.part(row.given());
    if (blockIdx.x == 0 && row.is_cut())
        row.found.sizes.clear();
    if (blockIdx.x == 0 && threadIdx.x == 0)
        row.found.listed = 0;

    uint64_t best = 0, rank = UINT64_MAX;
    for (uint32_t i = 0; i < max(how.top_logprobs, 1U); i++) {
        rank = best_rank_below(part, rank);
        best = i ? best : rank;
        if (threadIdx.x == 0)
            row.found.top_ranks[i][blockIdx.x] = rank;
    }
    if (row.is_adjusted()) {
        part = biased_copy(part, how, op, row.adjusted());
        __syncthreads();
        for (uint32_t i = threadIdx.x; i < how.seen_count + how.own_seen_count; i += threads) {
            gl_seen_token seen = seen_token(op, how, i);
            if (part.has(seen.token))
                part.logits[seen.token] = penalize(part.logits[seen.token], how, seen.generated);
        }
        __syncthreads();
        best = best_rank_below(part, UINT64_MAX);
    }
    if (threadIdx.x == 0)
        row.found.best_ranks[blockIdx.x] = best;
}

// Sums a part's exponentials, and adds it to the histogram if the row has a cut.
__global__ void __launch_bounds__(threads) sample_weigh(parts_args op) {
    begin_kernel();
    shared_row row(op);
    float largest = row.given()[row.best_of(row.found.top_ranks[0])];
    uint64_t sum = sum_exponentials(row.part(row.given()), largest);
    if (threadIdx.x == 0)
        row.found.exponentials[blockIdx.x] = sum;
    if (!row.is_sampled() || !row.is_cut())
        return;
    distribution kept = row.uncut();
    if (!kept.is_drawn())
        return;

    histogram &sizes = shared_memory<select_memory>()->sizes;
    sizes.clear();
    __syncthreads();
    bool counted = row.is_counted();
    row.part(row.adjusted()).each([&](uint32_t /*id*/, float logit) {
        uint32_t bin = bin_of(kept, logit);
        if (bin < bins)
            sizes.add(bin, counted ? 1 : kept.mass(logit));
    });
    __syncthreads();
    for (uint32_t bin = threadIdx.x; bin < bins; bin += threads)
        row.found.sizes.add(bin, sizes.at(bin));
}

// Tokens in the bins [first, end) are in doubt. Earlier ones are kept, and later ones dropped.
struct bin_range {
    uint32_t first, end;
};

// With a top_k all that it may keep are in doubt, since top_p goes by their total.
__device__ bin_range bins_in_doubt(const shared_row &row) {
    if (!row.is_cut())
        return {bins, bins};
    auto size = [&](uint32_t bin) { return row.found.sizes.at(bin); };
    uint64_t total = 0;
    for (uint32_t bin = threadIdx.x; bin < bins; bin += threads)
        total += size(bin);
    total = block_reduce(total, add_op());
    uint64_t goal = row.is_counted() ? GL_MIN(total, (uint64_t)row.how.params.top_k) - 1
                                     : top_p_goal(row.how, total);
    uint32_t last = locate(bins, goal, size);
    if (blockIdx.x == 0 && threadIdx.x == 0)
        row.found.goal = goal;
    return {row.is_counted() ? 0 : last, last + 1};
}

// Sums the mass that a part is sure to keep, and lists its tokens that are in doubt.
__global__ void __launch_bounds__(threads) sample_sift(parts_args op) {
    begin_kernel();
    shared_row row(op);
    if (!row.is_sampled() || row.how.params.temperature <= 0.0F)
        return;
    distribution kept = row.uncut();
    if (!kept.is_drawn())
        return;
    bin_range doubt = bins_in_doubt(row);
    uint64_t mass = 0;
    row.part(row.adjusted()).each([&](uint32_t id, float logit) {
        uint32_t bin = bin_of(kept, logit);
        if (bin < doubt.first) {
            mass += kept.mass(logit);
        } else if (bin < doubt.end) {
            size_t at = row.start + atomicAdd(&row.found.listed, 1U);
            op.listed_logits[at] = logit;
            op.listed_tokens[at] = id;
        }
    });
    mass = block_reduce(mass, add_op());
    if (threadIdx.x == 0)
        row.found.masses[blockIdx.x] = mass;
}

// Makes the cut among the listed tokens. Returns the mass of those kept in the thread's part.
__device__ uint64_t cut_list(const shared_row &row, distribution &kept) {
    const parts_args &op = row.op;
    score_row list = {op.listed_logits + row.start, row.found.listed};
    if (row.is_counted())
        keep_top(list, row.how, op.vocab, kept);
    else
        kept.least_key =
            select_key(list, row.found.goal, [&](float logit) { return kept.mass(logit); });
    histogram &of_parts = shared_memory<select_memory>()->sizes;
    of_parts.clear();
    __syncthreads();
    list.each([&](uint32_t i, float logit) {
        of_parts.add(op.listed_tokens[row.start + i] / op.part_tokens, kept.mass(logit));
    });
    __syncthreads();
    return of_parts.at(threadIdx.x);
}

// Finds first the part, and then the id, at which the draw lands.
__device__ uint32_t sample_token(const shared_row &row) {
    uint32_t best = row.best_of(row.found.best_ranks);
    distribution kept(row.how, row.adjusted()[best]);
    if (!kept.is_drawn())
        return best;
    uint64_t own = row.own(row.found.masses) + (row.is_cut() ? cut_list(row, kept) : 0);
    uint64_t goal = draw_goal(block_reduce(own, add_op()), row.how.random);
    row_part part = row.part(row.adjusted(), locate(threads, goal, [&](uint32_t) { return own; }));
    return part.first + locate(part.end - part.first, goal,
                               [&](uint32_t i) { return kept.mass(part.logits[part.first + i]); });
}

// One block joins a row's parts. A thread offers the best rank of its part that is not yet taken.
__global__ void __launch_bounds__(threads, 1) sample_draw(parts_args op) {
    begin_kernel();
    shared_row row(op);
    gl_sample *out = &op.samples[blockIdx.y];
    const float *logits = row.given();
    float largest = logits[row.best_of(row.found.top_ranks[0])];
    float log_total = log_of_sum(block_reduce(row.own(row.found.exponentials), add_exponentials()));
    for (uint32_t i = 0, taken = 0; i < row.how.top_logprobs; i++) {
        uint64_t offered = row.own(row.found.top_ranks[taken]);
        uint64_t rank = block_reduce(offered, max_op());
        taken += offered == rank;
        if (threadIdx.x == 0) {
            out->top_tokens[i] = (int32_t)token_of(rank);
            out->top_logprobs[i] = logits[token_of(rank)] - largest - log_total;
        }
    }
    int32_t token = row.is_sampled() ? (int32_t)sample_token(row) : row.how.forced_token;
    if (threadIdx.x == 0) {
        out->token = token;
        out->logprob = logits[token] - largest - log_total;
    }
}

} // namespace

void gl_sample_in_parts(gl_cuda *cuda, gl_stream stream, const gl_sample_op *op) {
    size_t logits = (size_t)op->rows * op->vocab;
    float *scratch = cuda->unpenalized_logits;
    float *copies = scratch + (size_t)op->rows * GL_SHARED_ROW_FLOATS;
    uint32_t part_tokens = GL_ROUND_UP(GL_CEIL_DIV(op->vocab, most_parts), least_part_tokens);
    parts_args args = {*op,
                       reinterpret_cast<findings *>(scratch),
                       copies,
                       copies + logits,
                       reinterpret_cast<uint32_t *>(copies + 2 * logits),
                       GL_CEIL_DIV(op->vocab, part_tokens),
                       part_tokens};
    dim3 grid = {args.parts, op->rows};
    launch(cuda, stream, sample_rank, grid, threads, reduce_bytes, args);
    launch(cuda, stream, sample_weigh, grid, threads, sizeof(select_memory), args);
    launch(cuda, stream, sample_sift, grid, threads, reduce_bytes, args);
    launch(cuda, stream, sample_draw, {1, op->rows}, threads, sizeof(select_memory), args);
}
