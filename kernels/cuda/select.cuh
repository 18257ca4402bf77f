// select.cuh: a block finds the k-th largest of a row of scores, by radix selection.
#ifndef GL_CUDA_SELECT_CUH
#define GL_CUDA_SELECT_CUH
#include "kernels/cuda/common.cuh"

constexpr uint32_t digit_bits = 11, bins = 1U << digit_bits;

// This lies in shared memory. Sums of 64 bits are kept in halves, for which atomics are native.
struct select_memory {
    uint64_t reduce[32];
    uint32_t low[bins], high[bins];
};

// Calls visit(id, score) for ids first, first + step, ... below end.
template <typename Visit>
__device__ void each_score(const float *scores, uint32_t first, uint32_t end, uint32_t step,
                           Visit visit) {
    constexpr uint32_t together = 8; // loads in flight
    for (; first < end; first += together * step) {
        float values[together];
#pragma unroll
        for (uint32_t i = 0; i < together; i++)
            values[i] = scores[min(first + i * step, end - 1)];
#pragma unroll
        for (uint32_t i = 0; i < together; i++)
            if (first + i * step < end)
                visit(first + i * step, values[i]);
    }
}

struct score_row {
    float *scores;
    uint32_t count;

    template <typename Visit>
    __device__ void each(Visit visit) const {
        each_score(scores, threadIdx.x, count, blockDim.x, visit);
    }
};

// Returns the first of `count` items at which the running sum of size(item) exceeds `goal`, or 0 if
// there is none. It reduces `goal` by the sum before that item.
template <typename Size>
__device__ uint32_t locate(uint32_t count, uint64_t &goal, Size size) {
    uint32_t each = GL_CEIL_DIV(count, blockDim.x);
    uint32_t item = threadIdx.x * each;
    uint64_t own = 0;
    for (uint32_t i = item; i < min(item + each, count); i++)
        own += size(i);
    uint64_t before = block_scan(own).before;
    bool holds = before <= goal && goal - before < own;
    for (; holds && before + size(item) <= goal; item++)
        before += size(item);
    goal -= block_reduce(holds ? before : 0, max_op());
    return (uint32_t)block_reduce(holds ? (uint64_t)item : 0, max_op());
}

// Returns the key at which the sum of size(score), from the largest score down, exceeds `goal`.
template <typename Size>
__device__ uint32_t select_key(const score_row &row, uint64_t goal, Size size) {
    select_memory *shared = shared_memory<select_memory>();
    uint64_t found = 0;
    for (int shift = 2 * digit_bits; shift >= 0; shift -= digit_bits) {
        for (uint32_t bin = threadIdx.x; bin < bins; bin += blockDim.x)
            shared->low[bin] = shared->high[bin] = 0;
        __syncthreads();
        row.each([&](uint32_t /*id*/, float score) {
            uint32_t digits = ~order_key(score) >> shift; // inverted, so the largest comes first
            uint64_t amount = digits >> digit_bits == found ? size(score) : 0;
            if (amount) {
                uint64_t sum = amount + atomicAdd(&shared->low[digits % bins], (uint32_t)amount);
                if (sum >> 32)
                    atomicAdd(&shared->high[digits % bins], (uint32_t)(sum >> 32));
            }
        });
        __syncthreads();
        found = found << digit_bits | locate(bins, goal, [&](uint32_t bin) {
                    return (uint64_t)shared->high[bin] << 32 | shared->low[bin];
                });
    }
    return ~(uint32_t)found;
}

#endif
