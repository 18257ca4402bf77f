// nccl_wait.cuh: how a kernel waits for a peer.
//
// A kernel that waits calls start_next_kernel only afterwards. Otherwise the kernels behind it
// could fill the GPU, and keep out the other stream's, for which the peer may be waiting.
#ifndef GL_PARALLEL_TRANSPORT_NCCL_WAIT_CUH
#define GL_PARALLEL_TRANSPORT_NCCL_WAIT_CUH
#include "parallel/transport/nccl_ptx.cuh"
#include "parallel/transport/nccl_stores.h"

__device__ inline bool has_failed(const gl_wait_limit &limit) {
    return *static_cast<const volatile uint64_t *>(limit.failed) != 0;
}

// Spins until `arrived` returns true, and returns whether it did. The host learns of a failure.
template <typename Test>
__device__ inline bool await_peer(const gl_wait_limit &limit, uint32_t rank, Test arrived) {
    constexpr uint64_t patient_nanoseconds = 100000; // between two looks across the bus
    if (arrived())
        return true;
    uint64_t began = global_nanoseconds();
    for (uint64_t looked = began; !arrived(); pause_for_peer()) {
        uint64_t now = global_nanoseconds();
        if (now - looked < patient_nanoseconds)
            continue;
        looked = now;
        if (has_failed(limit))
            return false;
        if (now - began > limit.nanoseconds || load_acquire(&limit.board->stop)) {
            store_release(&limit.board->gave_up, 1 + (uint64_t)rank);
            store_release(limit.failed, 1);
            return false;
        }
    }
    return true;
}

#endif
