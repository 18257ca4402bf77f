#include "tests/benchmarks/kernels/workloads.h"

#include <math.h>
#include <stdlib.h>

#include "base/memory.h"

static double element_count(const gl_matrix *matrix) {
    return (double)matrix->groups * matrix->rows * matrix->cols;
}

static double weight_size(gl_dtype dtype) {
    enum { COLS = 1024 }; /* which holds whole groups of any format */
    return (double)gl_weight_row_bytes(dtype, COLS) / COLS;
}

typedef struct {
    gl_matmul_op op;
    gl_matrix matrices[MAX_SETS];
} matmul_sets;

static void queue_matmul(gl_device *device, void *context, uint32_t set) {
    matmul_sets *s = context;
    s->op.matrix = &s->matrices[set];
    device->matmul(device, GL_STREAM_MAIN, &s->op);
}

timing time_matmul(stopwatch *w, gl_matrix shape, gl_epilogue epilogue, uint32_t rows) {
    double weight_bytes = element_count(&shape) * weight_size(shape.dtype);
    size_t ins = (size_t)rows * shape.cols, outs = (size_t)rows * shape.rows / (1 + shape.gated);
    gl_dtype out_dtype = epilogue == GL_STORE_ACT ? GL_BF16 : GL_F32;
    gl_work_limits limits = {.rows = rows, .cols = shape.cols};
    limits.gated_rows = shape.gated ? shape.rows : 0;
    stopwatch_open(w, limits, weight_bytes);
    matmul_sets s = {.op = {.rows = rows, .epilogue = epilogue, .add_scale = 1}};
    s.op.out = stopwatch_random(w, out_dtype, outs);
    s.op.in = stopwatch_random(w, GL_BF16, ins);
    for (uint32_t set = 0; set < w->sets; set++)
        s.matrices[set] = stopwatch_matrix(w, shape);
    double out_bytes = (double)(outs * gl_dtype_size(out_dtype)) * (1 + (epilogue == GL_ADD_F32));
    return (timing){stopwatch_time(w, queue_matmul, NULL, &s),
                    weight_bytes + ACT_BYTES * (double)ins + out_bytes,
                    2 * element_count(&shape) * rows};
}

/* Brings `count` of the ids, chosen uniformly, to the front. */
static void shuffle(stopwatch *w, int32_t *ids, uint32_t total, uint32_t count) {
    for (uint32_t i = 0; i < count; i++) {
        uint32_t other = i + stopwatch_below(w, total - i);
        int32_t id = ids[other];
        ids[other] = ids[i];
        ids[i] = id;
    }
}

static int32_t *counting(uint32_t count) {
    int32_t *numbers = gl_alloc(count, sizeof *numbers);
    for (uint32_t i = 0; i < count; i++)
        numbers[i] = (int32_t)i;
    return numbers;
}

const void *upload_and_free(stopwatch *w, void *values, size_t bytes) {
    const void *on_device = stopwatch_upload(w, values, bytes);
    free(values);
    return on_device;
}

/* Adds the number of distinct experts chosen to `touched`. */
static const gl_choice *random_choices(stopwatch *w, const model_shape *m, uint32_t rows,
                                       double *touched) {
    gl_choice *choices = gl_alloc((size_t)rows * m->top_k, sizeof *choices);
    int32_t *ids = counting(m->experts);
    bool *chosen = gl_alloc(m->experts, sizeof *chosen);
    for (size_t r = 0; r < rows; r++) {
        shuffle(w, ids, m->experts, m->real_choices);
        for (uint32_t k = 0; k < m->top_k; k++)
            choices[r * m->top_k + k] =
                (gl_choice){k < m->real_choices ? ids[k] : (int32_t)(m->experts + k), 0.1F};
        for (uint32_t k = 0; k < m->real_choices; k++) {
            *touched += !chosen[ids[k]];
            chosen[ids[k]] = true;
        }
    }
    free(chosen);
    free(ids);
    return upload_and_free(w, choices, sizeof *choices * rows * m->top_k);
}

static void queue_experts(gl_device *device, void *ops, uint32_t set) {
    device->experts(device, GL_STREAM_MAIN, (gl_experts_op *)ops + set);
}

