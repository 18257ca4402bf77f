// quantized.cuh: converts quantized weights to BF16. That holds every INT8 and E4M3 value exactly,
// so tensor cores take them unscaled, and the scales multiply f32 sums.
#ifndef GL_CUDA_QUANTIZED_CUH
#define GL_CUDA_QUANTIZED_CUH
#include "kernels/cuda/common.cuh"

// The kernels take formats with a byte for each code, and an f32 scale for each batch of k.
constexpr uint32_t scale_depth = 128;

template <gl_dtype Dtype>
constexpr bool has_byte_codes = gl_format_of(Dtype).bits == 8 &&
                                gl_format_of(Dtype).group
                                    == scale_depth &&gl_format_of(Dtype).scale_dtype == GL_F32
                                && !gl_format_of(Dtype).zero_point;

#define GL_CHECK_FORMAT(id, ...)                                                                   \
    static_assert(has_byte_codes<GL_##id>, "teach the CUDA products this format");
GL_WEIGHT_FORMATS(GL_CHECK_FORMAT)
#undef GL_CHECK_FORMAT

// Returns bytes 2 * half and 2 * half + 1 of `word` as a pair of BF16. E4M3's NaN becomes 480.
template <gl_dtype Dtype>
__device__ inline uint32_t widen_pair(uint32_t word, uint32_t half) {
    GL_CHOOSES_AMONG_DTYPES(4);
    if constexpr (Dtype == GL_INT8) {
        // 128 plus the low seven bits, less 128, or less 256 if the sign is set.
        uint32_t pair = __byte_perm(word, 0x43, half ? 0x4342 : 0x4140);
        return fma_bf16_pairs(pair & 0xFF80FF80, 0xBF80BF80, pair & 0xFF7FFF7F);
    } else {
        // The fields go to BF16's places, and 2^120 makes up the bias, for subnormals too. They are
        // moved by multiplying, since the unit for logic has half the rate and is the busier.
        uint32_t pair = __byte_perm(word, 0, half ? 0x4342 : 0x4140);
        return fma_bf16_pairs(pair * 16 + (pair & 0x00800080) * 240, 0x7B807B80, 0x80008000);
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
