/* relative.c: relative-position attention, on the inner loop of the matrix products.
 *
 * A task takes a band of one head's queries. It packs keys, values and positions into panels, a
 * block of keys at a time, and passes them by tiles of PANEL queries. A tile multiplies only the
 * panels that its mask shows. It scores one more panel of positions than of keys, and each query
 * reads those scores from its own offset. Tiles and blocks are fixed by their place in the clip. */
#include <float.h>

#include "kernels/cpu/simd/rows.h"

enum {
    BAND_QUERIES = 256,
    BLOCK_KEYS = GL_CLIP_GRAIN,
    KEY_PANELS = BLOCK_KEYS / PANEL,
    RING_PANELS = (BAND_QUERIES + BLOCK_KEYS) / PANEL, /* the positions that a block may need */
    SCORES_STRIDE = BLOCK_KEYS + PANEL + GL_CACHE_LINE / sizeof(float),
};

typedef struct {
    size_t first, end;
} range;

typedef struct {
    const gl_relative_attend_op *op;
    gl_dtype act, operand;
    size_t dim, width, panel_bytes, sums_stride;

    gl_clip_span clip;
    gl_key_window window;
    size_t head_col;
    range queries;
    /* Position p is for key j of query i where p = origin + j - i. Origin starts a panel. */
    size_t origin, packed_positions;
    range reach;

    char *content_queries, *position_queries; /* staged: a band for each block of depth */
    char *keys, *values, *positions;          /* panels */
    char *unpacked, *weights;
    float *content_scores, *position_scores, *sums, *largest;
    vec *totals;
} band;

static size_t lay_out(band *b, gl_arena arena, gl_dtype act, size_t dim) {
    b->act = act;
    b->operand = operand_dtype(act, act);
    b->dim = dim;
    b->panel_bytes = packed_bytes(act, dim);
    b->sums_stride = GL_ROUND_UP(dim, PANEL);
    size_t staged_rows = GL_CEIL_DIV(dim, depth_of(b->operand)) * BAND_QUERIES;
    b->content_queries = gl_take(&arena, staged_rows, STAGED_STRIDE);
    b->position_queries = gl_take(&arena, staged_rows, STAGED_STRIDE);
    b->keys = gl_take(&arena, KEY_PANELS, b->panel_bytes);
    b->values = gl_take(&arena, b->sums_stride / PANEL, packed_bytes(act, BLOCK_KEYS));
    b->positions = gl_take(&arena, RING_PANELS, b->panel_bytes);
    b->unpacked = gl_take(&arena, PANEL * b->sums_stride, sizeof(float));
    b->weights = gl_take(&arena, PANEL, STAGED_STRIDE);
    b->content_scores = gl_take(&arena, (size_t)PANEL * SCORES_STRIDE, sizeof(float));
    b->position_scores = gl_take(&arena, (size_t)PANEL * SCORES_STRIDE, sizeof(float));
    b->sums = gl_take(&arena, BAND_QUERIES * b->sums_stride, sizeof(float));
    b->largest = gl_take(&arena, BAND_QUERIES, sizeof(float));
    b->totals = gl_take(&arena, BAND_QUERIES, sizeof(vec));
    return arena.used;
}

static range overlap(range a, range b) {
    size_t first = GL_MAX(a.first, b.first);
    return (range){first, GL_MAX(first, GL_MIN(a.end, b.end))};
}

static range whole_panels(range some) {
    return (range){some.first / PANEL * PANEL, GL_ROUND_UP(some.end, PANEL)};
}

static range keys_seen(const band *b, range queries) {
    return (range){gl_first_key(b->window, queries.first),
                   gl_end_key(b->window, queries.end - 1, b->clip.rows)};
}

/* `keys` is whole panels, of which the queries see some of each. */
static range positions_between(const band *b, range queries, range keys) {
    size_t first = b->origin + keys.first, last_query = GL_ROUND_UP(queries.end, PANEL);
    range all = {first - GL_MIN(first, last_query), b->origin + keys.end - queries.first};
    return overlap(all, whole_panels(b->reach));
}

/* Part 0 is the query, 1 the key and 2 the value. */
static const void *head_of(const band *b, size_t frame, size_t part) {
    return element_at(b->op->qkv, b->act,
                      ((b->clip.first_row + frame) * 3 + part) * b->width + b->head_col);
}

