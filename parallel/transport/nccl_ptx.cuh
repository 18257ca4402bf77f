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

#endif
