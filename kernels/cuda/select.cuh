// select.cuh: a block finds the k-th largest of a row of scores, by radix selection.
#ifndef GL_CUDA_SELECT_CUH
#define GL_CUDA_SELECT_CUH
#include "kernels/cuda/common.cuh"

constexpr uint32_t digit_bits = 11, bins = 1U << digit_bits;

// Sums of 64 bits are kept in halves, for which atomics in shared memory are native.
struct histogram {
    uint32_t low[bins], high[bins];

    // A whole block calls this one.
    __device__ void clear() {
        for (uint32_t bin = threadIdx.x; bin < bins; bin += blockDim.x)
            low[bin] = high[bin] = 0;
    }

    __device__ void add(uint32_t bin, uint64_t amount) {
        if (!amount)
            return;
        uint64_t sum = amount + atomicAdd(&low[bin], (uint32_t)amount);
        uint32_t carried = (uint32_t)(sum >> 32);
        if (carried)
            atomicAdd(&high[bin], carried);
    }

    __device__ uint64_t at(uint32_t bin) const { return (uint64_t)high[bin] << 32 | low[bin]; }
};

// This lies in shared memory.
struct select_memory {
    uint64_t reduce[32];
    histogram sizes;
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
    histogram &sizes = shared_memory<select_memory>()->sizes;
    uint64_t found = 0;
    for (int shift = 2 * digit_bits; shift >= 0; shift -= digit_bits) {
        sizes.clear();
        __syncthreads();
        row.each([&](uint32_t /*id*/, float score) {
            uint32_t digits = ~order_key(score) >> shift; // inverted, so the largest comes first
            sizes.add(digits % bins, digits >> digit_bits == found ? size(score) : 0);
        });
        __syncthreads();
        found =
            found << digit_bits | locate(bins, goal, [&](uint32_t bin) { return sizes.at(bin); });
    }
    return ~(uint32_t)found;
}

#endif
