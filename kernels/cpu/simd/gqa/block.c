/* block.c: scores and values go through one inner loop, over a strip that is staged in the L1
 * cache. A lane adds up one score or one value in order, so its bits do not depend on the other
 * queries, and a key that a query cannot see adds exactly zero. */
#include "kernels/cpu/simd/gqa/block.h"

enum { TILE_QUERIES = LANES == 16 ? 12 : 3, FETCH_STEPS = 16 };

/* Walks the lines of the next block, a few for every FETCH_STEPS steps of work. It takes both
 * halves at once, because a core reads faster from two places than from one. */
typedef struct {
    const char *const *quad, *const *end;
    size_t at, quad_bytes, pace;
} fetcher;

INLINE void fetch_some(fetcher *ahead) {
    for (size_t left = ahead->pace; left && ahead->quad < ahead->end; left--) {
#pragma GCC unroll 4
        for (size_t i = 0; i < 4; i++) {
            uintptr_t line = (uintptr_t)ahead->quad[i % 2 * BLOCK_QUADS / 2] + ahead->at;
            __builtin_prefetch((const void *)(line + i / 2 * GL_CACHE_LINE));
        }
        ahead->at += 2 * (size_t)GL_CACHE_LINE;
        if (ahead->at >= ahead->quad_bytes) {
            ahead->at = 0;
            ahead->quad++;
        }
    }
}

static fetcher start_fetching(const gl_queries *q, const gl_key_block *block, size_t turns) {
    size_t quad_bytes = 2 * q->dim * QUAD * gl_dtype_size(q->act);
    size_t quads = GL_MIN(block->count, BLOCK_QUADS / 2);
    size_t fetches = quads * GL_CEIL_DIV(quad_bytes, 2 * (size_t)GL_CACHE_LINE);
    return (fetcher){block->quads, block->quads + quads, 0, quad_bytes,
                     GL_CEIL_DIV(fetches, turns)};
}

void GL_PATH(fetch_block)(const gl_queries *q, const gl_key_block *block) {
    fetcher all = start_fetching(q, block, 1);
    fetch_some(&all);
}

/* BF16 heads of whole strips are staged by the first tile, behind its arithmetic. */
typedef enum { FROM_STRIP, FROM_KEYS, FROM_VALUES } source;

/* sums[r] = in[r] times the strip, plus with `resume` sums[r] itself, times any kept[r]. */
typedef struct {
    const float *in, *kept;
    float *sums;
    size_t in_stride, sums_stride, steps;
    bool resume;
    source from;
    const char *const *places; /* quads of keys, or rows of values */
    size_t offset;
} strip_product;

typedef vec tile_sums[TILE_QUERIES][STRIP_VECTORS];

/* These are constants wherever a tile's code is inlined, so each kind compiles to its own loop. */
typedef struct {
    int rows;
    source from;
    bool pairs, stages; /* the only tile of a strip need not stage it */
} tile_kind;

/* Adds one step to the sums. Where words are widened, `half` says which of each pair it takes. */
INLINE void add_step(tile_sums sums, tile_kind kind, const float *in, size_t stride, vec *strip,
                     const char *const *places, size_t offset, int half) {
    vec words[TILE_QUERIES];
#pragma GCC unroll 16
    for (int r = 0; r < kind.rows; r++)
        words[r] = kind.pairs ? vec_of_word(in + r * stride) : vec_of(in[r * stride]);
#pragma GCC unroll 4
    for (size_t v = 0; v < STRIP_VECTORS; v++) {
        vec x = kind.from == FROM_KEYS     ? vec_load_quads(places + v * (LANES / QUAD), offset)
                : kind.from == FROM_VALUES ? vec_load(*places + offset + v * sizeof(vec))
                                           : strip[v];
        if (kind.from != FROM_STRIP)
            x = kind.pairs ? x : half ? vec_clear_low_halves(x) : first_of_pairs(x);
        if (kind.stages)
            strip[v] = x;
        else if (kind.from != FROM_STRIP) /* or the compiler spills sums to keep x for later */
            __asm__("" ::: "memory");
#pragma GCC unroll 16
        for (int r = 0; r < kind.rows; r++)
            sums[r][v] = kind.pairs ? vec_dot_pairs(words[r], x, sums[r][v])
                                    : vec_accumulate(words[r], x, sums[r][v]);
    }
}

