/* transducer.c: the steps of greedy CTC and TDT decoding. */
#include "kernels/cpu/simd/rows.h"

static void best_token_row(const void *context, gl_dtype act, size_t row) {
    const gl_best_token_op *op = context;
    op->best[row] = GL_PATH(find_best_token)(op->logits + row * op->vocab, op->vocab);
}

void GL_PATH(best_token)(gl_device *device, gl_stream stream, const gl_best_token_op *op) {
    GL_PATH(for_each_row)(device, op->rows, op->vocab, best_token_row, op);
}

/* x * tanh(angle) */
INLINE vec times_tanh(vec x, vec angle) {
    return vec_gated(2 * x, 2 * angle) - x;
}

static void lstm_row(const void *context, gl_dtype act, size_t row) {
    enum { INPUT, FORGET, CANDIDATE, OUTPUT, GATES };
    const gl_lstm_op *op = context;
    size_t width = op->width;
    float *cells = op->cell + row * width;
    for (size_t i = 0; op->tokens[row] >= 0 && i < width; i += LANES) {
        vec gates[GATES];
        for (size_t gate = 0; gate < GATES; gate++)
            gates[gate] = vec_read(op->gates + (row * GATES + gate) * width, GL_F32, i, width);
        vec cell = vec_gated(vec_read(cells, GL_F32, i, width), gates[FORGET]) +
                   times_tanh(vec_gated(vec_of(1), gates[INPUT]), gates[CANDIDATE]);
        vec_write(cells, GL_F32, i, width, cell);
        vec_write(element_at(op->hidden, act, row * width), act, i, width,
                  times_tanh(vec_gated(vec_of(1), gates[OUTPUT]), cell));
    }
}

void GL_PATH(lstm)(gl_device *device, gl_stream stream, const gl_lstm_op *op) {
    GL_PATH(for_each_row)(device, op->rows, op->width, lstm_row, op);
}

static void join_row(const void *context, gl_dtype act, size_t row) {
    const gl_tdt_join_op *op = context;
    gl_tdt_cursor cursor = op->cursors[row];
    size_t width = op->width;
    void *out = element_at(op->out, act, row * width);
    if (cursor.frame >= cursor.frames) {
        memset(out, 0, width * gl_dtype_size(act));
        return;
    }
    const float *encoded = op->encoded + ((size_t)cursor.first_row + cursor.frame) * width;
    for (size_t i = 0; i < width; i += LANES)
        vec_write(out, act, i, width,
                  vec_relu(vec_read(encoded, GL_F32, i, width) +
                           vec_read(op->predicted + row * width, GL_F32, i, width)));
}

void GL_PATH(tdt_join)(gl_device *device, gl_stream stream, const gl_tdt_join_op *op) {
    GL_PATH(for_each_row)(device, op->rows, op->width, join_row, op);
}

static void advance_row(const void *context, gl_dtype act, size_t row) {
    const gl_tdt_advance_op *op = context;
    if (op->cursors[row].frame >= op->cursors[row].frames) {
        op->tokens[row] = -1;
        return;
    }
    const float *logits = op->logits + row * (op->vocab + op->duration_count);
    gl_best_token duration = GL_PATH(find_best_token)(logits + op->vocab, op->duration_count);
    gl_tdt_decide(op, row, GL_PATH(find_best_token)(logits, op->vocab),
                  op->durations[duration.token]);
}

void GL_PATH(tdt_advance)(gl_device *device, gl_stream stream, const gl_tdt_advance_op *op) {
    GL_PATH(for_each_row)(device, op->rows, op->vocab, advance_row, op);
}
