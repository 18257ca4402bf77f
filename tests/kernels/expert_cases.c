/* expert_cases.c: routing, the way to the experts, the experts, and the sum of their outputs. */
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

uint64_t *zeroed_loads(trial *t, uint32_t options) {
    return trial_output(t, trial_host(t, options, sizeof(uint64_t)), options * sizeof(uint64_t));
}

void record_loads(trial *t, const uint64_t *on_device, uint32_t options) {
    const uint64_t *loads = trial_fetch(t, on_device, options * sizeof *loads);
    double *values = trial_add_record(t, "loads", 1, options, 0);
    for (size_t i = 0; i < options; i++)
        values[i] = (double)loads[i];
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
    gl_route_op whole = {.rows = c->rows, .options = c->options, .top_k = c->top_k, .scale = 2.5F};
    whole.logits = route_logits(t, c, bias);
    whole.normalize = c->normalize;
    whole.bias = c->normalize ? NULL : trial_input(t, bias, c->options * sizeof *bias);
    whole.positions = trial_input(t, position, c->rows * sizeof *position);
    whole.choices = trial_output(t, NULL, sizeof(gl_choice) * c->rows * c->top_k);
    whole.loads = c->nan ? NULL : zeroed_loads(t, c->options);
    whole.spread = c->spread;
    if (c->spread)
        whole.destinations = trial_input(t, trial_shuffled(t, c->options * c->spread),
                                         sizeof(int32_t) * c->options * c->spread);
    for (trial_piece p = {0}; trial_next(t, c->rows, &p);) {
        gl_route_op op = whole;
        op.choices += (size_t)p.first * c->top_k;
        op.logits += (size_t)p.first * c->options;
        op.positions += p.first;
        op.rows = p.rows;
        /* A destination depends on a row's place in the call, so those cases are never split. */
        if (!c->spread || p.first == 0)
            t->device->route(t->device, GL_STREAM_MAIN, c->spread ? &whole : &op);
    }
    record_choices(t, c, whole.choices);
    if (whole.loads)
        record_loads(t, whole.loads, c->options);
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

/* Makes the gate and up projection, and then the down one, of the experts from `first` to `end`. */
static void make_experts(trial *t, const experts_case *c, uint32_t first, uint32_t end,
                         gl_matrix matrices[2]) {
    gl_matrix gate_up = {end - first, 2 * c->inner, c->width, c->weights, .gated = true};
    gl_matrix down = {end - first, c->width, c->inner, .dtype = c->weights};
    gate_up.fp8_inputs = down.fp8_inputs = c->fp8_inputs;
    matrices[0] = trial_matrix(t, gate_up, 1000 + first, c->randomized);
    matrices[1] = trial_matrix(t, down, 2000 + first, c->randomized);
}

/* Runs the experts from `first` up to `end` as one lane would, and adds its partials to `sums`. */
static void run_lane(trial *t, const experts_case *c, gl_experts_op whole, uint32_t first,
                     uint32_t end, double *sums) {
    gl_device *device = t->device;
    gl_matrix matrices[2];
    make_experts(t, c, first, end, matrices);
    size_t row_bytes = c->width * gl_partial_size(device);
    char *partials = trial_output(t, NULL, c->rows * row_bytes);
    for (trial_piece p = {0}; trial_next(t, c->rows, &p);) {
        gl_experts_op op = {.partials = partials + p.first * row_bytes,
                            .in = element_at(whole.in, t->act, (size_t)p.first * c->width),
                            .choices = whole.choices + (size_t)p.first * c->top_k,
                            .gate_up = &matrices[0],
                            .down = &matrices[1],
                            .rows = p.rows,
                            .top_k = c->top_k,
                            .first_expert = first};
        device->order(device, GL_STREAM_MAIN, GL_STREAM_EXPERTS);
        device->experts(device, GL_STREAM_EXPERTS, &op);
        device->order(device, GL_STREAM_EXPERTS, GL_STREAM_MAIN);
    }
    add_partials(t, sums, partials, (size_t)c->rows * c->width);
}

static void reserve_experts(trial *t, const experts_case *c, uint32_t expert_rows) {
    trial_reserve(t, (gl_work_limits){.rows = c->rows,
                                      .cols = GL_MAX(c->width, c->inner),
                                      .fp8_experts = c->fp8_inputs,
                                      .expert_rows = expert_rows,
                                      .experts = c->held,
                                      .top_k = c->top_k,
                                      .width = c->width,
                                      .expert_width = c->inner,
                                      .wave_choices = c->wave_choices,
                                      .route_options = c->options});
}

/* Rounded inputs add their error three times: in the gate, the up and the down projection. */
static double *record_experts(trial *t, const experts_case *c, const char *name) {
    double tolerance = product_tolerance(c->weights) * (c->weights == GL_INT8 ? 3 : 1);
    return c->fp8_inputs
               ? trial_add_fp8_experts_record(t, name, c->rows, c->width)
               : trial_add_record(t, name, c->rows, c->width, t->act == GL_BF16 ? 1e-2 : tolerance);
}

/* A split trial also spreads the experts over two lanes. */
void run_experts(trial *t, const void *parameters) {
    const experts_case *c = parameters;
    reserve_experts(t, c, c->rows);
    gl_experts_op whole = {.choices = random_choices(t, c)};
    whole.in = trial_random_input(t, t->act, (size_t)c->rows * c->width, 2);
    double *sums = record_experts(t, c, "partials");
    uint32_t end = c->first + c->held;
    uint32_t middle = t->variant == TRIAL_SPLIT ? c->first + c->held / 3 : end;
    run_lane(t, c, whole, c->first, middle, sums);
    if (middle < end)
        run_lane(t, c, whole, middle, end, sums);
}

enum { SLOTS = 2, REGIONS = 3, CLEARED = 2 };

/* Every region comes back to this one device. The last two ids are identity experts, and a second
 * hop leaves out the first worker's. */
static gl_dispatch_op make_hop(trial *t, const experts_case *c, uint32_t hop) {
    gl_dispatch_op op = {.width = c->width,
                         .top_k = c->top_k,
                         .workers = c->options / SLOTS - 1,
                         .slots = SLOTS,
                         .regions = REGIONS - hop,
                         .capacity = (hop ? REGIONS : 1) * c->rows + 1,
                         .cleared = CLEARED};
    int32_t *regions_of = trial_host(t, op.workers, sizeof *regions_of);
    for (uint32_t worker = 0; worker < op.workers; worker++)
        regions_of[worker] = hop && worker == 0 ? -1 : (int32_t)(worker % op.regions);
    op.regions_of = trial_input(t, regions_of, op.workers * sizeof *regions_of);
    op.out = trial_output(
        t, NULL, (size_t)op.regions * op.capacity * gl_record_bytes(c->width, t->act, c->top_k));
    op.counts = trial_output(t, NULL, (op.regions + CLEARED) * sizeof *op.counts);
    op.places = trial_output(t, NULL, sizeof *op.places * REGIONS * (c->rows + 1) * c->top_k);
    return op;
}

/* Queues a hop for the rows that `from` describes, and returns the records that it makes. */
static gl_experts_op take_hop(trial *t, gl_dispatch_op hop, gl_experts_op from, void *partials) {
    hop.in = from.in;
    hop.choices = from.choices;
    hop.rows = from.rows;
    hop.records = from.records;
    t->device->dispatch(t->device, GL_STREAM_MAIN, &hop);
    from.rows = gl_row_indexes(from.records, from.rows);
    from.partials = partials;
    from.in = hop.out;
    from.choices = (gl_choice *)((char *)hop.out + gl_record_choices_offset(hop.width, t->act));
    from.records =
        (gl_records){hop.regions, hop.capacity, gl_record_bytes(hop.width, t->act, hop.top_k),
                     hop.counts, hop.regions * from.rows};
    return from;
}

/* Rows take one or two hops, meet the experts, and come back through `reduce` and `combine`. */
void run_dispatch(trial *t, const void *parameters) {
    const experts_case *c = parameters;
    gl_device *device = t->device;
    size_t count = (size_t)c->rows * c->width;
    reserve_experts(t, c, c->hops * REGIONS * c->rows);
    const gl_choice *choices = random_choices(t, c);
    const void *in = trial_random_input(t, t->act, count, 2);
    gl_matrix matrices[2];
    make_experts(t, c, c->first, c->first + c->held, matrices);
    gl_dispatch_op hops[2] = {make_hop(t, c, 0), make_hop(t, c, 1)};
    void *partials[2];
    for (int i = 0; i < 2; i++)
        partials[i] = trial_output(t, NULL,
                                   gl_record_partial_size(t->act, device->deterministic) *
                                       hops[i].regions * hops[i].capacity * c->width);
    float *out = trial_output(t, NULL, count * sizeof *out);
    for (trial_piece p = {0}; trial_next(t, c->rows, &p);) {
        gl_experts_op own = {.in = element_at(in, t->act, (size_t)p.first * c->width),
                             .choices = choices + (size_t)p.first * c->top_k,
                             .gate_up = &matrices[0],
                             .down = &matrices[1],
                             .rows = p.rows,
                             .top_k = c->top_k,
                             .first_expert = c->first,
                             .routed_rows = p.rows};
        gl_experts_op near = take_hop(t, hops[0], own, partials[0]);
        gl_experts_op far = c->hops > 1 ? take_hop(t, hops[1], near, partials[1]) : near;
        device->experts(device, GL_STREAM_MAIN, &far);
        if (c->hops > 1)
            device->reduce(device, GL_STREAM_MAIN,
                           &(gl_reduce_op){partials[0], partials[1], hops[1].places, near.rows,
                                           c->width, c->top_k, near.records});
        device->combine(device, GL_STREAM_MAIN,
                        &(gl_combine_op){out + (size_t)p.first * c->width, partials[0], own.in,
                                         own.choices, p.rows, c->width, c->top_k,
                                         hops[0].workers * SLOTS, .places = hops[0].places});
    }
    const uint32_t *counts = trial_fetch(t, hops[0].counts, sizeof *counts * (REGIONS + CLEARED));
    for (size_t i = c->rows ? REGIONS : 0; i < REGIONS + CLEARED; i++)
        if (counts[i] != 0)
            trial_fault(t, "count %zu is %u and not 0", i, counts[i]);
    const float *sums = trial_fetch(t, out, count * sizeof *sums);
    double *values = record_experts(t, c, "out");
    for (size_t i = 0; i < count; i++)
        values[i] = sums[i];
}

/* The exact partials of records get large parts that cancel between neighbours, which adding in f32
 * would not survive. */
static const void *random_partials(trial *t, const combine_case *c) {
    size_t count = (size_t)(c->records ? c->records : c->rows) * c->width;
    if (!t->device->deterministic)
        return trial_random_input(t, c->records ? t->act : GL_F32, count, 1);
    double *partials = trial_host(t, count, sizeof *partials);
    for (size_t i = 0; i < count; i++) {
        partials[i] = rint((double)trial_uniform(t, 1) * GL_SUM_GRID) / GL_SUM_GRID;
        partials[i] += c->records == 0 ? 0 : i / c->width % 2 ? 4096 : -4096;
    }
    return trial_input(t, partials, count * sizeof *partials);
}

/* A row has pairs of neighbouring records, or now and then no pair. */
static const int32_t *random_places(trial *t, const combine_case *c) {
    int32_t *places = trial_host(t, (size_t)c->rows * c->top_k, sizeof *places);
    for (size_t i = 0; i < (size_t)c->rows * c->top_k; i++) {
        size_t k = i % c->top_k;
        if (k % 2)
            places[i] = places[i - 1] < 0 ? -1 : places[i - 1] + 1;
        else
            places[i] = k + 1 < c->top_k ? (int32_t)trial_below(t, c->records) - 1 : -1;
    }
    return trial_input(t, places, sizeof *places * c->rows * c->top_k);
}

void run_combine(trial *t, const void *parameters) {
    const combine_case *c = parameters;
    size_t count = (size_t)c->rows * c->width, row_bytes = c->width * gl_partial_size(t->device);
    trial_reserve(t, (gl_work_limits){.rows = c->rows, .top_k = c->top_k, .width = c->width});
    const gl_choice *choices = random_choices(
        t, &(experts_case){.rows = c->rows, .options = 3 * c->top_k, .top_k = c->top_k});
    const char *partials = random_partials(t, c);
    const int32_t *places = c->records ? random_places(t, c) : NULL;
    const void *in = trial_random_input(t, t->act, count, 1);
    const float *shared = trial_random_input(t, GL_F32, count, 1);
    const float *logits = trial_random_input(t, GL_F32, c->rows, 4);
    float *out = trial_output(t, NULL, count * sizeof *out);
    for (trial_piece p = {0}; trial_next(t, c->rows, &p);) {
        gl_combine_op op = {.out = out + (size_t)p.first * c->width,
                            .partials = places ? partials : partials + p.first * row_bytes,
                            .in = element_at(in, t->act, (size_t)p.first * c->width),
                            .choices = choices + (size_t)p.first * c->top_k,
                            .rows = p.rows,
                            .width = c->width,
                            .top_k = c->top_k,
                            .first_identity = 2 * c->top_k,
                            .shared = c->shared ? shared + (size_t)p.first * c->width : NULL,
                            .shared_logits = c->shared ? logits + p.first : NULL,
                            .places = places ? places + (size_t)p.first * c->top_k : NULL};
        t->device->combine(t->device, GL_STREAM_MAIN, &op);
    }
    trial_record_array(t, "out", out, GL_F32, c->rows, c->width, rounding_tolerance(GL_F32));
}
