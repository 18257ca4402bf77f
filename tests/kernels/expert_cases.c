/* expert_cases.c: routing, the experts, and the sum of their outputs. */
#include <math.h>
#include <stdlib.h>

#include "kernels/reference/reference.h"
#include "tests/kernels/cases.h"

static bool is_padding(size_t row) {
    return row % 7 == 5;
}

/* Whether rounding could change the choice. Equal logits tie exactly on every back end. */
static bool is_close_call(const route_case *c, const float *logits, const float *bias) {
    float *scores = gl_alloc(c->options, sizeof *scores);
    double log_total = gl_reference_log_total(logits, c->options);
    for (size_t i = 0; i < c->options; i++)
        scores[i] = (float)exp(logits[i] - log_total) + bias[i];
    int32_t *ranked = gl_reference_rank(scores, c->options);
    bool close = false;
    for (size_t k = 0; k < c->top_k && k + 1 < c->options; k++) {
        int32_t a = ranked[k], b = ranked[k + 1];
        close |= logits[a] != logits[b] && scores[a] - scores[b] < 1e-4F * fabsf(scores[a]);
    }
    free(scores);
    free(ranked);
    return close;
}

static bool has_nan(const route_case *c, size_t row) {
    return c->nan && row % 2 == 0;
}

static const float *route_logits(trial *t, const route_case *c, const float *bias) {
    float *all = trial_host(t, (size_t)c->rows * c->options, sizeof *all);
    for (size_t r = 0; r < c->rows; r++) {
        float *logits = all + r * c->options, offset = r % 3 == 1 ? 100 : 0; /* exp overflows */
        do {
            for (size_t i = 0; i < c->options; i++)
                logits[i] = offset + (c->ties ? rintf(trial_uniform(t, 3)) : trial_uniform(t, 3));
        } while (is_close_call(c, logits, bias));
        for (size_t i = 0; has_nan(c, r) && i < c->options; i += r % 4 ? c->options : 1)
            logits[i] = NAN;
    }
    return trial_input(t, all, sizeof *all * c->rows * c->options);
}

static void record_choices(trial *t, const route_case *c, const gl_choice *on_device) {
    size_t count = (size_t)c->rows * c->top_k;
    const gl_choice *choices = trial_fetch(t, on_device, count * sizeof *choices);
    double *ids = trial_add_record(t, "expert", c->rows, c->top_k, 0);
    double *weights = trial_add_record(t, "weight", c->rows, c->top_k, 1e-5);
    for (size_t i = 0; i < count; i++) {
        size_t row = i / c->top_k;
        if (is_padding(row) || !has_nan(c, row)) {
            ids[i] = choices[i].expert;
            weights[i] = is_padding(row) ? 0 : choices[i].weight;
        } else if ((uint32_t)choices[i].expert >= c->options) {
            trial_fault(t, "row %zu has NaN logits and chose expert %d", row, choices[i].expert);
        }
    }
}

void run_route(trial *t, const void *parameters) {
    const route_case *c = parameters;
    trial_reserve(
        t, (gl_work_limits){.rows = c->rows, .top_k = c->top_k, .route_options = c->options});
    /* As large as the probabilities, so that it changes the choice and makes scores negative. */
    float *bias =
        trial_random(t, GL_F32, c->options, c->ties || c->normalize ? 0 : 3 / (float)c->options);
    int32_t *position = trial_host(t, c->rows, sizeof *position);
    for (size_t r = 0; r < c->rows; r++)
        position[r] = is_padding(r) ? -1 : (int32_t)r;
    gl_route_op whole = {.options = c->options, .top_k = c->top_k, .scale = 2.5F};
    whole.logits = route_logits(t, c, bias);
    whole.normalize = c->normalize;
    whole.bias = c->normalize ? NULL : trial_input(t, bias, c->options * sizeof *bias);
    whole.positions = trial_input(t, position, c->rows * sizeof *position);
    whole.choices = trial_output(t, NULL, sizeof(gl_choice) * c->rows * c->top_k);
    for (trial_piece p = {0}; trial_next(t, c->rows, &p);) {
        gl_route_op op = whole;
        op.choices += (size_t)p.first * c->top_k;
        op.logits += (size_t)p.first * c->options;
        op.positions += p.first;
        op.rows = p.rows;
        t->device->route(t->device, GL_STREAM_MAIN, &op);
    }
    record_choices(t, c, whole.choices);
}

