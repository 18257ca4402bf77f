/* attention.c: absorbed latent attention.
 *
 * A row's heads are the lanes of a panel, so scores and values both go through multiply_block and
 * the softmax never crosses lanes. Keys are taken in blocks fixed by absolute position. Each block
 * gives a summary of its own, and summaries are merged in order. So the bits are the same whether
 * one thread takes a whole row or the threads share out a long one. */
#include <assert.h>

#include "kernels/cpu/simd/rows.h"

enum { KEY_BLOCK = 128, WAVE_ROWS = 96, SHARED_BLOCKS_PER_THREAD = 4, MIXED_HEADS = 32 };

/* This many rows of a sequence are shared out together, so that they read its keys from memory
 * once. */
enum { SHARED_ROWS = 1 + GL_MAX_DRAFTS };

/* A summary is the attention over some keys, not yet divided by `total`. Heads are padded to whole
 * panels. */
typedef struct {
    float *largest, *total; /* [heads] */
    float *values;          /* [heads, value_stride] */
} summary;

typedef struct {
    gl_cpu *cpu;
    const gl_mla_attend_op *op;
    gl_mla_shape shape;
    gl_dtype act, operand;
    size_t key_width, key_words, padded_heads, value_stride;
    /* Rows are taken in waves, which bounds the scratch memory. The rest describes one wave. */
    size_t first_row, rows;
    void *absorbed; /* act [rows, heads, key_width]: the queries, and later the mixed latents */
    gl_product *products;
    char *queries;   /* panels, for each thread or each row that is shared out */
    char *summaries; /* two for each thread, or those of the rows that are shared out */
    size_t query_bytes, summary_bytes;
    size_t shared_from; /* rows with this many blocks are shared out */
    size_t shared_row, first_block;
    size_t member; /* the place of shared_row among the rows that are shared out together */
} attention;

static size_t lay_out(attention *job, gl_arena arena, const gl_cpu *cpu, gl_mla_shape shape,
                      size_t rows) {
    size_t threads = gl_pool_threads(cpu->pool);
    job->shape = shape;
    job->act = cpu->device.dtype;
    job->operand = operand_dtype(job->act, job->act);
    job->key_width = (size_t)shape.kv_rank + shape.rope_dim;
    job->key_words = words_in(job->key_width, job->operand);
    job->padded_heads = GL_ROUND_UP((size_t)shape.heads, PANEL);
    job->value_stride = GL_ROUND_UP((size_t)shape.kv_rank, PANEL) + GL_CACHE_LINE / sizeof(float);
    job->query_bytes = job->padded_heads * job->key_words * WORD;
    job->summary_bytes = job->padded_heads * (2 + job->value_stride) * sizeof(float);
    job->absorbed = gl_take(&arena, GL_MIN(rows, WAVE_ROWS) * shape.heads * job->key_width,
                            gl_dtype_size(job->act));
    job->products = gl_take(&arena, shape.heads, sizeof(gl_product));
    job->queries = gl_take(&arena, GL_MAX(threads, SHARED_ROWS), job->query_bytes);
    job->summaries =
        gl_take(&arena, SHARED_ROWS + threads * SHARED_BLOCKS_PER_THREAD, job->summary_bytes);
    return arena.used;
}

size_t GL_PATH(mla_attend_scratch)(const gl_cpu *cpu, const gl_work_limits *limits) {
    return lay_out(&(attention){0}, (gl_arena){0}, cpu, limits->mla, limits->rows);
}

static summary summary_at(const attention *job, size_t index) {
    float *start = (float *)(job->summaries + index * job->summary_bytes);
    return (summary){start, start + job->padded_heads, start + 2 * job->padded_heads};
}

static size_t key_count(const attention *job, size_t row) {
    return (int64_t)job->op->batch.positions[job->first_row + row] + 1;
}

static size_t block_count(const attention *job, size_t row) {
    return GL_CEIL_DIV(key_count(job, row), KEY_BLOCK);
}