INLINE void multiply_tile(const strip_product *p, vec *strip, fetcher *ahead, size_t first,
                          tile_kind kind) {
    tile_sums sums;
    float *out = p->sums + first * p->sums_stride;
#pragma GCC unroll 16
    for (int r = 0; r < kind.rows; r++) {
        vec kept = vec_of(p->kept && p->resume ? p->kept[first + r] : 1);
#pragma GCC unroll 4
        for (size_t v = 0; v < STRIP_VECTORS; v++)
            sums[r][v] =
                p->resume ? kept * vec_load(out + r * p->sums_stride + v * LANES) : vec_of(0);
    }
    const float *in = p->in + first * p->in_stride, *end = in + p->steps;
    const char *const *places = p->places;
    size_t stride = p->in_stride, offset = p->offset;
    int halves = kind.from == FROM_STRIP || kind.pairs ? 1 : 2;
    while (in < end) {
        fetch_some(ahead);
        const float *pause = in + GL_MIN(FETCH_STEPS, end - in);
#pragma GCC unroll 2
        while (in < pause) {
#pragma GCC unroll 2
            for (int half = 0; half < halves; half++, in++, strip += STRIP_VECTORS)
                add_step(sums, kind, in, stride, strip, places, offset, half);
            offset += kind.from == FROM_KEYS ? QUAD * WORD : 0;
            places += kind.from == FROM_VALUES;
        }
    }
#pragma GCC unroll 16
    for (int r = 0; r < kind.rows; r++) {
#pragma GCC unroll 4
        for (size_t v = 0; v < STRIP_VECTORS; v++)
            vec_store(out + r * p->sums_stride + v * LANES, sums[r][v]);
    }
}

/* Runs the tile that starts at query `first`, and returns its height. */
INLINE size_t next_tile(const gl_queries *q, const strip_product *p, fetcher *ahead, size_t first,
                        tile_kind kind) {
    /* The last two tiles are of even height: a low one waits on the latency of its sums. */
    size_t left = q->count - first;
    size_t rows = left <= TILE_QUERIES ? left : GL_MIN(TILE_QUERIES, (left + 1) / 2);
#pragma GCC unroll 16
    for (kind.rows = 1; kind.rows <= TILE_QUERIES; kind.rows++)
        if (rows == (size_t)kind.rows)
            multiply_tile(p, q->strip, ahead, first, kind);
    return rows;
}

INLINE size_t first_tile(const gl_queries *q, const strip_product *p, fetcher *ahead, source from) {
    if (q->count <= TILE_QUERIES)
        return next_tile(q, p, ahead, 0, (tile_kind){.from = from, .pairs = HAS_BF16_DOT});
    return next_tile(q, p, ahead, 0,
                     (tile_kind){.from = from, .pairs = HAS_BF16_DOT, .stages = true});
}

static bool attends_in_amx(const gl_queries *q) {
    return uses_amx(attention_operand(q->act), q->act);
}

/* A staged strip is a panel, so this is a block of a matrix product. */
static void multiply_strip_in_amx(const gl_queries *q, const strip_product *p, fetcher *ahead) {
    for (size_t r = 0; p->kept && p->resume && r < q->count; r++) {
        float *sums = p->sums + r * p->sums_stride;
#pragma GCC unroll 4
        for (size_t col = 0; col < STRIP; col += LANES)
            vec_store(sums + col, vec_load(sums + col) * p->kept[r]);
    }
    for (size_t step = 0; step < p->steps; step += FETCH_STEPS)
        fetch_some(ahead);
    gl_block block = {.in = (const char *)p->in,
                      .panel = (const char *)q->strip,
                      .in_dtype = GL_BF16,
                      .panel_dtype = GL_BF16,
                      .rows = q->count,
                      .steps = p->steps,
                      .sums = p->sums,
                      .sums_stride = p->sums_stride,
                      .resume = p->resume};
    if (HAS_AMX)
        GL_PATH(multiply_in_amx)(&block, p->in_stride * WORD);
}

