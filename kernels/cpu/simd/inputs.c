/* inputs.c: brings activations into the form in which they meet each kind of weights. */
#include "kernels/cpu/simd/matrix.h"

/* Rounds up to GL_SCALE_COLS values to int16, and returns what one unit is worth. That is a power
 * of two, so BF16 values down to 1/128 of the largest stay exact. */
INLINE float round_to_integers(char *to, const void *from, gl_dtype act, size_t count) {
    enum { MANTISSA_BITS = 23, BIAS = 127, INTEGER_BITS = 14, NOT_FINITE = 255 };
    vec_i32 sizes = {0};
#pragma GCC unroll 16
    for (size_t i = 0; i < count; i += LANES)
        sizes = vec_larger_int(sizes, (vec_i32)vec_read(from, act, i, count) & INT32_MAX);
    int32_t largest = (INTEGER_BITS + 1) << MANTISSA_BITS;
    for (int lane = 0; lane < LANES; lane++)
        largest = GL_MAX(largest, sizes[lane]);
    int32_t exponent = largest >> MANTISSA_BITS;
    int32_t unit = (exponent - INTEGER_BITS) << MANTISSA_BITS;
    int32_t inverse = (2 * BIAS << MANTISSA_BITS) - unit;
    vec factor = vec_of_word(&inverse);
#pragma GCC unroll 16
    for (size_t i = 0; i < count; i += PANEL) {
        vec high = i + LANES < count ? vec_read(from, act, i + LANES, count) : vec_of(0);
        vec_store(to + i * sizeof(int16_t),
                  vec_round_to_shorts(vec_read(from, act, i, count) * factor, high * factor));
    }
    return exponent == NOT_FINITE ? NAN : vec_of_word(&unit)[0];
}

INLINE float amplify(char *to, const void *from, gl_dtype act, size_t count) {
#pragma GCC unroll 16
    for (size_t i = 0; i < count; i += LANES)
        vec_store(to + i * sizeof(float), vec_read(from, act, i, count) * FP8_GAIN);
    return FP8_GAIN;
}

INLINE float stage_scaled(char *to, gl_dtype weights, const void *from, gl_dtype act, size_t col,
                          size_t count) {
    from = element_at(from, act, col);
    return weights == GL_INT8 ? round_to_integers(to + col * sizeof(int16_t), from, act, count)
                              : amplify(to + col * sizeof(float), from, act, count);
}

static void stage_for_quantized(char *to, gl_dtype weights, const void *from, gl_dtype act,
                                size_t count) {
    float *scale = (float *)(to + DEPTH_BYTES);
    /* The common case is compiled on its own, with no tails. */
    for (size_t col = 0; col < count; col += GL_SCALE_COLS)
        *scale++ =
            act == GL_BF16 && count - col >= GL_SCALE_COLS
                ? stage_scaled(to, weights, from, GL_BF16, col, GL_SCALE_COLS)
                : stage_scaled(to, weights, from, act, col, GL_MIN(GL_SCALE_COLS, count - col));
}

void GL_PATH(stage_inputs)(char *to, const gl_product *rows, gl_dtype act, const gl_matrix *matrix,
                           size_t first_col, size_t end_col) {
    size_t depth = matrix_depth(matrix, act), block_bytes = (size_t)rows->rows * STAGED_STRIDE;
    for (size_t r = 0; r < rows->rows; r++) {
        size_t start = (rows->in_rows ? rows->in_rows[r] : r) * rows->in_stride;
        char *staged = to + r * STAGED_STRIDE;
        for (size_t col = first_col; col < end_col; col += depth, staged += block_bytes) {
            const void *from = element_at(rows->in, act, start + col);
            size_t count = GL_MIN(depth, end_col - col);
            if (gl_is_quantized(matrix->dtype))
                stage_for_quantized(staged, matrix->dtype, from, act, count);
            else
                stage_row(staged, operand_dtype(act, matrix->dtype), from, act, count);
        }
    }
}
