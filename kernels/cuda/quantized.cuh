// quantized.cuh: converts quantized weights to BF16. That holds every INT8 and E4M3 value exactly,
// so tensor cores take them unscaled, and the scales multiply f32 sums.
#ifndef GL_CUDA_QUANTIZED_CUH
#define GL_CUDA_QUANTIZED_CUH
#include "kernels/cuda/common.cuh"

// Returns bytes 2 * half and 2 * half + 1 of `word` as a pair of BF16. E4M3's NaN becomes 480.
template <gl_dtype Dtype>
__device__ inline uint32_t widen_pair(uint32_t word, uint32_t half) {
    GL_CHOOSES_AMONG_DTYPES(4);
    if constexpr (Dtype == GL_INT8) {
        // 128 plus the low seven bits, less 128, or less 256 if the sign is set.
        uint32_t low = __byte_perm(word, 0, half ? 0x4342 : 0x4140);
        return fma_bf16_pairs((low & 0x007F007F) | 0x43004300, 0x3F803F80,
                              (low & 0x00800080) | 0xC300C300);
    } else {
        // The fields go to BF16's places, and 2^120 makes up the bias, for subnormals too.
        uint32_t high = __byte_perm(word, 0, half ? 0x3424 : 0x1404);
        return fma_bf16_pairs((high & 0x80008000) | (high >> 4 & 0x07F007F0), 0x7B807B80,
                              0x80008000);
    }
}

// Converts the eight weights in two words.
template <gl_dtype Dtype>
__device__ inline uint4 widen_chunk(uint32_t first, uint32_t second) {
    return {widen_pair<Dtype>(first, 0), widen_pair<Dtype>(first, 1), widen_pair<Dtype>(second, 0),
            widen_pair<Dtype>(second, 1)};
}

__device__ inline float widen_one(uint8_t value, gl_dtype dtype) {
    GL_CHOOSES_AMONG_DTYPES(4);
    return dtype == GL_INT8 ? (float)(int8_t)value : gl_fp8_to_f32(value);
}

#endif
