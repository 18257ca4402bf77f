/* gqa_cases.c: grouped-query attention and its indexer. */
#include <math.h>

#include "kernels/reference/reference.h"
#include "tests/kernels/steps.h"

/* The rows of an earlier step overlap, so that a long one takes little memory. */
enum { EARLIER_STRIDE = 5, SPARE_COLS = 3, NO_BLOCK = 0x3FFFFFF };
static const float EPS = 1e-2F;

static const float *input_floats(trial *t, const float *values, size_t count) {
    return trial_input(t, values, count * sizeof *values);
}

static float *falling_frequencies(trial *t, uint32_t dims) {
    float *frequencies = trial_host(t, dims / 2, sizeof *frequencies);
    for (uint32_t i = 0; 2 * i < dims; i++)
        frequencies[i] = powf(10000, -2 * (float)i / (float)dims);
    return frequencies;
}

static float *norm_weights(trial *t, uint32_t count) {
    float *weights = trial_host(t, count, sizeof *weights);
    for (size_t i = 0; i < count; i++)
        weights[i] = 1 + trial_uniform(t, 0.5F);
    return weights;
}

static uint32_t complete_blocks(int32_t position, uint32_t block_tokens) {
    return (uint32_t)(position + 1) / block_tokens;
}

static void store_earlier(trial *t, const layout *step, gl_gqa_store_op whole) {
    layout earlier = plan_earlier(t, step);
    gl_gqa_shape *shape = &whole.cache.shape;
    shape->heads = shape->kv_heads;
    size_t width = (size_t)shape->heads * shape->head_dim;
    whole.row_stride = EARLIER_STRIDE;
    whole.query_stride = shape->head_dim;
    whole.projected =
        trial_random_input(t, GL_F32, (size_t)earlier.room * EARLIER_STRIDE + 3 * width, 1.7F);
    whole.queries = trial_output(t, NULL, EARLIER_ROWS * width * gl_dtype_size(t->act));
    whole.batch = upload_batch(t, &earlier);
    for (trial_piece p = {0}; next_earlier(t, &earlier, &p);) {
        gl_gqa_store_op op = whole;
        op.projected += (size_t)p.first * EARLIER_STRIDE;
        op.batch = batch_piece(t, &earlier, whole.batch, p);
        t->device->gqa_store(t->device, GL_STREAM_MAIN, &op);
    }
}

/* Each row gets its own choice, in rising order. */
static const int32_t *random_blocks(trial *t, const gqa_case *c, const layout *step) {
    size_t count = (size_t)step->rows * c->most_blocks;
    int32_t *blocks = trial_host(t, count, sizeof *blocks);
    for (size_t i = 0; i < count; i++)
        blocks[i] = NO_BLOCK;
    for (size_t r = 0; r < step->rows; r++) {
        uint32_t complete = complete_blocks(step->positions[r], c->block_tokens), taken = 0;
        for (uint32_t block = 0; block < complete; block++)
            if (trial_below(t, complete - block) < c->most_blocks - taken)
                blocks[r * c->most_blocks + taken++] = (int32_t)block;
    }
    return trial_input(t, blocks, count * sizeof *blocks);
}

static void record_queries(trial *t, const layout *step, const void *on_device, size_t width) {
    const void *queries = trial_fetch(t, on_device, step->rows * width * gl_dtype_size(t->act));
    double *values = trial_add_record(t, "queries", step->rows, width, rounding_tolerance(t->act));
    for (size_t i = 0; i < step->rows * width; i++)
        values[i] = step->positions[i / width] < 0 ? 0 : gl_load(queries, t->act, i);
}

