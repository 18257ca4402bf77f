/* dtype.h: the number formats that devices compute with. Kernels include this too. */
#ifndef GL_BASE_DTYPE_H
#define GL_BASE_DTYPE_H
#include <assert.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifdef __CUDACC__
#define GL_INLINE static inline __host__ __device__
#else
#define GL_INLINE static inline
#endif

/* The 8-bit formats only store weights, beside their scales. GL_FP8 is E4M3, which has no infinity.
 */
typedef enum { GL_BF16, GL_F32, GL_INT8, GL_FP8, GL_DTYPE_COUNT } gl_dtype;
typedef uint16_t gl_bf16;

/* Put this beside a choice among dtypes that ends in a plain `else`. A new dtype then fails to
 * compile there, where it would otherwise be read as an old one. */
#define GL_CHOOSES_AMONG_DTYPES(count)                                                             \
    static_assert(GL_DTYPE_COUNT == (count), "teach this place the new dtype, then raise the "     \
                                             "count")

/* This is for arrays and tables, which take whole bytes. kernels/formats.h sizes a matrix. */
GL_INLINE size_t gl_dtype_size(gl_dtype dtype) {
    GL_CHOOSES_AMONG_DTYPES(4);
    return dtype == GL_BF16 ? 2 : dtype == GL_F32 ? 4 : 1;
}

GL_INLINE float gl_bf16_to_f32(gl_bf16 value) {
    uint32_t bits = (uint32_t)value << 16;
    float result;
    memcpy(&result, &bits, sizeof result);
    return result;
}

/* Rounds to nearest, ties to even; a NaN stays a NaN. */
GL_INLINE gl_bf16 gl_f32_to_bf16(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    if ((bits & 0x7FFFFFFFU) > 0x7F800000U)
        return 0x7FFF;
    return (gl_bf16)((bits + 0x7FFFU + (bits >> 16 & 1U)) >> 16);
}

GL_INLINE float gl_fp8_to_f32(uint8_t value) {
    uint32_t size = value & 0x7FU;
    float result =
        size < 8 ? (float)size / 512 : gl_bf16_to_f32((gl_bf16)((size + (120 << 3)) << 4));
    return size == 0x7F ? gl_bf16_to_f32(0x7FFF) : value & 0x80U ? -result : result;
}

/* gl_load and gl_store take only GL_BF16 and GL_F32. */
GL_INLINE float gl_load(const void *values, gl_dtype dtype, size_t index) {
    return dtype == GL_BF16 ? gl_bf16_to_f32(((const gl_bf16 *)values)[index])
                            : ((const float *)values)[index];
}

GL_INLINE void gl_store(void *values, gl_dtype dtype, size_t index, float value) {
    if (dtype == GL_BF16)
        ((gl_bf16 *)values)[index] = gl_f32_to_bf16(value);
    else
        ((float *)values)[index] = value;
}

#endif