/* The sets share the experts and differ in their choices. */
timing time_experts(stopwatch *w, const model_shape *m, uint32_t rows) {
    double expert_weights = 3.0 * m->width * m->expert_width, touched = 0;
    size_t count = (size_t)rows * m->width;
    stopwatch_open(w,
                   (gl_work_limits){.rows = rows,
                                    .cols = m->width,
                                    .expert_rows = rows,
                                    .experts = m->experts,
                                    .top_k = m->top_k,
                                    .width = m->width,
                                    .expert_width = m->expert_width,
                                    .route_options = m->route_options},
                   ACT_BYTES * expert_weights * rows);
    gl_matrix gate_up = {m->experts, 2 * m->expert_width, m->width, w->weights, .gated = true};
    gl_matrix down = {m->experts, m->width, m->expert_width, .dtype = w->weights};
    gate_up = stopwatch_matrix(w, gate_up);
    down = stopwatch_matrix(w, down);
    size_t partial_bytes = count * gl_partial_size(w->device);
    gl_experts_op op = {.gate_up = &gate_up, .down = &down, .rows = rows, .top_k = m->top_k};
    op.partials = stopwatch_random(w, GL_F32, partial_bytes / sizeof(float));
    op.in = stopwatch_random(w, GL_BF16, count);
    gl_experts_op ops[MAX_SETS];
    for (uint32_t set = 0; set < w->sets; set++) {
        ops[set] = op;
        ops[set].choices = random_choices(w, m, rows, &touched);
    }
    return (timing){stopwatch_time(w, queue_experts, NULL, ops),
                    weight_size(w->weights) * expert_weights * touched / w->sets +
                        ACT_BYTES * (double)count + (double)partial_bytes,
                    2 * expert_weights * rows * m->real_choices};
}

gl_batch make_batch(stopwatch *w, uint32_t sequences, uint32_t each, uint32_t context) {
    uint32_t rows = sequences * each, pages_each = GL_CEIL_DIV(context, GL_PAGE_TOKENS);
    uint32_t page_count = sequences * pages_each;
    int32_t *positions = gl_alloc(rows, sizeof(int32_t)), *starts = gl_alloc(rows, sizeof(int32_t));
    for (uint32_t r = 0; r < rows; r++) {
        positions[r] = (int32_t)(context - each + r % each);
        starts[r] = (int32_t)(r / each * pages_each);
    }
    int32_t *pages = counting(page_count);
    shuffle(w, pages, page_count, page_count);
    gl_batch batch = {.rows = rows};
    batch.positions = upload_and_free(w, positions, rows * sizeof(int32_t));
    batch.page_starts = upload_and_free(w, starts, rows * sizeof(int32_t));
    batch.pages = upload_and_free(w, pages, page_count * sizeof(int32_t));
    return batch;
}

static gl_mla_cache make_cache(stopwatch *w, const gl_mla_shape *shape, uint32_t sequences,
                               uint32_t context) {
    size_t slots = (size_t)sequences * GL_ROUND_UP(context, GL_PAGE_TOKENS);
    gl_mla_cache cache = {.shape = *shape};
    cache.slots = stopwatch_random(w, GL_BF16, slots * (shape->kv_rank + shape->rope_dim));
    cache.frequencies = stopwatch_random(w, GL_F32, shape->rope_dim / 2);
    return cache;
}

static gl_work_limits mla_limits(const model_shape *m, uint32_t rows) {
    return (gl_work_limits){
        .rows = rows, .context = m->max_context, .cols = m->mla.kv_rank, .mla = m->mla};
}

typedef struct {
    gl_mla_attend_op op;
    gl_mla_cache caches[MAX_SETS];
    gl_matrix key_up[MAX_SETS], value_up[MAX_SETS];
} attend_sets;

static void queue_attend(gl_device *device, void *context, uint32_t set) {
    attend_sets *s = context;
    s->op.cache = s->caches[set];
    s->op.key_up = &s->key_up[set];
    s->op.value_up = &s->value_up[set];
    device->mla_attend(device, GL_STREAM_MAIN, &s->op);
}

