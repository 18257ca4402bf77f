#include "tests/benchmarks/kernels/hybrid_workloads.h"

#include <math.h>
#include <stdlib.h>

#include "base/memory.h"

static const double most_cache_bytes = 400e6; /* over all sets */

static uint32_t rows_of(step_shape step) {
    return step.sequences * step.each;
}

static void open_for(stopwatch *w, const hybrid_shape *m, step_shape step, double set_bytes) {
    gl_work_limits limits = {.rows = rows_of(step), .context = step.context};
    limits.gqa = m->gqa;
    limits.index = m->index;
    limits.delta = m->delta;
    stopwatch_open(w, limits, set_bytes);
}

/* A prefill step has one sequence, and `span` is for it. */
static gl_batch make_step(stopwatch *w, step_shape step, gl_span *span) {
    gl_batch batch = make_batch(w, step.sequences, step.each, step.context);
    int32_t *slots = gl_alloc(batch.rows, sizeof *slots);
    for (uint32_t r = 0; r < batch.rows; r++)
        slots[r] = (int32_t)(r / step.each);
    batch.state_slots = upload_and_free(w, slots, batch.rows * sizeof *slots);
    *span = (gl_span){.rows = step.each, .first_position = step.context - step.each};
    batch.spans = step.each > 1 ? span : NULL;
    batch.span_count = step.each > 1;
    return batch;
}

static size_t cached_tokens(step_shape step) {
    return (size_t)step.sequences * GL_ROUND_UP(step.context, GL_PAGE_TOKENS);
}

static size_t slot_width(const hybrid_shape *m) {
    return 2 * (size_t)m->gqa.kv_heads * m->gqa.head_dim;
}

static uint32_t query_stride(const hybrid_shape *m) {
    return m->gqa.head_dim * (m->index.most_blocks ? 2 : 1);
}

static gl_rotation random_rotation(stopwatch *w, const hybrid_shape *m) {
    return (gl_rotation){stopwatch_random(w, GL_F32, m->turned / 2), m->turned};
}

