/* recurrent.c: the causal convolution and the gated delta rule, a token at a time. */
#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "kernels/reference/reference.h"

static const double UNIT_EPS = 1e-6;

static float *state_of(gl_state state, const gl_batch *batch, size_t row) {
    return state.values + (size_t)batch->state_slots[row] * state.slot_stride;
}

static void convolve_row(const gl_convolve_op *op, size_t row) {
    size_t position = (size_t)op->batch.positions[row];
    size_t depth = (size_t)(op->taps - 1) * op->dilation;
    size_t ring_rows = gl_history_rows(op->taps, op->dilation);
    float *ring = state_of(op->history, &op->batch, row), *out = op->out + row * op->width;
    const float *in = op->in + row * op->in_stride;
    for (size_t c = 0; c < op->width; c++) {
        double sum = (double)op->weights[(size_t)(op->taps - 1) * op->width + c] * in[c];
        for (size_t tap = 0; tap * op->dilation < depth; tap++) {
            size_t back = depth - tap * op->dilation;
            if (back <= position)
                sum += (double)op->weights[tap * op->width + c] *
                       ring[(position - back) % ring_rows * op->width + c];
        }
        out[c] = (float)((op->add ? out[c] : 0) + sum * gl_reference_sigmoid(sum));
    }
    memcpy(ring + position % ring_rows * op->width, in, op->width * sizeof *in);
}

void gl_reference_convolve(gl_device *device, gl_stream stream, const gl_convolve_op *op) {
    for (size_t r = 0; r < op->batch.rows; r++)
        if (op->batch.positions[r] >= 0)
            convolve_row(op, r);
        else if (!op->add)
            memset(op->out + r * op->width, 0, op->width * sizeof *op->out);
}

static double inverse_length(const float *values, uint32_t count) {
    double squares = 0;
    for (size_t i = 0; i < count; i++)
        squares += (double)values[i] * values[i];
    return 1 / sqrt(squares + UNIT_EPS);
}

static double softplus(double x) {
    return fmax(x, 0) + log1p(exp(-fabs(x)));
}

/* An entry of the log is a token's inputs as they were given: its key, its value, b and a. */
static void make_entry(float *entry, const gl_delta_op *op, size_t row, size_t head) {
    const gl_delta_shape *shape = &op->shape;
    size_t keys = (size_t)shape->key_heads * shape->key_dim;
    size_t values = (size_t)shape->value_heads * shape->value_dim;
    const float *k = op->qkv + row * (2 * keys + values) + keys, *v = k + keys;
    const float *b = op->gates + row * op->gate_stride + values;
    memcpy(entry, k + head / (shape->value_heads / shape->key_heads) * shape->key_dim,
           shape->key_dim * sizeof *entry);
    memcpy(entry + shape->key_dim, v + head * shape->value_dim, shape->value_dim * sizeof *entry);
    entry[shape->key_dim + shape->value_dim] = b[head];
    entry[shape->key_dim + shape->value_dim + 1] = b[shape->value_heads + head];
}

/* Moves one value head's state on by a token. */
static void apply_entry(float *state, const float *entry, const gl_delta_op *op, size_t head) {
    const gl_delta_shape *shape = &op->shape;
    const float *k = entry, *v = k + shape->key_dim, *b = v + shape->value_dim, *a = b + 1;
    double k_scale = inverse_length(k, shape->key_dim);
    double decay = exp(-exp((double)op->a_log[head]) * softplus(*a + op->dt_bias[head]));
    for (size_t j = 0; j < shape->value_dim; j++) {
        double recalled = 0;
        for (size_t i = 0; i < shape->key_dim; i++)
            recalled += k_scale * k[i] * decay * state[i * shape->value_dim + j];
        double change = gl_reference_sigmoid(*b) * (v[j] - recalled);
        for (size_t i = 0; i < shape->key_dim; i++) {
            float *element = &state[i * shape->value_dim + j];
            *element = (float)(decay * *element + k_scale * k[i] * change);
        }
    }
}

static void write_head(const gl_delta_op *op, gl_dtype act, const float *state, size_t row,
                       size_t head) {
    const gl_delta_shape *shape = &op->shape;
    size_t dim = shape->value_dim, values = shape->value_heads * dim;
    const float *q = op->qkv + row * (2 * (size_t)shape->key_heads * shape->key_dim + values) +
                     head / (shape->value_heads / shape->key_heads) * shape->key_dim;
    double q_scale = inverse_length(q, shape->key_dim) / sqrt(shape->key_dim);
    float *read = gl_alloc(dim, sizeof *read);
    for (size_t j = 0; j < dim; j++) {
        double sum = 0;
        for (size_t i = 0; i < shape->key_dim; i++)
            sum += q_scale * q[i] * state[i * dim + j];
        read[j] = (float)sum;
    }
    gl_reference_rms_norm(read, GL_F32, 0, read, op->norm, shape->value_dim, op->eps);
    const float *z = op->gates + row * op->gate_stride + head * dim;
    for (size_t j = 0; j < dim; j++) {
        double gate = gl_reference_sigmoid(z[j]) * (op->silu_gate ? z[j] : 1);
        gl_store(op->out, act, row * values + head * dim + j, (float)(read[j] * gate));
    }
    free(read);
}

/* Takes one value head through the rows of one sequence. */
static void advance_head(const gl_delta_op *op, gl_dtype act, size_t first_row, uint32_t rows,
                         size_t head) {
    size_t size = (size_t)op->shape.key_dim * op->shape.value_dim;
    size_t entry_floats = gl_delta_entry_floats(op->shape);
    float *slot = state_of(op->state, &op->batch, first_row);
    float *log = slot + gl_delta_log_start(op->shape, head), *entries = log + GL_DELTA_LOG_HEADER;
    float *state = gl_alloc(size, sizeof *state), *entry = gl_alloc(entry_floats, sizeof *entry);
    uint32_t position = (uint32_t)op->batch.positions[first_row], tokens = 0;
    if (position > 0) {
        memcpy(state, slot + head * size, size * sizeof *state);
        memcpy(&tokens, log, sizeof tokens);
    }
    for (size_t i = 0; i < gl_delta_kept_entries(tokens, position); i++)
        apply_entry(state, entries + i * entry_floats, op, head);
    uint32_t settled = gl_delta_settled_rows(rows);
    for (size_t i = 0; i < rows; i++) {
        make_entry(entry, op, first_row + i, head);
        apply_entry(state, entry, op, head);
        write_head(op, act, state, first_row + i, head);
        if (i + 1 == settled)
            memcpy(slot + head * size, state, size * sizeof *state);
        if (i >= settled)
            memcpy(entries + (i - settled) * entry_floats, entry, entry_floats * sizeof *entry);
    }
    tokens = position + settled;
    memcpy(log, &tokens, sizeof tokens);
    free(entry);
    free(state);
}

void gl_reference_delta(gl_device *device, gl_stream stream, const gl_delta_op *op) {
    size_t row_bytes = gl_dtype_size(device->dtype) * op->shape.value_heads * op->shape.value_dim;
    for (uint32_t row = 0, rows = 0; row < op->batch.rows; row += rows) {
        for (rows = 1; gl_batch_has(&op->batch, row, (int32_t)rows);)
            rows++;
        if (op->batch.positions[row] < 0)
            memset((char *)op->out + row * row_bytes, 0, row_bytes);
        else
            for (size_t head = 0; head < op->shape.value_heads; head++)
                advance_head(op, device->dtype, row, rows, head);
    }
}
