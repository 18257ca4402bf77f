/* isa.h: all that differs between instruction sets. The rest of this folder is written once, with
 * the compiler's vector operators and these few functions.
 *
 * GL_PATH gives a name to what one file of a path shares with the others. TILE_ROWS is how many
 * rows of two vectors of sums fit in the registers. */
#ifndef GL_KERNELS_CPU_SIMD_ISA_H
#define GL_KERNELS_CPU_SIMD_ISA_H
#include <stdbool.h>

#include "base/dtype.h"

#if defined(GL_AMX)
#define GL_PATH(name) gl_amx_##name
enum { LANES = 16, TILE_ROWS = 12, HAS_BF16_DOT = true, HAS_AMX = true };
#elif defined(GL_AVX512)
#define GL_PATH(name) gl_avx512_##name
enum { LANES = 16, TILE_ROWS = 12, HAS_BF16_DOT = true, HAS_AMX = false };
#elif defined(GL_AVX512F)
#define GL_PATH(name) gl_avx512f_##name
enum { LANES = 16, TILE_ROWS = 12, HAS_BF16_DOT = false, HAS_AMX = false };
#elif defined(GL_AVX2)
#define GL_PATH(name) gl_avx2_##name
enum { LANES = 8, TILE_ROWS = 6, HAS_BF16_DOT = false, HAS_AMX = false };
#else
#define GL_PATH(name) gl_portable_##name
enum { LANES = 4, TILE_ROWS = 4, HAS_BF16_DOT = false, HAS_AMX = false };
#endif

#if defined(GL_AMX) || defined(GL_AVX512) || defined(GL_AVX512F)
#define GL_ANY_AVX512
#endif
#if defined(GL_ANY_AVX512) || defined(GL_AVX2)
#include <immintrin.h>
#endif

#define INLINE static inline __attribute__((always_inline))

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t vec_i32 __attribute__((vector_size(4 * LANES))); /* comparisons give 0 or -1 */
typedef int16_t vec_i16 __attribute__((vector_size(4 * LANES)));
typedef uint32_t vec_u32 __attribute__((vector_size(4 * LANES)));
typedef uint64_t vec_u64 __attribute__((vector_size(4 * LANES)));
typedef float vec_quad __attribute__((vector_size(16)));
typedef uint16_t vec_bf16 __attribute__((vector_size(2 * LANES)));

/* A word is 32 bits: one f32, or a pair of BF16 with the first in the low half. */
INLINE vec first_of_pairs(vec pairs) {
    return (vec)((vec_u32)pairs << 16);
}

INLINE vec second_of_pairs(vec pairs) {
    return (vec)((vec_u32)pairs & 0xFFFF0000U);
}

/* This is second_of_pairs for a loop that has no register left for the mask. */
INLINE vec vec_clear_low_halves(vec pairs) {
#if defined(GL_AVX2)
    static const vec_i32 mask = {~0xFFFF, ~0xFFFF, ~0xFFFF, ~0xFFFF,
                                 ~0xFFFF, ~0xFFFF, ~0xFFFF, ~0xFFFF};
    __asm__("vpand %1, %0, %0" : "+x"(pairs) : "m"(mask));
    return pairs;
#else
    return second_of_pairs(pairs);
#endif
}

/* a * b + c */
INLINE vec vec_fma(vec a, vec b, vec c) {
#if defined(GL_ANY_AVX512)
    return _mm512_fmadd_ps(a, b, c);
#elif defined(GL_AVX2)
    return _mm256_fmadd_ps(a, b, c);
#else
    return a * b + c;
#endif
}

/* This is vec_fma for a sum that must stay in its register: given a choice, GCC spills AVX2's. */
INLINE vec vec_accumulate(vec a, vec b, vec sum) {
#if defined(GL_AVX2)
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
#else
    return vec_fma(a, b, sum);
#endif
}

/* Forces both vectors to be computed here. Otherwise GCC shuffles AVX2's sums between registers. */
INLINE void vec_settle(vec *first, vec *second) {
#if defined(GL_AVX2)
    __asm__ volatile("" : "+x"(*first), "+x"(*second));
#else
    (void)first, (void)second;
#endif
}

/* Does vec_accumulate for two vectors of weights. */
INLINE void vec_dot_floats(vec x, vec left, vec right, vec sums[2]) {
#if defined(GL_AVX2)
    __asm__ volatile("vfmadd231ps %3, %2, %0\n vfmadd231ps %4, %2, %1"
                     : "+&x"(sums[0]), "+x"(sums[1])
                     : "x"(x), "x"(left), "x"(right));
#else
    sums[0] = vec_fma(x, left, sums[0]);
    sums[1] = vec_fma(x, right, sums[1]);
#endif
}

