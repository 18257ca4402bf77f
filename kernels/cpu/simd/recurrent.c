/* recurrent.c: the causal convolution and the gated delta rule. A task takes some columns or one
 * head of a sequence through all its rows, a token at a time, so chunks cannot change the bits. */
#include "kernels/cpu/simd/rows.h"

enum {
    TASK_COLS = 512,
    CHUNK_TOKENS = 32,
    STRIP_VECTORS = 4,
    STRIP = STRIP_VECTORS * LANES,
};

static const float UNIT_EPS = 1e-6F;

/* A decode step has no spans, so each row counts. Only a sequence's first then has any rows. */
static size_t sequence_count(const gl_batch *batch) {
    return batch->span_count ? batch->span_count : batch->rows;
}

static gl_span sequence_at(const gl_batch *batch, size_t index) {
    if (batch->span_count)
        return batch->spans[index];
    gl_span span = {(uint32_t)index, 0, (uint32_t)batch->positions[index], 0};
    if (!gl_batch_has(batch, span.first_row, -1))
        for (span.rows = 1; gl_batch_has(batch, span.first_row, (int32_t)span.rows);)
            span.rows++;
    return span;
}

static float *state_of(gl_state state, const gl_batch *batch, size_t row) {
    return state.values + (size_t)batch->state_slots[row] * state.slot_stride;
}

static void convolve_row(const gl_convolve_op *op, gl_span span, size_t token, size_t col,
                         size_t cols) {
    size_t depth = (size_t)(op->taps - 1) * op->dilation, position = span.first_position + token;
    size_t ring_rows = gl_history_rows(op->taps, op->dilation);
    const float *ring = state_of(op->history, &op->batch, span.first_row) + col;
    const float *in = op->in + (span.first_row + token) * op->in_stride + col;
    const float *weights = op->weights + col;
    vec sums[TASK_COLS / LANES];
    memset(sums, 0, sizeof sums);
    for (size_t back = depth; back; back -= op->dilation, weights += op->width) {
        if (back > position)
            continue;
        const float *earlier = back <= token ? in - back * op->in_stride
                                             : ring + (position - back) % ring_rows * op->width;
        for (size_t i = 0; i < cols; i += LANES)
            sums[i / LANES] = vec_fma(vec_read(weights, GL_F32, i, cols),
                                      vec_read(earlier, GL_F32, i, cols), sums[i / LANES]);
    }
    float *out = op->out + (span.first_row + token) * op->width + col;
    size_t in_bytes = op->in_stride * sizeof *in, out_bytes = op->width * sizeof *out;
    bool add = op->add;
    for (size_t i = 0; i < cols; i += LANES) {
        __builtin_prefetch((const void *)((uintptr_t)(in + i) + in_bytes));
        __builtin_prefetch((const void *)((uintptr_t)(out + i) + out_bytes), 1);
        vec sum = vec_fma(vec_read(weights, GL_F32, i, cols), vec_read(in, GL_F32, i, cols),
                          sums[i / LANES]);
        sum = vec_silu(sum);
        vec_write(out, GL_F32, i, cols, add ? sum + vec_read(out, GL_F32, i, cols) : sum);
    }
}

static void convolve_columns(void *context, size_t task, uint32_t thread) {
    const gl_convolve_op *op = ((const gl_job *)context)->op;
    size_t parts = GL_CEIL_DIV(op->width, TASK_COLS), col = task % parts * TASK_COLS;
    size_t cols = GL_MIN(TASK_COLS, op->width - col),
           ring_rows = gl_history_rows(op->taps, op->dilation);
    gl_span span = sequence_at(&op->batch, task / parts);
    if (op->batch.positions[span.first_row] < 0) {
        if (!op->add)
            memset(op->out + (size_t)span.first_row * op->width + col, 0, cols * sizeof(float));
        return;
    }
    for (size_t token = 0; token < span.rows; token++)
        convolve_row(op, span, token, col, cols);
    float *ring = state_of(op->history, &op->batch, span.first_row) + col;
    for (size_t token = span.rows - GL_MIN(ring_rows, span.rows); token < span.rows; token++)
        memcpy(ring + (span.first_position + token) % ring_rows * op->width,
               op->in + (span.first_row + token) * op->in_stride + col, cols * sizeof(float));
}

void GL_PATH(convolve)(gl_device *device, gl_stream stream, const gl_convolve_op *op) {
    run_job(device, sequence_count(&op->batch) * GL_CEIL_DIV(op->width, TASK_COLS),
            convolve_columns, op, 0);
}

/* These are the inputs of the delta rule for one token of one head. */
typedef struct {
    float *query, *key; /* of unit length */
    float *value;       /* and then what the query read */
    float decay, strength, agreement;
    float *entry; /* in the log, if the token is a draft: its key, its change and its decay */
} token_inputs;

