#include "model/weights/loader.h"

#include <assert.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/random.h"
#include "base/vector_clones.h"

/* Back ends pack whole tiles of rows faster. */
enum { TILE_ROWS = 32 };

enum {
    /* A piece stays in a core's cache between being read and being converted or packed. */
    PIECE_BYTES = 64 << 10,
    /* A stretch spans several huge pages, so that two threads seldom fault in the same one. */
    STRETCH_BYTES = 8 << 20,
};

static bool is_loading(const gl_loader *loader) {
    return loader->device && gl_loader_ok(loader);
}

void gl_declare(gl_loader *loader, const gl_tensor *tensors, size_t count) {
    for (size_t i = 0; i < count && loader->visit && gl_loader_ok(loader); i++)
        loader->visit(loader->context, &tensors[i], &loader->error);
}

/* Adds the bytes to `tally`. Returns NULL unless the loader has a device. */
static void *allocate(gl_loader *loader, size_t bytes, uint64_t *tally) {
    void *memory = NULL;
    *tally += bytes;
    if (is_loading(loader) && bytes > 0)
        loader->device->allocate(loader->device, bytes, &memory, &loader->error);
    return memory;
}

/* Reads items [first, first + count) of a job. */
typedef gl_status read_range_fn(const void *job, size_t first, size_t count, gl_error *err);
typedef struct {
    read_range_fn *read;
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

/* Shares `count` items among the loader's threads, `piece` at a time. Returns whether all were
 * read. */
static bool read_in_parallel(gl_loader *loader, size_t count, size_t piece, read_range_fn *read,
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
    return allocate(loader, rows * row_bytes, &loader->buffer_bytes);
}

void *gl_load_pinned(gl_loader *loader, size_t rows, size_t row_bytes) {
    void *memory = NULL;
    loader->pinned_bytes += rows * row_bytes;
    if (is_loading(loader) && rows * row_bytes > 0)
        loader->device->allocate_pinned(loader->device, rows * row_bytes, &memory, &loader->error);
    return memory;
}

static void write_bytes(gl_loader *loader, char *to, const char *from, size_t bytes) {
    gl_device *device = loader->device;
    for (size_t done = 0; done < bytes && is_loading(loader); done += GL_STAGING_BYTES) {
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

/* A vector counts as one column here, so that `picked` means its values. */
static const float *load_floats(gl_loader *loader, const gl_tensor *tensor, float scale,
                                float (*map)(float), bool transposed, gl_ranges picked) {
    gl_declare(loader, tensor, 1);
    size_t all = tensor->rows * tensor->cols, cols = tensor->vector ? 1 : tensor->cols;
    size_t rows = gl_picked_count(&picked), count = rows * cols;
    float *memory = allocate(loader, count * sizeof(float), &loader->weight_bytes);
    if (!is_loading(loader))
        return memory;
    float *stored = gl_alloc(all + count, sizeof *stored), *held = stored + all;
    gl_read_tensor(loader->source.checkpoint, tensor, 0, all, GL_F32, stored, &loader->error);
    for (size_t row = 0; row < rows; row++) {
        const float *from = stored + gl_picked(&picked, row) * cols;
        for (size_t col = 0; col < cols; col++)
            held[transposed ? col * rows + row : row * cols + col] =
                map ? map(from[col]) : from[col] * scale;
    }
    write_bytes(loader, (char *)memory, (const char *)held, count * sizeof *held);
    free(stored);
    return memory;
}

static gl_ranges all_values(const gl_tensor *tensor) {
    return gl_all_of(tensor->vector ? tensor->cols : tensor->rows);
}

void gl_read_values(gl_loader *loader, gl_tensor tensor, float *out) {
    gl_declare(loader, &tensor, 1);
    if (is_loading(loader))
        gl_read_tensor(loader->source.checkpoint, &tensor, 0, tensor.rows * tensor.cols, GL_F32,
                       out, &loader->error);
}

const float *gl_load_values(gl_loader *loader, const float *values, size_t count) {
    float *memory = allocate(loader, count * sizeof *values, &loader->weight_bytes);
    write_bytes(loader, (char *)memory, (const char *)values, count * sizeof *values);
    return memory;
}

const float *gl_load_biases(gl_loader *loader, const gl_tensor *weights, size_t count,
                            gl_ranges rows) {
    float *biases = gl_alloc(gl_stacked_rows(weights, count), sizeof *biases), *next = biases;
    for (size_t i = 0; i < count; next += weights[i++].rows)
        gl_read_values(loader, gl_bias_of(&weights[i], (uint32_t)weights[i].rows), next);
    size_t held = gl_picked_count(&rows);
    for (size_t i = 0; i < held; i++)
        biases[i] = biases[gl_picked(&rows, i)];
    const float *memory = gl_load_values(loader, biases, held);
    free(biases);
    return memory;
}

const float *gl_load_vector(gl_loader *loader, gl_tensor tensor, double scale) {
    return load_floats(loader, &tensor, (float)scale, NULL, false, all_values(&tensor));
}

const float *gl_load_mapped(gl_loader *loader, gl_tensor tensor, float (*map)(float),
                            bool transposed) {
    return load_floats(loader, &tensor, 1, map, transposed, all_values(&tensor));
}

const float *gl_load_picked(gl_loader *loader, gl_tensor tensor, gl_ranges picked) {
    return load_floats(loader, &tensor, 1, NULL, true, picked);
}

/* Elements are counted through the columns `cols` of each row. */
typedef struct {
    const gl_checkpoint *checkpoint;
    const gl_tensor *tensor;
    gl_range cols;
    uint64_t first;
    gl_dtype dtype;
    char *staged;
} staged_elements;

static gl_status read_elements(const void *opaque, size_t first, size_t count, gl_error *err) {
    const staged_elements *job = opaque;
    size_t width = job->cols.count, stored_width = job->tensor->cols;
    for (size_t i = first, end = first + count, run; i < end; i += run) {
        uint64_t row = (job->first + i) / width, col = (job->first + i) % width;
        run = width == stored_width ? end - i : GL_MIN(end - i, width - col);
        GL_TRY(gl_read_tensor(job->checkpoint, job->tensor,
                              row * stored_width + job->cols.first + col, run, job->dtype,
                              job->staged + i * gl_dtype_size(job->dtype), err));
    }
    return GL_OK;
}

static void load_elements(gl_loader *loader, const gl_tensor *tensor, gl_range cols, uint64_t first,
                          uint64_t count, gl_dtype dtype, void *to) {
    gl_device *device = loader->device;
    if (is_loading(loader) && !loader->source.checkpoint && dtype != GL_FP8 &&
        cols.count == tensor->cols) {
        device->randomize(device, to, dtype, count, gl_tensor_key(tensor), first, tensor->bound);
        return;
    }
    size_t size = gl_dtype_size(dtype), most = GL_STAGING_BYTES / size;
    if (is_loading(loader) && device->pack_rows) {
        staged_elements job = {loader->source.checkpoint, tensor, cols, first, dtype, to};
        read_in_parallel(loader, count, STRETCH_BYTES / size, read_elements, &job);
        return;
    }
    for (uint64_t done = 0; done < count && is_loading(loader); done += most) {
        size_t chunk = GL_MIN(count - done, most);
        staged_elements job = {loader->source.checkpoint, tensor, cols, first + done, dtype,
                               device->staging(device)};
        if (read_in_parallel(loader, chunk, PIECE_BYTES / size, read_elements, &job))
            device->write(device, (char *)to + done * size, job.staged, chunk * size);
    }
}

void gl_load_elements(gl_loader *loader, const gl_tensor *tensor, uint64_t first, uint64_t count,
                      gl_dtype dtype, void *to) {
    load_elements(loader, tensor, (gl_range){0, tensor->cols}, first, count, dtype, to);
}

const void *gl_load_rows(gl_loader *loader, gl_tensor tensor, gl_range cols) {
    gl_declare(loader, &tensor, 1);
    uint64_t count = tensor.rows * cols.count, bytes = count * gl_dtype_size(loader->weight_dtype);
    void *memory = allocate(loader, bytes, &loader->weight_bytes);
    loader->lookup_bytes += bytes;
    load_elements(loader, &tensor, cols, 0, count, loader->weight_dtype, memory);
    return memory;
}

/* Stored FP8 takes the activations' dtype, because a value times its scale is not exact in BF16. */
static gl_dtype unquantized_dtype(const gl_loader *loader, const gl_tensor *parts, size_t count) {
    gl_dtype dtype = loader->weight_dtype;
    for (size_t i = 0; i < count; i++)
        if (gl_stored_in_fp8(&loader->source, &parts[i]))
            dtype = loader->act;
    return parts->f32 ? GL_F32 : dtype;
}

/* A matrix is quantized only if all its parts are to have the same format. */
static gl_dtype choose_dtype(const gl_loader *loader, const gl_tensor *parts, size_t count) {
    gl_dtype unquantized = unquantized_dtype(loader, parts, count);
    gl_dtype dtype = gl_held_dtype(&loader->source, parts, unquantized);
    for (size_t i = 1; i < count; i++)
        if (gl_held_dtype(&loader->source, &parts[i], unquantized) != dtype)
            return unquantized;
    return dtype;
}

static size_t row_bytes(const gl_matrix *matrix) {
    size_t bytes = gl_weight_row_bytes(matrix->dtype, matrix->cols);
    assert(bytes > 0);
    return bytes;
}

gl_matrix gl_place_matrix(gl_loader *loader, gl_matrix matrix) {
    matrix.fp8_inputs = matrix.dtype == GL_FP8 && loader->source.fp8_activations;
    size_t rows = (size_t)matrix.groups * matrix.rows;
    size_t bytes = loader->device ? loader->device->matrix_bytes(loader->device, &matrix)
                                  : rows * row_bytes(&matrix);
    matrix.data = allocate(loader, bytes, &loader->weight_bytes);
    loader->f32_elements += matrix.dtype == GL_F32 ? rows * matrix.cols : 0;
    double flops = 2.0 * (double)rows * matrix.cols;
    loader->flops += flops;
    loader->fp8_flops += matrix.fp8_inputs ? flops : 0;
    loader->quantized_bytes += gl_is_quantized(matrix.dtype) ? bytes : 0;
    loader->quantized_flops += gl_is_quantized(matrix.dtype) ? flops : 0;
    gl_work_limits *limits = &loader->limits;
    limits->cols = GL_MAX(limits->cols, matrix.cols);
    return matrix;
}

/* Fills the group if weights are random and the device can draw them, which takes all `rows` of the
 * whole matrix. Returns whether the group is still to be filled from the host. */
static bool needs_reading(gl_loader *loader, const gl_matrix *matrix, uint32_t group,
                          const gl_tensor *like, uint64_t rows) {
    bool drawn = !loader->source.checkpoint && matrix->rows == rows;
    if (is_loading(loader) && drawn)
        loader->device->randomize_matrix(loader->device, matrix, group, gl_tensor_key(like),
                                         like->bound);
    return is_loading(loader) && !drawn && matrix->rows > 0;
}

static uint32_t rows_per_staging(const gl_matrix *matrix) {
    size_t rows = (GL_STAGING_BYTES - GL_STAGED_ALIGNMENT) / row_bytes(matrix);
    return (uint32_t)(rows < TILE_ROWS ? rows : rows / TILE_ROWS * TILE_ROWS);
}

/* These are rows on their way to a staging buffer, from tensors that lie side by side. */
typedef struct {
    const gl_checkpoint *checkpoint;
    const gl_matrix *matrix;
    const gl_tensor *parts;
    size_t part_count;
    uint64_t first_row;
    char *staged;
    uint32_t rows;      /* that are staged together */
    uint32_t first_col; /* of a matrix that is narrower than its tensor */
} staged_rows;

static gl_status read_side_by_side(const staged_rows *job, size_t first, size_t rows,
                                   gl_dtype dtype, char *out, gl_error *err) {
    size_t cols = job->parts->cols, bytes = cols * gl_dtype_size(dtype);
    uint64_t start = (job->first_row + first) * cols;
    if (job->part_count == 1)
        return gl_read_tensor(job->checkpoint, job->parts, start, rows * cols, dtype, out, err);
    char *part = gl_alloc(rows, bytes);
    gl_status status = GL_OK;
    for (size_t i = 0; i < job->part_count && status == GL_OK; i++) {
        status =
            gl_read_tensor(job->checkpoint, &job->parts[i], start, rows * cols, dtype, part, err);
        for (size_t row = 0; row < rows; row++)
            memcpy(out + (row * job->part_count + i) * bytes, part + row * bytes, bytes);
    }
    free(part);
    return status;
}

/* Gives the rows that randomize_matrix would, for a whole matrix that starts with job->parts. */
static void draw_rows(const staged_rows *job, size_t first, size_t rows, gl_staged_offsets at) {
    GL_CHOOSES_AMONG_DTYPES(4);
    gl_dtype dtype = job->matrix->dtype;
    size_t cols = job->matrix->cols;
    gl_tensor_randomize(job->parts, (job->first_row + first) * cols, rows * cols, dtype,
                        job->staged + at.codes);
    for (size_t i = 0; i < rows * gl_group_count(dtype, cols); i++)
        gl_store(job->staged + at.scales, gl_format_of(dtype).scale_dtype, i,
                 gl_random_scale(dtype, job->parts->bound));
}

static gl_status read_whole_rows(const staged_rows *job, size_t first, size_t rows, gl_error *err) {
    gl_dtype dtype = job->matrix->dtype;
    size_t cols = job->matrix->cols;
    gl_staged_offsets at = gl_staged_row(dtype, job->rows, cols, first);
    if (!job->checkpoint) {
        draw_rows(job, first, rows, at);
        return GL_OK;
    }
    if (!gl_is_quantized(dtype))
        return read_side_by_side(job, first, rows, dtype, job->staged + at.codes, err);
    if (dtype == GL_FP8 && gl_is_fp8(job->checkpoint, job->parts))
        return gl_read_fp8_rows(job->checkpoint, job->parts, job->first_row + first, rows,
                                job->staged + at.codes, (float *)(job->staged + at.scales), err);
    float *floats = gl_resize(NULL, rows * cols, sizeof *floats);
    gl_status status = read_side_by_side(job, first, rows, GL_F32, (char *)floats, err);
    for (size_t row = 0; row < rows && status == GL_OK; row++)
        if (!gl_quantize_row(dtype, floats + row * cols, cols, job->staged,
                             gl_staged_row(dtype, job->rows, cols, first + row)))
            status = gl_fail(err, GL_DATA_LOSS,
                             "tensor %s holds a NaN or an infinity, which cannot be quantised",
                             job->parts->name);
    free(floats);
    return status;
}

/* A narrower matrix takes its columns from whole rows, so it has their values and scales. */
static gl_status read_rows(const void *opaque, size_t first, size_t rows, gl_error *err) {
    const staged_rows *job = opaque;
    gl_dtype dtype = job->matrix->dtype;
    size_t cols = job->matrix->cols, skipped = job->first_col;
    if (cols >= job->parts->cols)
        return read_whole_rows(job, first, rows, err);
    gl_matrix matrix = {.cols = job->parts->cols, .dtype = dtype};
    staged_rows whole = *job;
    whole.matrix = &matrix;
    whole.first_row += first;
    whole.rows = (uint32_t)rows;
    whole.staged = gl_resize(NULL, gl_staged_bytes(dtype, rows, matrix.cols), 1);
    gl_status status = read_whole_rows(&whole, 0, rows, err);
    for (size_t row = 0; row < rows && status == GL_OK; row++) {
        gl_staged_offsets from = gl_staged_row(dtype, rows, matrix.cols, row);
        gl_staged_offsets to = gl_staged_row(dtype, job->rows, cols, first + row);
        memcpy(job->staged + to.codes, whole.staged + from.codes + gl_code_bytes(dtype, skipped),
               gl_code_bytes(dtype, cols));
        if (!gl_is_quantized(dtype))
            continue;
        memcpy(job->staged + to.scales, whole.staged + from.scales + gl_scale_bytes(dtype, skipped),
               gl_scale_bytes(dtype, cols));
        memcpy(job->staged + to.zero_points,
               whole.staged + from.zero_points + gl_zero_point_bytes(dtype, skipped),
               gl_zero_point_bytes(dtype, cols));
    }
    free(whole.staged);
    return status;
}

typedef struct {
    staged_rows rows;
    gl_device *device;
    uint32_t group, to_row;
} packed_rows;

/* Packs a few rows at a time, while they are still in this core's cache. */
static gl_status read_and_pack(const void *opaque, size_t first, size_t rows, gl_error *err) {
    const packed_rows *whole = opaque;
    staged_rows job = whole->rows;
    const gl_matrix *matrix = job.matrix;
    size_t most = GL_ROUND_UP(GL_CEIL_DIV(PIECE_BYTES, row_bytes(matrix)), TILE_ROWS);
    job.staged = gl_resize(NULL, gl_staged_bytes(matrix->dtype, most, matrix->cols), 1);
    gl_status status = GL_OK;
    for (size_t row = first; row < first + rows && status == GL_OK; row += most) {
        uint32_t chunk = (uint32_t)GL_MIN(first + rows - row, most);
        job.first_row = whole->rows.first_row + row;
        job.rows = chunk;
        status = read_rows(&job, 0, chunk, err);
        if (status == GL_OK)
            whole->device->pack_rows(whole->device, matrix, whole->group,
                                     whole->to_row + (uint32_t)row, chunk, job.staged);
    }
    free(job.staged);
    return status;
}

/* Copies `rows` rows of `job`, from its first_row on, into a group. Where the device's memory is
 * the host's, each thread packs its own rows; otherwise they go through the staging buffers. */
static void copy_rows(gl_loader *loader, staged_rows job, uint32_t group, uint32_t to_row,
                      uint32_t rows) {
    gl_device *device = loader->device;
    const gl_matrix *matrix = job.matrix;
    if (is_loading(loader) && device->pack_rows) {
        uint32_t threads = loader->pool ? gl_pool_threads(loader->pool) : 1;
        size_t share =
            GL_MIN(GL_CEIL_DIV(rows, threads), GL_CEIL_DIV(STRETCH_BYTES, row_bytes(matrix)));
        read_in_parallel(loader, rows, GL_ROUND_UP(share, TILE_ROWS), read_and_pack,
                         &(packed_rows){job, device, group, to_row});
        return;
    }
    uint32_t most = rows_per_staging(matrix);
    for (uint32_t done = 0; done < rows && is_loading(loader); done += most) {
        uint32_t chunk = GL_MIN(rows - done, most);
        job.staged = device->staging(device);
        job.rows = chunk;
        if (read_in_parallel(loader, chunk, GL_CEIL_DIV(PIECE_BYTES, row_bytes(matrix)), read_rows,
                             &job))
            device->write_rows(device, matrix, group, to_row + done, chunk, job.staged);
        job.first_row += chunk;
    }
}

static staged_rows rows_of(const gl_loader *loader, const gl_matrix *matrix,
                           const gl_tensor *tensor, uint64_t first_row) {
    return (staged_rows){.checkpoint = loader->source.checkpoint,
                         .matrix = matrix,
                         .parts = tensor,
                         .part_count = 1,
                         .first_row = first_row};
}

/* Copies a range of the rows of `parts`, one below another, into a group from `to_row` on. */
static void copy_range(gl_loader *loader, const gl_matrix *matrix, uint32_t group, uint32_t to_row,
                       const gl_tensor *parts, gl_range range) {
    uint32_t end = range.first + range.count, start = 0;
    for (const gl_tensor *part = parts; start < end; start += (uint32_t)part++->rows) {
        uint32_t first = GL_MAX(start, range.first),
                 last = (uint32_t)GL_MIN(start + part->rows, end);
        if (first < last)
            copy_rows(loader,
                      loader->source.checkpoint ? rows_of(loader, matrix, part, first - start)
                                                : rows_of(loader, matrix, parts, first),
                      group, to_row + first - range.first, last - first);
    }
}

static void fill_group(gl_loader *loader, const gl_matrix *matrix, uint32_t group,
                       const gl_tensor *parts, size_t count, gl_ranges rows) {
    gl_declare(loader, parts, count);
    if (matrix->groups > 1 && loader->source.checkpoint && gl_loader_ok(loader) &&
        (choose_dtype(loader, parts, count) == GL_FP8) != (matrix->dtype == GL_FP8))
        gl_fail(&loader->error, GL_UNIMPLEMENTED,
                "tensor %s must be in FP8 if the layer's first expert is, and only then",
                parts->name);
    if (!needs_reading(loader, matrix, group, parts, gl_stacked_rows(parts, count)))
        return;
    for (uint32_t i = 0, row = 0; i < GL_MAX_RANGES; row += rows.at[i++].count)
        copy_range(loader, matrix, group, row, parts, rows.at[i]);
}

static gl_matrix place_parts(gl_loader *loader, uint32_t groups, uint32_t rows,
                             const gl_tensor *parts, size_t count, bool gated) {
    return gl_place_matrix(loader, (gl_matrix){.groups = groups,
                                               .rows = rows,
                                               .cols = parts[0].cols,
                                               .dtype = choose_dtype(loader, parts, count),
                                               .gated = gated});
}

gl_matrix gl_new_matrix(gl_loader *loader, uint32_t groups, const gl_tensor *parts, size_t count,
                        bool gated) {
    gl_matrix matrix =
        place_parts(loader, groups, gl_stacked_rows(parts, count), parts, count, gated);
    loader->limits.fp8_experts |= matrix.fp8_inputs;
    return matrix;
}

void gl_fill_group(gl_loader *loader, const gl_matrix *matrix, uint32_t group,
                   const gl_tensor *parts, size_t count) {
    fill_group(loader, matrix, group, parts, count, gl_all_of(matrix->rows));
}

gl_matrix gl_load_stacked(gl_loader *loader, const gl_tensor *parts, size_t count, bool gated,
                          gl_ranges rows) {
    gl_matrix matrix = place_parts(loader, 1, gl_picked_count(&rows), parts, count, gated);
    fill_group(loader, &matrix, 0, parts, count, rows);
    if (gated)
        loader->limits.gated_rows = GL_MAX(loader->limits.gated_rows, matrix.rows);
    if (matrix.fp8_inputs)
        loader->limits.fp8_cols = GL_MAX(loader->limits.fp8_cols, matrix.cols);
    return matrix;
}

gl_matrix gl_load_matrix(gl_loader *loader, gl_tensor tensor) {
    return gl_load_stacked(loader, &tensor, 1, false, gl_all_of(tensor.rows));
}

gl_matrix gl_load_columns(gl_loader *loader, const gl_tensor *tensor, gl_range cols) {
    gl_declare(loader, tensor, 1);
    gl_matrix matrix =
        gl_place_matrix(loader, (gl_matrix){1, (uint32_t)tensor->rows, cols.count,
                                            .dtype = choose_dtype(loader, tensor, 1)});
    staged_rows job = rows_of(loader, &matrix, tensor, 0);
    job.first_col = cols.first;
    copy_rows(loader, job, 0, 0, matrix.rows);
    if (matrix.fp8_inputs)
        loader->limits.fp8_cols = GL_MAX(loader->limits.fp8_cols, matrix.cols);
    return matrix;
}

gl_matrix gl_load_side_by_side(gl_loader *loader, const gl_tensor *parts, size_t count,
                               gl_range rows) {
    gl_declare(loader, parts, count);
    gl_dtype dtype = choose_dtype(loader, parts, count);
    /* A release's FP8 scales cover blocks of each part, which would not line up with the
     * matrix's. */
    if (dtype == GL_FP8)
        dtype = unquantized_dtype(loader, parts, count);
    gl_matrix matrix = gl_place_matrix(
        loader,
        (gl_matrix){.groups = 1, .rows = rows.count, .cols = parts->cols * count, .dtype = dtype});
    staged_rows job = rows_of(loader, &matrix, parts, rows.first);
    job.part_count = count;
    if (needs_reading(loader, &matrix, 0, parts, parts->rows))
        copy_rows(loader, job, 0, 0, matrix.rows);
    return matrix;
}

void gl_write_group(gl_loader *loader, const gl_matrix *matrix, uint32_t group, const float *values,
                    size_t row_stride, size_t col_stride) {
    uint32_t most = rows_per_staging(matrix);
    float *gathered = gl_alloc(matrix->cols, sizeof *gathered);
    for (uint32_t done = 0; done < matrix->rows && is_loading(loader); done += most) {
        uint32_t chunk = GL_MIN(matrix->rows - done, most);
        char *staged = loader->device->staging(loader->device);
        for (size_t row = 0; row < chunk; row++) {
            const float *from = values + (done + row) * row_stride;
            for (size_t col = 0; col_stride != 1 && col < matrix->cols; col++)
                gathered[col] = from[col * col_stride];
            gl_convert_stored(GL_STORED_F32, col_stride == 1 ? from : gathered, matrix->cols,
                              matrix->dtype, staged + row * row_bytes(matrix));
        }
        loader->device->write_rows(loader->device, matrix, group, done, chunk, staged);
    }
    free(gathered);
}

/* These are rows of a tensor in f32, with a LoRA's product added. */
typedef struct {
    const gl_checkpoint *checkpoint;
    const gl_tensor *tensor;
    uint64_t first_row;
    size_t rank;
    float *down, *up, *values;
} merged_rows;

GL_WIDEST_VECTORS static void add_multiple(float *restrict sums, const float *restrict values,
                                           float factor, size_t count) {
    size_t whole = count / 16 * 16; /* a loop with no remainder is vectorised */
    for (size_t i = 0; i < whole; i++)
        sums[i] += factor * values[i];
    for (size_t i = whole; i < count; i++)
        sums[i] += factor * values[i];
}

static void scale_values(float *values, float factor, size_t count) {
    for (size_t i = 0; i < count; i++)
        values[i] *= factor;
}

static gl_status read_merged(const void *opaque, size_t first, size_t rows, gl_error *err) {
    const merged_rows *job = opaque;
    size_t cols = job->tensor->cols;
    GL_TRY(gl_read_tensor(job->checkpoint, job->tensor, (job->first_row + first) * cols,
                          rows * cols, GL_F32, job->values + first * cols, err));
    for (size_t row = first; row < first + rows; row++)
        for (size_t k = 0; k < job->rank; k++)
            add_multiple(job->values + row * cols, job->down + k * cols,
                         job->up[(job->first_row + row) * job->rank + k], cols);
    return GL_OK;
}

void gl_load_split(gl_loader *loader, gl_tensor tensor, const gl_lora *lora, uint32_t groups,
                   gl_range held, uint32_t top_rows, float top_scale, gl_matrix *top,
                   gl_matrix *bottom) {
    gl_declare(loader, &tensor, 1);
    uint32_t run = (uint32_t)(tensor.rows / groups), cols = tensor.cols;
    gl_dtype dtype = lora || top_scale != 1 ? loader->act : unquantized_dtype(loader, &tensor, 1);
    *top = gl_place_matrix(loader, (gl_matrix){held.count, cols, top_rows, .dtype = dtype});
    *bottom =
        gl_place_matrix(loader, (gl_matrix){held.count, run - top_rows, cols, .dtype = dtype});
    if (!is_loading(loader))
        return;
    merged_rows job = {loader->source.checkpoint, &tensor, (uint64_t)held.first * run,
                       .rank = lora ? lora->rank : 0};
    job.values = gl_alloc((size_t)run * cols, sizeof(float));
    job.down = gl_alloc(job.rank * cols, sizeof(float));
    job.up = gl_alloc(tensor.rows * job.rank, sizeof(float));
    if (lora)
        gl_read_lora(lora, job.down, job.up, &loader->error);
    for (uint32_t group = 0; group < held.count && gl_loader_ok(loader);
         group++, job.first_row += run) {
        read_in_parallel(loader, run, GL_CEIL_DIV(PIECE_BYTES / sizeof(float), cols), read_merged,
                         &job);
        if (top_scale != 1)
            scale_values(job.values, top_scale, (size_t)top_rows * cols);
        gl_write_group(loader, top, group, job.values, 1, cols);
        gl_write_group(loader, bottom, group, job.values + (size_t)top_rows * cols, cols, 1);
    }
    free(job.values);
    free(job.down);
    free(job.up);
}
