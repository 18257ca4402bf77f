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
    return gl_staged_bytes(matrix->dtype, (size_t)matrix->groups * matrix->rows, matrix->cols);
}

static void *staging(gl_device *device) {
    return ((reference_device *)device)->staging;
}

static gl_staged_offsets held_row(const gl_matrix *matrix, uint32_t group, uint32_t row) {
    return gl_staged_row(matrix->dtype, (size_t)matrix->groups * matrix->rows, matrix->cols,
                         (size_t)group * matrix->rows + row);
}

static void write_rows(gl_device *device, const gl_matrix *matrix, uint32_t group,
                       uint32_t first_row, uint32_t rows, const void *staged) {
    gl_dtype dtype = matrix->dtype;
    size_t cols = matrix->cols;
    gl_staged_offsets to = held_row(matrix, group, first_row);
    gl_staged_offsets from = gl_staged_row(dtype, rows, cols, 0);
    char *data = matrix->data;
    const char *source = staged;
    memcpy(data + to.codes, source, rows * gl_code_bytes(dtype, cols));
    if (!gl_is_quantized(dtype))
        return;
    memcpy(data + to.scales, source + from.scales, rows * gl_scale_bytes(dtype, cols));
    memcpy(data + to.zero_points, source + from.zero_points,
           rows * gl_zero_point_bytes(dtype, cols));
}

static void randomize(gl_device *device, void *to, gl_dtype dtype, size_t count, uint64_t key,
                      uint64_t first, float bound) {
    for (size_t i = 0; i < count; i++)
        gl_store(to, dtype, i, gl_bf16_to_f32(gl_random_weight(key, first + i, bound)));
}

static void randomize_matrix(gl_device *device, const gl_matrix *matrix, uint32_t group,
                             uint64_t key, float bound) {
    gl_dtype dtype = matrix->dtype;
    gl_format_traits format = gl_format_of(dtype);
    gl_staged_offsets at = held_row(matrix, group, 0);
    size_t rows = matrix->rows, cols = matrix->cols;
    uint8_t *data = matrix->data;
    if (!gl_is_quantized(dtype)) {
        randomize(device, data + at.codes, dtype, rows * cols, key, 0, bound);
        return;
    }
    for (size_t i = 0; i < rows * gl_code_bytes(dtype, cols); i++)
        data[at.codes + i] = gl_random_quantized(key, i, dtype);
    for (size_t i = 0; i < rows * gl_group_count(dtype, cols); i++)
        gl_store(data + at.scales, format.scale_dtype, i, gl_random_scale(dtype, bound));
    memset(data + at.zero_points, 1 << (format.bits - 1), rows * gl_zero_point_bytes(dtype, cols));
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
