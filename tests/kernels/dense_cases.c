/* dense_cases.c: transfers, weights, table rows, norms and matrix products. */
#include "tests/kernels/cases.h"

/* Passes values through every stream and every kind of copy. */
void run_transfer(trial *t, const void *parameters) {
    const transfer_case *c = parameters;
    gl_device *device = t->device;
    size_t bytes = c->count * sizeof(gl_bf16), piece_bytes = GL_ROUND_UP(bytes / 7 + 1, 2);
    const char *values = trial_random(t, GL_BF16, c->count, 1);
    char *written = trial_output(t, NULL, bytes), *copied = trial_output(t, NULL, bytes);
    char *uploaded = trial_output(t, NULL, bytes);
    void *pinned = NULL;
    gl_error err;
    trial_must(device->allocate_pinned(device, bytes, &pinned, &err), &err);
    for (size_t done = 0; done < bytes; done += piece_bytes) {
        size_t part = GL_MIN(piece_bytes, bytes - done);
        device->write(device, written + done, memcpy(device->staging(device), values + done, part),
                      part);
    }
    device->order(device, GL_STREAM_MAIN, GL_STREAM_EXPERTS);
    device->copy(device, GL_STREAM_EXPERTS, copied, written, bytes);
    device->order(device, GL_STREAM_EXPERTS, GL_STREAM_LINK);
    device->download(device, GL_STREAM_LINK, pinned, copied, bytes);
    for (bool idle = false; !idle;)
        trial_must(device->poll(device, GL_STREAM_LINK, &idle, &err), &err);
    if (memcmp(pinned, values, bytes) != 0)
        trial_fault(t, "the stream was idle, but the download did not hold what was written");
    device->upload(device, GL_STREAM_TABLE, uploaded, pinned, bytes);
    trial_must(device->finish(device, GL_STREAM_TABLE, &err), &err);
    trial_record_array(t, "uploaded", uploaded, GL_BF16, 1, c->count, 0);
}

void run_randomize(trial *t, const void *parameters) {
    const randomize_case *c = parameters;
    void *out = trial_output(t, NULL, c->count * gl_dtype_size(c->dtype));
    t->device->randomize(t->device, out, c->dtype, c->count, 0xFEDCBA9876543210, c->first, 0.3F);
    trial_record_array(t, "out", out, c->dtype, 1, c->count, 0);
}

void run_matrix(trial *t, const void *parameters) {
    const matrix_case *c = parameters;
    trial_reserve(t, (gl_work_limits){.rows = c->cols, .cols = c->cols});
    gl_matrix matrix = trial_matrix(
        t, (gl_matrix){.groups = 1, .rows = c->outs, .cols = c->cols, .dtype = c->weights}, 100,
        c->randomized);
    size_t count = (size_t)c->cols * c->cols;
    void *identity = trial_host(t, count, gl_dtype_size(t->act));
    for (size_t i = 0; i < count; i += c->cols + 1)
        gl_store(identity, t->act, i, 1);
    gl_matmul_op op = {.out = trial_output(t, NULL, sizeof(float) * c->cols * c->outs),
                       .in = trial_input(t, identity, count * gl_dtype_size(t->act)),
                       .matrix = &matrix,
                       .rows = c->cols,
                       .epilogue = GL_STORE_F32};
    t->device->matmul(t->device, GL_STREAM_MAIN, &op);
    /* A value times its scale is rounded. */
    double tolerance = gl_is_quantized(c->weights) ? rounding_tolerance(GL_F32) : 0;
    trial_record_array(t, "weights", op.out, GL_F32, c->cols, c->outs, tolerance);
}

/* An FP8 table has every value but NaN. */
static const void *random_table(trial *t, gl_dtype dtype, size_t count) {
    if (dtype != GL_FP8)
        return trial_random_input(t, dtype, count, 1);
    uint8_t *bytes = trial_host(t, count, 1);
    for (size_t i = 0; i < count; i++)
        bytes[i] = (uint8_t)(trial_below(t, 0x7F) | trial_below(t, 2) << 7);
    return trial_input(t, bytes, count);
}

void run_gather(trial *t, const void *parameters) {
    enum { TABLE_ROWS = 23 };
    const gather_case *c = parameters;
    trial_reserve(t, (gl_work_limits){.rows = c->rows});
    int32_t *index = trial_host(t, c->rows, sizeof *index);
    for (size_t r = 0; r < c->rows; r++)
        index[r] = r == 0 ? TABLE_ROWS - 1 : r % 4 == 2 ? -1 : (int32_t)trial_below(t, TABLE_ROWS);
    const int32_t *indexes = trial_input(t, index, c->rows * sizeof *index);
    const void *table = random_table(t, c->from, (size_t)TABLE_ROWS * c->width);
    void *out = trial_output(t, NULL, gl_dtype_size(c->to) * c->rows * c->width);
    for (trial_piece p = {0}; trial_next(t, c->rows, &p);) {
        gl_gather_op op = {.out = element_at(out, c->to, (size_t)p.first * c->width),
                           .table = table,
                           .index = indexes + p.first,
                           .out_dtype = c->to,
                           .table_dtype = c->from,
                           .rows = p.rows,
                           .width = c->width,
                           .scale = 0.3F};
        t->device->gather(t->device, GL_STREAM_MAIN, &op);
    }
    trial_record_array(t, "out", out, c->to, c->rows, c->width, 0);
}

