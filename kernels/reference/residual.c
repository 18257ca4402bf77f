/* residual.c: writing to, reading from and gating a residual of several copies. */
#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "kernels/reference/reference.h"

static const double LEAST_AGREEMENT = 1e-6;

static void add_to_copy(float *x, const gl_residual_norm_op *op, size_t row, size_t copy) {
    const float *addend = op->addend + row * op->shape.width;
    if (!op->logits) {
        memcpy(x, addend, op->shape.width * sizeof *x);
        return;
    }
    double logit = op->logits[row * op->logit_stride + copy];
    double share = 2 * gl_reference_sigmoid(logit / op->shape.copies);
    for (size_t i = 0; i < op->shape.width; i++)
        x[i] = (float)(x[i] + share * addend[i]);
}

void gl_reference_residual_norm(gl_device *device, gl_stream stream,
                                const gl_residual_norm_op *op) {
    uint32_t copies = op->shape.copies, width = op->shape.width;
    for (size_t r = 0; r < op->shape.rows; r++)
        for (size_t c = 0; c < copies; c++) {
            size_t first = (r * copies + c) * width;
            if (op->addend)
                add_to_copy(op->x + first, op, r, c);
            if (op->out)
                gl_reference_rms_norm(op->out, device->dtype, first, op->x + first,
                                      op->weight + c * width, width, op->eps);
        }
}

void gl_reference_residual_mix(gl_device *device, gl_stream stream, const gl_residual_mix_op *op) {
    uint32_t copies = op->shape.copies, width = op->shape.width;
    for (size_t r = 0; r < op->shape.rows; r++)
        for (size_t i = 0; i < width; i++) {
            double sum = 0;
            for (size_t c = 0; c < copies; c++) {
                size_t at = (r * copies + c) * width + i;
                sum +=
                    gl_reference_sigmoid(op->logits[at]) * gl_load(op->normed, device->dtype, at);
            }
            gl_store(op->out, device->dtype, r * width + i, (float)(sum / copies));
        }
}

/* Returns the gate, from 0 to 1, by which one copy lets the value in. */
static double opening(const gl_residual_gate_op *op, const float *key, const float *x,
                      size_t copy) {
    uint32_t width = op->shape.width;
    float *normed = gl_alloc(width, 2 * sizeof *normed);
    gl_reference_rms_norm(normed, GL_F32, 0, key, op->key_norm + copy * width, width, op->eps);
    gl_reference_rms_norm(normed, GL_F32, width, x, op->query_norm + copy * width, width, op->eps);
    double agreement = 0;
    for (size_t i = 0; i < width; i++)
        agreement += (double)normed[i] * normed[width + i] / sqrt(width);
    free(normed);
    double sign = (agreement > 0) - (agreement < 0);
    return gl_reference_sigmoid(sign * sqrt(fmax(fabs(agreement), LEAST_AGREEMENT)));
}

void gl_reference_residual_gate(gl_device *device, gl_stream stream,
                                const gl_residual_gate_op *op) {
    uint32_t copies = op->shape.copies, width = op->shape.width;
    for (size_t r = 0; r < op->shape.rows; r++) {
        const float *keys = op->projected + r * (copies + 1) * width;
        const float *value = keys + (size_t)copies * width;
        for (size_t c = 0; c < copies; c++) {
            float *x = op->x + (r * copies + c) * width, *out = op->out + (r * copies + c) * width;
            double share = opening(op, keys + c * width, x, c);
            for (size_t i = 0; i < width; i++) {
                out[i] = (float)(share * value[i]);
                x[i] += out[i];
            }
            gl_reference_rms_norm(out, GL_F32, 0, out, op->out_norm + c * width, width, op->eps);
        }
    }
}