static size_t take_chunk(token_inputs *chunk, gl_arena arena, gl_delta_shape shape, size_t tokens) {
    for (token_inputs *token = chunk; token < chunk + tokens; token++) {
        token->query = gl_take(&arena, shape.key_dim, sizeof(float));
        token->key = gl_take(&arena, shape.key_dim, sizeof(float));
        token->value = gl_take(&arena, shape.value_dim, sizeof(float));
    }
    return arena.used;
}

static float *take_strip(gl_arena *arena, gl_delta_shape shape) {
    return gl_take(arena, (size_t)shape.key_dim * STRIP, sizeof(float));
}

static void prepare_token(token_inputs *token, const gl_delta_op *op, size_t row, size_t head) {
    gl_delta_shape shape = op->shape;
    size_t dim = shape.key_dim, keys = shape.key_heads * dim;
    size_t values = (size_t)shape.value_heads * shape.value_dim;
    const float *qkv = op->qkv + row * (2 * keys + values);
    const float *q = qkv + head / (shape.value_heads / shape.key_heads) * dim, *k = q + keys;
    memcpy(token->value, qkv + 2 * keys + head * shape.value_dim, shape.value_dim * sizeof(float));
    float q_scale = 1 / sqrtf((sum_of_squares(q, dim) + UNIT_EPS) * (float)dim);
    float k_scale = 1 / sqrtf(sum_of_squares(k, dim) + UNIT_EPS);
    vec agreement = vec_of(0);
    for (size_t i = 0; i < dim; i += LANES) {
        vec query = q_scale * vec_read(q, GL_F32, i, dim),
            key = k_scale * vec_read(k, GL_F32, i, dim);
        vec_store(token->query + i, query);
        vec_store(token->key + i, key);
        agreement = vec_fma(query, key, agreement);
    }
    const float *b = op->gates + row * op->gate_stride + values;
    float a = b[shape.value_heads + head] + op->dt_bias[head];
    float rate = expf(op->a_log[head]) * (fmaxf(a, 0) + log1pf(expf(-fabsf(a))));
    token->decay = rate > 60 ? 0 : expf(-rate); /* subnormal products are slow */
    token->strength = sigmoid(b[head]);
    token->agreement = vec_sum(agreement);
}

/* One head's part of a span. Its state is stored as strips of [key_dim, cols], so that one stays in
 * the L1 cache for a chunk of tokens. */
typedef struct {
    gl_delta_shape shape;
    float *state;
    float *drafted; /* one strip, as the drafts so far leave it */
    const float *entries;
    size_t kept; /* entries that are still to be applied */
    const token_inputs *chunk;
    size_t tokens; /* in the chunk */
} head_work;

/* `vectors` is a constant wherever the next three are inlined, and so is `cols` for a whole strip.
 */
INLINE void update_strip(float *to, const float *from, const float *keys, const vec *change,
                         float decay, size_t key_dim, size_t cols, size_t vectors) {
    for (size_t i = 0; i < key_dim; i++) {
        vec key = vec_of(keys[i]);
#pragma GCC unroll 4
        for (size_t v = 0; v < vectors; v++) {
            vec old = vec_read(from + i * cols, GL_F32, v * LANES, cols);
            vec_write(to + i * cols, GL_F32, v * LANES, cols, vec_fma(key, change[v], decay * old));
        }
    }
}

/* The query reads the old state beside the key, and adds its share of the change. */
INLINE void read_strip(vec *change, const float *strip, const token_inputs *token, size_t key_dim,
                       size_t col, size_t cols, size_t vectors) {
    vec recalled[STRIP_VECTORS] = {{0}}, read[STRIP_VECTORS] = {{0}};
    const float *keys = token->key, *queries = token->query;
    for (size_t i = 0; i < key_dim; i++) {
#pragma GCC unroll 4
        for (size_t v = 0; v < vectors; v++) {
            vec old = vec_read(strip + i * cols, GL_F32, v * LANES, cols);
            recalled[v] = vec_accumulate(vec_of(keys[i]), old, recalled[v]);
            read[v] = vec_accumulate(vec_of(queries[i]), old, read[v]);
        }
    }
    float decay = token->decay;
#pragma GCC unroll 4
    for (size_t v = 0; v < vectors; v++) {
        float *value = token->value + col;
        change[v] =
            token->strength * (vec_read(value, GL_F32, v * LANES, cols) - decay * recalled[v]);
        vec_store(value + v * LANES, vec_fma(vec_of(token->agreement), change[v], decay * read[v]));
        if (token->entry)
            vec_write(token->entry + key_dim + col, GL_F32, v * LANES, cols, change[v]);
    }
}

INLINE void advance_strip(const head_work *work, size_t col, size_t cols, size_t vectors) {
    size_t key_dim = work->shape.key_dim;
    float *strip = work->state + col * key_dim;
    vec change[STRIP_VECTORS];
    for (size_t i = 0; i < work->kept; i++) {
        const float *entry = work->entries + i * gl_delta_entry_floats(work->shape);
#pragma GCC unroll 4
        for (size_t v = 0; v < vectors; v++)
            change[v] = vec_read(entry + key_dim + col, GL_F32, v * LANES, cols);
        update_strip(strip, strip, entry, change, entry[key_dim + work->shape.value_dim], key_dim,
                     cols, vectors);
    }
    for (size_t i = 0; i < work->tokens; i++) {
        const token_inputs *token = &work->chunk[i];
        read_strip(change, strip, token, key_dim, col, cols, vectors);
        if (token->entry && i + 1 == work->tokens)
            break;
        float *to = token->entry ? work->drafted : strip;
        update_strip(to, strip, token->key, change, token->decay, key_dim, cols, vectors);
        strip = to;
    }
}

