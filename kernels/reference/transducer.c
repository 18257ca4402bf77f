/* transducer.c: the steps of greedy CTC and TDT decoding. */
#include <math.h>
#include <stdlib.h>

#include "kernels/reference/reference.h"

static gl_best_token find_best_token(const float *logits, uint32_t count) {
    int32_t *ranked = gl_reference_rank(logits, count);
    gl_best_token best = {ranked[0],
                          (float)(logits[ranked[0]] - gl_reference_log_total(logits, count))};
    free(ranked);
    return best;
}

void gl_reference_best_token(gl_device *device, gl_stream stream, const gl_best_token_op *op) {
    for (size_t r = 0; r < op->rows; r++)
        op->best[r] = find_best_token(op->logits + r * op->vocab, op->vocab);
}

void gl_reference_lstm(gl_device *device, gl_stream stream, const gl_lstm_op *op) {
    size_t width = op->width;
    for (size_t r = 0; r < op->rows; r++)
        for (size_t c = 0; op->tokens[r] >= 0 && c < width; c++) {
            const float *gates = op->gates + r * 4 * width + c;
            double cell = gl_reference_sigmoid(gates[width]) * op->cell[r * width + c] +
                          gl_reference_sigmoid(gates[0]) * tanh((double)gates[2 * width]);
            op->cell[r * width + c] = (float)cell;
            gl_store(op->hidden, device->dtype, r * width + c,
                     (float)(gl_reference_sigmoid(gates[3 * width]) * tanh(cell)));
        }
}

void gl_reference_tdt_join(gl_device *device, gl_stream stream, const gl_tdt_join_op *op) {
    for (size_t r = 0; r < op->rows; r++) {
        gl_tdt_cursor cursor = op->cursors[r];
        size_t first = ((size_t)cursor.first_row + cursor.frame) * op->width;
        for (size_t c = 0; c < op->width; c++) {
            float sum = cursor.frame < cursor.frames
                            ? op->encoded[first + c] + op->predicted[r * op->width + c]
                            : 0;
            gl_store(op->out, device->dtype, r * op->width + c, (float)gl_reference_relu(sum));
        }
    }
}

void gl_reference_tdt_advance(gl_device *device, gl_stream stream, const gl_tdt_advance_op *op) {
    for (size_t r = 0; r < op->rows; r++) {
        const float *logits = op->logits + r * (op->vocab + op->duration_count);
        if (op->cursors[r].frame >= op->cursors[r].frames)
            op->tokens[r] = -1;
        else
            gl_tdt_decide(
                op, r, find_best_token(logits, op->vocab),
                op->durations[find_best_token(logits + op->vocab, op->duration_count).token]);
    }
}
