/* device.c: the reference device. Its memory is the host's, and work runs as it is queued. */
#include <stdlib.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/random.h"
#include "kernels/backends.h"
#include "kernels/host_streams.h"
#include "kernels/reference/reference.h"

typedef struct {
    gl_device device;
    void *staging;
    void **blocks;
    size_t block_count;
} reference_device;

static void close_device(gl_device *device) {
    reference_device *self = (reference_device *)device;
    for (size_t i = 0; i < self->block_count; i++)
        free(self->blocks[i]);
    free((void *)self->blocks);
    free(self->staging);
    free(self);
}

static gl_status measure(gl_device *device, gl_device_peaks *peaks, gl_error *err) {
    return gl_fail(err, GL_UNIMPLEMENTED, "the reference device has no peaks to measure");
}

static uint64_t free_bytes(gl_device *device) {
    return (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
}

static gl_status allocate(gl_device *device, size_t bytes, void **out, gl_error *err) {
    reference_device *self = (reference_device *)device;
    if (posix_memalign(out, 256, GL_MAX(bytes, 1)) != 0)
        return gl_fail(err, GL_RESOURCE_EXHAUSTED, "cannot allocate %zu bytes", bytes);
    self->blocks = (void **)gl_resize((void *)self->blocks, self->block_count + 1, sizeof(void *));
    self->blocks[self->block_count++] = *out;
    return GL_OK;
}

static gl_status reserve(gl_device *device, const gl_work_limits *limits, gl_error *err) {
    return GL_OK;
}

static size_t matrix_bytes(gl_device *device, const gl_matrix *matrix) {
    size_t rows = (size_t)matrix->groups * matrix->rows, size = gl_dtype_size(matrix->dtype);
    return gl_is_quantized(matrix->dtype) ? gl_reference_scales_offset(matrix, rows)
                                          : rows * matrix->cols * size;
}

static void *staging(gl_device *device) {
    return ((reference_device *)device)->staging;
}

static void *matrix_row(const gl_matrix *matrix, uint32_t group, uint32_t row) {
    size_t first = ((size_t)group * matrix->rows + row) * matrix->cols;
    return (char *)matrix->data + first * gl_dtype_size(matrix->dtype);
}

static void write_rows(gl_device *device, const gl_matrix *matrix, uint32_t group,
                       uint32_t first_row, uint32_t rows, const void *staged) {
    device->write(device, matrix_row(matrix, group, first_row), staged,
                  (size_t)rows * matrix->cols * gl_dtype_size(matrix->dtype));
    if (gl_is_quantized(matrix->dtype))
        device->write(device, gl_reference_scales(matrix, (size_t)group * matrix->rows + first_row),
                      (const char *)staged + gl_staged_scales_offset(rows, matrix->cols),
                      (size_t)rows * gl_scales_in_row(matrix->cols) * sizeof(float));
}

static void randomize(gl_device *device, void *to, gl_dtype dtype, size_t count, uint64_t key,
                      uint64_t first, float bound) {
    for (size_t i = 0; i < count; i++)
        gl_store(to, dtype, i, gl_bf16_to_f32(gl_random_weight(key, first + i, bound)));
}

static void randomize_matrix(gl_device *device, const gl_matrix *matrix, uint32_t group,
                             uint64_t key, float bound) {
    size_t count = (size_t)matrix->rows * matrix->cols;
    uint8_t *values = matrix_row(matrix, group, 0);
    if (!gl_is_quantized(matrix->dtype)) {
        randomize(device, values, matrix->dtype, count, key, 0, bound);
        return;
    }
    for (size_t i = 0; i < count; i++)
        values[i] = gl_random_quantized(key, i, matrix->dtype);
    float *scales = gl_reference_scales(matrix, (size_t)group * matrix->rows);
    for (size_t i = 0; i < (size_t)matrix->rows * gl_scales_in_row(matrix->cols); i++)
        scales[i] = gl_random_scale(matrix->dtype, bound);
}

gl_status gl_reference_open(const gl_device_options *options, gl_device **out, gl_error *err) {
    reference_device *self = gl_alloc(1, sizeof *self);
    self->staging = gl_alloc(GL_STAGING_BYTES, 1);
    self->device = (gl_device){
        .kind = GL_DEVICE_REFERENCE,
        .dtype = options->dtype,
        .deterministic = options->deterministic,
        .name = "reference",
        .close = close_device,
        .measure = measure,
        .free_bytes = free_bytes,
        .allocate = allocate,
        .allocate_pinned = allocate,
        .reserve = reserve,
        .matrix_bytes = matrix_bytes,
        .staging = staging,
        .write_rows = write_rows,
        .randomize = randomize,
        .randomize_matrix = randomize_matrix,
    };
#define INSTALL(name) self->device.name = gl_reference_##name;
    GL_OPERATIONS(INSTALL)
    gl_install_host_streams(&self->device);
    *out = &self->device;
    return GL_OK;
}
