// rounding.cuh: rounds a product's inputs to FP8, as gl_matrix.fp8_inputs specifies.
#ifndef GL_CUDA_ROUNDING_CUH
#define GL_CUDA_ROUNDING_CUH
#include "kernels/cuda/common.cuh"
#include "kernels/cuda/wgmma.cuh"

constexpr uint32_t group_lanes = GL_INPUT_GROUP / 8;

// Brings the group that sixteen lanes hold into FP8's range, and returns its scale. That is NaN if
// a value is not finite. The whole warp calls this.
__device__ inline float scale_to_fp8(pack<8> &values) {
    // Magnitudes order as their bits do, and NaN is then the largest.
    uint32_t largest = __float_as_uint(0x1p-100F);
    for (float value : values.at)
        largest = max(largest, __float_as_uint(value) & 0x7FFFFFFFU);
    largest = warp_reduce<group_lanes>(largest, [](uint32_t a, uint32_t b) { return max(a, b); });
    float scale = largest < 0x7F800000U ? __uint_as_float(largest) / GL_FP8_LARGEST : NAN;
    float factor = 1.0F / scale;
    for (float &value : values.at)
        value = __fmul_rn(value, factor);
    return scale;
}

// Adding a number whose last place is FP8's step at this size leaves the rounding to the adder.
__device__ inline float nearest_fp8(float value) {
    float power = __uint_as_float(__float_as_uint(value) & 0x7F800000U);
    float large = fmaxf(power, 0x1p-6F) * 0x1p20F;
    return copysignf(__fadd_rn(fabsf(value), large) - large, value);
}

// This needs sm_90a.
__device__ inline void store_fp8(void *to, size_t index, const pack<8> &values) {
    const float *v = values.at;
    *reinterpret_cast<uint2 *>(static_cast<uint8_t *>(to) + index) = {
        pack_e4m3(v[0], v[1], v[2], v[3]), pack_e4m3(v[4], v[5], v[6], v[7])};
}

#endif
