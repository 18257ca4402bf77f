/* loader.c: the loader's buffers, vectors and plain rows. */
#include <stdatomic.h>
#include <stdlib.h>

#include "base/memory.h"
#include "model/weights/loader_internal.h"

void gl_declare(gl_loader *loader, const gl_tensor *tensors, size_t count) {
    for (size_t i = 0; i < count && loader->visit && gl_loader_ok(loader); i++)
        loader->visit(loader->context, &tensors[i], &loader->error);
}

void *gl_loader_allocate(gl_loader *loader, size_t bytes, uint64_t *tally) {
    void *memory = NULL;
    *tally += bytes;
    if (gl_loading(loader) && bytes > 0)
        loader->device->allocate(loader->device, bytes, &memory, &loader->error);
    return memory;
}

typedef struct {
    gl_read_range_fn *read;
    const void *job;
    size_t count, piece;
    atomic_flag failed;
    gl_error *error;
} shared_read;

static void read_piece(void *context, size_t task, uint32_t thread) {
    (void)thread;
    shared_read *shared = context;
    size_t first = task * shared->piece;
    gl_error err;
    if (shared->read(shared->job, first, GL_MIN(shared->piece, shared->count - first), &err) &&
        !atomic_flag_test_and_set(&shared->failed))
        *shared->error = err;
}

bool gl_loader_read(gl_loader *loader, size_t count, size_t piece, gl_read_range_fn *read,
                    const void *job) {
    shared_read shared = {read, job, count, piece, ATOMIC_FLAG_INIT, &loader->error};
    size_t tasks = GL_CEIL_DIV(count, shared.piece);
    if (loader->pool)
        gl_pool_run(loader->pool, tasks, read_piece, &shared);
    for (size_t task = 0; !loader->pool && task < tasks; task++)
        read_piece(&shared, task, 0);
    return gl_loader_ok(loader);
}

void *gl_load_buffer(gl_loader *loader, size_t rows, size_t row_bytes) {
    return gl_loader_allocate(loader, rows * row_bytes, &loader->buffer_bytes);
}

void *gl_load_pinned(gl_loader *loader, size_t rows, size_t row_bytes) {
    void *memory = NULL;
    loader->pinned_bytes += rows * row_bytes;
    if (gl_loading(loader) && rows * row_bytes > 0)
        loader->device->allocate_pinned(loader->device, rows * row_bytes, &memory, &loader->error);
    return memory;
}

static void write_bytes(gl_loader *loader, char *to, const char *from, size_t bytes) {
    gl_device *device = loader->device;
    for (size_t done = 0; done < bytes && gl_loading(loader); done += GL_STAGING_BYTES) {
        size_t chunk = GL_MIN(bytes - done, (size_t)GL_STAGING_BYTES);
        device->write(device, to + done, memcpy(device->staging(device), from + done, chunk),
                      chunk);
    }
}

const void *gl_load_constants(gl_loader *loader, const void *values, uint32_t count) {
    void *memory = gl_load_buffer(loader, count, sizeof(float));
    write_bytes(loader, memory, values, count * sizeof(float));
    return memory;
}

static const float *load_floats(gl_loader *loader, const gl_tensor *tensor, float scale,
                                float (*map)(float), bool transposed) {
    gl_declare(loader, tensor, 1);
    size_t count = tensor->rows * tensor->cols;
    float *memory = gl_loader_allocate(loader, count * sizeof(float), &loader->weight_bytes);
    if (!gl_loading(loader))
        return memory;
    float *stored = gl_alloc(2 * count, sizeof *stored), *held = stored + count;
    gl_read_tensor(loader->source.checkpoint, tensor, 0, count, GL_F32, stored, &loader->error);
    for (size_t i = 0; i < count; i++)
        held[transposed ? i % tensor->cols * tensor->rows + i / tensor->cols : i] =
            map ? map(stored[i]) : stored[i] * scale;
    write_bytes(loader, (char *)memory, (const char *)held, count * sizeof *held);
    free(stored);
    return memory;
}

void gl_read_values(gl_loader *loader, gl_tensor tensor, float *out) {
    gl_declare(loader, &tensor, 1);
    if (gl_loading(loader))
        gl_read_tensor(loader->source.checkpoint, &tensor, 0, tensor.rows * tensor.cols, GL_F32,
                       out, &loader->error);
}

const float *gl_load_values(gl_loader *loader, const float *values, size_t count) {
    float *memory = gl_loader_allocate(loader, count * sizeof *values, &loader->weight_bytes);
    write_bytes(loader, (char *)memory, (const char *)values, count * sizeof *values);
    return memory;
}

const float *gl_load_biases(gl_loader *loader, const gl_tensor *weights, size_t count) {
    size_t rows = 0;
    for (size_t i = 0; i < count; i++)
        rows += weights[i].rows;
    float *biases = gl_alloc(rows, sizeof *biases), *next = biases;
    for (size_t i = 0; i < count; next += weights[i++].rows)
        gl_read_values(loader, gl_bias_of(&weights[i], (uint32_t)weights[i].rows), next);
    const float *memory = gl_load_values(loader, biases, rows);
    free(biases);
    return memory;
}

const float *gl_load_vector(gl_loader *loader, gl_tensor tensor, double scale) {
    return load_floats(loader, &tensor, (float)scale, NULL, false);
}

const float *gl_load_mapped(gl_loader *loader, gl_tensor tensor, float (*map)(float),
                            bool transposed) {
    return load_floats(loader, &tensor, 1, map, transposed);
}

typedef struct {
    const gl_checkpoint *checkpoint;
    const gl_tensor *tensor;
    uint64_t first;
    gl_dtype dtype;
    char *staged;
} staged_elements;

static gl_status read_elements(const void *opaque, size_t first, size_t count, gl_error *err) {
    const staged_elements *job = opaque;
    return gl_read_tensor(job->checkpoint, job->tensor, job->first + first, count, job->dtype,
                          job->staged + first * gl_dtype_size(job->dtype), err);
}

void gl_load_elements(gl_loader *loader, const gl_tensor *tensor, uint64_t first, uint64_t count,
                      gl_dtype dtype, void *to) {
    gl_device *device = loader->device;
    if (gl_loading(loader) && !loader->source.checkpoint && dtype != GL_FP8) {
        device->randomize(device, to, dtype, count, gl_tensor_key(tensor), first, tensor->bound);
        return;
    }
    size_t size = gl_dtype_size(dtype), most = GL_STAGING_BYTES / size;
    if (gl_loading(loader) && device->pack_rows) {
        staged_elements job = {loader->source.checkpoint, tensor, first, dtype, to};
        gl_loader_read(loader, count, GL_STRETCH_BYTES / size, read_elements, &job);
        return;
    }
    for (uint64_t done = 0; done < count && gl_loading(loader); done += most) {
        size_t chunk = GL_MIN(count - done, most);
        staged_elements job = {loader->source.checkpoint, tensor, first + done, dtype,
                               device->staging(device)};
        if (gl_loader_read(loader, chunk, GL_PIECE_BYTES / size, read_elements, &job))
            device->write(device, (char *)to + done * size, job.staged, chunk * size);
    }
}

const void *gl_load_rows(gl_loader *loader, gl_tensor tensor) {
    gl_declare(loader, &tensor, 1);
    uint64_t count = tensor.rows * tensor.cols;
    void *memory = gl_loader_allocate(loader, count * gl_dtype_size(loader->weight_dtype),
                                      &loader->weight_bytes);
    gl_load_elements(loader, &tensor, 0, count, loader->weight_dtype, memory);
    return memory;
}
