// half.cuh: inline PTX for F16 operands, which are as fast as BF16 and eight times as exact, but
// only between 2^-14 and 2^15. The emulated GPU has a twin of this file.
#ifndef GL_CUDA_HALF_CUH
#define GL_CUDA_HALF_CUH
#include "kernels/cuda/ptx.cuh"

// Does what `mma` does, from F16.
__device__ inline void mma_f16(float (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Rounds two values to F16, with `low` in the low half.
__device__ inline uint32_t pack_f16(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

#endif
