// nccl_ptx.cuh: the instructions that only the links' kernels use.
// Like kernels/cuda/ptx.cuh, this file has a twin in the emulated GPU.
#ifndef GL_PARALLEL_TRANSPORT_NCCL_PTX_CUH
#define GL_PARALLEL_TRANSPORT_NCCL_PTX_CUH
#include <stdint.h>

// Returns a time that all multiprocessors share.
__device__ inline uint64_t global_nanoseconds() {
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

// What a peer wrote before it stored the value that this returns can be read afterwards.
__device__ inline uint64_t load_acquire(const uint64_t *from) {
    uint64_t value;
    asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
    return value;
}

// Stores the value after this thread's earlier writes, and those that it has seen by a barrier.
__device__ inline void store_release(uint64_t *to, uint64_t value) {
    asm volatile("st.release.sys.u64 [%0], %1;" : : "l"(to), "l"(value) : "memory");
}

// Orders this thread's writes and reads as other GPUs see them.
__device__ inline void fence_system() {
    __threadfence_system();
}

// Stores into this GPU's memory or a peer's.
template <typename T>
__device__ inline void store_anywhere(T *to, T value) {
    *to = value;
}

// Comes between two looks at what a peer will write.
__device__ inline void pause_for_peer() {
    __nanosleep(32);
}

#endif