/* Prefetches a later row, because a head's rows lie too far apart for the CPU to guess. */
INLINE void fetch_later_row(const band *b, const void *row, size_t stride) {
    enum { ROWS_AHEAD = 8 };
    size_t size = gl_dtype_size(b->act);
    for (size_t at = 0; at < b->dim * size; at += GL_CACHE_LINE)
        __builtin_prefetch((const void *)((uintptr_t)row + ROWS_AHEAD * stride * size + at));
}

static void stage_queries(const band *b, char *to, const float *bias) {
    size_t dim = b->dim, depth = depth_of(b->operand);
    for (size_t i = b->queries.first; i < b->queries.end; i++, to += STAGED_STRIDE) {
        const void *query = head_of(b, i, 0);
        fetch_later_row(b, query, 3 * b->width);
        for (size_t col = 0; col < dim; col += depth)
            for (size_t at = 0; at < GL_MIN(depth, dim - col); at += LANES) {
                vec sum = vec_read(query, b->act, col + at, dim) +
                          vec_read(bias + b->head_col, GL_F32, col + at, dim);
                if (b->act != b->operand)
                    sum = first_of_pairs((vec)vec_round_to_bf16(sum));
                vec_write(to + col / depth * BAND_QUERIES * STAGED_STRIDE, b->operand, at,
                          at + LANES, sum);
            }
    }
}

/* Fills some lanes of a panel, from `rows` on. The scores of the others are hidden. */
static void pack_lanes(const band *b, char *panel, range lanes, const void *rows, size_t stride) {
    size_t count = lanes.end - lanes.first, row_bytes = b->sums_stride * gl_dtype_size(b->act);
    for (size_t r = 0; r < count; r++) {
        const void *row = element_at(rows, b->act, r * stride);
        fetch_later_row(b, row, stride);
        stage_row(b->unpacked + r * row_bytes, b->act, row, b->act, b->dim);
    }
    GL_PATH(transpose)
    (panel + lanes.first * WORD, STEP_BYTES, b->unpacked, row_bytes, count,
     words_in(b->dim, b->act));
}

static char *key_panel(const band *b, size_t key) {
    return b->keys + key / PANEL % KEY_PANELS * b->panel_bytes;
}

static char *position_panel(const band *b, size_t position) {
    return b->positions + position / PANEL % RING_PANELS * b->panel_bytes;
}

static char *value_step(const band *b, size_t key, size_t col) {
    return b->values + col / PANEL * packed_bytes(b->act, BLOCK_KEYS) +
           packed_bytes(b->act, key % BLOCK_KEYS) + col % PANEL * WORD;
}

INLINE vec value_at(const band *b, const void *row, gl_dtype act, size_t col) {
    return row && col < b->dim ? vec_read(row, act, col, b->dim) : vec_of(0);
}

/* Keys past the clip's end get zeros, which their weights of zero leave so. */
INLINE void pack_values(const band *b, range keys, gl_dtype act) {
    size_t in_word = WORD / gl_dtype_size(act);
    for (size_t key = keys.first; key < keys.end; key += in_word) {
        const void *rows[2] = {NULL, NULL};
        for (size_t i = 0; i < in_word && key + i < b->clip.rows; i++)
            fetch_later_row(b, rows[i] = head_of(b, key + i, 2), 3 * b->width);
        for (size_t col = 0; col < b->sums_stride; col += LANES) {
            vec words = value_at(b, rows[0], act, col);
            if (act == GL_BF16)
                words = (vec)((vec_u32)words >> 16 | (vec_u32)value_at(b, rows[1], act, col));
            vec_store(value_step(b, key, col), words);
        }
    }
}

static void pack_block(band *b, range keys) {
    for (size_t key = keys.first; key < keys.end; key += PANEL)
        pack_lanes(b, key_panel(b, key), (range){0, GL_MIN(PANEL, b->clip.rows - key)},
                   head_of(b, key, 1), 3 * b->width);
    if (b->act == GL_BF16)
        pack_values(b, keys, GL_BF16);
    else
        pack_values(b, keys, GL_F32);

    range needed = positions_between(b, b->queries, keys);
    for (size_t at = GL_MAX(needed.first, b->packed_positions); at < needed.end; at += PANEL) {
        range given = overlap((range){at, at + PANEL}, b->reach);
        size_t row = b->op->zero_row + given.first - b->origin;
        pack_lanes(b, position_panel(b, at), (range){given.first - at, given.end - at},
                   element_at(b->op->positions, b->act, row * b->width + b->head_col), b->width);
    }
    b->packed_positions = needed.end;
}

