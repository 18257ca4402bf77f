/* dense.c: table rows, norms and matrix products. */
#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "kernels/reference/reference.h"

void gl_reference_widen(double *out, const void *values, gl_dtype dtype, size_t first,
                        size_t count) {
    for (size_t i = 0; i < count; i++)
        out[i] = gl_load(values, dtype, first + i);
}

static double value_at(const void *values, gl_dtype dtype, size_t index) {
    GL_CHOOSES_AMONG_DTYPES(4);
    if (dtype == GL_INT8)
        return ((const int8_t *)values)[index];
    return dtype == GL_FP8 ? gl_fp8_to_f32(((const uint8_t *)values)[index])
                           : gl_load(values, dtype, index);
}

/* `row` counts through the matrix's groups. */
static double multiply_row(const gl_matrix *matrix, size_t row, const double *in) {
    gl_format_traits format = gl_format_of(matrix->dtype);
    gl_staged_offsets at =
        gl_staged_row(matrix->dtype, (size_t)matrix->groups * matrix->rows, matrix->cols, row);
    const uint8_t *data = matrix->data;
    size_t width = format.group ? format.group : matrix->cols;
    double sum = 0;
    for (size_t group = 0, c = 0; c < matrix->cols; group++) {
        double scale = format.group ? value_at(data + at.scales, format.scale_dtype, group) : 1;
        double zero = format.zero_point ? data[at.zero_points + group] : 0;
        for (size_t end = GL_MIN(c + width, matrix->cols); c < end; c++)
            sum += in[c] * (value_at(data + at.codes, matrix->dtype, c) - zero) * scale;
    }
    return sum;
}

/* FP8 has 8 values to an octave, and below 2^-6 it keeps that octave's spacing. */
static double nearest_fp8(double value) {
    double spacing = exp2(fmax(logb(value), -6) - 3);
    return rint(value / spacing) * spacing;
}

static void round_group_to_fp8(double *values, size_t count) {
    float largest = 0x1p-100F;
    for (size_t i = 0; i < count; i++)
        largest = fmaxf(largest, fabsf((float)values[i]));
    float scale = largest / GL_FP8_LARGEST, factor = 1 / scale;
    for (size_t i = 0; i < count; i++)
        values[i] = nearest_fp8((float)values[i] * factor) * scale;
}

void gl_reference_project(double *out, const gl_matrix *matrix, uint32_t group, const double *in) {
    size_t cols = matrix->cols;
    double *inputs = memcpy(gl_alloc(cols, sizeof *in), in, cols * sizeof *in);
    if (matrix->dtype == GL_FP8 && matrix->fp8_inputs)
        for (size_t c = 0; c < cols; c += GL_INPUT_GROUP)
            round_group_to_fp8(inputs + c, GL_MIN(cols - c, GL_INPUT_GROUP));
    for (size_t r = 0; r < matrix->rows; r++)
        out[r] = multiply_row(matrix, (size_t)group * matrix->rows + r, inputs);
    free(inputs);
}

void gl_reference_rms_norm(void *out, gl_dtype dtype, size_t first, const float *x,
                           const float *weight, uint32_t width, float eps) {
    double squares = 0;
    for (size_t i = 0; i < width; i++)
        squares += (double)x[i] * x[i];
    double root = sqrt(squares / width + eps);
    for (size_t i = 0; i < width; i++)
        gl_store(out, dtype, first + i, (float)(weight[i] * (x[i] / root)));
}

void gl_reference_gather(gl_device *device, gl_stream stream, const gl_gather_op *op) {
    for (size_t r = 0; r < op->rows; r++)
        for (size_t i = 0; i < op->width; i++) {
            size_t from = (size_t)op->index[r] * op->width + i, to = r * op->width + i;
            bool absent = op->index[r] < 0;
            if (op->out_dtype == GL_FP8)
                ((uint8_t *)op->out)[to] = absent ? 0 : ((const uint8_t *)op->table)[from];
            else
                gl_store(op->out, op->out_dtype, to,
                         absent ? 0
                                : op->scale * (float)value_at(op->table, op->table_dtype, from));
        }
}

void gl_reference_norm(gl_device *device, gl_stream stream, const gl_norm_op *op) {
    for (size_t r = 0; r < op->rows; r++) {
        size_t first = r * op->width;
        for (size_t i = 0; op->addend && i < op->width; i++)
            op->x[first + i] += op->addend[first + i];
        if (op->out)
            gl_reference_rms_norm(op->out, device->dtype, first, op->x + first, op->weight,
                                  op->width, op->eps);
    }
}

void gl_reference_gate(double *products, uint32_t half, gl_dtype act) {
    for (size_t i = 0; i < half; i++) {
        float value = (float)(products[i] / (1 + exp(-products[i])) * products[half + i]);
        products[i] = act == GL_BF16 ? gl_bf16_to_f32(gl_f32_to_bf16(value)) : value;
    }
}

void gl_reference_matmul(gl_device *device, gl_stream stream, const gl_matmul_op *op) {
    const gl_matrix *matrix = op->matrix;
    uint32_t width = matrix->gated ? matrix->rows / 2 : matrix->rows;
    gl_dtype out_dtype = op->epilogue == GL_STORE_ACT ? device->dtype : GL_F32;
    double *in = gl_alloc(matrix->cols, sizeof *in);
    double *products = gl_alloc(matrix->rows, sizeof *products);
    size_t stride = gl_stride_or(op->out_stride, width);
    for (size_t r = 0; r < op->rows; r++) {
        gl_reference_widen(in, op->in, device->dtype, r * matrix->cols, matrix->cols);
        gl_reference_project(products, matrix, 0, in);
        if (matrix->gated)
            gl_reference_gate(products, width, device->dtype);
        for (size_t i = 0; i < width; i++) {
            double value = products[i] + (op->bias ? op->bias[i] : 0);
            if (op->activation == GL_SILU)
                value *= gl_reference_sigmoid(value);
            if (op->activation == GL_RELU)
                value = gl_reference_relu(value);
            if (op->epilogue == GL_SCALE_F32)
                value *= op->add_scale;
            if (op->epilogue == GL_ADD_F32)
                value = gl_load(op->out, GL_F32, r * stride + i) + op->add_scale * value;
            gl_store(op->out, out_dtype, r * stride + i, (float)value);
        }
    }
    free(in);
    free(products);
}

void gl_reference_activate(gl_device *device, gl_stream stream, const gl_activate_op *op) {
    size_t stride = gl_stride_or(op->out_stride, op->width);
    for (size_t r = 0; r < op->rows; r++)
        for (size_t c = 0; c < op->width; c++) {
            const float *in = op->in + r * op->in_stride + c;
            double value = (double)op->scale * *in;
            if (op->activation != GL_IDENTITY)
                value /= 1 + exp(-value);
            if (op->activation == GL_SILU_GATE)
                value *= (double)op->scale * in[op->width];
            bool owned = !op->row_owners || op->row_owners[r] == op->column_owners[c];
            gl_store(op->out, device->dtype, r * stride + c, owned ? (float)value : 0);
        }
}
