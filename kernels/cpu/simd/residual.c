/* residual.c: writing to, reading from and gating a residual of several copies. */
#include "kernels/cpu/simd/rows.h"

static const float LEAST_AGREEMENT = 1e-6F;

static void norm_copy(const void *context, gl_dtype act, size_t index) {
    const gl_residual_norm_op *op = context;
    size_t width = op->shape.width, row = index / op->shape.copies, copy = index % op->shape.copies;
    float *x = op->x + index * width;
    if (op->addend && op->logits) {
        const float *addend = op->addend + row * width;
        float logit = op->logits[row * op->logit_stride + copy];
        vec share = vec_of(2 * sigmoid(logit / (float)op->shape.copies));
        for (size_t i = 0; i < width; i += LANES)
            vec_write(
                x, GL_F32, i, width,
                vec_fma(share, vec_read(addend, GL_F32, i, width), vec_read(x, GL_F32, i, width)));
    } else if (op->addend) {
        memcpy(x, op->addend + row * width, width * sizeof *x);
    }
    if (op->out) {
        void *out = element_at(op->out, act, index * width);
        GL_PATH(normalize)(out, act, x, op->weight + copy * width, width, op->eps);
    }
}

void GL_PATH(residual_norm)(gl_device *device, gl_stream stream, const gl_residual_norm_op *op) {
    size_t copies = (size_t)op->shape.rows * op->shape.copies;
    GL_PATH(for_each_row)(device, copies, op->shape.width, norm_copy, op);
}

static void mix_row(const void *context, gl_dtype act, size_t row) {
    const gl_residual_mix_op *op = context;
    size_t width = op->shape.width, size = op->shape.copies * width;
    const void *normed = element_at(op->normed, act, row * size);
    const float *logits = op->logits + row * size;
    void *out = element_at(op->out, act, row * width);
    float share = 1 / (float)op->shape.copies;
    for (size_t i = 0; i < width; i += LANES) {
        vec sum = vec_of(0);
        for (size_t start = 0; start < size; start += width)
            sum += vec_gated(vec_read(element_at(normed, act, start), act, i, width),
                             vec_read(logits + start, GL_F32, i, width));
        vec_write(out, act, i, width, sum * share);
    }
}

void GL_PATH(residual_mix)(gl_device *device, gl_stream stream, const gl_residual_mix_op *op) {
    size_t size = (size_t)op->shape.copies * op->shape.width;
    GL_PATH(for_each_row)(device, op->shape.rows, size, mix_row, op);
}

/* Returns the gate, from 0 to 1, by which one copy lets the value in. */
static float opening(const gl_residual_gate_op *op, const float *key, const float *x, size_t copy) {
    size_t width = op->shape.width;
    const float *key_norm = op->key_norm + copy * width,
                *query_norm = op->query_norm + copy * width;
    vec products = vec_of(0);
    for (size_t i = 0; i < width; i += LANES)
        products = vec_fma(vec_read(key, GL_F32, i, width) * vec_read(key_norm, GL_F32, i, width),
                           vec_read(x, GL_F32, i, width) * vec_read(query_norm, GL_F32, i, width),
                           products);
    float agreement = vec_sum(products) * inverse_rms(sum_of_squares(key, width), width, op->eps) *
                      inverse_rms(sum_of_squares(x, width), width, op->eps) / sqrtf((float)width);
    float sign = (float)((agreement > 0) - (agreement < 0));
    return sigmoid(sign * sqrtf(fmaxf(fabsf(agreement), LEAST_AGREEMENT)));
}

static void gate_copy(const void *context, gl_dtype act, size_t index) {
    const gl_residual_gate_op *op = context;
    size_t width = op->shape.width, copies = op->shape.copies, copy = index % copies;
    const float *keys = op->projected + index / copies * (copies + 1) * width;
    const float *value = keys + copies * width;
    float *x = op->x + index * width, *out = op->out + index * width;
    float share = opening(op, keys + copy * width, x, copy);
    for (size_t i = 0; i < width; i += LANES) {
        vec admitted = share * vec_read(value, GL_F32, i, width);
        vec_write(out, GL_F32, i, width, admitted);
        vec_write(x, GL_F32, i, width, vec_read(x, GL_F32, i, width) + admitted);
    }
    GL_PATH(normalize)(out, GL_F32, out, op->out_norm + copy * width, width, op->eps);
}

void GL_PATH(residual_gate)(gl_device *device, gl_stream stream, const gl_residual_gate_op *op) {
    size_t copies = (size_t)op->shape.rows * op->shape.copies;
    GL_PATH(for_each_row)(device, copies, op->shape.width, gate_copy, op);
}
