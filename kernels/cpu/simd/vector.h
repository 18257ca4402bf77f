/* vector.h: loads, stores and arithmetic on vectors of LANES floats. */
#ifndef GL_KERNELS_CPU_SIMD_VECTOR_H
#define GL_KERNELS_CPU_SIMD_VECTOR_H
#include <math.h>

#include "base/memory.h"
#include "kernels/cpu/simd/isa.h"

INLINE vec vec_of(float value) {
    return value - (vec){0};
}

/* Puts the same bits in each lane, even if they are no float. */
INLINE vec vec_of_word(const void *word) {
    uint32_t bits;
    memcpy(&bits, word, sizeof bits);
    return (vec)(bits | (vec_u32){0});
}

INLINE vec vec_load(const void *from) {
    vec value;
    memcpy(&value, from, sizeof value);
    return value;
}

INLINE void vec_store(void *to, vec value) {
    memcpy(to, &value, sizeof value);
}

INLINE vec vec_select(vec_i32 mask, vec chosen, vec otherwise) {
    return (vec)((mask & (vec_i32)chosen) | (~mask & (vec_i32)otherwise));
}

INLINE float vec_largest(vec value) {
    if (LANES > 8)
        value = vec_max(VEC_SWAP(value, 8), value);
    if (LANES > 4)
        value = vec_max(VEC_SWAP(value, 4), value);
    value = vec_max(VEC_SWAP(value, 2), value);
    return vec_max(VEC_SWAP(value, 1), value)[0];
}

/* Returns the sum of each vector's lanes. */
INLINE vec_quad vec_sum_four(vec a, vec b, vec c, vec d) {
    vec_i32 lane;
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++)
        lane[i] = i;
    vec_i32 odd = (lane & 1) != 0, late = (lane & 2) != 0;
    vec crossed = vec_select(odd, a, b), first = vec_select(odd, b, a) + VEC_SWAP(crossed, 1);
    crossed = vec_select(odd, c, d);
    vec second = vec_select(odd, d, c) + VEC_SWAP(crossed, 1);
    crossed = vec_select(late, first, second);
    vec sums = vec_select(late, second, first) + VEC_SWAP(crossed, 2);
    if (LANES > 8)
        sums += VEC_SWAP(sums, 8);
    if (LANES > 4)
        sums += VEC_SWAP(sums, 4);
    return (vec_quad){sums[0], sums[1], sums[2], sums[3]};
}

INLINE float vec_sum(vec value) {
    float sum = 0;
    for (int lane = 0; lane < LANES; lane++)
        sum += value[lane];
    return sum;
}

/* Does gl_f32_to_bf16, into the low half of each lane. */
INLINE vec_u32 vec_round_to_bf16(vec value) {
    vec_u32 bits = (vec_u32)value;
    vec_u32 rounded = (bits + 0x7FFFU + (bits >> 16 & 1U)) >> 16;
    vec same = value;
    vec_i32 is_nan = value != same;
    return (vec_u32)vec_select(is_nan, (vec)(0x7FFFU | (vec_u32){0}), (vec)rounded);
}

INLINE vec vec_pair_up(vec first, vec second) {
    return (vec)(vec_round_to_bf16(first) | vec_round_to_bf16(second) << 16);
}

/* Loads the elements from `at` on of an array of `count`, with `filler` in the lanes past its
 * end. */
INLINE vec vec_read_or(const void *array, gl_dtype dtype, size_t at, size_t count, float filler) {
    if (__builtin_expect(count - at < LANES, 0)) {
        float tail[LANES];
        for (size_t lane = 0; lane < LANES; lane++)
            tail[lane] = at + lane < count ? gl_load(array, dtype, at + lane) : filler;
        return vec_load(tail);
    }
    if (dtype == GL_F32)
        return vec_load((const float *)array + at);
    vec_bf16 bf16;
    memcpy(&bf16, (const gl_bf16 *)array + at, sizeof bf16);
    return vec_widen(bf16);
}

INLINE vec vec_read(const void *array, gl_dtype dtype, size_t at, size_t count) {
    return vec_read_or(array, dtype, at, count, 0);
}

