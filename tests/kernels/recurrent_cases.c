/* recurrent_cases.c: the convolution and the gated delta rule. A case runs the tokens before its
 * step, the step, and one token more, from state that starts as NaN. */
#include "tests/kernels/steps.h"

enum { SPARE_COLS = 3, LINE_FLOATS = 16 };

typedef enum { EARLIER, STEP, LATER, PHASES } phase;

static const char *const record_names[PHASES] = {"earlier", "out", "later"};

static void plan_phases(trial *t, layout *steps, uint32_t rows, uint32_t context,
                        const case_span *spans, gl_delta_shape shape) {
    steps[STEP] = plan_step(t, rows, context, spans, true);
    steps[STEP].ordered = true;
    steps[EARLIER] = plan_earlier(t, &steps[STEP]);
    steps[LATER] = plan_later(t, &steps[STEP]);
    trial_reserve(t, (gl_work_limits){.rows = GL_MAX(steps[STEP].rows + 1, EARLIER_ROWS),
                                      .context = steps[STEP].context + 1,
                                      .delta = shape});
}

static bool next_piece(trial *t, const layout *steps, phase now, trial_piece *piece) {
    return now == STEP ? trial_next(t, steps[now].rows, piece)
                       : next_earlier(t, &steps[now], piece);
}

/* Slots have a gap after them, as they do where other layers' state lies between. */
static gl_state poisoned_state(trial *t, const layout *step, size_t size) {
    size_t stride = GL_ROUND_UP(size + 1, LINE_FLOATS);
    return (gl_state){trial_output(t, NULL, step->slot_count * stride * sizeof(float)), stride};
}

static void check_gaps(trial *t, const layout *step, gl_state state, size_t size) {
    for (size_t slot = 0; slot < step->slot_count; slot++) {
        size_t bytes = (state.slot_stride - size) * sizeof(float);
        const uint8_t *gap = trial_fetch(t, state.values + slot * state.slot_stride + size, bytes);
        if (gap[0] != POISON || memcmp(gap, gap + 1, bytes - 1) != 0)
            trial_fault(t, "wrote past the state of slot %zu", slot);
    }
}

static const float *input_rows(trial *t, const layout *step, size_t width, float bound) {
    return trial_input(t, random_rows(t, step, GL_F32, width, bound),
                       step->room * width * sizeof(float));
}

void run_convolve(trial *t, const void *parameters) {
    const convolve_case *c = parameters;
    layout steps[PHASES];
    plan_phases(t, steps, c->rows, c->context, c->spans, (gl_delta_shape){0});
    size_t state_size = (size_t)gl_history_rows(c->taps, c->dilation) * c->width;
    gl_convolve_op op = {.width = c->width,
                         .in_stride = c->width + (c->add ? 0 : SPARE_COLS),
                         .taps = c->taps,
                         .dilation = c->dilation,
                         .add = c->add};
    op.weights = trial_random_input(t, GL_F32, (size_t)c->taps * c->width, 1);
    op.history = poisoned_state(t, &steps[STEP], state_size);
    for (phase now = EARLIER; now < PHASES; now++) {
        size_t count = (size_t)steps[now].room * c->width;
        const float *in = input_rows(t, &steps[now], op.in_stride, 3);
        float *out =
            trial_output(t, c->add ? trial_random(t, GL_F32, count, 1) : NULL, count * sizeof *out);
        gl_batch batch = upload_batch(t, &steps[now]);
        for (trial_piece p = {0}; next_piece(t, steps, now, &p);) {
            op.out = out + (size_t)p.first * c->width;
            op.in = in + (size_t)p.first * op.in_stride;
            op.batch = batch_piece(t, &steps[now], batch, p);
            t->device->convolve(t->device, GL_STREAM_MAIN, &op);
        }
        trial_record_array(t, record_names[now], out, GL_F32, steps[now].rows, c->width, 1e-5);
    }
    check_gaps(t, &steps[STEP], op.history, state_size);
}

/* Heads range from those that forget nothing to those that keep nothing. */
static const float *decay_biases(trial *t, uint32_t heads) {
    static const float biases[] = {-3, 0, -6, -30, 100};
    float *values = trial_host(t, heads, sizeof *values);
    for (size_t head = 0; head < heads; head++)
        values[head] = biases[head % GL_COUNT(biases)];
    return trial_input(t, values, heads * sizeof *values);
}

void run_delta(trial *t, const void *parameters) {
    const delta_case *c = parameters;
    gl_delta_shape shape = c->shape;
    layout steps[PHASES];
    plan_phases(t, steps, c->rows, c->context, c->spans, shape);
    size_t width = (size_t)shape.value_heads * shape.value_dim,
           state_size = gl_delta_state_floats(shape);
    size_t qkv_width = 2 * (size_t)shape.key_heads * shape.key_dim + width;
    gl_delta_op op = {.gate_stride = (uint32_t)width + 2 * shape.value_heads + SPARE_COLS,
                      .eps = 1e-4F,
                      .silu_gate = c->silu_gate,
                      .shape = shape};
    op.a_log = trial_random_input(t, GL_F32, shape.value_heads, 1);
    op.dt_bias = decay_biases(t, shape.value_heads);
    op.norm = trial_random_input(t, GL_F32, shape.value_dim, 2);
    op.state = poisoned_state(t, &steps[STEP], state_size);
    for (phase now = EARLIER; now < PHASES; now++) {
        const float *qkv = input_rows(t, &steps[now], qkv_width, c->size > 0 ? c->size : 2);
        const float *gates = input_rows(t, &steps[now], op.gate_stride, 3);
        void *out = trial_output(t, NULL, steps[now].room * width * gl_dtype_size(t->act));
        gl_batch batch = upload_batch(t, &steps[now]);
        for (trial_piece p = {0}; next_piece(t, steps, now, &p);) {
            op.out = element_at(out, t->act, p.first * width);
            op.qkv = qkv + p.first * qkv_width;
            op.gates = gates + (size_t)p.first * op.gate_stride;
            op.batch = batch_piece(t, &steps[now], batch, p);
            t->device->delta(t->device, GL_STREAM_MAIN, &op);
        }
        trial_record_array(t, record_names[now], out, t->act, steps[now].rows, width,
                           t->act == GL_BF16 ? rounding_tolerance(GL_BF16) : 1e-4);
    }
    check_gaps(t, &steps[STEP], op.state, state_size);
}