static void score_panel(const band *b, const char *staged, range tile, const char *panel,
                        float *scores) {
    size_t depth = depth_of(b->operand);
    gl_block block = {.in = staged + (tile.first - b->queries.first) * STAGED_STRIDE,
                      .in_dtype = b->operand,
                      .panel_dtype = b->act,
                      .rows = tile.end - tile.first,
                      .sums_stride = SCORES_STRIDE};
    block.sums = scores;
    for (size_t col = 0; col < b->dim; col += depth) {
        block.next = block.panel = panel + packed_bytes(b->act, col);
        block.steps = words_in(GL_MIN(depth, b->dim - col), b->act);
        block.resume = col > 0;
        multiply_block(&block);
        block.in += (size_t)BAND_QUERIES * STAGED_STRIDE;
    }
}

/* Adds up a query's two scores, in base 2, and hides those outside `seen`. Returns the largest. */
INLINE float join_scores(float *content, const float *position, size_t count, range seen,
                         float scale) {
    vec_i32 lane;
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++)
        lane[i] = i;
    vec best = vec_of(-INFINITY);
    for (size_t at = 0; at < count; at += LANES) {
        vec score = (vec_load(content + at) + vec_load(position + at)) * scale;
        if (at < seen.first || at + LANES > seen.end) {
            vec_i32 key = lane + (int32_t)at;
            score = vec_select((key >= (int32_t)seen.first) & (key < (int32_t)seen.end), score,
                               vec_of(-INFINITY));
        }
        vec_store(content + at, score);
        best = vec_max(score, best);
    }
    return vec_largest(best);
}

/* Returns the weights' sums. A NaN reaches the result through those, so rounding may lose it. */
INLINE vec weigh_keys(char *weights, gl_dtype operand, const float *scores, size_t count,
                      float largest) {
    vec total = vec_of(0);
#pragma GCC unroll 2
    for (size_t at = 0; at < count; at += LANES) {
        vec weight = vec_exp2(vec_load(scores + at) - largest);
        total += weight;
        vec_bf16 bf16 = __builtin_convertvector(((vec_u32)weight + 0x8000U) >> 16, vec_bf16);
        if (operand == GL_BF16)
            memcpy(weights + at * sizeof(gl_bf16), &bf16, sizeof bf16);
        else
            vec_store(weights + at * sizeof(float), weight);
    }
    return total;
}

/* Turns the tile's scores into weights, and fades what earlier blocks have added. */
static void weigh_tile(const band *b, range tile, range keys) {
    size_t rows = tile.end - tile.first, count = keys.end - keys.first;
    size_t first = tile.first - b->queries.first;
    float *largest = b->largest + first, before[PANEL] = {0}, fades[PANEL];
    for (size_t r = 0; r < rows; r++) {
        range seen = overlap(keys_seen(b, (range){tile.first + r, tile.first + r + 1}), keys);
        float best = join_scores(b->content_scores + r * SCORES_STRIDE,
                                 b->position_scores + r * SCORES_STRIDE + PANEL - r, count,
                                 (range){seen.first - keys.first, seen.end - keys.first},
                                 b->op->scale * (float)M_LOG2E);
        before[r] = largest[r];
        largest[r] = GL_MAX(best, before[r]);
        before[r] -= largest[r];
    }
    for (size_t r = 0; r < PANEL; r += LANES)
        vec_store(fades + r, vec_exp2(vec_load(before + r)));
    for (size_t r = 0; r < rows; r++) {
        char *weights = b->weights + r * STAGED_STRIDE;
        const float *scores = b->content_scores + r * SCORES_STRIDE;
        vec total = b->operand == GL_BF16 ? weigh_keys(weights, GL_BF16, scores, count, largest[r])
                                          : weigh_keys(weights, GL_F32, scores, count, largest[r]);
        b->totals[first + r] = vec_fma(b->totals[first + r], vec_of(fades[r]), total);
        float *sums = b->sums + (first + r) * b->sums_stride;
        for (size_t col = 0; col < b->sums_stride; col += LANES)
            vec_store(sums + col, vec_load(sums + col) * fades[r]);
    }
}

