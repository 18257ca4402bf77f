/* Products that cross each path's bands, runs and slabs, which are too large for the kernel table
 * because the emulated GPU runs that too. */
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

typedef struct {
    uint32_t rows, outs, cols;
} shape;

/* The first is deep enough to be taken in slabs, and the second has several runs. The last has more
 * inputs than can be staged at once. */
static const shape shapes[] = {{291, 40, 4200}, {291, 1100, 70}, {5, 70, 33000}, {150, 3, 33000}};
static const gl_dtype dtypes[] = {GL_BF16, GL_INT8, GL_FP8};

typedef struct {
    gl_device *device;
    gl_matrix matrix;
    gl_bf16 *in;
} product;

static void *allocate(gl_device *device, size_t bytes) {
    void *memory = NULL;
    gl_error err;
    assert_int_equal(device->allocate(device, bytes, &memory, &err), GL_OK);
    return memory;
}

static product prepare(gl_device *device, shape size, gl_dtype dtype) {
    product p = {.device = device, .matrix = {1, size.outs, size.cols, .dtype = dtype}};
    p.matrix.data = allocate(device, device->matrix_bytes(device, &p.matrix));
    device->randomize_matrix(device, &p.matrix, 0, 1, 1 / sqrtf((float)size.cols));
    p.in = allocate(device, sizeof *p.in * size.rows * size.cols);
    device->randomize(device, p.in, GL_BF16, (size_t)size.rows * size.cols, 2, 0, 1);
    return p;
}

static const float *multiply(const product *p, size_t first_row, uint32_t rows) {
    float *out = allocate(p->device, sizeof *out * rows * p->matrix.rows);
    gl_matmul_op op = {out, p->in + first_row * p->matrix.cols, &p->matrix, rows,
                       .epilogue = GL_STORE_F32};
    p->device->matmul(p->device, GL_STREAM_MAIN, &op);
    return out;
}

static gl_device *open_device(gl_device_kind kind, const char *path) {
    gl_device_options options = {.kind = kind, .dtype = GL_BF16, .threads = 3, .cpu_path = path};
    gl_device *device = NULL;
    gl_error err;
    gl_device_open(&options, &device, &err);
    return device;
}

static void check_rows(gl_device *device, const product *reference, shape size) {
    product p = prepare(device, size, reference->matrix.dtype);
    const float *together = multiply(&p, 0, size.rows);
    for (size_t back = 0; back < size.rows; back += GL_MAX(size.rows / 6, 2)) {
        size_t row = size.rows - 1 - back;
        const float *alone = multiply(&p, row, 1), *right = multiply(reference, row, 1);
        assert_memory_equal(alone, together + row * size.outs, sizeof *alone * size.outs);
        for (size_t i = 0; i < size.outs; i++)
            assert_true(fabsf(alone[i] - right[i]) < 1e-4F);
    }
}

static void gives_each_row_the_bits_that_it_has_alone(void **state) {
    (void)state;
    static const char *const paths[] = {GL_CPU_PATH_NAMES};
    gl_device *reference = open_device(GL_DEVICE_REFERENCE, NULL);
    size_t checked = 0;
    for (size_t i = 0; i < GL_COUNT(shapes) * GL_COUNT(dtypes); i++) {
        shape size = shapes[i / GL_COUNT(dtypes)];
        product right = prepare(reference, size, dtypes[i % GL_COUNT(dtypes)]);
        for (size_t path = 0; path < GL_COUNT(paths); path++) {
            gl_device *device = open_device(GL_DEVICE_CPU, paths[path]);
            if (!device)
                continue;
            check_rows(device, &right, size);
            device->close(device);
            checked++;
        }
    }
    reference->close(reference);
    assert_true(checked > 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(gives_each_row_the_bits_that_it_has_alone)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
