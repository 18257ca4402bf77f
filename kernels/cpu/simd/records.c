/* records.c: packs rows for the workers that hold their experts, and adds up what comes back. */
#include "kernels/cpu/simd/rows.h"

static void copy_to_places(const void *context, gl_dtype act, size_t index) {
    const gl_dispatch_op *op = context;
    int64_t row = gl_row_at(op->records, op->rows, index);
    for (size_t k = 0; row >= 0 && k < op->top_k; k++) {
        int64_t place = op->places[row * op->top_k + k];
        if (place < 0)
            continue;
        char *record = (char *)op->out + place * gl_record_bytes(op->width, act, op->top_k);
        memcpy(record, element_at(op->in, act, row * gl_row_stride(op->records, op->width, act)),
               op->width * gl_dtype_size(act));
        memcpy(record + gl_record_choices_offset(op->width, act),
               gl_choices_of(op->records, op->choices, op->top_k, row),
               op->top_k * sizeof(gl_choice));
    }
}

static void place_row(const gl_dispatch_op *op, size_t row) {
    const gl_choice *choices = gl_choices_of(op->records, op->choices, op->top_k, row);
    int32_t *places = op->places + row * op->top_k;
    for (size_t k = 0; k < op->top_k; k++) {
        int32_t region = gl_region_of(op, choices[k]);
        bool first = region >= 0;
        for (size_t earlier = 0; first && earlier < k; earlier++)
            first = (uint32_t)places[earlier] - region * op->capacity >= op->capacity;
        places[k] = first ? (int32_t)(region * op->capacity + op->counts[region]++) : -1;
    }
}

void GL_PATH(dispatch)(gl_device *device, gl_stream stream, const gl_dispatch_op *op) {
    uint32_t indexes = gl_row_indexes(op->records, op->rows);
    memset(op->counts, 0, (op->regions + op->cleared) * sizeof *op->counts);
    for (uint32_t index = 0; index < indexes; index++) {
        int32_t row = gl_row_at(op->records, op->rows, index);
        if (row >= 0)
            place_row(op, row);
    }
    GL_PATH(for_each_row)(device, indexes, op->width, copy_to_places, op);
}

INLINE vec_f64 sum_places(const double *partials, const int32_t *places, size_t top_k, size_t at,
                          size_t width) {
    vec_f64 sum = {0};
    for (size_t k = 0; k < top_k; k++)
        if (places[k] >= 0)
            sum = f64_add(sum, f64_read(partials + places[k] * width, at, width));
    return sum;
}

static void reduce_row(const void *context, gl_dtype act, size_t index) {
    const gl_reduce_op *op = context;
    int64_t row = gl_row_at(op->records, op->rows, index);
    for (size_t i = 0; row >= 0 && i < op->width; i += LANES)
        f64_write((double *)op->out + row * op->width, i, op->width,
                  sum_places(op->partials, op->places + row * op->top_k, op->top_k, i, op->width));
}

void GL_PATH(reduce)(gl_device *device, gl_stream stream, const gl_reduce_op *op) {
    GL_PATH(for_each_row)(device, gl_row_indexes(op->records, op->rows), op->width, reduce_row, op);
}

static void combine_row(const void *context, gl_dtype act, size_t row) {
    const gl_combine_op *op = context;
    size_t width = op->width;
    float identity = 0;
    for (size_t k = row * op->top_k; k < (row + 1) * op->top_k; k++)
        if (op->choices[k].expert >= (int64_t)op->first_identity)
            identity += op->choices[k].weight;
    float share = op->shared ? sigmoid(op->shared_logits[row]) : 0;
    int32_t own = (int32_t)row;
    const int32_t *places = op->places ? op->places + row * op->top_k : &own;
    const void *in = element_at(op->in, act, row * width);
    for (size_t i = 0; i < width; i += LANES) {
        vec_f64 sum = sum_places(op->partials, places, op->places ? op->top_k : 1, i, width);
        vec out = f64_to_vec(sum) + identity * vec_read(in, act, i, width);
        if (op->shared)
            out += share * vec_read(op->shared + row * width, GL_F32, i, width);
        vec_write(op->out + row * width, GL_F32, i, width, out);
    }
}

void GL_PATH(combine)(gl_device *device, gl_stream stream, const gl_combine_op *op) {
    GL_PATH(for_each_row)(device, op->rows, op->width, combine_row, op);
}