void run_norm(trial *t, const void *parameters) {
    const norm_case *c = parameters;
    size_t count = (size_t)c->rows * c->width;
    trial_reserve(t, (gl_work_limits){.rows = c->rows});
    float *values = trial_random(t, GL_F32, count, 4), *added = trial_random(t, GL_F32, count, 1);
    /* Every third row is so small that eps matters. */
    for (size_t i = 0; i < count; i++) {
        float size = i / c->width % 3 == 1 ? 1e-3F : 1;
        values[i] *= size;
        added[i] *= size;
    }
    float *x = trial_output(t, values, count * sizeof *x);
    const float *addend = trial_input(t, added, count * sizeof *added);
    const float *weight = trial_random_input(t, GL_F32, c->width, 2);
    void *out = trial_output(t, NULL, count * gl_dtype_size(t->act));
    for (trial_piece p = {0}; trial_next(t, c->rows, &p);) {
        size_t first = (size_t)p.first * c->width;
        gl_norm_op op = {.out = c->no_out ? NULL : element_at(out, t->act, first),
                         .x = x + first,
                         .addend = c->add ? addend + first : NULL,
                         .weight = c->no_out ? NULL : weight,
                         .rows = p.rows,
                         .width = c->width,
                         .eps = 1e-5F};
        t->device->norm(t->device, GL_STREAM_MAIN, &op);
    }
    trial_record_array(t, "x", x, GL_F32, c->rows, c->width, 0);
    if (!c->no_out)
        trial_record_array(t, "out", out, t->act, c->rows, c->width, rounding_tolerance(t->act));
}

/* Groups differ in size, so that a wrong scale shows. Some are zeros, and some have an outlier that
 * leaves the rest of them subnormal in FP8. */
static const void *uneven_groups(trial *t, uint32_t rows, uint32_t cols) {
    void *values = trial_host(t, (size_t)rows * cols, gl_dtype_size(t->act));
    for (size_t row = 0; row < rows; row++)
        for (size_t first = 0; first < cols; first += GL_INPUT_GROUP) {
            uint32_t kind = trial_below(t, 16);
            float bound = kind == 0 && first ? 0 : kind == 1 ? 2e-4F : 2 + trial_uniform(t, 1.5F);
            for (size_t col = first; col < GL_MIN(first + GL_INPUT_GROUP, cols); col++)
                gl_store(values, t->act, row * cols + col,
                         kind == 1 && col == first ? 4 : trial_uniform(t, bound));
        }
    return trial_input(t, values, (size_t)rows * cols * gl_dtype_size(t->act));
}

void run_matmul(trial *t, const void *parameters) {
    const matmul_case *c = parameters;
    gl_device *device = t->device;
    size_t width = c->gated ? c->outs / 2 : c->outs, stride = width + c->spare;
    size_t count = c->rows * stride;
    gl_dtype out_dtype = c->epilogue == GL_STORE_ACT ? t->act : GL_F32;
    trial_reserve(t, (gl_work_limits){.rows = c->rows,
                                      .cols = c->cols,
                                      .gated_rows = c->gated ? c->outs : 0,
                                      .fp8_cols = c->fp8_inputs ? c->cols : 0});
    gl_matrix matrix = trial_matrix(t,
                                    (gl_matrix){1, c->outs, c->cols, c->weights, .gated = c->gated,
                                                .fp8_inputs = c->fp8_inputs},
                                    100, c->randomized);
    const void *in = c->fp8_inputs ? uneven_groups(t, c->rows, c->cols)
                                   : trial_random_input(t, t->act, (size_t)c->rows * c->cols, 2);
    const void *residual =
        c->epilogue == GL_ADD_F32 || c->spare ? trial_random(t, out_dtype, count, 1) : NULL;
    void *out = trial_output(t, residual, count * gl_dtype_size(out_dtype));
    const float *bias = c->bias ? trial_random_input(t, GL_F32, width, 1) : NULL;
    for (trial_piece p = {0}; trial_next(t, c->rows, &p);) {
        gl_matmul_op op = {.out = element_at(out, out_dtype, p.first * stride),
                           .in = element_at(in, t->act, (size_t)p.first * c->cols),
                           .matrix = &matrix,
                           .rows = p.rows,
                           .epilogue = c->epilogue,
                           .add_scale = 0.75F, /* which a plain store must not heed */
                           .bias = bias,
                           .activation = c->activation,
                           .out_stride = c->spare ? (uint32_t)stride : 0};
        if (c->stream != GL_STREAM_MAIN)
            device->order(device, GL_STREAM_MAIN, c->stream);
        device->matmul(device, c->stream, &op);
        if (c->stream != GL_STREAM_MAIN)
            device->order(device, c->stream, GL_STREAM_MAIN);
    }
    /* The gate and its up projection may each be rounded before they meet, and so may a
     * product before it meets its bias. */
    double tolerance =
        out_dtype == GL_BF16 ? rounding_tolerance(GL_BF16) : product_tolerance(c->weights);
    if (c->fp8_inputs)
        tolerance = fp8_product_tolerance(t) + (out_dtype == GL_BF16 ? tolerance : 0);
    bool twice = c->gated || (out_dtype == GL_BF16 && (c->bias || c->activation == GL_SILU));
    trial_record_array(t, "out", out, out_dtype, c->rows, stride, tolerance * (twice ? 2 : 1));
}