static void attend_tile(const band *b, range tile, range keys) {
    for (size_t key = keys.first; key < keys.end; key += PANEL)
        score_panel(b, b->content_queries, tile, key_panel(b, key),
                    b->content_scores + key - keys.first);
    range positions = positions_between(b, tile, keys);
    for (size_t at = positions.first; at < positions.end; at += PANEL)
        score_panel(b, b->position_queries, tile, position_panel(b, at),
                    b->position_scores + (at + tile.first + PANEL - b->origin - keys.first));
    weigh_tile(b, tile, keys);
    for (size_t col = 0; col < b->dim; col += PANEL) {
        gl_block block = {.in = b->weights,
                          .panel = value_step(b, keys.first, col),
                          .in_dtype = b->operand,
                          .panel_dtype = b->act,
                          .rows = tile.end - tile.first,
                          .steps = words_in(keys.end - keys.first, b->act),
                          .sums = b->sums + (tile.first - b->queries.first) * b->sums_stride + col,
                          .sums_stride = b->sums_stride,
                          .resume = true,
                          .next = b->weights};
        multiply_block(&block);
    }
}

static void attend_band(band *b) {
    size_t rows = b->queries.end - b->queries.first;
    stage_queries(b, b->content_queries, b->op->content_bias);
    stage_queries(b, b->position_queries, b->op->position_bias);
    memset(b->sums, 0, rows * b->sums_stride * sizeof(float));
    memset(b->totals, 0, rows * sizeof(vec));
    for (size_t r = 0; r < rows; r++)
        b->largest[r] = -FLT_MAX; /* finite, as a query may see nothing of its tile's first block */

    range seen = whole_panels(keys_seen(b, b->queries));
    for (size_t key = seen.first / BLOCK_KEYS * BLOCK_KEYS; key < seen.end; key += BLOCK_KEYS) {
        range block = overlap((range){key, key + BLOCK_KEYS}, seen);
        pack_block(b, block);
        for (size_t i = b->queries.first; i < b->queries.end; i += PANEL) {
            range tile = {i, GL_MIN(i + PANEL, b->queries.end)};
            range keys = overlap(whole_panels(keys_seen(b, tile)), block);
            if (keys.first < keys.end)
                attend_tile(b, tile, keys);
        }
    }
    for (size_t r = 0; r < rows; r++) {
        size_t row = b->clip.first_row + b->queries.first + r;
        void *out = element_at(b->op->out, b->act, row * b->width + b->head_col);
        float share = 1 / vec_sum(b->totals[r]);
        for (size_t col = 0; col < b->dim; col += LANES)
            vec_write(out, b->act, col, b->dim,
                      vec_load(b->sums + r * b->sums_stride + col) * share);
    }
}

static void attend_task(void *context, size_t task, uint32_t thread) {
    const gl_job *job = context;
    const gl_relative_attend_op *op = job->op;
    size_t index = task / op->heads;
    gl_clip_span clip = *clip_of_part(op->clips, &index, BAND_QUERIES);
    /* A clip's bands are of even height. */
    size_t tiles = GL_CEIL_DIV(clip.rows, PANEL), bands = GL_CEIL_DIV(clip.rows, BAND_QUERIES);
    gl_reach reach = gl_mask_reach(clip.mask, clip.rows);
    size_t origin = GL_ROUND_UP(reach.past, PANEL);
    band b = {.op = op,
              .width = (size_t)op->heads * op->head_dim,
              .clip = clip,
              .window = gl_window_of(clip),
              .head_col = task % op->heads * op->head_dim,
              .queries = {tiles * index / bands * PANEL,
                          GL_MIN(tiles * (index + 1) / bands * PANEL, clip.rows)},
              .origin = origin,
              .reach = {origin - reach.past, origin + reach.future + 1}};
    lay_out(&b, thread_arena(job, thread), job->act, op->head_dim);
    attend_band(&b);
}

static size_t thread_bytes(gl_dtype act, size_t dim) {
    return dim ? lay_out(&(band){0}, (gl_arena){0}, act, dim) : 0;
}

size_t GL_PATH(relative_attend_scratch)(const gl_cpu *cpu, const gl_work_limits *limits) {
    return gl_pool_threads(cpu->pool) * thread_bytes(cpu->device.dtype, limits->relative_head_dim);
}

void GL_PATH(relative_attend)(gl_device *device, gl_stream stream,
                              const gl_relative_attend_op *op) {
    size_t bands = op->head_dim ? parts_of_clips(op->clips, op->clip_count, BAND_QUERIES) : 0;
    run_job(device, bands * op->heads, attend_task, op, thread_bytes(device->dtype, op->head_dim));
}