/* Returns c plus both products of each pair. That is one instruction where HAS_BF16_DOT, but
 * AMX multiplies all pairs in its tiles. */
INLINE vec vec_dot_pairs(vec a, vec b, vec c) {
#if defined(GL_AVX512)
    return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b);
#else
    c = vec_fma(first_of_pairs(a), first_of_pairs(b), c);
    return vec_fma(second_of_pairs(a), second_of_pairs(b), c);
#endif
}

/* Returns whether vec_dot_shorts can be `fused`. The first CPUs with AVX-512 lack VNNI. */
INLINE bool has_vnni(void) {
#if defined(GL_AVX512F)
    return __builtin_cpu_supports("avx512vnni");
#else
    return HAS_BF16_DOT;
#endif
}

/* Adds both products of each pair of int16 to int32 sums, for two vectors of weights. The sums are
 * exact, so they are the same if `fused`. */
INLINE void vec_dot_shorts(vec x, vec left, vec right, vec sums[2], bool fused) {
    (void)fused;
#if defined(GL_AVX512)
    sums[0] = (vec)_mm512_dpwssd_epi32((__m512i)sums[0], (__m512i)x, (__m512i)left);
    sums[1] = (vec)_mm512_dpwssd_epi32((__m512i)sums[1], (__m512i)x, (__m512i)right);
#elif defined(GL_AVX512F)
    vec product;
    if (fused)
        __asm__ volatile("vpdpwssd %3, %2, %0\n vpdpwssd %4, %2, %1"
                         : "+&v"(sums[0]), "+v"(sums[1])
                         : "v"(x), "v"(left), "v"(right));
    else
        __asm__ volatile("vpmaddwd %4, %3, %2\n vpmaddwd %5, %3, %3\n"
                         "vpaddd %2, %0, %0\n vpaddd %3, %1, %1"
                         : "+v"(sums[0]), "+v"(sums[1]), "=&v"(product), "+&v"(x)
                         : "v"(left), "v"(right));
#elif defined(GL_AVX2)
    vec product;
    __asm__ volatile("vpmaddwd %4, %3, %2\n vpmaddwd %5, %3, %3\n"
                     "vpaddd %2, %0, %0\n vpaddd %3, %1, %1"
                     : "+x"(sums[0]), "+x"(sums[1]), "=&x"(product), "+x"(x)
                     : "x"(left), "x"(right));
#else
    vec_i32 first = (vec_i32)first_of_pairs(x) >> 16, second = (vec_i32)x >> 16;
    for (int i = 0; i < 2; i++) {
        vec weights = i ? right : left;
        vec_i32 low = first * ((vec_i32)first_of_pairs(weights) >> 16);
        vec_i32 high = second * ((vec_i32)weights >> 16);
        sums[i] = (vec)((vec_u32)sums[i] + (vec_u32)low + (vec_u32)high);
    }
#endif
}

/* Rounds 2 * LANES floats to int16, saturating. Each four come out in the order 0, 2, 1, 3. */
INLINE vec vec_round_to_shorts(vec low, vec high) {
#if defined(GL_AMX)
    (void)low, (void)high;
    __builtin_trap(); /* its tiles take bytes */
#elif defined(GL_ANY_AVX512)
    __m512i packed = _mm512_packs_epi32(_mm512_cvtps_epi32(low), _mm512_cvtps_epi32(high));
    packed = _mm512_permutexvar_epi64(_mm512_set_epi64(7, 5, 3, 1, 6, 4, 2, 0), packed);
    return (vec)_mm512_shuffle_epi8(
        packed, _mm512_set4_epi32(0x0F0E0B0A, 0x0D0C0908, 0x07060302, 0x05040100));
#elif defined(GL_AVX2)
    __m256i packed = _mm256_packs_epi32(_mm256_cvtps_epi32(low), _mm256_cvtps_epi32(high));
    packed = _mm256_permute4x64_epi64(packed, 0xD8);
    return (vec)_mm256_shufflehi_epi16(_mm256_shufflelo_epi16(packed, 0xD8), 0xD8);
#else
    vec_i32 rounded[2];
    for (int i = 0; i < 2; i++) {
        /* The sum's last bit is worth 1, so its low half is the integer. */
        rounded[i] = (vec_i32)((i ? high : low) + 0x1.8p23F);
        rounded[i] += rounded[i] == 0x4B408000;
    }
    return (vec)__builtin_shufflevector((vec_i16)rounded[0], (vec_i16)rounded[1], 0, 4, 2, 6, 8, 12,
                                        10, 14);
#endif
}