static const gl_choice *random_choices(trial *t, const experts_case *c) {
    gl_choice *all = trial_host(t, (size_t)c->rows * c->top_k, sizeof *all);
    int32_t shunned = (int32_t)c->first, favourite = (int32_t)(c->first + c->held) - 1;
    for (size_t r = 0; r < c->rows; r++) {
        gl_choice *choices = all + r * c->top_k;
        const int32_t *ids = trial_shuffled(t, c->options);
        for (size_t k = 0; k < c->top_k; k++) {
            while (c->crowded && (*ids == shunned || *ids == favourite))
                ids++;
            int32_t id = c->crowded && k == r % c->top_k ? favourite : *ids++;
            choices[k] = (gl_choice){is_padding(r) ? -1 : id, 0.6F + trial_uniform(t, 0.5F)};
        }
    }
    return trial_input(t, all, sizeof *all * c->rows * c->top_k);
}

static void add_partials(trial *t, double *sums, const void *on_device, size_t count) {
    const void *partials = trial_fetch(t, on_device, count * gl_partial_size(t->device));
    for (size_t i = 0; i < count; i++) {
        bool exact = t->device->deterministic;
        double value = exact ? ((const double *)partials)[i] : ((const float *)partials)[i];
        if (exact && value * GL_SUM_GRID != rint(value * GL_SUM_GRID))
            trial_fault(t, "partial %zu is %a, which is off the grid", i, value);
        sums[i] += value;
    }
}

/* Runs the experts from `first` up to `end` as one lane would, and adds its partials to `sums`. */
static void run_lane(trial *t, const experts_case *c, gl_experts_op whole, uint32_t first,
                     uint32_t end, double *sums) {
    gl_device *device = t->device;
    gl_matrix gate_up = {end - first, 2 * c->inner, c->width, c->weights, .gated = true};
    gl_matrix down = {end - first, c->width, c->inner, .dtype = c->weights};
    gate_up.fp8_inputs = down.fp8_inputs = c->fp8_inputs;
    gate_up = trial_matrix(t, gate_up, 1000 + first, c->randomized);
    down = trial_matrix(t, down, 2000 + first, c->randomized);
    size_t row_bytes = c->width * gl_partial_size(device);
    char *partials = trial_output(t, NULL, c->rows * row_bytes);
    for (trial_piece p = {0}; trial_next(t, c->rows, &p);) {
        gl_experts_op op = {.partials = partials + p.first * row_bytes,
                            .in = element_at(whole.in, t->act, (size_t)p.first * c->width),
                            .choices = whole.choices + (size_t)p.first * c->top_k,
                            .gate_up = &gate_up,
                            .down = &down,
                            .rows = p.rows,
                            .top_k = c->top_k,
                            .first_expert = first};
        device->order(device, GL_STREAM_MAIN, GL_STREAM_EXPERTS);
        device->experts(device, GL_STREAM_EXPERTS, &op);
        device->order(device, GL_STREAM_EXPERTS, GL_STREAM_MAIN);
    }
    add_partials(t, sums, partials, (size_t)c->rows * c->width);
}