static void *absorbed_at(const attention *job, size_t row, size_t head) {
    return element_at(job->absorbed, job->act, (row * job->shape.heads + head) * job->key_width);
}

/* Puts the rotated part after each head's absorbed query, and packs them as panels. */
static void pack_queries(const attention *job, size_t row, char *panels, gl_workspace *space) {
    gl_mla_shape shape = job->shape;
    size_t width = (size_t)shape.nope_dim + shape.rope_dim, first = job->first_row + row;
    gl_rotary from = {
        element_at(job->op->queries, job->act, first * shape.heads * width + shape.nope_dim),
        job->act, width};
    gl_rotary to = {element_at(absorbed_at(job, row, 0), job->act, shape.kv_rank), job->act,
                    job->key_width};
    GL_PATH(rotate)(to, from, shape.heads, &job->op->cache, job->op->batch.positions[first]);

    size_t depth = depth_of(job->operand);
    for (size_t head = 0; head < shape.heads; head += PANEL)
        for (size_t col = 0; col < job->key_width; col += depth) {
            size_t cols = GL_MIN(depth, job->key_width - col), words = words_in(cols, job->operand);
            /* Spare lanes repeat the last head. */
            for (size_t lane = 0; lane < PANEL; lane++) {
                const void *query = absorbed_at(job, row, GL_MIN(head + lane, shape.heads - 1));
                stage_row(space->staged + lane * STAGED_STRIDE, job->operand,
                          element_at(query, job->act, col), job->act, cols);
            }
            GL_PATH(transpose)(panels, STEP_BYTES, space->staged, STAGED_STRIDE, PANEL, words);
            panels += words * STEP_BYTES;
        }
}

/* This is one block of keys and up to MIXED_HEADS heads, which share the packing of its values. */
typedef struct {
    const char *slots[KEY_BLOCK + 1]; /* and what to fetch after them */
    size_t keys;
    size_t mixed_keys; /* AMX is quickest with whole tiles, so it gets zeros after the keys */
    float *scores;     /* [keys, PANEL] */
    char *staged;      /* a tile of keys */
    char *weights;     /* a staged row for each head */
} key_block;

static void score_keys(const attention *job, const key_block *keys, const char *queries) {
    size_t depth = depth_of(job->operand), act_size = gl_dtype_size(job->act);
    size_t height = rows_at_once(job->operand, job->operand);
    gl_block block = {.in = keys->staged,
                      .in_dtype = job->operand,
                      .panel_dtype = job->operand,
                      .sums_stride = PANEL};
    for (size_t col = 0; col < job->key_width; col += depth) {
        size_t cols = GL_MIN(depth, job->key_width - col);
        block.panel = queries + words_in(col, job->operand) * STEP_BYTES;
        block.steps = words_in(cols, job->operand);
        block.resume = col > 0;
        for (size_t key = 0; key < keys->keys; key += block.rows) {
            block.rows = GL_MIN(height, keys->keys - key);
            for (size_t r = 0; r < block.rows; r++)
                stage_row(keys->staged + r * STAGED_STRIDE, job->operand,
                          keys->slots[key + r] + col * act_size, job->act, cols);
            block.sums = keys->scores + key * PANEL;
            block.next = keys->slots[key + block.rows];
            block.next_bytes = col ? 0 : height * job->key_width * act_size;
            multiply_block(&block);
        }
    }
}