/* Stores the elements from `at` on, and leaves out the lanes past the array's end. */
INLINE void vec_write(void *array, gl_dtype dtype, size_t at, size_t count, vec value) {
    if (__builtin_expect(count - at < LANES, 0)) {
        float tail[LANES];
        vec_store(tail, value);
        for (size_t lane = 0; at + lane < count; lane++)
            gl_store(array, dtype, at + lane, tail[lane]);
    } else if (dtype == GL_F32) {
        vec_store((float *)array + at, value);
    } else {
        vec_bf16 bf16 = __builtin_convertvector(vec_round_to_bf16(value), vec_bf16);
        memcpy((gl_bf16 *)array + at, &bf16, sizeof bf16);
    }
}

typedef double half_f64 __attribute__((vector_size(sizeof(vec))));
typedef float half_f32 __attribute__((vector_size(sizeof(vec) / 2)));

/* This is LANES doubles in two halves, because compilers keep a single vector of that size in
 * memory. */
typedef struct {
    half_f64 low, high;
} vec_f64;

INLINE vec_f64 f64_of(vec value) {
    typedef double whole_f64 __attribute__((vector_size(sizeof(vec_f64))));
    union {
        whole_f64 whole;
        vec_f64 halves;
    } converted = {__builtin_convertvector(value, whole_f64)};
    return converted.halves;
}

INLINE vec f64_to_vec(vec_f64 value) {
    half_f32 halves[2] = {__builtin_convertvector(value.low, half_f32),
                          __builtin_convertvector(value.high, half_f32)};
    return vec_load(halves);
}

INLINE vec_f64 f64_add(vec_f64 a, vec_f64 b) {
    return (vec_f64){a.low + b.low, a.high + b.high};
}

INLINE double f64_sum(vec_f64 value) {
    double sum = 0;
    for (int lane = 0; lane < LANES / 2; lane++)
        sum += value.low[lane] + value.high[lane];
    return sum;
}

INLINE vec_f64 f64_read(const double *array, size_t at, size_t count) {
    double tail[LANES];
    const double *from = array + at;
    if (__builtin_expect(count - at < LANES, 0)) {
        memset(tail, 0, sizeof tail);
        from = memcpy(tail, from, (count - at) * sizeof(double));
    }
    return (vec_f64){(half_f64)vec_load(from), (half_f64)vec_load(from + LANES / 2)};
}

INLINE void f64_write(double *array, size_t at, size_t count, vec_f64 value) {
    double tail[LANES];
    double *to = count - at < LANES ? tail : array + at;
    vec_store(to, (vec)value.low);
    vec_store(to + LANES / 2, (vec)value.high);
    if (__builtin_expect(to == tail, 0))
        memcpy(array + at, tail, (count - at) * sizeof(double));
}

INLINE void *element_at(const void *array, gl_dtype dtype, size_t index) {
    return (char *)array + index * gl_dtype_size(dtype);
}

/* Returns e^x within 2 units in the last place from -87 to 88, zero below, and e^88 above. It is
 * exact at 0. */
INLINE vec vec_exp(vec x) {
    vec_i32 vanishes = x < -87.0F;
    x = vec_select(x > 88.0F, vec_of(88.0F), x);
    /* Adding this rounds to an integer n, and leaves n + 127 in the low bits: 2^n's exponent. */
    const vec rounder = vec_of(0x1.8p23F + 127);
    vec shifted = vec_fma(x, vec_of((float)M_LOG2E), rounder), n = shifted - rounder;
    vec rest = vec_fma(n, vec_of(-0.693359375F), x); /* ln 2 in two parts */
    rest = vec_fma(n, vec_of(2.12194440e-4F), rest);
    static const float series[] = {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1, 1};
    vec sum = vec_of(1.0F / 5040);
#pragma GCC unroll 16
    for (size_t i = 0; i < GL_COUNT(series); i++)
        sum = vec_fma(sum, rest, vec_of(series[i]));
    return vec_select(vanishes, vec_of(0), sum * (vec)((vec_u32)shifted << 23));
}

#endif