/* A split trial also spreads the experts over two lanes. */
void run_experts(trial *t, const void *parameters) {
    const experts_case *c = parameters;
    trial_reserve(t, (gl_work_limits){.rows = c->rows,
                                      .cols = GL_MAX(c->width, c->inner),
                                      .fp8_experts = c->fp8_inputs,
                                      .expert_rows = c->rows,
                                      .experts = c->held,
                                      .top_k = c->top_k,
                                      .width = c->width,
                                      .expert_width = c->inner,
                                      .route_options = c->options});
    gl_experts_op whole = {.choices = random_choices(t, c)};
    whole.in = trial_random_input(t, t->act, (size_t)c->rows * c->width, 2);
    /* Rounded inputs add their error three times: in the gate, the up and the down projection. */
    double tolerance = product_tolerance(c->weights) * (c->weights == GL_INT8 ? 3 : 1);
    double *sums = c->fp8_inputs ? trial_add_fp8_experts_record(t, "partials", c->rows, c->width)
                                 : trial_add_record(t, "partials", c->rows, c->width,
                                                    t->act == GL_BF16 ? 1e-2 : tolerance);
    uint32_t end = c->first + c->held;
    uint32_t middle = t->variant == TRIAL_SPLIT ? c->first + c->held / 3 : end;
    run_lane(t, c, whole, c->first, middle, sums);
    if (middle < end)
        run_lane(t, c, whole, middle, end, sums);
}

/* Exact partials get large parts that cancel, which adding in f32 would not survive. */
static const void *random_partials(trial *t, const combine_case *c) {
    size_t count = (size_t)c->rows * c->width, size = gl_partial_size(t->device);
    void *partials = trial_host(t, c->lanes * count, size);
    for (size_t i = 0; i < c->lanes * count; i++) {
        float value = trial_uniform(t, 1);
        double large = i < count ? -4096.0 * (c->lanes - 1) : 4096.0;
        if (t->device->deterministic)
            ((double *)partials)[i] = large + rint((double)value * GL_SUM_GRID) / GL_SUM_GRID;
        else
            ((float *)partials)[i] = value;
    }
    return trial_input(t, partials, c->lanes * count * size);
}

void run_combine(trial *t, const void *parameters) {
    const combine_case *c = parameters;
    size_t count = (size_t)c->rows * c->width, row_bytes = c->width * gl_partial_size(t->device);
    trial_reserve(t, (gl_work_limits){.rows = c->rows, .top_k = c->top_k, .width = c->width});
    const gl_choice *choices = random_choices(
        t, &(experts_case){.rows = c->rows, .options = 3 * c->top_k, .top_k = c->top_k});
    const char *partials = random_partials(t, c);
    char *piece_partials = trial_output(t, NULL, row_bytes * c->rows * c->lanes);
    const void *in = trial_random_input(t, t->act, count, 1);
    const float *shared = trial_random_input(t, GL_F32, count, 1);
    const float *logits = trial_random_input(t, GL_F32, c->rows, 4);
    float *out = trial_output(t, NULL, count * sizeof *out);
    for (trial_piece p = {0}; trial_next(t, c->rows, &p);) {
        for (size_t lane = 0; p.rows < c->rows && lane < c->lanes; lane++)
            t->device->copy(t->device, GL_STREAM_MAIN, piece_partials + lane * p.rows * row_bytes,
                            partials + (lane * c->rows + p.first) * row_bytes, p.rows * row_bytes);
        gl_combine_op op = {.out = out + (size_t)p.first * c->width,
                            .partials = p.rows < c->rows ? piece_partials : partials,
                            .in = element_at(in, t->act, (size_t)p.first * c->width),
                            .choices = choices + (size_t)p.first * c->top_k,
                            .rows = p.rows,
                            .width = c->width,
                            .lanes = c->lanes,
                            .top_k = c->top_k,
                            .first_identity = 2 * c->top_k,
                            .shared = c->shared ? shared + (size_t)p.first * c->width : NULL,
                            .shared_logits = c->shared ? logits + p.first : NULL};
        t->device->combine(t->device, GL_STREAM_MAIN, &op);
    }
    trial_record_array(t, "out", out, GL_F32, c->rows, c->width, rounding_tolerance(GL_F32));
}
