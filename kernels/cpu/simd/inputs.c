/* inputs.c: brings activations into the form in which they meet each kind of weights. */
#include "kernels/cpu/simd/matrix.h"

enum { MANTISSA_BITS = 23, BIAS = 127, NOT_FINITE = 255 };

/* A group is the inputs that meet one scale of each row of weights. They get a scale of their own,
 * which each function below returns. */
typedef struct {
    char *row; /* the staged row, in which they start at `col` */
    size_t col;
    const void *from;
    gl_dtype act;
    size_t count;
} input_group;

INLINE vec read_inputs(input_group group, size_t at) {
    return at < group.count ? vec_read(group.from, group.act, at, group.count) : vec_of(0);
}

/* Returns the bits of the largest magnitude, or of `least`. A NaN is the largest of all. */
INLINE int32_t largest_bits(input_group group, int32_t least) {
    vec_i32 sizes = {0};
#pragma GCC unroll 16
    for (size_t i = 0; i < group.count; i += LANES)
        sizes = vec_larger_int(sizes, (vec_i32)read_inputs(group, i) & INT32_MAX);
    for (int lane = 0; lane < LANES; lane++)
        least = GL_MAX(least, sizes[lane]);
    return least;
}

/* AMX has no products of int16, so it gets their high bytes, and half a row later their low ones.
 */
INLINE void store_split_shorts(char *to, vec values) {
    typedef uint8_t vec_u8 __attribute__((vector_size(LANES)));
    vec_i32 rounded = (vec_i32)(values + 0x1.8p23F); /* the sum's low half is the integer */
    rounded += rounded == 0x4B408000;                /* and 2^15 becomes the largest int16 */
    vec_u8 high = __builtin_convertvector(rounded >> 8, vec_u8);
    vec_u8 low = __builtin_convertvector(rounded, vec_u8);
    memcpy(to, &high, LANES);
    memcpy(to + DEPTH_BYTES / 2, &low, LANES);
}

/* Rounds to int16. The scale is a power of two, so BF16 values down to 1/128 of the largest stay
 * exact. */
INLINE float stage_for_int8(input_group group) {
    enum { INTEGER_BITS = 14 };
    int32_t exponent = largest_bits(group, (INTEGER_BITS + 1) << MANTISSA_BITS) >> MANTISSA_BITS;
    int32_t unit = (exponent - INTEGER_BITS) << MANTISSA_BITS;
    int32_t inverse = (2 * BIAS << MANTISSA_BITS) - unit;
    vec factor = vec_of_word(&inverse);
#pragma GCC unroll 16
    for (size_t i = 0; i < group.count; i += PANEL) {
        vec first = read_inputs(group, i) * factor, second = read_inputs(group, i + LANES) * factor;
        if (HAS_AMX) {
            store_split_shorts(group.row + group.col + i, first);
            store_split_shorts(group.row + group.col + i + LANES, second);
        } else {
            vec_store(group.row + (group.col + i) * sizeof(int16_t),
                      vec_round_to_shorts(first, second));
        }
    }
    return exponent == NOT_FINITE ? NAN : vec_of_word(&unit)[0];
}

/* Adding 2^20 times a size's power of two rounds it to 3 bits of fraction. Sizes under 2^-6 have
 * the spacing of that octave. */
INLINE vec round_to_fp8(vec values) {
    vec_i32 size = (vec_i32)values & INT32_MAX, sign = (vec_i32)values ^ size;
    vec_i32 octave = vec_larger_int(size & NOT_FINITE << MANTISSA_BITS, (vec_i32)vec_of(0x1p-6F));
    vec rounder = (vec)octave * 0x1p20F;
    return (vec)((vec_i32)((vec)size + rounder - rounder) | sign);
}

/* Stores values that BF16 holds exactly. Each four come out in the order 0, 2, 1, 3, which is how
 * AMX gets the FP8 weights of a word. */
