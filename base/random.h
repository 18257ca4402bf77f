/* random.h: counter-based random numbers, the same on every host and device. */
#ifndef GL_BASE_RANDOM_H
#define GL_BASE_RANDOM_H
#include "base/dtype.h"

/* SplitMix64's finaliser. */
GL_INLINE uint64_t gl_mix(uint64_t x) {
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9ULL;
    x = (x ^ x >> 27) * 0x94D049BB133111EBULL;
    return x ^ x >> 31;
}

/* Number `index` of the sequence that `key` names. Nearby keys give unrelated sequences. */
GL_INLINE uint64_t gl_random(uint64_t key, uint64_t index) {
    return gl_mix(gl_mix(key) + (index + 1) * 0x9E3779B97F4A7C15ULL);
}

/* Element `index` of a random tensor: uniform within +-bound, and exact in BF16.
 * Four neighbours share one draw, so that bulk fills can hash a quarter as often. */
GL_INLINE gl_bf16 gl_random_weight(uint64_t key, uint64_t index, float bound) {
    int16_t bits = (int16_t)(gl_random(key, index / 4) >> (index % 4 * 16));
    return gl_f32_to_bf16((float)bits * (bound / 32768.0F));
}

/* Byte `index` of a random 8-bit tensor. Eight neighbours share one draw. It is never -128, and as
 * FP8 it is finite, and one of the four octaves below 32. */
GL_INLINE uint8_t gl_random_quantized(uint64_t key, uint64_t index, gl_dtype dtype) {
    GL_CHOOSES_AMONG_DTYPES(4);
    uint8_t bits = (uint8_t)(gl_random(key, index / 8) >> (index % 8 * 8));
    return dtype == GL_FP8 ? (bits & 0x9FU) | 0x40U : bits | 1U;
}

/* The scale that gives the values of gl_random_quantized about the spread of gl_random_weight. */
GL_INLINE float gl_random_scale(gl_dtype dtype, float bound) {
    GL_CHOOSES_AMONG_DTYPES(4);
    return bound / (dtype == GL_FP8 ? 24.0F : 128.0F);
}

#endif