void run_gqa(trial *t, const void *parameters) {
    const gqa_case *c = parameters;
    layout step = plan_step(t, c->rows, c->context, c->spans, true);
    trial_reserve(t, (gl_work_limits){.rows = GL_MAX(step.rows, EARLIER_ROWS),
                                      .context = step.context,
                                      .gqa = c->shape,
                                      .index = {0, 0, c->block_tokens, c->most_blocks}});
    uint32_t dim = c->shape.head_dim, cached = 2 * c->shape.kv_heads * dim;
    size_t width = (size_t)c->shape.heads * dim, act_size = gl_dtype_size(t->act);
    gl_gqa_store_op store = {.query_stride = c->gates ? 2 * dim : dim, .eps = EPS};
    store.row_stride = c->shape.heads * store.query_stride + cached + (c->gates ? SPARE_COLS : 0);
    store.q_norm = c->norms ? input_floats(t, norm_weights(t, dim), dim) : NULL;
    store.k_norm = c->norms ? input_floats(t, norm_weights(t, dim), dim) : NULL;
    store.rotation =
        (gl_rotation){input_floats(t, falling_frequencies(t, c->turned), c->turned / 2), c->turned};
    store.cache = (gl_gqa_cache){
        c->shape, trial_output(t, NULL, act_size * step.page_count * GL_PAGE_TOKENS * cached)};
    store_earlier(t, &step, store);

    const float *projected = input_floats(t, random_rows(t, &step, GL_F32, store.row_stride, 1.7F),
                                          (size_t)step.rows * store.row_stride);
    const int32_t *blocks = c->most_blocks ? random_blocks(t, c, &step) : NULL;
    void *queries = trial_output(t, NULL, step.rows * width * act_size);
    void *out = trial_output(t, NULL, step.rows * width * act_size);
    gl_batch batch = upload_batch(t, &step);
    for (trial_piece p = {0}; trial_next(t, step.rows, &p);) {
        store.queries = element_at(queries, t->act, p.first * width);
        store.projected = projected + (size_t)p.first * store.row_stride;
        store.batch = batch_piece(t, &step, batch, p);
        t->device->gqa_store(t->device, GL_STREAM_MAIN, &store);
        gl_gqa_attend_op op = {.out = element_at(out, t->act, p.first * width),
                               .queries = store.queries,
                               .gates = c->gates ? store.projected + dim : NULL,
                               .row_stride = store.row_stride,
                               .gate_stride = store.query_stride,
                               .blocks = blocks ? blocks + (size_t)p.first * c->most_blocks : NULL,
                               .block_tokens = c->block_tokens,
                               .most_blocks = c->most_blocks,
                               .scale = 1.5F / sqrtf((float)dim),
                               .cache = store.cache,
                               .batch = store.batch};
        t->device->gqa_attend(t->device, GL_STREAM_MAIN, &op);
    }
    record_queries(t, &step, queries, width);
    /* In BF16 the queries, keys, shares and result are each rounded. */
    trial_record_array(t, "out", out, t->act, step.rows, width, t->act == GL_BF16 ? 3e-2 : 1e-4);
}

/* The indexer's inputs on the host. Rounding may swap two blocks that nearly tie, so a choice is
 * held to bounds on the scores, and not to the reference's choice. */
typedef struct {
    const gqa_select_case *c;
    gl_dtype act;
    layout step, earlier;
    uint32_t row_stride, earlier_stride;
    float *projected, *projected_earlier, *q_norm, *k_norm, *frequencies;
} index_inputs;

typedef struct {
    double low, high;
} bounds;

static void prepare_head(const index_inputs *in, float *out, const float *raw, const float *norm,
                         uint32_t position) {
    uint32_t half = in->c->turned / 2, dim = in->c->shape.head_dim;
    gl_reference_rms_norm(out, GL_F32, 0, raw, norm, dim, EPS);
    for (size_t i = 0; i < half; i++) {
        float angle = (float)position * in->frequencies[i], a = out[i], b = out[i + half];
        out[i] = a * cosf(angle) - b * sinf(angle);
        out[i + half] = b * cosf(angle) + a * sinf(angle);
    }
    for (size_t i = 0; in->act == GL_BF16 && i < dim; i++)
        out[i] = gl_bf16_to_f32(gl_f32_to_bf16(out[i]));
}

static const float *raw_key(const index_inputs *in, size_t sequence, uint32_t position) {
    const gl_span *span = &in->step.spans[sequence];
    size_t dim = in->c->shape.head_dim, row = span->first_row + position - span->first_position;
    if (position >= span->first_position)
        return in->projected + row * in->row_stride + in->c->shape.heads * dim;
    row = in->earlier.spans[sequence].first_row + position;
    return in->projected_earlier + row * in->earlier_stride + dim;
}

