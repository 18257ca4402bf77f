/* immintrin.h: software twins of the AVX-512 and AMX intrinsics that the AMX path uses.
 *
 * This takes the place of the compiler's header, so the path's own source runs on any host. Each
 * twin is written from Intel's manual. An intrinsic with no twin fails to compile. */
#ifndef GL_TESTS_KERNELS_AMX_TWIN_IMMINTRIN_H
#define GL_TESTS_KERNELS_AMX_TWIN_IMMINTRIN_H
#include <stddef.h>
#include <stdint.h>

typedef float __m128 __attribute__((vector_size(16)));
typedef float __m256 __attribute__((vector_size(32)));
typedef float __m512 __attribute__((vector_size(64)));
typedef long long __m128i __attribute__((vector_size(16)));
typedef long long __m256i __attribute__((vector_size(32)));
typedef long long __m512i __attribute__((vector_size(64)));

__m128i _mm_loadu_si128(const void *from);
__m256 _mm256_set_m128(__m128 high, __m128 low);
__m512 _mm512_castps256_ps512(__m256 low);
__m512 _mm512_insertf32x8(__m512 into, __m256 half, int which);
__m512i _mm512_set1_epi8(char value);
__m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c);
__m512 _mm512_max_ps(__m512 a, __m512 b);
__m512i _mm512_max_epi32(__m512i a, __m512i b);
__m512i _mm512_min_epu8(__m512i a, __m512i b);
__m512i _mm512_cvtepu8_epi32(__m128i values);
__m512i _mm512_cvtepu16_epi32(__m256i values);
__m512i _mm512_permutexvar_epi16(__m512i indexes, __m512i table);
uint16_t _mm512_movepi32_mask(__m512i values);

void _tile_loadconfig(const void *config);
void _tile_zero(int tile);
void _tile_loadd(int tile, const void *from, size_t stride);
#define _tile_stream_loadd _tile_loadd
void _tile_stored(int tile, void *to, size_t stride);
void _tile_dpbf16ps(int sums, int a, int b);
void _tile_dpbssd(int sums, int a, int b);
void _tile_dpbusd(int sums, int a, int b);

#endif
