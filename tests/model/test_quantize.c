/* The conversions to 8 bits, against a search of the format's values. */
#include "tests/model/scratch.h"

#include <math.h>

#include "base/random.h"
#include "model/weights/quantize.h"

enum { ALL_BF16 = 1 << 16 };

static uint8_t nearest_fp8(float value) {
    uint8_t best = 0;
    double size = fmin(fabs((double)value), GL_FP8_LARGEST);
    for (uint8_t code = 1; code < 0x7F; code++) {
        double gain = fabs(gl_fp8_to_f32(best) - size) - fabs(gl_fp8_to_f32(code) - size);
        if (gain > 0 || (gain == 0 && code % 2 == 0))
            best = code;
    }
    return best | (signbit(value) ? 0x80 : 0);
}

static void every_bf16_becomes_the_nearest_fp8(void **state) {
    (void)state;
    static gl_bf16 bf16s[ALL_BF16];
    static float values[ALL_BF16];
    static uint8_t codes[ALL_BF16];
    for (size_t i = 0; i < ALL_BF16; i++)
        bf16s[i] = (gl_bf16)i;
    gl_widen_bf16(bf16s, ALL_BF16, values);
    gl_quantize_to_fp8(values, ALL_BF16 - 1, 1, codes);
    for (size_t i = 0; i < ALL_BF16 - 1; i++)
        if (isnan(gl_bf16_to_f32(bf16s[i])))
            assert_true(isnan(gl_fp8_to_f32(codes[i])));
        else
            assert_int_equal(codes[i], nearest_fp8(gl_bf16_to_f32(bf16s[i])));
}

/* Blocks of very different sizes, one of zeros, and a last one that is not whole. */
enum { GROUP = 128, COLS = 3 * GROUP + 5 };
static const float BOUNDS[] = {1e-6F, 0, 3e4F, 1};

static void each_block_uses_the_whole_range(gl_dtype dtype) {
    float values[COLS], staged[COLS], largest[GL_COUNT(BOUNDS)] = {0};
    gl_staged_offsets at = gl_staged_row(dtype, 1, COLS, 0);
    const uint8_t *codes = (const uint8_t *)staged;
    const float *scales = staged + at.scales / sizeof(float);
    for (size_t i = 0; i < COLS; i++)
        values[i] = gl_bf16_to_f32(gl_random_weight(1, i, BOUNDS[i / GROUP]));
    assert_true(gl_quantize_row(dtype, values, COLS, staged, at));
    for (size_t i = 0; i < COLS; i++) {
        size_t block = i / GROUP;
        float held = dtype == GL_FP8 ? gl_fp8_to_f32(codes[i]) : (float)(int8_t)codes[i];
        double spacing = dtype == GL_FP8 ? fmax(fabs((double)held) / 8, 0x1p-9) : 1;
        expect_near(held * scales[block], values[i], 0.5001 * spacing * scales[block]);
        largest[block] = fmaxf(largest[block], fabsf(held));
    }
    for (size_t i = 0; i < GL_COUNT(BOUNDS); i++)
        expect_near(largest[i], BOUNDS[i] == 0 ? 0 : dtype == GL_FP8 ? GL_FP8_LARGEST : 127, 0);
    values[COLS - 1] = -INFINITY;
    assert_false(gl_quantize_row(dtype, values, COLS, staged, at));
}

static void rows_are_scaled_block_by_block(void **state) {
    (void)state;
    each_block_uses_the_whole_range(GL_INT8);
    each_block_uses_the_whole_range(GL_FP8);
}

/* Users type these names, and result files keep a hash of them. */
static void formats_keep_their_names_and_sizes(void **state) {
    (void)state;
    assert_string_equal(GL_QUANTIZE_CHOICES, "none|int8|fp8");
    assert_string_equal(gl_quantize_name(GL_QUANTIZE_NONE), "none");
    assert_string_equal(gl_quantize_name(GL_QUANTIZE_INT8), "int8");
    assert_string_equal(gl_quantize_name(GL_QUANTIZE_FP8), "fp8");
    assert_int_equal(gl_quantize_dtype(GL_QUANTIZE_FP8, GL_BF16), GL_FP8);
    assert_int_equal(gl_weight_row_bytes(GL_BF16, 129), 2 * 129);
    assert_int_equal(gl_weight_row_bytes(GL_INT8, 129), 129 + 2 * sizeof(float));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_bf16_becomes_the_nearest_fp8),
        cmocka_unit_test(rows_are_scaled_block_by_block),
        cmocka_unit_test(formats_keep_their_names_and_sizes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