/* Turns the scores into exp(score - largest), and stages those as one row for each head. */
static void weigh_keys(const attention *job, const key_block *keys, size_t first_head,
                       float *largest, float *total) {
    float scale = job->op->scale;
    for (size_t lane = 0; lane < PANEL; lane += LANES) {
        float *scores = keys->scores + lane;
        vec most = vec_of(-INFINITY), sum = vec_of(0);
        for (size_t key = 0; key < keys->keys; key++)
            most = vec_max(vec_load(scores + key * PANEL) * scale, most);
        for (size_t key = 0; key < keys->keys; key++) {
            vec weight = vec_exp(vec_load(scores + key * PANEL) * scale - most);
            vec_store(scores + key * PANEL, weight);
            sum += weight;
        }
        for (size_t key = 0; job->operand == GL_BF16 && key < keys->mixed_keys; key += 2) {
            vec first = key < keys->keys ? vec_load(scores + key * PANEL) : vec_of(0);
            vec second = key + 1 < keys->keys ? vec_load(scores + (key + 1) * PANEL) : vec_of(0);
            vec_store(scores + key / 2 * PANEL, vec_pair_up(first, second));
        }
        vec_store(largest + lane, most);
        vec_store(total + lane, sum);
    }
    GL_PATH(transpose)
    (keys->weights + first_head * STAGED_STRIDE, STAGED_STRIDE, (const char *)keys->scores,
     STEP_BYTES, words_in(keys->mixed_keys, job->operand), PANEL);
}

/* Makes LANES columns of the latents a strip of a panel whose steps run over the keys. */
INLINE void pack_values(const attention *job, const key_block *keys, float *strip, size_t col) {
    size_t rank = job->shape.kv_rank;
    gl_dtype act = job->act;
    size_t key = 0;
    if (job->operand == GL_F32) {
        for (; key < keys->keys; key++, strip += PANEL)
            vec_store(strip, vec_read(keys->slots[key], act, col, rank));
        return;
    }
    for (; key < keys->keys; key += 2, strip += PANEL) {
        vec_u32 pairs = (vec_u32)vec_read(keys->slots[key], GL_BF16, col, rank) >> 16;
        if (key + 1 < keys->keys)
            pairs |= (vec_u32)vec_read(keys->slots[key + 1], GL_BF16, col, rank);
        vec_store(strip, (vec)pairs);
    }
    for (; key < keys->mixed_keys; key += 2, strip += PANEL)
        vec_store(strip, vec_of(0));
}

/* This is pack_values for a whole panel of BF16, with no test for a tail or a dtype in its loop. */
INLINE void widen_values(const key_block *keys, float *panel, size_t col) {
#pragma GCC unroll 4
    for (size_t key = 0, count = keys->keys; key < count; key++, panel += PANEL) {
        const gl_bf16 *values = (const gl_bf16 *)keys->slots[key] + col;
        vec_store(panel, vec_read(values, GL_BF16, 0, PANEL));
        vec_store(panel + LANES, vec_read(values, GL_BF16, LANES, PANEL));
    }
}

static void mix_values(const attention *job, const key_block *keys, size_t heads, float *values) {
    float *panel = keys->scores; /* which weigh_keys has done with */
    gl_block block = {.in = keys->weights,
                      .panel = (const char *)panel,
                      .in_dtype = job->operand,
                      .panel_dtype = job->operand,
                      .rows = heads,
                      .steps = words_in(keys->mixed_keys, job->operand),
                      .sums_stride = job->value_stride,
                      .next = (const char *)panel};
    for (size_t col = 0; col < job->shape.kv_rank; col += PANEL) {
        if (job->operand != job->act && col + PANEL <= job->shape.kv_rank) {
            widen_values(keys, panel, col);
        } else {
            pack_values(job, keys, panel, col);
            if (col + LANES < job->shape.kv_rank)
                pack_values(job, keys, panel + LANES, col + LANES);
        }
        block.sums = values + col;
        multiply_block(&block);
    }
}

