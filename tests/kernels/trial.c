#include "tests/kernels/trial.h"

#include <assert.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/random.h"

enum { GUARD_BYTES = 1024, PINNED_BYTES = 1 << 20 };

void trial_must(gl_status status, const gl_error *err) {
    if (status == GL_OK)
        return;
    printf("%s: %s\n", gl_status_name((int)status), err->message);
    fflush(stdout);
    _Exit(1);
}

void trial_fault(trial *t, const char *format, ...) {
    va_list args;
    va_start(args, format);
    if (!t->fault[0])
        vsnprintf(t->fault, sizeof t->fault, format, args);
    va_end(args);
}

void *trial_host(trial *t, size_t count, size_t size) {
    t->host_blocks =
        (void **)gl_resize((void *)t->host_blocks, t->host_block_count + 1, sizeof(void *));
    return t->host_blocks[t->host_block_count++] = gl_alloc(count, size);
}

static uint64_t draw(trial *t) {
    return gl_random(t->decoy, t->draws++);
}

/* Uses the whole mantissa, so that f32 data shows a needless rounding to BF16. */
static float spread(uint64_t bits, float bound) {
    return (float)(int32_t)bits * 0x1p-31F * bound;
}

uint32_t trial_below(trial *t, uint32_t limit) {
    return (uint32_t)((draw(t) >> 32) * limit >> 32);
}

float trial_uniform(trial *t, float bound) {
    return spread(draw(t), bound);
}

void *trial_random(trial *t, gl_dtype dtype, size_t count, float bound) {
    void *values = trial_host(t, count, gl_dtype_size(dtype));
    for (size_t i = 0; i < count; i++)
        gl_store(values, dtype, i, trial_uniform(t, bound));
    return values;
}

int32_t *trial_shuffled(trial *t, uint32_t count) {
    int32_t *numbers = trial_host(t, count, sizeof *numbers);
    for (uint32_t i = 0; i < count; i++) {
        uint32_t other = trial_below(t, i + 1);
        numbers[i] = numbers[other];
        numbers[other] = (int32_t)i;
    }
    return numbers;
}

static void finish(trial *t) {
    gl_error err;
    trial_must(t->device->finish(t->device, GL_STREAM_MAIN, &err), &err);
}

static bool is_second_round(const trial *t) {
    return t->variant == TRIAL_REPLAY && !t->decoy;
}

void trial_reserve(trial *t, gl_work_limits limits) {
    if (is_second_round(t))
        return;
    if (t->variant == TRIAL_SPLIT) {
        limits.rows += 100;
        limits.expert_rows += 100;
        limits.context += 1000;
    }
    gl_error err;
    trial_must(t->device->reserve(t->device, &limits, &err), &err);
}

/* Sends poison if `values` is NULL. */
static void send(trial *t, char *to, const char *values, size_t bytes) {
    for (size_t done = 0; done < bytes; done += PINNED_BYTES) {
        size_t part = GL_MIN(bytes - done, PINNED_BYTES);
        if (values)
            memcpy(t->pinned, values + done, part);
        else
            memset(t->pinned, POISON, part);
        t->device->upload(t->device, GL_STREAM_MAIN, to + done, t->pinned, part);
        finish(t);
    }
}

void *trial_fetch(trial *t, const void *from, size_t bytes) {
    char *values = trial_host(t, bytes, 1);
    for (size_t done = 0; done < bytes; done += PINNED_BYTES) {
        size_t part = GL_MIN(bytes - done, PINNED_BYTES);
        t->device->download(t->device, GL_STREAM_MAIN, t->pinned, (const char *)from + done, part);
        finish(t);
        memcpy(values + done, t->pinned, part);
    }
    return values;
}

/* The second round of a replay gets the first's buffers again, which the graph points to. */
static trial_buffer *next_buffer(trial *t, size_t bytes) {
    assert(t->buffer_count < TRIAL_BUFFERS);
    trial_buffer *buffer = &t->buffers[t->buffer_count++];
    if (!is_second_round(t)) {
        void *data = NULL;
        gl_error err;
        trial_must(t->device->allocate(t->device, GL_MAX(bytes, 1), &data, &err), &err);
        *buffer = (trial_buffer){.data = data, .bytes = bytes};
    }
    assert(buffer->bytes == bytes);
    return buffer;
}

