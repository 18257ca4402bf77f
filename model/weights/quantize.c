/* The loops have no remainder and no branch, so that the compiler vectorises them. */
#include "model/weights/quantize.h"

#include "base/memory.h"
#include "base/vector_clones.h"
#include "kernels/ops.h"

enum { BLOCK = 128, SIZE_BITS = 0x7FFFFFFF, INFINITY_BITS = 0x7F800000 };
#define BLOCK_INLINE static inline __attribute__((always_inline))

#define CHOICE(id, text, ...) [GL_QUANTIZE_##id] = {(text), GL_##id},
static const struct {
    const char *name;
    gl_dtype dtype;
} CHOICES[] = {[GL_QUANTIZE_NONE] = {.name = "none"}, GL_WEIGHT_FORMATS(CHOICE)};

static bool names_a_format(gl_quantize quantize) {
    return quantize != GL_QUANTIZE_NONE && (size_t)quantize < GL_COUNT(CHOICES);
}

const char *gl_quantize_name(gl_quantize quantize) {
    return CHOICES[names_a_format(quantize) ? quantize : GL_QUANTIZE_NONE].name;
}

gl_dtype gl_quantize_dtype(gl_quantize quantize, gl_dtype otherwise) {
    return names_a_format(quantize) ? CHOICES[quantize].dtype : otherwise;
}

BLOCK_INLINE int32_t bits_of(float value) {
    int32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

BLOCK_INLINE float float_of(int32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Returns the largest magnitude. Magnitudes order as their bits do, and a NaN comes last. */
BLOCK_INLINE float largest_size(const float *values, size_t count) {
    int32_t largest = 0;
    for (size_t i = 0; i < count; i++)
        largest = GL_MAX(largest, bits_of(values[i]) & SIZE_BITS);
    return float_of(largest);
}

/* Adding 1.5 * 2^23 leaves the nearest integer in the low bits. */
BLOCK_INLINE void encode_int8(const float *restrict values, size_t count, float factor,
                              uint8_t *restrict out) {
    for (size_t i = 0; i < count; i++)
        out[i] = (uint8_t)bits_of(values[i] * factor + 0x1.8p23F);
}

/* Adding 2^20 times a size's power of two rounds it to 3 bits of fraction, which are left in the
 * low bits. Sizes under 2^-6 have the spacing of that octave. 0x7E is the largest code, and 0x7F
 * NaN. */
BLOCK_INLINE void encode_fp8(const float *restrict values, size_t count, float factor,
                             uint8_t *restrict out) {
    for (size_t i = 0; i < count; i++) {
        int32_t bits = bits_of(values[i] * factor), size = bits & SIZE_BITS;
        int32_t exponent = GL_MAX(size >> 23, 127 - 6);
        uint32_t rounder = (uint32_t)(exponent + 20) << 23;
        int32_t steps = bits_of(float_of(size) + float_of((int32_t)rounder)) & 0xFF;
        int32_t code = GL_MIN(((exponent - (127 - 6)) << 3) + steps, 0x7E);
        out[i] = (uint8_t)(code | (size > INFINITY_BITS) | (int32_t)((uint32_t)bits >> 31 << 7));
    }
}

/* Quantizes a whole group, which is number `index` of its row. Returns its scale. */
BLOCK_INLINE float quantize_group(gl_dtype dtype, const float *restrict values, size_t index,
                                  uint8_t *restrict codes, uint8_t *staged, gl_staged_offsets at) {
    GL_CHOOSES_AMONG_DTYPES(4);
    gl_format_traits format = gl_format_of(dtype);
    float scale = largest_size(values, format.group) / (dtype == GL_FP8 ? GL_FP8_LARGEST : 127.0F);
    float factor = scale > 0x1p-120F ? 1 / scale : 0;
    if (dtype == GL_FP8)
        encode_fp8(values, format.group, factor, codes);
    else
        encode_int8(values, format.group, factor, codes);
    gl_store(staged + at.scales, format.scale_dtype, index, scale);
    return scale;
}

BLOCK_INLINE bool quantize_row(gl_dtype dtype, const float *values, size_t count, uint8_t *staged,
                               gl_staged_offsets at) {
    size_t group = gl_format_of(dtype).group;
    bool finite = true;
    for (size_t i = 0; i < count; i += group) {
        uint8_t *codes = staged + at.codes + gl_code_bytes(dtype, i);
        float scale;
        if (count - i >= group) {
            scale = quantize_group(dtype, values + i, i / group, codes, staged, at);
        } else {
            float rest[BLOCK] = {0};
            uint8_t rest_codes[BLOCK];
            memcpy(rest, values + i, (count - i) * sizeof *rest);
            scale = quantize_group(dtype, rest, i / group, rest_codes, staged, at);
            memcpy(codes, rest_codes, gl_code_bytes(dtype, count - i));
        }
        finite &= bits_of(scale) < INFINITY_BITS;
    }
    return finite;
}

/* Each format gets a copy of the loops, in which its traits are constants. */
GL_WIDEST_VECTORS bool gl_quantize_row(gl_dtype dtype, const float *values, size_t count,
                                       void *staged, gl_staged_offsets at) {
#define QUANTIZE(id, name, bits, group, scale, ...)                                                \
    static_assert((group) <= BLOCK, "a row's last group is padded in a block");                    \
    static_assert((scale) == GL_F32 || (scale) == GL_BF16, "gl_store writes no other scales");     \
    if (dtype == GL_##id)                                                                          \
        return quantize_row(GL_##id, values, count, staged, at);
    GL_WEIGHT_FORMATS(QUANTIZE)
    return false;
}

GL_WIDEST_VECTORS static void encode_fp8_block(const float *restrict values, float factor,
                                               uint8_t *restrict out) {
    encode_fp8(values, BLOCK, factor, out);
}

void gl_quantize_to_fp8(const float *values, size_t count, float scale, uint8_t *out) {
    size_t whole = count / BLOCK * BLOCK;
    for (size_t i = 0; i < whole; i += BLOCK)
        encode_fp8_block(values + i, 1 / scale, out + i);
    float rest[BLOCK] = {0};
    uint8_t codes[BLOCK];
    memcpy(rest, values + whole, (count - whole) * sizeof *rest);
    encode_fp8_block(rest, 1 / scale, codes);
    memcpy(out + whole, codes, count - whole);
}

typedef gl_bf16 unaligned_bf16 __attribute__((aligned(1)));
typedef float unaligned_float __attribute__((aligned(1)));

GL_WIDEST_VECTORS void gl_widen_bf16(const void *restrict values, size_t count,
                                     float *restrict out) {
    const unaligned_bf16 *bf16s = values;
    size_t whole = count / BLOCK * BLOCK;
    for (size_t i = 0; i < whole; i++)
        out[i] = gl_bf16_to_f32(bf16s[i]);
    for (size_t i = whole; i < count; i++)
        out[i] = gl_bf16_to_f32(bf16s[i]);
}

GL_WIDEST_VECTORS void gl_round_to_bf16(const void *restrict values, size_t count,
                                        gl_bf16 *restrict out) {
    const unaligned_float *floats = values;
    size_t whole = count / BLOCK * BLOCK;
    for (size_t i = 0; i < whole; i++)
        out[i] = gl_f32_to_bf16(floats[i]);
    for (size_t i = whole; i < count; i++)
        out[i] = gl_f32_to_bf16(floats[i]);
}