/* `key_flops` is the cost of one head of one row for each key of the context. */
static timing time_attend(stopwatch *w, const model_shape *m, uint32_t sequences, uint32_t each,
                          uint32_t context, double key_flops) {
    const gl_mla_shape *mla = &m->mla;
    gl_matrix key_up = {.groups = mla->heads, .rows = mla->kv_rank, .cols = mla->nope_dim};
    gl_matrix value_up = {.groups = mla->heads, .rows = mla->v_dim, .cols = mla->kv_rank};
    size_t heads = (size_t)sequences * each * mla->heads, query_dim = mla->nope_dim + mla->rope_dim;
    double weights = element_count(&key_up) + element_count(&value_up);
    double cached = (double)sequences * context * (mla->kv_rank + mla->rope_dim);
    stopwatch_open(w, mla_limits(m, sequences * each), ACT_BYTES * (weights + cached));
    gl_span *spans = gl_alloc(sequences, sizeof *spans);
    for (uint32_t i = 0; i < sequences; i++)
        spans[i] =
            (gl_span){i * each, each, context - each, i * GL_CEIL_DIV(context, GL_PAGE_TOKENS)};
    attend_sets s = {.op = {.scale = 1 / sqrtf((float)query_dim)}};
    s.op.out = stopwatch_random(w, GL_BF16, heads * mla->v_dim);
    s.op.queries = stopwatch_random(w, GL_BF16, heads * query_dim);
    s.op.batch = make_batch(w, sequences, each, context);
    s.op.batch.spans = each > 1 ? spans : NULL;
    s.op.batch.span_count = each > 1 ? sequences : 0;
    for (uint32_t set = 0; set < w->sets; set++) {
        s.caches[set] = make_cache(w, mla, sequences, context);
        s.key_up[set] = stopwatch_matrix(w, key_up);
        s.value_up[set] = stopwatch_matrix(w, value_up);
    }
    double seconds = stopwatch_time(w, queue_attend, NULL, &s);
    free(spans);
    return (timing){seconds,
                    ACT_BYTES * (weights + cached + (double)(heads * (query_dim + mla->v_dim))),
                    2 * weights * sequences * each + key_flops * context * (double)heads};
}

/* The arithmetic is counted as the absorbed form does it. */
timing time_mla_decode(stopwatch *w, const model_shape *m, uint32_t sequences, uint32_t each,
                       uint32_t context) {
    return time_attend(w, m, sequences, each, context,
                       2.0 * (2 * m->mla.kv_rank + m->mla.rope_dim));
}

/* Counted in the expanded form, in which a row sees half the keys on average. */
timing time_mla_prefill(stopwatch *w, const model_shape *m, uint32_t rows) {
    return time_attend(w, m, 1, rows, rows, m->mla.nope_dim + m->mla.rope_dim + m->mla.v_dim);
}

static void queue_store(gl_device *device, void *ops, uint32_t set) {
    device->mla_store(device, GL_STREAM_MAIN, (gl_mla_store_op *)ops + set);
}

timing time_mla_store(stopwatch *w, const model_shape *m, uint32_t rows) {
    size_t count = (size_t)rows * (m->mla.q_rank + m->mla.kv_rank + m->mla.rope_dim);
    double bytes = (F32_BYTES + ACT_BYTES) * (double)count;
    stopwatch_open(w, mla_limits(m, rows), bytes);
    gl_mla_store_op op = {.eps = 1e-5F, .batch = make_batch(w, 1, rows, rows)}, ops[MAX_SETS];
    op.q_norm = stopwatch_random(w, GL_F32, m->mla.q_rank);
    op.kv_norm = stopwatch_random(w, GL_F32, m->mla.kv_rank);
    for (uint32_t set = 0; set < w->sets; set++) {
        op.q_latent = stopwatch_random(w, GL_BF16, (size_t)rows * m->mla.q_rank);
        op.latents = stopwatch_random(w, GL_F32, count);
        op.cache = make_cache(w, &m->mla, 1, rows);
        ops[set] = op;
    }
    return (timing){stopwatch_time(w, queue_store, NULL, ops), bytes, 0};
}

static void queue_norm(gl_device *device, void *ops, uint32_t set) {
    device->norm(device, GL_STREAM_MAIN, (gl_norm_op *)ops + set);
}

timing time_norm(stopwatch *w, const model_shape *m, uint32_t rows) {
    size_t count = (size_t)rows * m->width;
    double bytes = (F32_BYTES + ACT_BYTES) * (double)count + F32_BYTES * m->width;
    stopwatch_open(w, (gl_work_limits){.rows = rows}, bytes);
    gl_norm_op op = {.rows = rows, .width = m->width, .eps = 1e-5F}, ops[MAX_SETS];
    for (uint32_t set = 0; set < w->sets; set++) {
        op.out = stopwatch_random(w, GL_BF16, count);
        op.x = stopwatch_random(w, GL_F32, count);
        op.weight = stopwatch_random(w, GL_F32, m->width);
        ops[set] = op;
    }
    return (timing){stopwatch_time(w, queue_norm, NULL, ops), bytes, 0};
}

static void queue_route(gl_device *device, void *ops, uint32_t set) {
    device->route(device, GL_STREAM_MAIN, (gl_route_op *)ops + set);
}