const void *trial_input(trial *t, const void *values, size_t bytes) {
    trial_buffer *buffer = next_buffer(t, bytes);
    buffer->constant = values;
    send(t, buffer->data, values, bytes);
    return buffer->data;
}

const void *trial_random_input(trial *t, gl_dtype dtype, size_t count, float bound) {
    return trial_input(t, trial_random(t, dtype, count, bound), count * gl_dtype_size(dtype));
}

void *trial_output(trial *t, const void *initial, size_t bytes) {
    trial_buffer *buffer = next_buffer(t, bytes + 2 * GUARD_BYTES);
    buffer->guarded = true;
    send(t, buffer->data, NULL, buffer->bytes);
    if (initial)
        send(t, buffer->data + GUARD_BYTES, initial, bytes);
    return buffer->data + GUARD_BYTES;
}

/* Every valid value occurs, FP8's subnormals too, and no two scales are alike. */
static void stage_quantized_rows(uint8_t *staged, const gl_matrix *matrix, size_t first_row,
                                 uint32_t rows, uint64_t key, float bound) {
    GL_CHOOSES_AMONG_DTYPES(4);
    bool fp8 = matrix->dtype == GL_FP8;
    size_t codes = gl_code_bytes(matrix->dtype, matrix->cols);
    for (size_t i = 0; i < rows * codes; i++) {
        uint8_t bits = (uint8_t)gl_random(key, first_row * codes + i);
        staged[i] = (fp8 ? (bits & 0x7F) == 0x7F : bits == 0x80) ? 0 : bits;
    }
    void *scales = staged + gl_staged_row(matrix->dtype, rows, matrix->cols, 0).scales;
    size_t in_row = gl_group_count(matrix->dtype, matrix->cols);
    for (size_t i = 0; i < rows * in_row; i++) {
        float size = 1 + spread(gl_random(~key, first_row * in_row + i), 0.5F);
        gl_store(scales, gl_format_of(matrix->dtype).scale_dtype, i,
                 size * bound / (fp8 ? 180 : 128));
    }
}

/* Goes from the last row to the first in uneven pieces: a checkpoint promises no order. */
static void write_group(trial *t, const gl_matrix *matrix, uint32_t group, uint64_t key,
                        float bound) {
    uint32_t most = (uint32_t)(GL_STAGING_BYTES / (matrix->cols * sizeof(float) + 16));
    for (uint32_t end = matrix->rows, wanted = 5; end > 0; wanted = GL_MIN(wanted * 9, most)) {
        uint32_t rows = GL_MIN(wanted, end);
        end -= rows;
        void *staged = t->device->staging(t->device);
        if (gl_is_quantized(matrix->dtype))
            stage_quantized_rows(staged, matrix, end, rows, key, bound);
        else
            for (size_t i = 0; i < (size_t)rows * matrix->cols; i++)
                gl_store(staged, matrix->dtype, i,
                         spread(gl_random(key, (size_t)end * matrix->cols + i), bound));
        t->device->write_rows(t->device, matrix, group, end, rows, staged);
    }
}

gl_matrix trial_matrix(trial *t, gl_matrix shape, uint64_t key, bool randomized) {
    size_t bytes = t->device->matrix_bytes(t->device, &shape);
    shape.data = next_buffer(t, bytes)->data;
    if (is_second_round(t))
        return shape;
    send(t, shape.data, NULL, bytes);
    float bound = sqrtf(3.0F / (float)shape.cols);
    for (uint32_t group = shape.groups; group-- > 0;) {
        if (randomized)
            t->device->randomize_matrix(t->device, &shape, group, key + group, bound);
        else
            write_group(t, &shape, group, key + group, bound);
    }
    finish(t);
    return shape;
}

/* Whether there is work to queue: the first round records it, and both replay it. */
static bool next_replayed(trial *t, bool starting) {
    gl_device *device = t->device;
    if (t->decoy && starting) {
        device->begin_graph(device);
        return true;
    }
    if (t->decoy)
        t->graph = device->end_graph(device);
    finish(t);
    device->replay(device, t->graph);
    return false;
}

