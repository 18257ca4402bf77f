/* experts.c: the way of rows to their experts, the experts, and the sums of their outputs. */
#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "kernels/reference/reference.h"

void gl_reference_dispatch(gl_device *device, gl_stream stream, const gl_dispatch_op *op) {
    size_t size = gl_dtype_size(device->dtype);
    size_t stride = gl_row_stride(op->records, op->width, device->dtype) * size;
    memset(op->counts, 0, (op->regions + op->cleared) * sizeof *op->counts);
    for (uint32_t index = 0; index < gl_row_indexes(op->records, op->rows); index++) {
        int32_t row = gl_row_at(op->records, op->rows, index);
        for (size_t k = 0; row >= 0 && k < op->top_k; k++) {
            const gl_choice *choices = gl_choices_of(op->records, op->choices, op->top_k, row);
            int32_t region = gl_region_of(op, choices[k]);
            bool first = region >= 0;
            for (size_t earlier = 0; earlier < k; earlier++)
                first &= gl_region_of(op, choices[earlier]) != region;
            int32_t place = first ? (int32_t)(region * op->capacity + op->counts[region]++) : -1;
            op->places[(size_t)row * op->top_k + k] = place;
            if (!first)
                continue;
            char *record = (char *)op->out +
                           (size_t)place * gl_record_bytes(op->width, device->dtype, op->top_k);
            memcpy(record, (const char *)op->in + row * stride, op->width * size);
            memcpy(record + gl_record_choices_offset(op->width, device->dtype), choices,
                   op->top_k * sizeof *choices);
        }
    }
}

static double load_partial(const gl_device *device, const void *partials, bool of_record,
                           size_t index) {
    return device->deterministic ? ((const double *)partials)[index]
                                 : gl_load(partials, of_record ? device->dtype : GL_F32, index);
}

static void store_partial(const gl_device *device, void *partials, bool of_record, size_t index,
                          double value) {
    if (device->deterministic)
        ((double *)partials)[index] = value;
    else
        gl_store(partials, of_record ? device->dtype : GL_F32, index, (float)value);
}

/* Adds the weighted outputs of one row's experts to `sums`. */
static void run_row(const gl_device *device, const gl_experts_op *op, size_t row, double *sums) {
    size_t width = op->down->rows;
    double *in = gl_alloc(2 * width + op->gate_up->rows, sizeof *in);
    double *out = in + width, *hidden = out + width;
    gl_reference_widen(in, op->in, device->dtype,
                       row * gl_row_stride(op->records, op->down->rows, device->dtype), width);
    for (size_t k = 0; k < op->top_k; k++) {
        gl_choice choice = gl_choices_of(op->records, op->choices, op->top_k, row)[k];
        int64_t group = (int64_t)choice.expert - op->first_expert;
        if (group < 0 || group >= op->gate_up->groups)
            continue;
        gl_reference_project(hidden, op->gate_up, (uint32_t)group, in);
        gl_reference_gate(hidden, op->gate_up->rows / 2, device->dtype);
        gl_reference_project(out, op->down, (uint32_t)group, hidden);
        for (size_t i = 0; i < width; i++) {
            double term = (float)(choice.weight * out[i]);
            sums[i] += device->deterministic ? rint(term * GL_SUM_GRID) / GL_SUM_GRID : term;
        }
    }
    free(in);
}

void gl_reference_experts(gl_device *device, gl_stream stream, const gl_experts_op *op) {
    size_t width = op->down->rows;
    for (uint32_t index = 0; index < gl_row_indexes(op->records, op->rows); index++) {
        int32_t row = gl_row_at(op->records, op->rows, index);
        if (row < 0)
            continue;
        double *sums = gl_alloc(width, sizeof *sums);
        run_row(device, op, row, sums);
        for (size_t i = 0; i < width; i++)
            store_partial(device, op->partials, op->records.regions, row * width + i, sums[i]);
        free(sums);
    }
}

static double sum_places(const gl_device *device, const void *partials, const int32_t *places,
                         uint32_t top_k, size_t width, size_t column) {
    double sum = 0;
    for (size_t k = 0; k < top_k; k++)
        if (places[k] >= 0)
            sum += load_partial(device, partials, true, places[k] * width + column);
    return sum;
}

void gl_reference_reduce(gl_device *device, gl_stream stream, const gl_reduce_op *op) {
    for (uint32_t index = 0; index < gl_row_indexes(op->records, op->rows); index++) {
        int64_t row = gl_row_at(op->records, op->rows, index);
        for (size_t i = 0; row >= 0 && i < op->width; i++)
            store_partial(device, op->out, true, row * op->width + i,
                          sum_places(device, op->partials, op->places + row * op->top_k, op->top_k,
                                     op->width, i));
    }
}

void gl_reference_combine(gl_device *device, gl_stream stream, const gl_combine_op *op) {
    for (size_t r = 0; r < op->rows; r++) {
        float identity = 0;
        for (size_t k = 0; k < op->top_k; k++) {
            gl_choice choice = op->choices[r * op->top_k + k];
            if (choice.expert >= (int64_t)op->first_identity)
                identity += choice.weight;
        }
        for (size_t column = 0; column < op->width; column++) {
            size_t i = r * op->width + column;
            double sum = op->places ? sum_places(device, op->partials, op->places + r * op->top_k,
                                                 op->top_k, op->width, column)
                                    : load_partial(device, op->partials, false, i);
            op->out[i] = (float)sum + identity * gl_load(op->in, device->dtype, i);
            if (op->shared)
                op->out[i] += (float)(gl_reference_sigmoid(op->shared_logits[r]) * op->shared[i]);
        }
    }
}
