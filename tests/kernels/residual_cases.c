/* residual_cases.c: activations, and the operations on a residual of several copies. */
#include "tests/kernels/cases.h"

enum { SPARE_COLS = 3 };
static const float EPS = 1e-5F;

/* Returns the tolerance for results that pass through an exponential. */
static double curve_tolerance(gl_dtype dtype) {
    return dtype == GL_BF16 ? rounding_tolerance(dtype) : 1e-5;
}

/* A few are so large that their exponential overflows. */
static const float *wild_input(trial *t, size_t count, float bound) {
    float *values = trial_random(t, GL_F32, count, bound);
    for (size_t i = 7; i < count; i += 53)
        values[i] = i % 2 ? -500 : 500;
    return trial_input(t, values, count * sizeof *values);
}

static const int32_t *random_owners(trial *t, size_t count) {
    int32_t *owners = trial_host(t, count, sizeof *owners);
    for (size_t i = 0; i < count; i++)
        owners[i] = (int32_t)trial_below(t, 3) - 1;
    return trial_input(t, owners, count * sizeof *owners);
}

void run_activate(trial *t, const void *parameters) {
    const activate_case *c = parameters;
    trial_reserve(t, (gl_work_limits){.rows = c->rows});
    gl_activate_op whole = {.width = c->width, .activation = c->activation, .scale = 0.25F};
    whole.in_stride = c->width * (c->activation == GL_SILU_GATE ? 2 : 1) + c->spare;
    size_t count = (size_t)c->rows * whole.in_stride;
    whole.in = c->wild ? wild_input(t, count, 20) : trial_random_input(t, GL_F32, count, 20);
    whole.row_owners = c->owners ? random_owners(t, c->rows) : NULL;
    whole.column_owners = c->owners ? random_owners(t, c->width) : NULL;
    whole.out = trial_output(t, NULL, gl_dtype_size(t->act) * c->rows * c->width);
    for (trial_piece p = {0}; trial_next(t, c->rows, &p);) {
        gl_activate_op op = whole;
        op.out = element_at(whole.out, t->act, (size_t)p.first * c->width);
        op.in += (size_t)p.first * whole.in_stride;
        op.row_owners = c->owners ? whole.row_owners + p.first : NULL;
        op.rows = p.rows;
        t->device->activate(t->device, GL_STREAM_MAIN, &op);
    }
    trial_record_array(t, "out", whole.out, t->act, c->rows, c->width, curve_tolerance(t->act));
}

static size_t row_size(gl_residual_shape shape) {
    return (size_t)shape.copies * shape.width;
}

/* Every third copy is so small that eps matters, and every seventh is zero. */
static float *random_residual(trial *t, gl_residual_shape shape) {
    size_t count = shape.rows * row_size(shape);
    float *values = trial_random(t, GL_F32, count, 4);
    for (size_t i = 0; i < count; i++)
        values[i] *= i / shape.width % 7 == 6 ? 0 : i / shape.width % 3 == 1 ? 1e-3F : 1;
    return trial_output(t, values, count * sizeof *values);
}

void run_residual_norm(trial *t, const void *parameters) {
    const residual_norm_case *c = parameters;
    size_t rows = c->shape.rows, width = c->shape.width, size = row_size(c->shape);
    trial_reserve(t, (gl_work_limits){.rows = c->shape.rows});
    gl_residual_norm_op op = {
        .logit_stride = c->shape.copies + SPARE_COLS, .eps = EPS, .shape = c->shape};
    float *x = c->write == SPREAD ? trial_output(t, NULL, rows * size * sizeof *x)
                                  : random_residual(t, c->shape);
    const float *addend = trial_random_input(t, GL_F32, rows * width, 1);
    const float *logits = wild_input(t, rows * op.logit_stride, 8);
    op.weight = c->no_out ? NULL : trial_random_input(t, GL_F32, size, 2);
    void *out = trial_output(t, NULL, rows * size * gl_dtype_size(t->act));
    for (trial_piece p = {0}; trial_next(t, c->shape.rows, &p);) {
        op.out = c->no_out ? NULL : element_at(out, t->act, p.first * size);
        op.x = x + p.first * size;
        op.addend = c->write == KEEP ? NULL : addend + p.first * width;
        op.logits = c->write == INJECT ? logits + (size_t)p.first * op.logit_stride : NULL;
        op.shape.rows = p.rows;
        t->device->residual_norm(t->device, GL_STREAM_MAIN, &op);
    }
    trial_record_array(t, "x", x, GL_F32, rows, size,
                       c->write == INJECT ? curve_tolerance(GL_F32) : 0);
    if (!c->no_out)
        trial_record_array(t, "out", out, t->act, rows, size, curve_tolerance(t->act));
}

void run_residual_mix(trial *t, const void *parameters) {
    const residual_mix_case *c = parameters;
    size_t rows = c->shape.rows, width = c->shape.width, size = row_size(c->shape);
    trial_reserve(t, (gl_work_limits){.rows = c->shape.rows});
    const void *normed = trial_random_input(t, t->act, rows * size, 2);
    const float *logits = wild_input(t, rows * size, 6);
    void *out = trial_output(t, NULL, rows * width * gl_dtype_size(t->act));
    for (trial_piece p = {0}; trial_next(t, c->shape.rows, &p);) {
        gl_residual_mix_op op = {.out = element_at(out, t->act, p.first * width),
                                 .normed = element_at(normed, t->act, p.first * size),
                                 .logits = logits + p.first * size,
                                 .shape = {p.rows, c->shape.copies, c->shape.width}};
        t->device->residual_mix(t->device, GL_STREAM_MAIN, &op);
    }
    trial_record_array(t, "out", out, t->act, rows, width, curve_tolerance(t->act));
}

void run_residual_gate(trial *t, const void *parameters) {
    const residual_gate_case *c = parameters;
    size_t rows = c->shape.rows, width = c->shape.width, size = row_size(c->shape);
    trial_reserve(t, (gl_work_limits){.rows = c->shape.rows});
    /* The larger eps lets the share show in `out`, from which a norm would otherwise remove it. */
    gl_residual_gate_op whole = {.eps = 1e-2F, .shape = c->shape};
    whole.x = random_residual(t, c->shape);
    whole.out = trial_output(t, NULL, rows * size * sizeof(float));
    whole.projected = trial_random_input(t, GL_F32, rows * (size + width), 1);
    whole.key_norm = trial_random_input(t, GL_F32, size, 2);
    whole.query_norm = trial_random_input(t, GL_F32, size, 2);
    whole.out_norm = trial_random_input(t, GL_F32, size, 2);
    for (trial_piece p = {0}; trial_next(t, c->shape.rows, &p);) {
        gl_residual_gate_op op = whole;
        op.out += p.first * size;
        op.x += p.first * size;
        op.projected += p.first * (size + width);
        op.shape.rows = p.rows;
        t->device->residual_gate(t->device, GL_STREAM_MAIN, &op);
    }
    /* The square root magnifies the error of an agreement near zero. */
    trial_record_array(t, "x", whole.x, GL_F32, rows * c->shape.copies, width, 4e-5);
    trial_record_array(t, "out", whole.out, GL_F32, rows * c->shape.copies, width, 4e-5);
}
