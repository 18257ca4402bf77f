/* draft_cases.c: spans with drafts, for each operation that keeps something of a sequence's past.
 *
 * After their prompts, a case's sequences verify every count of drafts with every count accepted,
 * and then take another chunk. A split trial runs only the accepted rows, one at a time. Only those
 * are recorded, so on a deterministic device the two must have the same bits. */
#include <math.h>

#include "kernels/fusions.h"
#include "tests/kernels/cases.h"

enum {
    SPAN_ROWS = 1 + GL_MAX_DRAFTS,
    OUTCOMES = SPAN_ROWS * (SPAN_ROWS + 1) / 2, /* pairs of a count drafted and a count accepted */
    CHUNK_ROWS = 33,
    MOST_CALLS = OUTCOMES * SPAN_ROWS,
    MOST_DRAFTED_ROWS = OUTCOMES * (SPAN_ROWS + 1),
    TAPS = 4,
};

typedef struct {
    const drafts_case *c;
    trial *t;
    uint32_t sequences, context, rows, most_rows, page_count;
    uint32_t lengths[MAX_SPANS];
    int32_t *positions, *page_starts, *state_slots;
    bool *kept;
    gl_batch calls[MOST_CALLS];
    uint32_t first_rows[MOST_CALLS];
    size_t call_count;
} script;

static gl_batch *begin_call(script *s, uint32_t first_row, bool has_spans, uint32_t span_rows) {
    s->first_rows[s->call_count] = first_row;
    gl_batch *call = &s->calls[s->call_count++];
    call->spans = has_spans ? trial_host(s->t, MAX_SPANS, sizeof(gl_span)) : NULL;
    call->span_rows = has_spans ? 0 : span_rows;
    return call;
}

static void add_span(script *s, gl_batch *call, uint32_t sequence, uint32_t rows, uint32_t kept) {
    gl_span span = {call->rows, rows, s->lengths[sequence], sequence * s->page_count};
    if (call->spans && rows > 0)
        ((gl_span *)call->spans)[call->span_count++] = span;
    for (uint32_t i = 0; i < rows; i++, s->rows++) {
        s->positions[s->rows] = (int32_t)(span.first_position + i);
        s->page_starts[s->rows] = (int32_t)span.page_start;
        s->state_slots[s->rows] = (int32_t)sequence;
        s->kept[s->rows] = i < kept;
    }
    call->rows += rows;
    s->lengths[sequence] += kept;
    s->most_rows = GL_MAX(s->most_rows, call->rows);
}

/* Outcomes go in a scattered order, so that the spans of one call are unlike. */
static void add_outcome(script *s, gl_batch *call, uint32_t sequence, uint32_t number) {
    uint32_t rows = 1, accepted = (number * 11 + 20) % OUTCOMES;
    for (; accepted >= rows; rows++)
        accepted -= rows;
    add_span(s, call, sequence, rows, 1 + accepted);
}

/* Every third round has spans, as beside a prompt's chunk. The others may have padding. */
static void add_rounds(script *s) {
    uint32_t first_row = s->rows;
    size_t first_call = s->call_count;
    for (uint32_t round = 0, number = 0; number < OUTCOMES; round++) {
        gl_batch *call = begin_call(s, s->rows, round % 3 == 2, 1U << round % 4);
        for (uint32_t sequence = 0; sequence < s->sequences; sequence++) {
            add_outcome(s, call, sequence, number++);
            if (!call->spans && sequence == 1) {
                s->positions[s->rows++] = -1;
                call->rows++;
            }
        }
    }
    if (s->t->variant != TRIAL_SPLIT)
        return;
    memset(s->calls + first_call, 0, (s->call_count - first_call) * sizeof *s->calls);
    s->call_count = first_call;
    for (uint32_t row = first_row; row < s->rows; row++)
        if (s->kept[row])
            begin_call(s, row, false, 0)->rows = 1;
}