/* All strips need the old entries' keys and decays, so the new ones are logged last. */
static void advance_chunk(const head_work *work) {
    gl_delta_shape shape = work->shape;
    for (size_t col = 0, cols = 0; col < shape.value_dim; col += cols) {
        size_t left = shape.value_dim - col;
        cols = left >= STRIP ? STRIP : GL_MIN(left, LANES);
        if (cols == STRIP)
            advance_strip(work, col, STRIP, STRIP_VECTORS);
        else
            advance_strip(work, col, cols, 1);
    }
    for (const token_inputs *token = work->chunk; token < work->chunk + work->tokens; token++)
        if (token->entry) {
            memcpy(token->entry, token->key, shape.key_dim * sizeof(float));
            token->entry[shape.key_dim + shape.value_dim] = token->decay;
        }
}

static void write_head(void *out, gl_dtype act, const gl_delta_op *op, const float *read,
                       const float *z) {
    size_t dim = op->shape.value_dim;
    float factor = inverse_rms(sum_of_squares(read, dim), dim, op->eps);
    for (size_t i = 0; i < dim; i += LANES) {
        vec gate = vec_read(z, GL_F32, i, dim);
        vec value = vec_load(read + i) * factor * vec_read(op->norm, GL_F32, i, dim);
        vec_write(out, act, i, dim, vec_gated(op->silu_gate ? value * gate : value, gate));
    }
}

static void advance_head(void *context, size_t task, uint32_t thread) {
    const gl_job *job = context;
    const gl_delta_op *op = job->op;
    size_t heads = op->shape.value_heads, head = task % heads, dim = op->shape.value_dim;
    size_t size = op->shape.key_dim * dim;
    gl_span span = sequence_at(&op->batch, task / heads);
    size_t row = span.first_row, end = row + span.rows;
    if (op->batch.positions[row] < 0) {
        memset(element_at(op->out, job->act, (row * heads + head) * dim), 0,
               dim * gl_dtype_size(job->act));
        return;
    }
    if (span.rows == 0)
        return;
    float *slot = state_of(op->state, &op->batch, row);
    float *log = slot + gl_delta_log_start(op->shape, head), *entries = log + GL_DELTA_LOG_HEADER;
    uint32_t tokens_in_state = 0, settled = gl_delta_settled_rows(span.rows);
    if (span.first_position == 0)
        memset(slot + head * size, 0, size * sizeof *slot);
    else
        memcpy(&tokens_in_state, log, sizeof tokens_in_state);
    token_inputs chunk[CHUNK_TOKENS];
    gl_arena arena = thread_arena(job, thread);
    head_work work = {.shape = op->shape,
                      .state = slot + head * size,
                      .drafted = take_strip(&arena, op->shape),
                      .entries = entries,
                      .kept = gl_delta_kept_entries(tokens_in_state, span.first_position),
                      .chunk = chunk};
    take_chunk(chunk, arena, op->shape, GL_MIN(CHUNK_TOKENS, span.rows));
    for (; row < end; work.kept = 0) {
        work.tokens = GL_MIN(CHUNK_TOKENS, end - row);
        for (size_t i = 0; i < work.tokens; i++) {
            prepare_token(&chunk[i], op, row + i, head);
            chunk[i].entry =
                i >= settled ? entries + (i - settled) * gl_delta_entry_floats(op->shape) : NULL;
        }
        advance_chunk(&work);
        for (size_t i = 0; i < work.tokens; i++, row++)
            write_head(element_at(op->out, job->act, (row * heads + head) * dim), job->act, op,
                       chunk[i].value, op->gates + row * op->gate_stride + head * dim);
    }
    tokens_in_state = span.first_position + settled;
    memcpy(log, &tokens_in_state, sizeof tokens_in_state);
}

static size_t chunk_bytes(gl_delta_shape shape) {
    gl_arena arena = {0};
    take_strip(&arena, shape);
    return arena.used + CHUNK_TOKENS * take_chunk(&(token_inputs){0}, (gl_arena){0}, shape, 1);
}

size_t GL_PATH(delta_scratch)(const gl_cpu *cpu, const gl_work_limits *limits) {
    return gl_pool_threads(cpu->pool) * chunk_bytes(limits->delta);
}

void GL_PATH(delta)(gl_device *device, gl_stream stream, const gl_delta_op *op) {
    run_job(device, sequence_count(&op->batch) * op->shape.value_heads, advance_head, op,
            chunk_bytes(op->shape));
}
