/* Products with 8-bit weights at the edges that the kernel table's random data never reaches. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "kernels/cpu_paths.h"
#include "kernels/device.h"

enum { OUTS = 3, GROUP = 128, COLS = 2 * GROUP, FP8_ONE = 0x38, FP8_NAN = 0xFF };

/* One row of input, and weights whose scales are all 1. */
typedef struct {
    float in[COLS];
    uint8_t weights[OUTS][COLS];
    float out[OUTS];
} product;

static gl_matrix place(gl_device *device, gl_dtype dtype, uint32_t rows, const void *codes) {
    gl_matrix matrix = {.groups = 1, .rows = rows, .cols = COLS, .dtype = dtype};
    gl_error err;
    assert_int_equal(
        device->allocate(device, device->matrix_bytes(device, &matrix), &matrix.data, &err), GL_OK);
    char *staged = memcpy(device->staging(device), codes, (size_t)rows * COLS);
    for (size_t i = 0; i < (size_t)rows * COLS / GROUP; i++)
        gl_store(staged + gl_staged_row(dtype, rows, COLS, 0).scales, GL_F32, i, 1);
    device->write_rows(device, &matrix, 0, 0, rows, staged);
    return matrix;
}

/* The inputs are rounded to the device's dtype first. */
static void apply(gl_device *device, const gl_matrix *matrix, const float *in, float *out) {
    _Alignas(16) char inputs[COLS * sizeof *in];
    for (size_t i = 0; i < COLS; i++)
        gl_store(inputs, device->dtype, i, in[i]);
    device->matmul(device, GL_STREAM_MAIN,
                   &(gl_matmul_op){out, inputs, matrix, 1, .epilogue = GL_STORE_F32});
}

static void multiply(gl_device *device, gl_dtype dtype, product *p) {
    gl_matrix matrix = place(device, dtype, OUTS, p->weights);
    apply(device, &matrix, p->in, p->out);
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

/* A product with this matrix gives back its inputs, as they were rounded. */
static gl_matrix place_fp8_identity(gl_device *device) {
    static uint8_t codes[COLS][COLS];
    for (size_t i = 0; i < COLS; i++)
        codes[i][i] = FP8_ONE;
    gl_matrix matrix = place(device, GL_FP8, COLS, codes);
    matrix.fp8_inputs = true;
    return matrix;
}

/* The values are those with 5 bits from 2^-12 to 448, and so every FP8 value and every tie, each
 * with its neighbours in the device's dtype. Their group's largest makes the scale 1, then a number
 * that rounds, and then the least that there is. */
static void rounds_inputs_to_fp8_as_the_reference_does(void **state) {
    enum { FIRST = (127 - 12) << 4, COUNT = 3 * (((127 + 8) << 4) + 12 - FIRST) };
    static const struct { float largest, gain; } groups[] = {{448, 1}, {-500, 1}, {448, 0x1p-110F}};
    gl_device *device = *state, *reference;
    gl_device_options options = {.kind = GL_DEVICE_REFERENCE, .dtype = device->dtype};
    gl_error err;
    assert_int_equal(gl_device_open(&options, &reference, &err), GL_OK);
    gl_matrix ours = place_fp8_identity(device), theirs = place_fp8_identity(reference);
    uint32_t unit = device->dtype == GL_BF16 ? 1 << 16 : 1;
    for (size_t g = 0; g < GL_COUNT(groups); g++)
        for (uint32_t next = 0; next < COUNT;) {
            float in[COLS] = {0}, got[COLS], want[COLS];
            for (size_t i = 0; i < COLS && next < COUNT; i++) {
                if (i % GROUP == 0) {
                    in[i] = groups[g].largest;
                } else {
                    uint32_t bits = ((FIRST + next / 3) << 19) + next % 3 * unit - unit;
                    memcpy(&in[i], &bits, sizeof bits);
                    in[i] *= next++ % 4 ? 1 : -1;
                }
                in[i] *= groups[g].gain;
            }
            apply(device, &ours, in, got);
            apply(reference, &theirs, in, want);
            for (size_t i = 0; i < COLS; i++)
                if (!(fabsf(got[i] - want[i]) <= 0x1p-22F * fabsf(want[i])))
                    fail_msg("%a became %a, not %a", in[i], got[i], want[i]);
        }
    reference->close(reference);
}

static void rounds_zeros_to_zeros_and_what_is_not_finite_to_nan(void **state) {
    gl_matrix identity = place_fp8_identity(*state);
    float in[COLS] = {0}, out[COLS];
    apply(*state, &identity, in, out);
    assert_true(out[0] == 0 && out[COLS - 1] == 0);
    const float bad[] = {NAN, -NAN, INFINITY, -INFINITY};
    for (size_t i = 0; i < GL_COUNT(bad); i++) {
        in[COLS - 5] = bad[i];
        apply(*state, &identity, in, out);
        assert_true(isnan(out[0]) && isnan(out[COLS - 5]));
    }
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
        cmocka_unit_test(rounds_inputs_to_fp8_as_the_reference_does),
        cmocka_unit_test(rounds_zeros_to_zeros_and_what_is_not_finite_to_nan),
    };
    const char *const paths[] = {GL_CPU_PATH_NAMES};
    int failed = 0, tried = 0;
    for (size_t i = 0; i < 2 * GL_COUNT(paths); i++) {
        gl_device_options options = {
            .kind = GL_DEVICE_CPU, .dtype = i % 2 ? GL_BF16 : GL_F32, .threads = 1};
        gl_error err;
        setenv("GRAMLINE_CPU", paths[i / 2], 1);
        if (gl_device_open(&options, &current_path, &err) != GL_OK)
            continue;
        failed += cmocka_run_group_tests_name(paths[i / 2], tests, lend_device, NULL);
        tried++;
        current_path->close(current_path);
    }
    return failed || !tried;
}