bool trial_next(trial *t, uint32_t rows, trial_piece *piece) {
    static const uint32_t sizes[] = {1, 3, 9, 1, 17, 33, 70};
    uint32_t done = piece->number++;
    piece->first += piece->rows;
    piece->rows = rows - piece->first;
    if (t->variant == TRIAL_SPLIT && done < GL_COUNT(sizes))
        piece->rows = GL_MIN(piece->rows, sizes[done]);
    if (t->variant == TRIAL_REPLAY && t->device->begin_graph)
        return next_replayed(t, done == 0);
    return done == 0 || piece->rows > 0;
}

double *trial_add_record(trial *t, const char *name, size_t rows, size_t width, double tolerance) {
    assert(t->record_count < TRIAL_RECORDS);
    double *values = trial_host(t, rows * width, sizeof *values);
    t->records[t->record_count++] = (trial_record){name, values, rows, width, tolerance, tolerance};
    return values;
}

/* A hidden value near a rounding boundary may land on either side of it. That moves it by up to an
 * eighth, and a few large ones can carry a row, so only a loose bound holds for every sum. But a
 * value that is off by d flips with the chance d / step, which adds d * step to the squared error,
 * where leaving out the rounding adds step^2 / 12. So the median error tells the two apart: that
 * of unrounded hidden values is 1e-2. */
double *trial_add_fp8_experts_record(trial *t, const char *name, size_t rows, size_t width) {
    const double step = 0.09; /* of FP8, as a share of the value */
    double *values = trial_add_record(t, name, rows, width, 0.2);
    t->records[t->record_count - 1].median_tolerance = sqrt(fp8_product_tolerance(t) * step) / 4;
    return values;
}

void trial_record_array(trial *t, const char *name, const void *from, gl_dtype dtype, size_t rows,
                        size_t width, double tolerance) {
    const void *fetched = trial_fetch(t, from, rows * width * gl_dtype_size(dtype));
    double *values = trial_add_record(t, name, rows, width, tolerance);
    for (size_t i = 0; i < rows * width; i++)
        values[i] = dtype == GL_FP8 ? gl_fp8_to_f32(((const uint8_t *)fetched)[i])
                                    : gl_load(fetched, dtype, i);
}

static bool is_poison(trial *t, const char *guard) {
    const uint8_t *bytes = trial_fetch(t, guard, GUARD_BYTES);
    return bytes[0] == POISON && memcmp(bytes, bytes + 1, GUARD_BYTES - 1) == 0;
}

static void check_buffers(trial *t) {
    for (size_t i = 0; i < t->buffer_count; i++) {
        const trial_buffer *b = &t->buffers[i];
        if (b->guarded && !is_poison(t, b->data))
            trial_fault(t, "wrote before buffer %zu", i);
        if (b->guarded && !is_poison(t, b->data + b->bytes - GUARD_BYTES))
            trial_fault(t, "wrote past the end of buffer %zu", i);
        if (b->constant && memcmp(trial_fetch(t, b->data, b->bytes), b->constant, b->bytes) != 0)
            trial_fault(t, "changed buffer %zu, which is an input", i);
    }
}

void trial_run(trial *t, gl_device *device, trial_variant variant, case_fn *run,
               const void *parameters) {
    *t = (trial){.device = device, .act = device->dtype, .variant = variant};
    gl_error err;
    trial_must(device->allocate_pinned(device, PINNED_BYTES, &t->pinned, &err), &err);
    for (int round = variant == TRIAL_REPLAY ? 0 : 1; round < 2; round++) {
        t->decoy = round == 0;
        t->draws = t->buffer_count = t->record_count = 0;
        run(t, parameters);
        check_buffers(t);
    }
    finish(t);
    device->close(device);
    t->device = NULL;
}

void trial_free(trial *t) {
    for (size_t i = 0; i < t->host_block_count; i++)
        free(t->host_blocks[i]);
    free((void *)t->host_blocks);
}