static void summarize(const attention *job, size_t row, size_t block, const char *queries,
                      summary out, gl_workspace *space) {
    size_t first = block * KEY_BLOCK, count = key_count(job, row);
    key_block keys = {.keys = GL_MIN(KEY_BLOCK, count - first),
                      .scores = space->sums,
                      .staged = space->staged,
                      .weights =
                          space->staged + rows_at_once(job->operand, job->operand) * STAGED_STRIDE};
    keys.mixed_keys = uses_amx(job->operand, job->operand)
                          ? GL_ROUND_UP(keys.keys, 2 * (size_t)AMX_STEPS)
                          : keys.keys;
    for (size_t key = 0; key <= keys.keys; key++)
        keys.slots[key] = cache_slot(&job->op->cache, &job->op->batch, job->act,
                                     job->first_row + row, GL_MIN(first + key, count - 1));
    for (size_t start = 0; start < job->shape.heads; start += MIXED_HEADS) {
        size_t heads = GL_MIN(MIXED_HEADS, job->shape.heads - start);
        for (size_t head = start; head < start + heads; head += PANEL) {
            score_keys(job, &keys, queries + head * job->key_words * WORD);
            weigh_keys(job, &keys, head - start, out.largest + head, out.total + head);
        }
        mix_values(job, &keys, heads, out.values + start * job->value_stride);
    }
}

/* Merges the LANES heads from `head` on. */
static void merge(const attention *job, summary into, summary later, size_t head) {
    vec ours = vec_load(into.largest + head), theirs = vec_load(later.largest + head);
    vec most = vec_max(theirs, ours), keep = vec_exp(ours - most), add = vec_exp(theirs - most);
    vec_store(into.largest + head, most);
    vec_store(into.total + head,
              vec_fma(vec_load(into.total + head), keep, vec_load(later.total + head) * add));
    for (size_t lane = 0; lane < LANES && head + lane < job->shape.heads; lane++) {
        size_t start = (head + lane) * job->value_stride;
        vec head_keep = vec_of(keep[lane]), head_add = vec_of(add[lane]);
        for (size_t i = start; i < start + job->shape.kv_rank; i += LANES)
            vec_store(into.values + i, vec_fma(vec_load(into.values + i), head_keep,
                                               vec_load(later.values + i) * head_add));
    }
}

static void write_latents(const attention *job, size_t row, summary all) {
    size_t rank = job->shape.kv_rank;
    for (size_t head = 0; head < job->shape.heads; head++) {
        void *out = absorbed_at(job, row, head);
        float factor = 1 / all.total[head];
        for (size_t i = 0; i < rank; i += LANES)
            vec_write(out, job->act, i, rank,
                      vec_load(all.values + head * job->value_stride + i) * factor);
    }
}

static gl_workspace *workspace_of(const attention *job, uint32_t thread) {
    return (gl_workspace *)job->cpu->workspaces + thread;
}

static void attend_whole_row(void *context, size_t task, uint32_t thread) {
    const attention *job = context;
    size_t row = job->rows - 1 - task; /* a prompt's longest first */
    size_t blocks = block_count(job, row);
    if (!blocks)
        memset(absorbed_at(job, row, 0), 0,
               job->shape.heads * job->key_width * gl_dtype_size(job->act));
    if (!blocks || blocks >= job->shared_from)
        return;
    char *queries = job->queries + thread * job->query_bytes;
    summary all = summary_at(job, 2 * (size_t)thread),
            next = summary_at(job, 2 * (size_t)thread + 1);
    pack_queries(job, row, queries, workspace_of(job, thread));
    for (size_t block = 0; block < blocks; block++) {
        summarize(job, row, block, queries, block ? next : all, workspace_of(job, thread));
        for (size_t head = 0; block && head < job->shape.heads; head += LANES)
            merge(job, all, next, head);
    }
    write_latents(job, row, all);
}

/* A row's own summary is its first block's at the start. Those after the rows' hold one round of
 * later blocks. */
static size_t round_blocks(const attention *job) {
    return (size_t)gl_pool_threads(job->cpu->pool) * SHARED_BLOCKS_PER_THREAD;
}

static size_t blocks_in_round(const attention *job) {
    return GL_MIN(round_blocks(job), block_count(job, job->shared_row) - job->first_block);
}

static void summarize_shared(void *context, size_t task, uint32_t thread) {
    const attention *job = context;
    size_t block = job->first_block + task;
    summarize(job, job->shared_row, block, job->queries + job->member * job->query_bytes,
              summary_at(job, block ? SHARED_ROWS + task : job->member), workspace_of(job, thread));
}

