/* vectors.c: the twins of AVX-512. */
#include <immintrin.h>
#include <math.h>
#include <string.h>

typedef int32_t words __attribute__((vector_size(64)));
typedef uint16_t shorts __attribute__((vector_size(64)));
typedef uint8_t bytes __attribute__((vector_size(64)));

__m128i _mm_loadu_si128(const void *from) {
    __m128i value;
    memcpy(&value, from, sizeof value);
    return value;
}

__m256 _mm256_set_m128(__m128 high, __m128 low) {
    return __builtin_shufflevector(low, high, 0, 1, 2, 3, 4, 5, 6, 7);
}

/* The upper half is undefined. */
__m512 _mm512_castps256_ps512(__m256 low) {
    __m512 whole;
    for (int i = 0; i < 16; i++)
        whole[i] = i < 8 ? low[i] : NAN;
    return whole;
}

__m512 _mm512_insertf32x8(__m512 into, __m256 half, int which) {
    memcpy((char *)&into + which * sizeof half, &half, sizeof half);
    return into;
}

__m512i _mm512_set1_epi8(char value) {
    return (__m512i)((uint8_t)value + (bytes){0});
}

__attribute__((target_clones("fma", "default"))) static void
fuse(const float *restrict a, const float *restrict b, float *restrict c) {
    for (int i = 0; i < 16; i++)
        c[i] = fmaf(a[i], b[i], c[i]);
}

__m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
    fuse((const float *)&a, (const float *)&b, (float *)&c);
    return c;
}

__m512 _mm512_max_ps(__m512 a, __m512 b) {
    for (int i = 0; i < 16; i++)
        a[i] = a[i] > b[i] ? a[i] : b[i];
    return a;
}

__m512i _mm512_max_epi32(__m512i a, __m512i b) {
    words first = (words)a, second = (words)b;
    for (int i = 0; i < 16; i++)
        first[i] = first[i] > second[i] ? first[i] : second[i];
    return (__m512i)first;
}

__m512i _mm512_min_epu8(__m512i a, __m512i b) {
    bytes first = (bytes)a, second = (bytes)b;
    for (int i = 0; i < 64; i++)
        first[i] = first[i] < second[i] ? first[i] : second[i];
    return (__m512i)first;
}

__m512i _mm512_cvtepu8_epi32(__m128i values) {
    typedef uint8_t narrow __attribute__((vector_size(16)));
    return (__m512i) __builtin_convertvector((narrow)values, words);
}

__m512i _mm512_cvtepu16_epi32(__m256i values) {
    typedef uint16_t narrow __attribute__((vector_size(32)));
    return (__m512i) __builtin_convertvector((narrow)values, words);
}

__m512i _mm512_permutexvar_epi16(__m512i indexes, __m512i table) {
    shorts chosen;
    for (int i = 0; i < 32; i++)
        chosen[i] = ((shorts)table)[((shorts)indexes)[i] % 32];
    return (__m512i)chosen;
}

uint16_t _mm512_movepi32_mask(__m512i values) {
    unsigned mask = 0;
    for (int i = 0; i < 16; i++)
        mask |= (unsigned)(((words)values)[i] < 0) << i;
    return (uint16_t)mask;
}