static const float *block_keys(trial *t, const index_inputs *in, size_t sequence) {
    const gl_span *span = &in->step.spans[sequence];
    uint32_t tokens = in->c->shape.block_tokens, dim = in->c->shape.head_dim;
    uint32_t blocks = (span->first_position + span->rows) / tokens;
    float *keys = trial_host(t, (size_t)blocks * dim, sizeof *keys);
    for (uint32_t block = 0; block < blocks; block++) {
        float *key = keys + (size_t)block * dim;
        for (uint32_t token = 0; token < tokens; token++)
            for (size_t i = 0; i < dim; i++)
                key[i] += raw_key(in, sequence, block * tokens + token)[i] / (float)tokens;
        prepare_head(in, key, key, in->k_norm, block * tokens);
    }
    return keys;
}

static const bounds *score_bounds(trial *t, const index_inputs *in, const float *keys, size_t row) {
    gl_index_shape shape = in->c->shape;
    uint32_t blocks = complete_blocks(in->step.positions[row], shape.block_tokens);
    double margin = in->act == GL_BF16 ? 0.05 : 1e-4;
    bounds *scores = trial_host(t, blocks, sizeof *scores);
    float *query = trial_host(t, shape.head_dim, sizeof *query);
    for (size_t head = 0; head < shape.heads; head++) {
        prepare_head(in, query, in->projected + row * in->row_stride + head * shape.head_dim,
                     in->q_norm, (uint32_t)in->step.positions[row]);
        for (size_t block = 0; block < blocks; block++) {
            double dot = 0;
            for (size_t i = 0; i < shape.head_dim; i++)
                dot += (double)query[i] * keys[block * shape.head_dim + i];
            scores[block].low += fmax(dot - margin, 0);
            scores[block].high += fmax(dot + margin, 0);
        }
    }
    return scores;
}

static void check_choice(trial *t, const bounds *scores, int32_t blocks, const int32_t *chosen,
                         size_t count, size_t row) {
    for (size_t i = 1; i < count; i++)
        if (chosen[i] <= chosen[i - 1])
            trial_fault(t, "row %zu has block %d after %d", row, chosen[i], chosen[i - 1]);
    size_t next = 0;
    for (int32_t block = 0; block < blocks; block++) {
        if (next < count && chosen[next] == block) {
            next++;
            continue;
        }
        for (size_t i = 0; i < count; i++) {
            double lead = scores[block].low - scores[chosen[i]].high;
            if (lead > 0 || (lead == 0 && block < chosen[i]))
                trial_fault(t, "row %zu chose block %d over %d", row, chosen[i], block);
        }
    }
}

static bool has_nan(const gqa_select_case *c, size_t row) {
    return c->nan && row % 2 == 0;
}

static void check_blocks(trial *t, const index_inputs *in, const int32_t *on_device) {
    const layout *step = &in->step;
    size_t most = in->c->shape.most_blocks;
    const int32_t *all = trial_fetch(t, on_device, step->rows * most * sizeof *all);
    /* Without exact ties, the record serves only to show that a split changes nothing. */
    double *record = trial_add_record(t, "blocks", step->rows, most, in->c->level ? 0 : INFINITY);
    for (size_t sequence = 0; sequence < step->span_count; sequence++) {
        const gl_span *span = &step->spans[sequence];
        const float *keys = block_keys(t, in, sequence);
        for (size_t row = span->first_row; row < span->first_row + span->rows; row++) {
            uint32_t blocks = complete_blocks(step->positions[row], in->c->shape.block_tokens);
            size_t count = GL_MIN(blocks, most);
            for (size_t i = row * most; i < row * most + count; i++) {
                record[i] = all[i];
                if ((uint32_t)all[i] >= blocks)
                    trial_fault(t, "row %zu chose block %d of %u", row, all[i], blocks);
            }
            if (!t->fault[0] && !has_nan(in->c, row))
                check_choice(t, score_bounds(t, in, keys, row), (int32_t)blocks, all + row * most,
                             count, row);
        }
    }
}