static void merge_shared(void *context, size_t task, uint32_t thread) {
    const attention *job = context;
    for (size_t i = job->first_block ? 0 : 1; i < blocks_in_round(job); i++)
        merge(job, summary_at(job, job->member), summary_at(job, SHARED_ROWS + i), task * LANES);
}

/* Takes a row and some that follow it, and returns how many. They take turns in each round, whose
 * keys meanwhile stay in the cache. */
static size_t attend_shared_rows(attention *job, size_t first) {
    size_t rows = 1;
    while (rows < SHARED_ROWS && first + rows < job->rows &&
           follows_last_row(&job->op->batch, job->first_row + first + rows))
        rows++;
    for (size_t i = 0; i < rows; i++)
        pack_queries(job, first + i, job->queries + i * job->query_bytes, workspace_of(job, 0));
    for (job->first_block = 0; job->first_block < block_count(job, first + rows - 1);
         job->first_block += round_blocks(job))
        for (job->member = 0; job->member < rows; job->member++) {
            job->shared_row = first + job->member;
            if (job->first_block >= block_count(job, job->shared_row))
                continue;
            gl_pool_run(job->cpu->pool, blocks_in_round(job), summarize_shared, job);
            gl_pool_run(job->cpu->pool, GL_CEIL_DIV(job->shape.heads, LANES), merge_shared, job);
        }
    for (size_t i = 0; i < rows; i++)
        write_latents(job, first + i, summary_at(job, i));
    return rows;
}

/* Multiplies each head of the wave by its group. The widths are those of one head in the arrays. */
static void project_heads(const attention *job, const gl_matrix *matrix, void *out,
                          size_t out_width, const void *in, size_t in_width) {
    uint32_t heads = job->shape.heads;
    for (uint32_t head = 0; head < heads; head++)
        job->products[head] = (gl_product){.in = element_at(in, job->act, head * in_width),
                                           .out = element_at(out, job->act, head * out_width),
                                           .in_stride = heads * in_width,
                                           .out_stride = heads * out_width,
                                           .group = head,
                                           .rows = job->rows};
    GL_PATH(multiply)(job->cpu, matrix, job->products, heads, GL_STORE_ACT, 0);
}

static void attend_wave(attention *job) {
    const gl_mla_attend_op *op = job->op;
    gl_mla_shape shape = job->shape;
    size_t query_width = (size_t)shape.nope_dim + shape.rope_dim;
    size_t first_head = job->first_row * shape.heads;
    project_heads(job, op->key_up, job->absorbed, job->key_width,
                  element_at(op->queries, job->act, first_head * query_width), query_width);

    /* A row is shared out if it is more than half of one thread's part of the work. */
    size_t blocks = 0, threads = gl_pool_threads(job->cpu->pool);
    for (size_t row = 0; row < job->rows; row++)
        blocks += block_count(job, row);
    job->shared_from = GL_MAX(blocks / (2 * threads), GL_MIN(job->rows, threads)) + 1;
    gl_pool_run(job->cpu->pool, job->rows, attend_whole_row, job);
    for (size_t row = 0; row < job->rows;)
        row += block_count(job, row) >= job->shared_from ? attend_shared_rows(job, row) : 1;

    project_heads(job, op->value_up, element_at(op->out, job->act, first_head * shape.v_dim),
                  shape.v_dim, job->absorbed, job->key_width);
}

void GL_PATH(mla_attend)(gl_device *device, gl_stream stream, const gl_mla_attend_op *op) {
    gl_cpu *cpu = (gl_cpu *)device;
    attention job = {.cpu = cpu, .op = op};
    size_t used = lay_out(&job, (gl_arena){cpu->scratch, 0}, cpu, op->cache.shape, op->batch.rows);
    assert(used <= cpu->scratch_bytes);
    for (; job.first_row < op->batch.rows; job.first_row += job.rows) {
        job.rows = GL_MIN(WAVE_ROWS, op->batch.rows - job.first_row);
        attend_wave(&job);
    }
}