timing time_route(stopwatch *w, const model_shape *m, uint32_t rows) {
    double bytes = F32_BYTES * rows * (m->route_options + 2 * m->top_k);
    stopwatch_open(
        w, (gl_work_limits){.rows = rows, .top_k = m->top_k, .route_options = m->route_options},
        bytes);
    gl_route_op op = {.rows = rows, .options = m->route_options, .top_k = m->top_k, .scale = 1};
    op.choices = stopwatch_random(w, GL_F32, (size_t)2 * rows * m->top_k);
    op.bias = stopwatch_random(w, GL_F32, m->route_options);
    op.positions = upload_and_free(w, counting(rows), rows * sizeof(int32_t));
    gl_route_op ops[MAX_SETS];
    for (uint32_t set = 0; set < w->sets; set++) {
        op.logits = stopwatch_random(w, GL_F32, (size_t)rows * m->route_options);
        ops[set] = op;
    }
    return (timing){stopwatch_time(w, queue_route, NULL, ops), bytes, 0};
}

static void queue_combine(gl_device *device, void *ops, uint32_t set) {
    device->combine(device, GL_STREAM_MAIN, (gl_combine_op *)ops + set);
}

timing time_combine(stopwatch *w, const model_shape *m, uint32_t rows) {
    size_t count = (size_t)rows * m->width;
    double touched = 0, bytes = (F32_BYTES + ACT_BYTES) * (double)count;
    stopwatch_open(w, (gl_work_limits){.rows = rows, .top_k = m->top_k, .width = m->width}, bytes);
    size_t partial_bytes = count * gl_partial_size(w->device);
    gl_combine_op op = {.choices = random_choices(w, m, rows, &touched),
                        .rows = rows,
                        .width = m->width,
                        .top_k = m->top_k,
                        .first_identity = m->experts};
    gl_combine_op ops[MAX_SETS];
    for (uint32_t set = 0; set < w->sets; set++) {
        op.out = stopwatch_random(w, GL_F32, count);
        op.partials = stopwatch_random(w, GL_F32, partial_bytes / sizeof(float));
        op.in = stopwatch_random(w, GL_BF16, count);
        ops[set] = op;
    }
    return (timing){stopwatch_time(w, queue_combine, NULL, ops), bytes + (double)partial_bytes, 0};
}

typedef struct {
    gl_sample_op op;
    const float *original;
    float *logits[MAX_SETS];
} sample_sets;

static void queue_sample(gl_device *device, void *context, uint32_t set) {
    sample_sets *s = context;
    s->op.logits = s->logits[set];
    device->sample(device, GL_STREAM_MAIN, &s->op);
}

static void restore_logits(gl_device *device, void *context, uint32_t set) {
    sample_sets *s = context;
    device->copy(device, GL_STREAM_MAIN, s->logits[set], s->original,
                 sizeof(float) * s->op.rows * s->op.vocab);
}

static timing time_sample(stopwatch *w, const model_shape *m, uint32_t rows, float temperature,
                          float top_p) {
    size_t count = (size_t)rows * m->vocab;
    double bytes = F32_BYTES * (double)count;
    stopwatch_open(w, (gl_work_limits){.rows = rows, .sample_rows = rows, .vocab = m->vocab},
                   bytes);
    gl_sampling *rules = gl_alloc(rows, sizeof *rules);
    gl_sampling rule = {.forced_token = -1, .params = gl_neutral_sampling()};
    rule.params.temperature = temperature;
    rule.params.top_p = top_p;
    for (size_t r = 0; r < rows; r++) {
        rules[r] = rule;
        rules[r].random = stopwatch_below(w, UINT32_MAX);
    }
    /* A few stand out and hardly any tie, as in a trained model's. */
    float *logits = gl_alloc(count, sizeof *logits);
    for (size_t i = 0; i < count; i++)
        logits[i] = -1.5F * logf((float)(1 + stopwatch_below(w, 1 << 24)) * 0x1p-24F) - 2;
    sample_sets s = {.op = {.rows = rows, .vocab = m->vocab}};
    s.original = upload_and_free(w, logits, count * sizeof *logits);
    s.op.sampling = upload_and_free(w, rules, rows * sizeof *rules);
    s.op.samples = stopwatch_random(w, GL_F32, rows * sizeof(gl_sample) / sizeof(float));
    for (uint32_t set = 0; set < w->sets; set++)
        s.logits[set] = stopwatch_random(w, GL_F32, count);
    return (timing){stopwatch_time(w, queue_sample, restore_logits, &s), bytes, 0};
}

timing time_greedy(stopwatch *w, const model_shape *m, uint32_t rows) {
    return time_sample(w, m, rows, 0, 1);
}

timing time_top_p(stopwatch *w, const model_shape *m, uint32_t rows) {
    return time_sample(w, m, rows, 1, 0.9F);
}
