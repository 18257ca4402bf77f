/* Products with 8-bit weights at the edges that the kernel table's random data never reaches. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "kernels/device.h"

enum { OUTS = 3, GROUP = 128, COLS = 2 * GROUP, FP8_ONE = 0x38, FP8_NAN = 0xFF };

/* One row of input, and weights whose scales are all 1. */
typedef struct {
    float in[COLS];
    uint8_t weights[OUTS][COLS];
    float out[OUTS];
} product;

static void multiply(gl_device *device, gl_dtype dtype, product *p) {
    gl_matrix matrix = {.groups = 1, .rows = OUTS, .cols = COLS, .dtype = dtype};
    gl_error err;
    assert_int_equal(
        device->allocate(device, device->matrix_bytes(device, &matrix), &matrix.data, &err), GL_OK);
    for (uint32_t row = 0; row < OUTS; row++) {
        static const float scales[] = {1, 1};
        char *staged = memcpy(device->staging(device), p->weights[row], COLS);
        memcpy(staged + gl_staged_row(dtype, 1, COLS, 0).scales, scales, sizeof scales);
        device->write_rows(device, &matrix, 0, row, 1, staged);
    }
    device->matmul(device, GL_STREAM_MAIN,
                   &(gl_matmul_op){p->out, p->in, &matrix, 1, .epilogue = GL_STORE_F32});
}

static void reads_every_finite_fp8_value(void **state) {
    for (int bits = 0; bits < 256; bits++) {
        product p = {0};
        p.in[bits % 4] = 1;
        p.weights[1][bits % 4] = (uint8_t)bits;
        multiply(*state, GL_FP8, &p);
        if ((bits & 0x7F) != 0x7F)
            assert_true(p.out[1] == gl_fp8_to_f32((uint8_t)bits));
    }
}

static void keeps_an_fp8_nan_to_its_own_row(void **state) {
    product p = {.in = {2}, .weights = {{FP8_ONE}, {FP8_ONE}, {FP8_ONE}}};
    p.weights[1][COLS - 2] = FP8_NAN;
    multiply(*state, GL_FP8, &p);
    assert_true(p.out[0] == 2 && isnan(p.out[1]) && p.out[2] == 2);
}

static void passes_on_inputs_that_are_not_finite(void **state) {
    const float bad[] = {NAN, -NAN, INFINITY, -INFINITY};
    for (size_t i = 0; i < 2 * GL_COUNT(bad); i++) {
        product p = {.in = {1}};
        memset(p.weights, FP8_ONE, sizeof p.weights);
        p.in[COLS - 5] = bad[i / 2];
        multiply(*state, i % 2 ? GL_FP8 : GL_INT8, &p);
        assert_false(isfinite(p.out[0]));
    }
}

/* These inputs round up to 2^15, which int16 does not hold. */
static void adds_the_largest_integers_without_overflow(void **state) {
    for (int sign = -1; sign <= 1; sign += 2) {
        product p;
        for (size_t i = 0; i < COLS; i++)
            p.in[i] = (float)sign * nextafterf(2, 0);
        memset(p.weights, 127, sizeof p.weights);
        multiply(*state, GL_INT8, &p);
        assert_true(fabsf(p.out[0] / (float)(sign * 2 * 127 * COLS) - 1) < 1e-4F);
    }
}

/* An outlier costs the other columns of its own block little, and the next block nothing. */
static void rounds_each_block_of_inputs_on_its_own(void **state) {
    product p = {.in = {1000, 0.125F}, .weights = {{1}, {0, 3}}};
    p.in[GROUP] = 0x1p-80F;
    p.weights[2][GROUP] = 5;
    multiply(*state, GL_INT8, &p);
    assert_true(p.out[0] == 1000 && p.out[1] == 0.375F && p.out[2] == 5 * 0x1p-80F);
}

static void gives_zeros_for_zeros(void **state) {
    product p = {.out = {1}};
    memset(p.weights, 127, sizeof p.weights);
    multiply(*state, GL_INT8, &p);
    assert_true(p.out[0] == 0);
}

static gl_device *current_path;

static int lend_device(void **state) {
    *state = current_path;
    return 0;
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(reads_every_finite_fp8_value),
        cmocka_unit_test(keeps_an_fp8_nan_to_its_own_row),
        cmocka_unit_test(passes_on_inputs_that_are_not_finite),
        cmocka_unit_test(adds_the_largest_integers_without_overflow),
        cmocka_unit_test(rounds_each_block_of_inputs_on_its_own),
        cmocka_unit_test(gives_zeros_for_zeros),
    };
    const char *const paths[] = {"avx512", "avx2", "portable"};
    const gl_device_options options = {.kind = GL_DEVICE_CPU, .dtype = GL_F32, .threads = 1};
    int failed = 0, tried = 0;
    for (size_t i = 0; i < GL_COUNT(paths); i++) {
        gl_error err;
        setenv("GRAMLINE_CPU", paths[i], 1);
        if (gl_device_open(&options, &current_path, &err) != GL_OK)
            continue;
        failed += cmocka_run_group_tests_name(paths[i], tests, lend_device, NULL);
        tried++;
        current_path->close(current_path);
    }
    return failed || !tried;
}