/* Shifts the high half of each word right by 4, with its sign; the low half may become anything.
 * AVX2 can multiply straight from memory, on other ports than it shifts. */
INLINE vec_i32 vec_sixteenth_by_multiply(vec words) {
#if defined(GL_AVX2)
    return (vec_i32)_mm256_mulhi_epi16((__m256i)words, _mm256_set1_epi16(1 << 12));
#else
    return (vec_i32)words >> 4;
#endif
}

INLINE vec_i32 vec_larger_int(vec_i32 a, vec_i32 b) {
#if defined(GL_ANY_AVX512)
    return (vec_i32)_mm512_max_epi32((__m512i)a, (__m512i)b);
#elif defined(GL_AVX2)
    return (vec_i32)_mm256_max_epi32((__m256i)a, (__m256i)b);
#else
    return (a & (a > b)) | (b & (a <= b));
#endif
}

/* Loads LANES unsigned bytes, one to a lane. */
INLINE vec_i32 vec_load_bytes(const uint8_t *bytes) {
#if defined(GL_ANY_AVX512)
    return (vec_i32)_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)bytes));
#elif defined(GL_AVX2)
    return (vec_i32)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)bytes));
#else
    return (vec_i32){bytes[0], bytes[1], bytes[2], bytes[3]};
#endif
}

INLINE vec vec_widen(vec_bf16 values) {
#if defined(GL_ANY_AVX512)
    return first_of_pairs((vec)_mm512_cvtepu16_epi32((__m256i)values));
#elif defined(GL_AVX2)
    return first_of_pairs((vec)_mm256_cvtepu16_epi32((__m128i)values));
#else
    return first_of_pairs((vec) __builtin_convertvector(values, vec_u32));
#endif
}

/* Returns the larger in each lane, or `best` where either is NaN. */
INLINE vec vec_max(vec value, vec best) {
#if defined(GL_ANY_AVX512)
    return _mm512_max_ps(value, best);
#elif defined(GL_AVX2)
    return _mm256_max_ps(value, best);
#else
    return (vec)(((value > best) & (vec_i32)value) | (~(value > best) & (vec_i32)best));
#endif
}

/* Loads four words from each of LANES / 4 places. */
INLINE vec vec_load_quads(const char *const *places, size_t offset) {
    vec_quad quads[LANES / 4];
#pragma GCC unroll 4
    for (size_t i = 0; i < LANES / 4; i++)
        memcpy(&quads[i], places[i] + offset, sizeof(vec_quad));
#if defined(GL_ANY_AVX512)
    return _mm512_insertf32x8(_mm512_castps256_ps512(_mm256_set_m128(quads[1], quads[0])),
                              _mm256_set_m128(quads[3], quads[2]), 1);
#elif defined(GL_AVX2)
    return _mm256_set_m128(quads[1], quads[0]);
#else
    return quads[0];
#endif
}

/* Each lane takes the lane whose number differs from its own by the constant `bit`. */
#if defined(GL_ANY_AVX512)
#define VEC_SWAP(value, bit)                                                                       \
    __builtin_shufflevector(value, value, SWAPPED_LANES(0, bit), SWAPPED_LANES(4, bit),            \
                            SWAPPED_LANES(8, bit), SWAPPED_LANES(12, bit))
#elif defined(GL_AVX2)
#define VEC_SWAP(value, bit)                                                                       \
    __builtin_shufflevector(value, value, SWAPPED_LANES(0, bit), SWAPPED_LANES(4, bit))
#else
#define VEC_SWAP(value, bit) __builtin_shufflevector(value, value, SWAPPED_LANES(0, bit))
#endif
#define SWAPPED_LANES(first, bit)                                                                  \
    SWAPPED(first, bit), SWAPPED((first) + 1, bit), SWAPPED((first) + 2, bit),                     \
        SWAPPED((first) + 3, bit)
#define SWAPPED(lane, bit) (((lane) ^ (bit)) % LANES)

INLINE bool vec_any(vec_i32 mask) {
#if defined(GL_ANY_AVX512)
    return _mm512_movepi32_mask((__m512i)mask);
#elif defined(GL_AVX2)
    return _mm256_movemask_ps((vec)mask);
#else
    return ((vec_u64)mask)[0] | ((vec_u64)mask)[1];
#endif
}

#endif
