/* attention_cases.c: the latent cache and attention over it. */
#include <math.h>

#include "tests/kernels/steps.h"

/* Reserves the step's limits, and returns a cache that lacks only its slots. */
static gl_mla_cache prepare_cache(trial *t, const gl_mla_shape *shape, const layout *step) {
    trial_reserve(t, (gl_work_limits){.rows = step->rows,
                                      .context = step->context,
                                      .cols = GL_MAX(shape->kv_rank, shape->nope_dim),
                                      .mla = *shape});
    uint32_t pairs = shape->rope_dim / 2;
    float *frequencies = trial_host(t, pairs, sizeof *frequencies);
    for (uint32_t j = 0; j < pairs; j++)
        frequencies[j] = powf(10000, -(float)j / (float)pairs);
    return (gl_mla_cache){*shape, NULL, trial_input(t, frequencies, pairs * sizeof *frequencies)};
}

void run_mla_store(trial *t, const void *parameters) {
    const mla_case *c = parameters;
    layout step = plan_step(t, c->rows, c->context, c->spans, false);
    size_t q_rank = c->shape.q_rank, slot_width = c->shape.kv_rank + c->shape.rope_dim;
    size_t slots = (size_t)step.page_count * GL_PAGE_TOKENS, act_size = gl_dtype_size(t->act);
    gl_mla_store_op whole = {.eps = 1e-2F, .cache = prepare_cache(t, &c->shape, &step)};
    /* Numbers, not poison, so that the comparison covers the slots that must not change. */
    const void *earlier = trial_random(t, t->act, slots * slot_width, 1);
    whole.cache.slots = trial_output(t, earlier, slots * slot_width * act_size);
    whole.q_latent = trial_output(t, NULL, step.rows * q_rank * act_size);
    whole.latents = trial_random_input(t, GL_F32, step.rows * (q_rank + slot_width), 1);
    whole.q_norm = trial_random_input(t, GL_F32, q_rank, 2);
    whole.kv_norm = trial_random_input(t, GL_F32, c->shape.kv_rank, 2);
    whole.batch = upload_batch(t, &step);
    for (trial_piece p = {0}; trial_next(t, step.rows, &p);) {
        gl_mla_store_op op = whole;
        op.q_latent = element_at(whole.q_latent, t->act, p.first * q_rank);
        op.latents += p.first * (q_rank + slot_width);
        op.batch = batch_piece(t, &step, whole.batch, p);
        t->device->mla_store(t->device, GL_STREAM_MAIN, &op);
    }
    double tolerance = rounding_tolerance(t->act);
    trial_record_array(t, "q_latent", whole.q_latent, t->act, step.rows, q_rank, tolerance);
    trial_record_array(t, "cache", whole.cache.slots, t->act, slots, slot_width, tolerance);
}

/* Slots at the ends of a page or a sequence are larger. They then win some heads' attention, and
 * a kernel that drops one is caught even among thousands of keys. */
static const void *fill_cache(trial *t, const layout *step, size_t slot_width) {
    size_t bytes = slot_width * step->page_count * GL_PAGE_TOKENS * gl_dtype_size(t->act);
    void *slots = memset(trial_host(t, bytes, 1), POISON, bytes);
    for (const gl_span *span = step->spans; span < step->spans + step->span_count; span++) {
        uint32_t end = span->first_position + span->rows;
        for (uint32_t p = 0; p < end; p++) {
            size_t page = (size_t)step->pages[span->page_start + p / GL_PAGE_TOKENS];
            size_t first = (page * GL_PAGE_TOKENS + p % GL_PAGE_TOKENS) * slot_width;
            bool edge = (p + 1) % GL_PAGE_TOKENS < 2 || p + 1 == end;
            for (size_t i = 0; i < slot_width; i++)
                gl_store(slots, t->act, first + i, trial_uniform(t, edge ? 4 : 1.7F));
        }
    }
    return trial_input(t, slots, bytes);
}

void run_mla_attend(trial *t, const void *parameters) {
    const mla_case *c = parameters;
    const gl_mla_shape *s = &c->shape;
    layout step = plan_step(t, c->rows, c->context, c->spans, true);
    step.span_rows = c->span_rows;
    size_t query_dim = s->nope_dim + s->rope_dim, out_width = (size_t)s->heads * s->v_dim;
    gl_mla_cache cache = prepare_cache(t, s, &step);
    gl_matrix key_up = {s->heads, s->kv_rank, s->nope_dim, .dtype = c->weights};
    gl_matrix value_up = {s->heads, s->v_dim, s->kv_rank, .dtype = c->weights};
    key_up = trial_matrix(t, key_up, 100, c->randomized);
    value_up = trial_matrix(t, value_up, 200, c->randomized);
    cache.slots = (void *)fill_cache(t, &step, s->kv_rank + s->rope_dim);
    const void *queries = trial_input(t, random_rows(t, &step, t->act, s->heads * query_dim, 1),
                                      query_dim * s->heads * step.rows * gl_dtype_size(t->act));
    void *out = trial_output(t, NULL, step.rows * out_width * gl_dtype_size(t->act));
    gl_batch batch = upload_batch(t, &step);
    for (trial_piece p = {0}; trial_next(t, step.rows, &p);) {
        gl_mla_attend_op op = {
            .out = element_at(out, t->act, p.first * out_width),
            .queries = element_at(queries, t->act, p.first * query_dim * s->heads),
            .key_up = &key_up,
            .value_up = &value_up,
            .scale = 1.75F / sqrtf((float)(s->kv_rank + s->rope_dim)), /* scores of about 1 */
            .cache = cache,
            .batch = batch_piece(t, &step, batch, p)};
        t->device->mla_attend(t->device, GL_STREAM_MAIN, &op);
    }
    /* In BF16 the query or keys, the shares, the mix and the result are each rounded. */
    trial_record_array(t, "out", out, t->act, step.rows, out_width,
                       t->act == GL_BF16 ? 4e-2 : 1e-4);
}