static void multiply_strip(const gl_queries *q, const strip_product *p, fetcher *ahead) {
    if (HAS_AMX && attends_in_amx(q)) {
        multiply_strip_in_amx(q, p, ahead);
        return;
    }
    size_t first = 0;
    if (!HAS_AMX && p->from != FROM_STRIP)
        first = p->from == FROM_KEYS ? first_tile(q, p, ahead, FROM_KEYS)
                                     : first_tile(q, p, ahead, FROM_VALUES);
    while (first < q->count)
        first += !HAS_AMX && attention_operand(q->act) == GL_BF16
                     ? next_tile(q, p, ahead, first, (tile_kind){.pairs = true})
                     : next_tile(q, p, ahead, first, (tile_kind){.pairs = false});
}

/* A word takes one step of a strip, or two once it is widened. Returns the step after. */
INLINE vec *stage_words(const gl_queries *q, vec *step, vec words) {
    if (attention_operand(q->act) == q->act) {
        *step = words;
        return step + STRIP_VECTORS;
    }
    step[0] = first_of_pairs(words);
    step[STRIP_VECTORS] = second_of_pairs(words);
    return step + 2 * (size_t)STRIP_VECTORS;
}

static void stage_keys(const gl_queries *q, const strip_product *p, size_t cols) {
    size_t bytes = cols * gl_dtype_size(q->act);
    for (size_t v = 0; v < STRIP_VECTORS; v++) {
        const char *const *quads = p->places + v * (LANES / QUAD);
        vec *step = q->strip + v;
        for (size_t at = 0; at + WORD <= bytes; at += WORD)
            step = stage_words(q, step, vec_load_quads(quads, p->offset + at * QUAD));
        if (bytes % WORD == 0)
            continue;
        vec_u32 halves = {0};
        for (size_t lane = 0; lane < LANES; lane++)
            halves[lane] = ((const gl_bf16 *)quads[lane / QUAD])[(q->dim - 1) * QUAD + lane % QUAD];
        stage_words(q, step, (vec)halves);
    }
}

static void stage_values(const gl_queries *q, const strip_product *p, size_t rows) {
    for (size_t v = 0, col = p->offset / WORD; v < STRIP_VECTORS; v++, col += LANES) {
        vec *step = q->strip + v;
        for (size_t row = 0; row < rows; row++)
            step = stage_words(
                q, step, col < q->dim ? vec_read(p->places[row], GL_F32, col, q->dim) : vec_of(0));
    }
}

/* Turns each query's scores into weights, as the operand, and brings its total up to date. */
static void weigh_keys(const gl_queries *q, const gl_key_block *block, gl_summary sum, bool first) {
    enum { VECTORS = BLOCK_KEYS / LANES };
    gl_dtype operand = attention_operand(q->act);
    float scale = q->scale * (float)M_LOG2E;
    size_t count = q->count;
    /* The loops over the queries are short, so that one query's long chain overlaps the next
     * one's. */
    for (size_t r = 0; r < count; r++) {
        float *scores = q->scores + r * SCORE_STRIDE;
        for (size_t key = 0; block->masked && key < BLOCK_KEYS; key += LANES) {
            vec_i32 seen = (vec_i32)vec_load(block->positions + key) <= q->positions[r];
            vec_store(scores + key, vec_select(seen, vec_load(scores + key), vec_of(-INFINITY)));
        }
        vec most = vec_load(scores);
#pragma GCC unroll 16
        for (size_t v = 1; v < VECTORS; v++)
            most = vec_max(vec_load(scores + v * LANES), most);
        q->kept[r] = vec_largest(most) * scale;
    }
    for (size_t r = 0; r < count; r += LANES) {
        vec before = first ? vec_of(-INFINITY) : vec_load(sum.largest + r);
        vec most = vec_max(vec_load(q->kept + r), before);
        vec_store(sum.largest + r, most);
        vec_store(q->kept + r, vec_exp2(before - most));
    }
    for (size_t r = 0; r < count; r++) {
        float *scores = q->scores + r * SCORE_STRIDE;
        vec total = first ? vec_of(0) : sum.totals[r] * q->kept[r], shift = vec_of(-sum.largest[r]);
#pragma GCC unroll 16
        for (size_t key = 0; key < BLOCK_KEYS; key += LANES) {
            vec weight = vec_exp2(vec_fma(vec_load(scores + key), vec_of(scale), shift));
            vec_write(scores, operand, key, BLOCK_KEYS, weight);
            total += weight;
        }
        sum.totals[r] = total;
    }
}