static index_inputs make_index_inputs(trial *t, const gqa_select_case *c) {
    uint32_t dim = c->shape.head_dim;
    index_inputs in = {c, t->act, plan_step(t, c->rows, c->context, c->spans, true),
                       .row_stride = (c->shape.heads + 1) * dim + SPARE_COLS,
                       .earlier_stride = c->level ? 0 : EARLIER_STRIDE};
    in.step.ordered = true;
    in.earlier = plan_earlier(t, &in.step);
    in.projected = random_rows(t, &in.step, GL_F32, in.row_stride, 1);
    in.projected_earlier =
        trial_random(t, GL_F32, (size_t)in.earlier.room * in.earlier_stride + 2 * (size_t)dim, 1);
    for (size_t row = 0; row < in.step.rows; row++) {
        float *values = in.projected + row * in.row_stride;
        if (c->level)
            memcpy(values + (size_t)c->shape.heads * dim, in.projected_earlier + dim,
                   dim * sizeof *values);
        if (has_nan(c, row))
            values[0] = NAN;
    }
    in.q_norm = norm_weights(t, dim);
    in.k_norm = norm_weights(t, dim);
    in.frequencies = falling_frequencies(t, c->turned);
    return in;
}

static void select_earlier(trial *t, const index_inputs *in, gl_gqa_select_op whole) {
    whole.shape.heads = 1;
    whole.row_stride = in->earlier_stride;
    whole.projected = input_floats(t, in->projected_earlier,
                                   (size_t)in->earlier.room * whole.row_stride +
                                       2 * (size_t)whole.shape.head_dim);
    whole.blocks = trial_output(t, NULL, sizeof(int32_t) * EARLIER_ROWS * whole.shape.most_blocks);
    whole.batch = upload_batch(t, &in->earlier);
    for (trial_piece p = {0}; next_earlier(t, &in->earlier, &p);) {
        gl_gqa_select_op op = whole;
        op.projected += (size_t)p.first * whole.row_stride;
        op.batch = batch_piece(t, &in->earlier, whole.batch, p);
        t->device->gqa_select(t->device, GL_STREAM_MAIN, &op);
    }
}

void run_gqa_select(trial *t, const void *parameters) {
    const gqa_select_case *c = parameters;
    index_inputs in = make_index_inputs(t, c);
    const layout *step = &in.step;
    trial_reserve(t, (gl_work_limits){.rows = GL_MAX(step->rows, EARLIER_ROWS),
                                      .context = step->context,
                                      .index = c->shape});
    uint32_t dim = c->shape.head_dim;
    gl_gqa_select_op whole = {.row_stride = in.row_stride, .eps = EPS, .shape = c->shape};
    whole.q_norm = input_floats(t, in.q_norm, dim);
    whole.k_norm = input_floats(t, in.k_norm, dim);
    whole.rotation = (gl_rotation){input_floats(t, in.frequencies, c->turned / 2), c->turned};
    whole.pages = trial_output(t, NULL,
                               gl_dtype_size(t->act) * step->page_count * GL_PAGE_TOKENS /
                                   c->shape.block_tokens * dim);
    size_t stride = GL_ROUND_UP(gl_raw_key_rows(c->shape) * dim, 16);
    whole.raw_keys =
        (gl_state){trial_output(t, NULL, step->slot_count * stride * sizeof(float)), stride};
    select_earlier(t, &in, whole);

    whole.projected = input_floats(t, in.projected, (size_t)step->rows * in.row_stride);
    whole.blocks = trial_output(t, NULL, sizeof(int32_t) * step->rows * c->shape.most_blocks);
    whole.batch = upload_batch(t, step);
    for (trial_piece p = {0}; trial_next(t, step->rows, &p);) {
        gl_gqa_select_op op = whole;
        op.blocks += (size_t)p.first * c->shape.most_blocks;
        op.projected += (size_t)p.first * in.row_stride;
        op.batch = batch_piece(t, step, whole.batch, p);
        t->device->gqa_select(t->device, GL_STREAM_MAIN, &op);
    }
    check_blocks(t, &in, whole.blocks);
}