static script *plan_script(trial *t, const drafts_case *c) {
    script *s = trial_host(t, 1, sizeof *s);
    *s = (script){.c = c, .t = t, .sequences = GL_MAX(c->sequences, 1)};
    uint32_t room = s->sequences * (c->context + CHUNK_ROWS) + MOST_DRAFTED_ROWS;
    s->context = c->context + MOST_DRAFTED_ROWS / 2 + CHUNK_ROWS;
    s->page_count = GL_CEIL_DIV(s->context, GL_PAGE_TOKENS);
    s->positions = trial_host(t, room, sizeof(int32_t));
    s->page_starts = trial_host(t, room, sizeof(int32_t));
    s->state_slots = trial_host(t, room, sizeof(int32_t));
    s->kept = trial_host(t, room, sizeof(bool));
    gl_batch *call = begin_call(s, 0, true, 0);
    for (uint32_t i = 0; i < s->sequences; i++) {
        uint32_t prompt = i == 0 ? c->context : i == 1 ? 0 : GL_MIN(c->context, 7 * i);
        add_span(s, call, i, prompt, prompt);
    }
    add_rounds(s);
    call = begin_call(s, s->rows, true, 0);
    for (uint32_t i = 0; i < s->sequences; i++)
        add_span(s, call, i, i % 2 ? 1 : CHUNK_ROWS, CHUNK_ROWS);

    size_t bytes = s->rows * sizeof(int32_t), pages = (size_t)s->sequences * s->page_count;
    const int32_t *positions = trial_input(t, s->positions, bytes);
    const int32_t *page_starts = trial_input(t, s->page_starts, bytes);
    const int32_t *state_slots = trial_input(t, s->state_slots, bytes);
    const int32_t *table =
        trial_input(t, trial_shuffled(t, (uint32_t)pages), pages * sizeof *table);
    for (size_t i = 0; i < s->call_count; i++) {
        s->calls[i].positions = positions + s->first_rows[i];
        s->calls[i].page_starts = page_starts + s->first_rows[i];
        s->calls[i].state_slots = state_slots + s->first_rows[i];
        s->calls[i].pages = table;
    }
    return s;
}

static const float *input_floats(const script *s, size_t count) {
    return trial_random_input(s->t, GL_F32, count, 1.7F);
}

static void *output_rows(const script *s, gl_dtype dtype, size_t width) {
    return trial_output(s->t, NULL, s->rows * width * gl_dtype_size(dtype));
}

static void *poisoned_pages(const script *s, size_t page_values) {
    return trial_output(s->t, NULL,
                        page_values * s->sequences * s->page_count * gl_dtype_size(s->t->act));
}

static gl_state poisoned_state(const script *s, size_t floats) {
    size_t stride = GL_ROUND_UP(floats, 16);
    return (gl_state){trial_output(s->t, NULL, s->sequences * stride * sizeof(float)), stride};
}

static void record_kept(const script *s, const void *on_device, gl_dtype dtype, size_t width,
                        double tolerance) {
    const void *out = trial_fetch(s->t, on_device, s->rows * width * gl_dtype_size(dtype));
    double *values = trial_add_record(s->t, "accepted rows", s->rows, width, tolerance);
    for (size_t i = 0; i < s->rows * width; i++)
        values[i] = s->kept[i / width] ? gl_load(out, dtype, i) : 0;
}

/* The convolution follows a product, so that a device may fuse the two. */
static void convolve_drafts(const script *s) {
    trial *t = s->t;
    enum { COLS = 64 };
    uint32_t width = s->c->channels;
    gl_matrix matrix = trial_matrix(t, (gl_matrix){1, width, COLS, .dtype = GL_BF16}, 1, false);
    const void *in = trial_random_input(t, t->act, (size_t)s->rows * COLS, 2);
    float *products = output_rows(s, GL_F32, width), *out = output_rows(s, GL_F32, width);
    gl_convolved_product_fusion op = {
        .product = {.matrix = &matrix, .epilogue = GL_STORE_F32},
        .convolve = {.width = width, .in_stride = width, .taps = TAPS, .dilation = s->c->dilation}};
    op.convolve.weights = input_floats(s, (size_t)TAPS * width);
    op.convolve.history = poisoned_state(s, (size_t)gl_history_rows(TAPS, s->c->dilation) * width);
    for (size_t i = 0; i < s->call_count; i++) {
        size_t row = s->first_rows[i];
        op.product.in = element_at(in, t->act, row * COLS);
        op.convolve.in = op.product.out = products + row * width;
        op.product.rows = s->calls[i].rows;
        op.convolve.out = out + row * width;
        op.convolve.batch = s->calls[i];
        if (GL_FUSE(t->device, convolved_product, GL_STREAM_MAIN, &op))
            continue;
        t->device->matmul(t->device, GL_STREAM_MAIN, &op.product);
        t->device->convolve(t->device, GL_STREAM_MAIN, &op.convolve);
    }
    record_kept(s, out, GL_F32, width, 2 * product_tolerance(GL_BF16));
}