static bool stages_in_passing(const gl_queries *q) {
    return !HAS_AMX && q->act == GL_BF16 && q->dim % STRIP == 0;
}

static void score_keys(const gl_queries *q, const gl_key_block *block, fetcher *ahead) {
    gl_dtype operand = attention_operand(q->act);
    size_t depth = (size_t)STRIP_STEPS * WORD / gl_dtype_size(operand);
    strip_product p = {.in_stride = q->query_stride,
                       .sums_stride = SCORE_STRIDE,
                       .from = stages_in_passing(q) ? FROM_KEYS : FROM_STRIP};
    for (size_t key = 0; key < block->count * QUAD; key += STRIP)
        for (size_t col = 0; col < q->dim; col += depth) {
            size_t cols = GL_MIN(depth, q->dim - col);
            p.in = element_at(q->queries, operand, col);
            p.sums = q->scores + key;
            p.steps = words_in(cols, operand);
            p.resume = col > 0;
            p.places = block->quads + key / QUAD;
            p.offset = col * QUAD * gl_dtype_size(q->act);
            if (p.from == FROM_STRIP)
                stage_keys(q, &p, cols);
            multiply_strip(q, &p, ahead);
        }
}

static void mix_values(const gl_queries *q, const gl_key_block *block, fetcher *ahead,
                       float *values, bool first) {
    const char *rows[BLOCK_KEYS];
    size_t count = 0, row_bytes = q->dim * WORD, half = q->dim * QUAD * gl_dtype_size(q->act);
    /* AMX is quickest with whole tiles. The keys that fill them up weigh nothing. */
    size_t quads =
        attends_in_amx(q) ? GL_ROUND_UP(block->count, 2 * AMX_STEPS / QUAD) : block->count;
    for (size_t quad = 0; quad < quads; quad++)
        for (size_t at = half; at < 2 * half; at += row_bytes)
            rows[count++] = block->quads[quad] + at;
    strip_product p = {.in = q->scores,
                       .kept = q->kept,
                       .in_stride = SCORE_STRIDE,
                       .sums_stride = q->value_stride,
                       .steps = words_in(quads * QUAD, attention_operand(q->act)),
                       .resume = !first,
                       .from = stages_in_passing(q) ? FROM_VALUES : FROM_STRIP,
                       .places = rows};
    for (size_t col = 0; col < q->dim; col += STRIP) {
        p.sums = values + col;
        p.offset = col * WORD;
        if (p.from == FROM_STRIP)
            stage_values(q, &p, count);
        multiply_strip(q, &p, ahead);
    }
}

void GL_PATH(attend_block)(const gl_queries *q, const gl_key_block *block, const gl_key_block *next,
                           gl_summary sum, bool first) {
    size_t steps = 2 * words_in(q->dim, attention_operand(q->act)) * (BLOCK_KEYS / STRIP) *
                   (attends_in_amx(q) ? 1 : GL_CEIL_DIV(q->count, TILE_QUERIES));
    fetcher ahead = start_fetching(q, next, GL_CEIL_DIV(steps, FETCH_STEPS));
    score_keys(q, block, &ahead);
    weigh_keys(q, block, sum, first);
    mix_values(q, block, &ahead, sum.values, first);
}
