/* curves.h: activations, exponentials and sines of a vector. */
#ifndef GL_KERNELS_CPU_SIMD_CURVES_H
#define GL_KERNELS_CPU_SIMD_CURVES_H
#include "kernels/cpu/simd/vector.h"

/* The coefficients run from the highest power down. */
INLINE vec vec_polynomial(vec x, const float *coefficients, size_t count) {
    vec sum = vec_of(coefficients[0]);
#pragma GCC unroll 16
    for (size_t i = 1; i < count; i++)
        sum = vec_fma(sum, x, vec_of(coefficients[i]));
    return sum;
}

/* 2^x for x up to 127, within 2e-7 of its size. Exact at 0, and zero from -127 down. */
INLINE vec vec_exp2(vec x) {
    static const float fit[] = {0.00132647273F, 0.00967151299F, 0.0555073358F,
                                0.240222424F,   0.693147004F,   1};
    const vec rounder = vec_of(0x1.8p23F + 127); /* as in vec_exp */
    x = vec_max(vec_of(-127), x);
    vec shifted = x + rounder, rest = x - (shifted - rounder);
    return vec_polynomial(rest, fit, GL_COUNT(fit)) * (vec)((vec_u32)shifted << 23);
}

/* x * sigmoid(gate) */
INLINE vec vec_gated(vec x, vec gate) {
    /* The cap keeps the quotient from being subnormal, which is slow. */
    vec power = -vec_max(vec_of(-64), gate * (float)M_LOG2E);
    return x / (1 + vec_exp2(power));
}

/* A gated matrix and `activate` both use this, since their bits must agree. */
INLINE vec vec_silu(vec x) {
    return vec_gated(x, x);
}

/* A NaN stays a NaN, so that a broken model fails and does not give plausible text. */
INLINE vec vec_relu(vec x) {
    return vec_max(vec_of(0), x);
}

INLINE float sigmoid(float x) {
    return 1 / (1 + expf(-x));
}

INLINE half_f64 nearest_whole(half_f64 x) {
    return x + 0x1.8p52 - 0x1.8p52;
}

/* The angle is reduced in f64, so a late position is as exact as an early one. */
INLINE void vec_sincos(vec angle, vec *sine, vec *cosine) {
    static const float sines[] = {1.0F / 362880, -1.0F / 5040, 1.0F / 120, -1.0F / 6, 1};
    static const float cosines[] = {-1.0F / 3628800, 1.0F / 40320, -1.0F / 720,
                                    1.0F / 24,       -0.5F,        1};
    vec_f64 whole = f64_of(angle);
    half_f64 quarters[2] = {whole.low * M_2_PI, whole.high * M_2_PI}, rests[2];
    for (int half = 0; half < 2; half++) {
        half_f64 nearest = nearest_whole(quarters[half]);
        rests[half] = (quarters[half] - nearest) * M_PI_2;
        quarters[half] = nearest - 4 * nearest_whole(nearest * 0.25);
    }
    vec rest = f64_to_vec((vec_f64){rests[0], rests[1]}), square = rest * rest;
    vec_u32 quarter = (vec_u32)(f64_to_vec((vec_f64){quarters[0], quarters[1]}) + 0x1.8p23F);
    vec odd = rest * vec_polynomial(square, sines, GL_COUNT(sines));
    vec even = vec_polynomial(square, cosines, GL_COUNT(cosines));
    vec_i32 swapped = (quarter & 1) == 1;
    *sine = (vec)((vec_u32)vec_select(swapped, even, odd) ^ (quarter & 2) << 30);
    *cosine = (vec)((vec_u32)vec_select(swapped, odd, even) ^ ((quarter + 1) & 2) << 30);
}

#endif