#define QUEUE(name)                                                                                \
    static void queue_##name(gl_device *device, void *ops, uint32_t set) {                         \
        device->name(device, GL_STREAM_MAIN, (gl_##name##_op *)ops + set);                         \
    }
QUEUE(gqa_store)
QUEUE(gqa_select)
QUEUE(gqa_attend)
QUEUE(convolve)
QUEUE(delta)
QUEUE(residual_norm)
QUEUE(residual_mix)
QUEUE(residual_gate)
QUEUE(activate)
QUEUE(gather)

timing time_gqa_store(stopwatch *w, const hybrid_shape *m, step_shape step) {
    size_t rows = rows_of(step), width = (size_t)m->gqa.heads * m->gqa.head_dim;
    double bytes = (F32_BYTES + ACT_BYTES) * (double)(rows * (width + slot_width(m)));
    open_for(w, m, step, bytes);
    gl_span span;
    gl_gqa_store_op op = {.query_stride = query_stride(m), .eps = 1e-6F}, ops[MAX_SETS];
    op.row_stride = m->gqa.heads * op.query_stride + (uint32_t)slot_width(m);
    op.q_norm = op.k_norm =
        m->index.most_blocks ? stopwatch_random(w, GL_F32, m->gqa.head_dim) : NULL;
    op.rotation = random_rotation(w, m);
    op.batch = make_step(w, step, &span);
    for (uint32_t set = 0; set < w->sets; set++) {
        op.queries = stopwatch_random(w, GL_BF16, rows * width);
        op.projected = stopwatch_random(w, GL_F32, rows * op.row_stride);
        op.cache = (gl_gqa_cache){
            m->gqa, stopwatch_random(w, GL_BF16, cached_tokens(step) * slot_width(m))};
        ops[set] = op;
    }
    return (timing){stopwatch_time(w, queue_gqa_store, NULL, ops), bytes, 0};
}

static gl_state random_state(stopwatch *w, step_shape step, size_t size) {
    return (gl_state){stopwatch_random(w, GL_F32, step.sequences * size), size};
}

timing time_gqa_select(stopwatch *w, const hybrid_shape *m, step_shape step) {
    gl_index_shape shape = m->index;
    size_t rows = rows_of(step), keys = cached_tokens(step) / shape.block_tokens * shape.head_dim;
    double bytes = ACT_BYTES * (double)keys;
    open_for(w, m, step, bytes);
    gl_span span;
    gl_gqa_select_op op = {.row_stride = (shape.heads + 1) * shape.head_dim, .eps = 1e-6F};
    op.blocks = stopwatch_random(w, GL_F32, rows * shape.most_blocks);
    op.projected = stopwatch_random(w, GL_F32, rows * op.row_stride);
    op.q_norm = op.k_norm = stopwatch_random(w, GL_F32, shape.head_dim);
    op.rotation = random_rotation(w, m);
    op.shape = shape;
    op.batch = make_step(w, step, &span);
    op.raw_keys = random_state(w, step, (size_t)gl_raw_key_rows(shape) * shape.head_dim);
    gl_gqa_select_op ops[MAX_SETS];
    for (uint32_t set = 0; set < w->sets; set++) {
        op.pages = stopwatch_random(w, GL_BF16, keys);
        ops[set] = op;
    }
    return (timing){stopwatch_time(w, queue_gqa_select, NULL, ops), bytes,
                    2.0 * shape.heads * step.each * (double)keys};
}

/* Each row has a uniform choice of its own, which is the worst case for the caches. */
static const int32_t *random_blocks(stopwatch *w, gl_index_shape shape, step_shape step) {
    size_t count = (size_t)rows_of(step) * shape.most_blocks;
    int32_t *blocks = gl_alloc(count, sizeof *blocks);
    for (uint32_t r = 0; r < rows_of(step); r++) {
        uint32_t complete = (step.context - step.each + r % step.each + 1) / shape.block_tokens;
        for (uint32_t block = 0, taken = 0; block < complete; block++)
            if (stopwatch_below(w, complete - block) < shape.most_blocks - taken)
                blocks[(size_t)r * shape.most_blocks + taken++] = (int32_t)block;
    }
    return upload_and_free(w, blocks, count * sizeof *blocks);
}

/* Counts the keys that all the rows of one sequence see. */
static double keys_seen(gl_index_shape shape, step_shape step) {
    double keys = 0;
    for (uint32_t count = step.context - step.each + 1; count <= step.context; count++)
        keys +=
            shape.most_blocks
                ? GL_MIN(count, shape.most_blocks * shape.block_tokens + count % shape.block_tokens)
                : count;
    return keys;
}

timing time_gqa_attend(stopwatch *w, const hybrid_shape *m, step_shape step) {
    size_t rows = rows_of(step), width = (size_t)m->gqa.heads * m->gqa.head_dim;
    size_t cached = cached_tokens(step) * slot_width(m);
    double keys = keys_seen(m->index, step);
    double bytes = ACT_BYTES * (fmin(keys, step.context) * step.sequences * (double)slot_width(m) +
                                2.0 * (double)(rows * width));
    open_for(w, m, step, bytes);
    gl_span span;
    gl_gqa_attend_op op = {.row_stride = (uint32_t)width,
                           .gate_stride = m->gqa.head_dim,
                           .block_tokens = m->index.block_tokens,
                           .most_blocks = m->index.most_blocks,
                           .scale = 1 / sqrtf((float)m->gqa.head_dim),
                           .cache.shape = m->gqa};
    op.out = stopwatch_random(w, GL_BF16, rows * width);
    op.queries = stopwatch_random(w, GL_BF16, rows * width);
    op.gates = op.most_blocks ? stopwatch_random(w, GL_F32, rows * width) : NULL;
    op.batch = make_step(w, step, &span);
    /* Sparse sets read little of a long cache, so they share some and differ in their blocks. */
    uint32_t caches = (uint32_t)ceil(most_cache_bytes / (ACT_BYTES * (double)cached));
    gl_gqa_attend_op ops[MAX_SETS] = {0};
    for (uint32_t set = 0; set < w->sets; set++) {
        op.cache.pages =
            set < caches ? stopwatch_random(w, GL_BF16, cached) : ops[set - caches].cache.pages;
        op.blocks = op.most_blocks ? random_blocks(w, m->index, step) : NULL;
        ops[set] = op;
    }
    return (timing){stopwatch_time(w, queue_gqa_attend, NULL, ops), bytes,
                    4 * keys * step.sequences * (double)width};
}

static uint32_t qkv_width(gl_delta_shape shape) {
    return 2 * shape.key_heads * shape.key_dim + shape.value_heads * shape.value_dim;
}

timing time_convolve(stopwatch *w, const hybrid_shape *m, step_shape step) {
    uint32_t width = qkv_width(m->delta);
    size_t count = (size_t)rows_of(step) * width;
    double bytes = F32_BYTES * (2.0 * (double)count + (step.sequences + 1.0) * m->taps * width);
    open_for(w, m, step, bytes);
    gl_span span;
    gl_convolve_op op = {.width = width, .in_stride = width, .taps = m->taps, .dilation = 1};
    op.batch = make_step(w, step, &span);
    gl_convolve_op ops[MAX_SETS];
    for (uint32_t set = 0; set < w->sets; set++) {
        op.out = stopwatch_random(w, GL_F32, count);
        op.in = stopwatch_random(w, GL_F32, count);
        op.weights = stopwatch_random(w, GL_F32, (size_t)m->taps * width);
        op.history = random_state(w, step, (size_t)gl_history_rows(m->taps, 1) * width);
        ops[set] = op;
    }
    return (timing){stopwatch_time(w, queue_convolve, NULL, ops), bytes, 0};
}

timing time_delta(stopwatch *w, const hybrid_shape *m, step_shape step) {
    gl_delta_shape shape = m->delta;
    size_t rows = rows_of(step), width = (size_t)shape.value_heads * shape.value_dim;
    size_t state = width * shape.key_dim;
    double bytes =
        F32_BYTES * (double)(2 * state * step.sequences + rows * (qkv_width(shape) + width)) +
        ACT_BYTES * (double)(rows * width);
    open_for(w, m, step, bytes);
    gl_span span;
    gl_delta_op op = {.gate_stride = (uint32_t)width + 2 * shape.value_heads, .eps = 1e-6F};
    op.out = stopwatch_random(w, GL_BF16, rows * width);
    op.qkv = stopwatch_random(w, GL_F32, rows * qkv_width(shape));
    op.gates = stopwatch_random(w, GL_F32, rows * op.gate_stride);
    op.a_log = op.dt_bias = stopwatch_random(w, GL_F32, shape.value_heads);
    op.norm = stopwatch_random(w, GL_F32, shape.value_dim);
    op.shape = shape;
    op.batch = make_step(w, step, &span);
    gl_delta_op ops[MAX_SETS];
    for (uint32_t set = 0; set < w->sets; set++) {
        op.state = random_state(w, step, GL_ROUND_UP(gl_delta_state_floats(shape), 16));
        ops[set] = op;
    }
    /* Each entry decays, is read twice and is added to. */
    return (timing){stopwatch_time(w, queue_delta, NULL, ops), bytes, 7.0 * (double)(rows * state)};
}

timing time_residual_norm(stopwatch *w, const hybrid_shape *m, step_shape step) {
    size_t rows = rows_of(step), size = (size_t)m->copies * m->width;
    double bytes = (2 * F32_BYTES + ACT_BYTES) * (double)(rows * size) +
                   F32_BYTES * (double)(rows * m->width + size);
    open_for(w, m, step, bytes);
    gl_residual_norm_op op = {.logit_stride = m->copies, .eps = 1e-6F}, ops[MAX_SETS];
    op.shape = (gl_residual_shape){rows_of(step), m->copies, m->width};
    op.logits = stopwatch_random(w, GL_F32, rows * m->copies);
    for (uint32_t set = 0; set < w->sets; set++) {
        op.out = stopwatch_random(w, GL_BF16, rows * size);
        op.x = stopwatch_random(w, GL_F32, rows * size);
        op.addend = stopwatch_random(w, GL_F32, rows * m->width);
        op.weight = stopwatch_random(w, GL_F32, size);
        ops[set] = op;
    }
    return (timing){stopwatch_time(w, queue_residual_norm, NULL, ops), bytes, 0};
}

timing time_residual_mix(stopwatch *w, const hybrid_shape *m, step_shape step) {
    size_t outs = (size_t)rows_of(step) * m->width, count = outs * m->copies;
    double bytes = (F32_BYTES + ACT_BYTES) * (double)count + ACT_BYTES * (double)outs;
    open_for(w, m, step, bytes);
    gl_residual_mix_op op = {.shape = {rows_of(step), m->copies, m->width}}, ops[MAX_SETS];
    for (uint32_t set = 0; set < w->sets; set++) {
        op.out = stopwatch_random(w, GL_BF16, outs);
        op.normed = stopwatch_random(w, GL_BF16, count);
        op.logits = stopwatch_random(w, GL_F32, count);
        ops[set] = op;
    }
    return (timing){stopwatch_time(w, queue_residual_mix, NULL, ops), bytes, 0};
}

timing time_residual_gate(stopwatch *w, const hybrid_shape *m, step_shape step) {
    size_t rows = rows_of(step), size = (size_t)m->copies * m->width;
    double bytes = F32_BYTES * (double)(rows * (4 * size + m->width) + 3 * size);
    open_for(w, m, step, bytes);
    gl_residual_gate_op op = {.eps = 1e-6F, .shape = {rows_of(step), m->copies, m->width}};
    gl_residual_gate_op ops[MAX_SETS];
    for (uint32_t set = 0; set < w->sets; set++) {
        op.out = stopwatch_random(w, GL_F32, rows * size);
        op.x = stopwatch_random(w, GL_F32, rows * size);
        op.projected = stopwatch_random(w, GL_F32, rows * (size + m->width));
        op.key_norm = stopwatch_random(w, GL_F32, size);
        op.query_norm = stopwatch_random(w, GL_F32, size);
        op.out_norm = stopwatch_random(w, GL_F32, size);
        ops[set] = op;
    }
    return (timing){stopwatch_time(w, queue_residual_gate, NULL, ops), bytes, 0};
}

timing time_activate(stopwatch *w, const hybrid_shape *m, step_shape step) {
    size_t count = (size_t)rows_of(step) * m->ffn_width;
    double bytes = (2 * F32_BYTES + ACT_BYTES) * (double)count;
    open_for(w, m, step, bytes);
    gl_activate_op op = {.rows = rows_of(step),
                         .width = m->ffn_width,
                         .in_stride = 2 * m->ffn_width,
                         .activation = GL_SILU_GATE,
                         .scale = 1};
    gl_activate_op ops[MAX_SETS];
    for (uint32_t set = 0; set < w->sets; set++) {
        op.out = stopwatch_random(w, GL_BF16, count);
        op.in = stopwatch_random(w, GL_F32, 2 * count);
        ops[set] = op;
    }
    return (timing){stopwatch_time(w, queue_activate, NULL, ops), bytes, 0};
}

/* The sets share the table and differ in their rows. */
timing time_fp8_gather(stopwatch *w, const hybrid_shape *m, step_shape step) {
    uint32_t rows = rows_of(step) * m->table_heads, table_rows = w->small ? 1 << 6 : 1 << 21;
    double bytes = (1 + ACT_BYTES) * rows * m->table_width;
    open_for(w, m, step, bytes);
    gl_gather_op op = {.table_dtype = GL_FP8, .rows = rows, .width = m->table_width, .scale = 1};
    op.out = stopwatch_random(w, GL_BF16, (size_t)rows * op.width);
    op.table = stopwatch_random(w, GL_BF16, (size_t)table_rows * op.width / 2);
    gl_gather_op ops[MAX_SETS];
    for (uint32_t set = 0; set < w->sets; set++) {
        int32_t *index = gl_alloc(rows, sizeof *index);
        for (size_t r = 0; r < rows; r++)
            index[r] = (int32_t)stopwatch_below(w, table_rows);
        op.index = upload_and_free(w, index, rows * sizeof *index);
        ops[set] = op;
    }
    return (timing){stopwatch_time(w, queue_gather, NULL, ops), bytes, 0};
}
