// nccl_copy.cuh: copies of rows of bytes, which may have any size and begin anywhere.
#ifndef GL_PARALLEL_TRANSPORT_NCCL_COPY_CUH
#define GL_PARALLEL_TRANSPORT_NCCL_COPY_CUH
#include "kernels/cuda/common.cuh"
#include "parallel/transport/nccl_ptx.cuh"

// All the rows together have less than 4 GiB.
struct row_copy {
    char *to;
    const char *from;
    size_t to_stride, from_stride;
    uint32_t width, rows;
};

// The loads pass the L1 cache by, which does not see what another GPU writes. Several are made
// before the first store, so that their latencies overlap.
template <typename Unit>
__device__ inline void copy_units(const row_copy &copy, uint32_t thread, uint32_t threads) {
    constexpr uint32_t depth = 4;
    uint32_t across = copy.width / (uint32_t)sizeof(Unit);
    uint32_t units = across * copy.rows;
    for (uint32_t first = thread; first < units; first += depth * threads) {
        Unit values[depth] = {};
#pragma unroll
        for (uint32_t i = 0; i < depth; i++)
            if (uint32_t at = first + i * threads; at < units)
                values[i] = __ldcg(
                    reinterpret_cast<const Unit *>(copy.from + at / across * copy.from_stride) +
                    at % across);
#pragma unroll
        for (uint32_t i = 0; i < depth; i++)
            if (uint32_t at = first + i * threads; at < units)
                store_anywhere(reinterpret_cast<Unit *>(copy.to + at / across * copy.to_stride) +
                                   at % across,
                               values[i]);
    }
}

// Does the part of a copy that falls to one of `threads` threads.
__device__ inline void copy_rows(const row_copy &copy, uint32_t thread, uint32_t threads) {
    size_t low_bits = reinterpret_cast<uintptr_t>(copy.to) |
                      reinterpret_cast<uintptr_t>(copy.from) | copy.to_stride | copy.from_stride |
                      copy.width;
    if (low_bits % sizeof(uint4) == 0)
        copy_units<uint4>(copy, thread, threads);
    else if (low_bits % sizeof(uint32_t) == 0)
        copy_units<uint32_t>(copy, thread, threads);
    else
        copy_units<unsigned char>(copy, thread, threads);
}

#endif