static void delta_drafts(const script *s) {
    trial *t = s->t;
    gl_delta_shape shape = s->c->delta;
    size_t width = (size_t)shape.value_heads * shape.value_dim;
    size_t qkv_width = 2 * (size_t)shape.key_heads * shape.key_dim + width;
    gl_delta_op op = {
        .gate_stride = (uint32_t)width + 2 * shape.value_heads, .eps = 1e-4F, .shape = shape};
    op.a_log = trial_random_input(t, GL_F32, shape.value_heads, 1);
    float *biases = trial_host(t, shape.value_heads, sizeof *biases);
    for (size_t head = 0; head < shape.value_heads; head++)
        biases[head] = -3; /* so that a row is still felt many rows later */
    op.dt_bias = trial_input(t, biases, shape.value_heads * sizeof *biases);
    op.norm = input_floats(s, shape.value_dim);
    op.state = poisoned_state(s, gl_delta_state_floats(shape));
    const float *qkv = input_floats(s, s->rows * qkv_width);
    const float *gates = input_floats(s, (size_t)s->rows * op.gate_stride);
    void *out = output_rows(s, t->act, width);
    for (size_t i = 0; i < s->call_count; i++) {
        size_t row = s->first_rows[i];
        op.out = element_at(out, t->act, row * width);
        op.qkv = qkv + row * qkv_width;
        op.gates = gates + row * op.gate_stride;
        op.batch = s->calls[i];
        t->device->delta(t->device, GL_STREAM_MAIN, &op);
    }
    record_kept(s, out, t->act, width, t->act == GL_BF16 ? rounding_tolerance(GL_BF16) : 1e-4);
}

/* The prompts only fill the caches. Rounding to BF16 may swap blocks that nearly tie. */
static void index_drafts(const script *s) {
    trial *t = s->t;
    gl_index_shape shape = s->c->index;
    uint32_t dim = shape.head_dim, most = shape.most_blocks;
    gl_gqa_select_op op = {.row_stride = (shape.heads + 1) * dim, .eps = 1e-2F, .shape = shape};
    op.q_norm = op.k_norm = input_floats(s, dim);
    op.rotation = (gl_rotation){trial_random_input(t, GL_F32, 2, 0.1F), 4};
    op.pages = poisoned_pages(s, (size_t)GL_PAGE_TOKENS / shape.block_tokens * dim);
    op.raw_keys = poisoned_state(s, (size_t)gl_raw_key_rows(shape) * dim);
    const float *projected = input_floats(s, (size_t)s->rows * op.row_stride);
    int32_t *blocks = output_rows(s, GL_F32, most);
    for (size_t i = 0; i < s->call_count; i++) {
        size_t row = s->first_rows[i];
        op.blocks = i > 0 ? blocks + row * most : NULL;
        op.projected = projected + row * op.row_stride;
        op.batch = s->calls[i];
        t->device->gqa_select(t->device, GL_STREAM_MAIN, &op);
    }
    const int32_t *chosen = trial_fetch(t, blocks, sizeof *blocks * s->rows * most);
    double *values = trial_add_record(t, "blocks", s->rows, most, t->act == GL_F32 ? 0 : INFINITY);
    for (size_t row = s->first_rows[1]; row < s->rows; row++) {
        uint32_t complete = (uint32_t)(s->positions[row] + 1) / shape.block_tokens;
        for (size_t i = 0; s->kept[row] && i < GL_MIN(complete, most); i++)
            values[row * most + i] = chosen[row * most + i];
    }
}

