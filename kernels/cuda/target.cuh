// target.cuh: what the running kernel was compiled for, which may be less than its GPU can do.
// Like ptx.cuh, this file has a twin in the emulated GPU.
#ifndef GL_CUDA_TARGET_CUH
#define GL_CUDA_TARGET_CUH
#include "kernels/cuda/ptx.cuh"

// Returns 90 for sm_90, and so on.
__device__ inline uint32_t compiled_capability() {
#ifdef __CUDA_ARCH__
    return __CUDA_ARCH__ / 10;
#else
    return 0;
#endif
}

__device__ inline bool compiled_with_wgmma() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    return true;
#else
    return false;
#endif
}

#endif