INLINE void store_crossed_bf16(char *to, vec values) {
    typedef uint64_t fours __attribute__((vector_size(sizeof(vec_bf16))));
    fours bf16 = (fours) __builtin_convertvector((vec_u32)values >> 16, vec_bf16);
    fours difference = (bf16 ^ bf16 >> 16) & 0xFFFF0000U;
    bf16 ^= difference | difference << 16;
    memcpy(to, &bf16, sizeof bf16);
}

/* With `rounds`, this follows the rule for `fp8_inputs` in ops.h. */
INLINE float stage_for_fp8(input_group group, bool rounds) {
    bool in_amx = operand_dtype(group.act, GL_FP8) == GL_BF16;
    float scale = 1;
    if (rounds) {
        int32_t largest = largest_bits(group, (BIAS - 100) << MANTISSA_BITS);
        bool finite = largest >> MANTISSA_BITS != NOT_FINITE;
        scale = finite ? vec_of_word(&largest)[0] / GL_FP8_LARGEST : NAN;
    }
    float factor = 1 / scale;
#pragma GCC unroll 16
    for (size_t i = 0; i < group.count; i += LANES) {
        vec values = read_inputs(group, i);
        if (rounds)
            values = round_to_fp8(values * factor);
        if (in_amx)
            store_crossed_bf16(group.row + (group.col + i) * sizeof(gl_bf16), values);
        else
            vec_store(group.row + (group.col + i) * sizeof(float), values * FP8_GAIN);
    }
    return in_amx ? scale : scale * FP8_GAIN;
}

INLINE float stage_group(input_group group, gl_dtype weights, bool fp8_inputs) {
    if (weights == GL_INT8)
        return stage_for_int8(group);
    return fp8_inputs ? stage_for_fp8(group, true) : stage_for_fp8(group, false);
}

INLINE void stage_groups(char *to, gl_dtype weights, bool fp8_inputs, const void *from,
                         gl_dtype act, size_t count) {
    const size_t size = gl_format_of(weights).group;
    assert(!fp8_inputs || size == GL_INPUT_GROUP);
    float *scale = (float *)(to + DEPTH_BYTES);
    for (size_t col = 0; col < count; col += size) {
        const void *start = element_at(from, act, col);
        /* The common case is compiled on its own, with no tails. */
        if (act == GL_BF16 && count - col >= size)
            *scale++ =
                stage_group((input_group){to, col, start, GL_BF16, size}, weights, fp8_inputs);
        else
            *scale++ = stage_group((input_group){to, col, start, act, GL_MIN(size, count - col)},
                                   weights, fp8_inputs);
    }
}

static void stage_for_quantized(char *to, const gl_matrix *matrix, const void *from, gl_dtype act,
                                size_t count) {
    GL_CHOOSES_AMONG_DTYPES(4);
    if (matrix->dtype == GL_INT8)
        stage_groups(to, GL_INT8, false, from, act, count);
    else
        stage_groups(to, GL_FP8, matrix->fp8_inputs, from, act, count);
}

void GL_PATH(stage_inputs)(char *to, const gl_product *band, gl_dtype act, const gl_matrix *matrix,
                           size_t first_row, size_t end_row) {
    size_t depth = matrix_depth(matrix, act), block_bytes = (size_t)band->rows * STAGED_STRIDE;
    for (size_t r = first_row; r < end_row; r++) {
        size_t start = (band->in_rows ? band->in_rows[r] : r) * band->in_stride;
        char *staged = to + r * STAGED_STRIDE;
        for (size_t col = 0; col < matrix->cols; col += depth, staged += block_bytes) {
            const void *from = element_at(band->in, act, start + col);
            size_t count = GL_MIN(depth, matrix->cols - col);
            if (gl_is_quantized(matrix->dtype))
                stage_for_quantized(staged, matrix, from, act, count);
            else
                stage_row(staged, operand_dtype(act, matrix->dtype), from, act, count);
        }
    }
}