/* Here and below, the prompts only fill the caches. */
static void gqa_drafts(const script *s) {
    trial *t = s->t;
    gl_gqa_shape shape = s->c->gqa;
    uint32_t width = shape.heads * shape.head_dim, cached = 2 * shape.kv_heads * shape.head_dim;
    gl_gqa_store_op store = {.row_stride = width + cached, .query_stride = shape.head_dim};
    store.rotation = (gl_rotation){trial_random_input(t, GL_F32, 2, 0.1F), 4};
    store.cache = (gl_gqa_cache){shape, poisoned_pages(s, (size_t)GL_PAGE_TOKENS * cached)};
    store.queries = output_rows(s, t->act, width);
    const float *projected = input_floats(s, (size_t)s->rows * store.row_stride);
    void *out = output_rows(s, t->act, width);
    memset(s->kept, 0, s->first_rows[1] * sizeof *s->kept);
    for (size_t i = 0; i < s->call_count; i++) {
        size_t row = s->first_rows[i];
        store.projected = projected + row * store.row_stride;
        store.batch = s->calls[i];
        t->device->gqa_store(t->device, GL_STREAM_MAIN, &store);
        if (i > 0)
            t->device->gqa_attend(t->device, GL_STREAM_MAIN,
                                  &(gl_gqa_attend_op){.out = element_at(out, t->act, row * width),
                                                      .queries = store.queries,
                                                      .scale = 1.5F / sqrtf((float)shape.head_dim),
                                                      .cache = store.cache,
                                                      .batch = store.batch});
    }
    record_kept(s, out, t->act, width, t->act == GL_BF16 ? 3e-2 : 1e-4);
}

static void mla_drafts(const script *s) {
    trial *t = s->t;
    gl_mla_shape shape = s->c->mla;
    size_t slot = shape.kv_rank + shape.rope_dim, width = (size_t)shape.heads * shape.v_dim;
    size_t query_width = (size_t)shape.heads * (shape.nope_dim + shape.rope_dim);
    gl_matrix key_up = {shape.heads, shape.kv_rank, shape.nope_dim, .dtype = GL_BF16};
    gl_matrix value_up = {shape.heads, shape.v_dim, shape.kv_rank, .dtype = GL_BF16};
    key_up = trial_matrix(t, key_up, 100, false);
    value_up = trial_matrix(t, value_up, 200, false);
    gl_mla_store_op store = {.eps = 1e-2F, .cache.shape = shape};
    store.cache.slots = poisoned_pages(s, GL_PAGE_TOKENS * slot);
    store.cache.frequencies = trial_random_input(t, GL_F32, shape.rope_dim / 2, 0.1F);
    store.q_latent = output_rows(s, t->act, shape.q_rank);
    store.q_norm = input_floats(s, shape.q_rank);
    store.kv_norm = input_floats(s, shape.kv_rank);
    const float *latents = input_floats(s, s->rows * (shape.q_rank + slot));
    const void *queries = trial_random_input(t, t->act, s->rows * query_width, 1);
    void *out = output_rows(s, t->act, width);
    memset(s->kept, 0, s->first_rows[1] * sizeof *s->kept);
    for (size_t i = 0; i < s->call_count; i++) {
        size_t row = s->first_rows[i];
        store.latents = latents + row * (shape.q_rank + slot);
        store.batch = s->calls[i];
        t->device->mla_store(t->device, GL_STREAM_MAIN, &store);
        gl_mla_attend_op op = {.out = element_at(out, t->act, row * width),
                               .queries = element_at(queries, t->act, row * query_width),
                               .key_up = &key_up,
                               .value_up = &value_up,
                               .scale = 1.75F / sqrtf((float)slot),
                               .cache = store.cache,
                               .batch = store.batch};
        if (i > 0)
            t->device->mla_attend(t->device, GL_STREAM_MAIN, &op);
    }
    record_kept(s, out, t->act, width, t->act == GL_BF16 ? 4e-2 : 1e-4);
}

void run_drafts(trial *t, const void *parameters) {
    const drafts_case *c = parameters;
    const script *s = plan_script(t, c);
    trial_reserve(t, (gl_work_limits){.rows = s->most_rows + 1,
                                      .context = s->context,
                                      .cols = GL_MAX(c->mla.kv_rank, 128),
                                      .mla = c->mla,
                                      .gqa = c->gqa,
                                      .index = c->index,
                                      .delta = c->delta});
    if (c->channels)
        convolve_drafts(s);
    else if (c->delta.value_heads)
        delta_drafts(s);
    else if (c->index.heads)
        index_drafts(s);
    else if (c->gqa.heads)
        gqa_drafts(s);
    else
        mla_drafts(s);
}
