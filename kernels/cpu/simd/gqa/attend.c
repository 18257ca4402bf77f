/* attend.c: shares out grouped-query attention among the threads.
 *
 * A tile is a few neighbouring tokens of one key block, whose heads share the keys that they read.
 * Its keys fall into segments that depend on its position alone. Each segment gives a summary, and
 * summaries are merged in order. So the bits are the same whether one thread takes them all or many
 * share them.
 */
#include <assert.h>
#include <stdatomic.h>

#include "kernels/cpu/simd/gqa/block.h"

enum {
    TILE_TOKENS = HAS_AMX ? 32 : 16,
    TILE_HEADS = HAS_AMX ? 96 : 48, /* over all its tokens, unless one token has more */
    LEAST_SEGMENT_BLOCKS = 2,
    MOST_SEGMENTS = 32,
    SHARED_PER_THREAD = 4, /* with fewer tiles and heads than this, segments are shared out */
};

/* A tile reads pieces, each within a quad: those of its chosen blocks, then all from `tail` on. */
typedef struct {
    uint32_t row, tokens;
    uint32_t piece_tokens, chosen_pieces, pieces, tail;
    uint32_t segment_blocks, segments;
} tile;

typedef struct {
    const gl_gqa_attend_op *op;
    gl_dtype act;
    size_t group, dim, tile_tokens, value_stride;
    tile *tiles;
    size_t tile_count;
    char *rooms; /* one for each thread */
    size_t room_bytes;
    /* Where segments are shared out, each has a summary, and each tile and head counts those
     * done. */
    char *summaries;
    size_t summary_bytes, shared_segments; /* the first is for one token */
    size_t shared_tokens;                  /* of the largest tile */
    atomic_uint *finished;
    size_t parts;
    _Alignas(GL_CACHE_LINE) atomic_size_t claimed;
} attention;

/* A part is what a thread takes at once: all the segments of one tile and key-value head, or one of
 * them. */
typedef struct {
    const tile *tile; /* NULL when none is left */
    size_t unit, kv_head;
    uint32_t first_segment, end_segment;
} part;

typedef struct {
    gl_queries queries;
    gl_summary all, next;
    gl_key_block *blocks; /* the one in hand and the one being fetched take turns */
    size_t turn;
} room;

static gl_summary take_summary(const attention *job, gl_arena *arena, size_t queries) {
    gl_summary summary;
    summary.largest = gl_take(arena, queries, sizeof(float));
    summary.totals = gl_take(arena, queries, sizeof(vec));
    summary.values = gl_take(arena, queries * job->value_stride, sizeof(float));
    return summary;
}

static room take_room(const attention *job, gl_arena *arena) {
    size_t count = job->tile_tokens * job->group;
    room r = {.queries = {.dim = job->dim,
                          .query_stride = job->value_stride,
                          .value_stride = job->value_stride,
                          .act = job->act}};
    r.queries.strip = gl_take(arena, (size_t)STRIP_STEPS * STRIP, sizeof(float));
    r.queries.queries = gl_take(arena, count * r.queries.query_stride, sizeof(float));
    r.queries.positions = gl_take(arena, count, sizeof(int32_t));
    r.queries.scores = gl_take(arena, count * SCORE_STRIDE, sizeof(float));
    r.queries.kept = gl_take(arena, count, sizeof(float));
    r.blocks = gl_take(arena, 2, sizeof *r.blocks);
    r.all = take_summary(job, arena, count);
    r.next = take_summary(job, arena, count);
    return r;
}

static size_t most_shared(const gl_cpu *cpu) {
    size_t threads = gl_pool_threads(cpu->pool);
    return threads > 1 ? threads * SHARED_PER_THREAD : 0;
}

static size_t lay_out(attention *job, gl_arena arena, const gl_cpu *cpu, gl_gqa_shape shape,
                      size_t rows) {
    job->act = cpu->device.dtype;
    job->group = shape.heads / shape.kv_heads;
    job->dim = shape.head_dim;
    job->value_stride = GL_ROUND_UP(job->dim, STRIP) + GL_CACHE_LINE / sizeof(float);
    job->tile_tokens = TILE_TOKENS;
    while (job->tile_tokens > 1 && job->tile_tokens * job->group > TILE_HEADS)
        job->tile_tokens /= 2;
    gl_arena one_room = {0}, one_summary = {0};
    take_room(job, &one_room);
    take_summary(job, &one_summary, job->group);
    job->room_bytes = one_room.used;
    job->summary_bytes = one_summary.used;
    job->rooms = gl_take(&arena, gl_pool_threads(cpu->pool), job->room_bytes);
    job->finished = gl_take(&arena, most_shared(cpu), sizeof *job->finished);
    job->summaries = gl_take(&arena, most_shared(cpu) * MOST_SEGMENTS, job->summary_bytes);
    job->tiles = gl_take(&arena, rows, sizeof(tile));
    return arena.used;
}

size_t GL_PATH(gqa_attend_scratch)(const gl_cpu *cpu, const gl_work_limits *limits) {
    if (!limits->gqa.kv_heads)
        return 0;
    return lay_out(&(attention){0}, (gl_arena){0}, cpu, limits->gqa, limits->rows);
}

static bool is_sparse(const gl_gqa_attend_op *op, size_t row) {
    return op->blocks &&
           (uint32_t)(op->batch.positions[row] + 1) / op->block_tokens > op->most_blocks;
}

static tile plan_tile(const attention *job, uint32_t row) {
    const gl_gqa_attend_op *op = job->op;
    const gl_batch *batch = &op->batch;
    tile t = {.row = row, .tokens = 1, .piece_tokens = QUAD};
    for (size_t next = row + 1;
         t.tokens < job->tile_tokens && next < batch->rows && follows_last_row(batch, next) &&
         batch->positions[next] % (BLOCK_QUADS * QUAD) && !is_sparse(op, next);
         next++)
        t.tokens++;
    uint32_t keys = (uint32_t)batch->positions[row] + t.tokens;
    if (is_sparse(op, row)) {
        t.piece_tokens = GL_MIN(op->block_tokens, QUAD);
        t.chosen_pieces = op->most_blocks * (op->block_tokens / t.piece_tokens);
        t.tail = keys / op->block_tokens * op->block_tokens;
    }
    t.pieces = t.chosen_pieces + GL_CEIL_DIV(keys - t.tail, t.piece_tokens);
    uint32_t blocks = GL_CEIL_DIV(t.pieces, BLOCK_QUADS);
    t.segment_blocks = GL_MAX(LEAST_SEGMENT_BLOCKS, GL_CEIL_DIV(blocks, MOST_SEGMENTS));
    t.segments = GL_CEIL_DIV(blocks, t.segment_blocks);
    return t;
}

static uint32_t piece_start(const gl_gqa_attend_op *op, const tile *t, uint32_t piece) {
    if (piece >= t->chosen_pieces)
        return t->tail + (piece - t->chosen_pieces) * t->piece_tokens;
    uint32_t token = piece * t->piece_tokens, within = token & (op->block_tokens - 1);
    size_t choice = token >> __builtin_ctz(op->block_tokens); /* it divides a power of two */
    return (uint32_t)op->blocks[(size_t)t->row * op->most_blocks + choice] * op->block_tokens +
           within;
}

/* Lists the keys of the block that starts at piece `first`. */
static void list_keys(gl_key_block *block, const attention *job, const part *p, uint32_t first) {
    const gl_gqa_attend_op *op = job->op;
    const tile *t = p->tile;
    block->count = t ? GL_MIN(BLOCK_QUADS, t->pieces - first) : 0;
    if (!t)
        return;
    block->masked = t->piece_tokens < QUAD || first + BLOCK_QUADS >= t->pieces;
    for (uint32_t i = 0; i < BLOCK_QUADS; i++) {
        uint32_t start = piece_start(op, t, GL_MIN(first + i, t->pieces - 1));
        block->quads[i] = quad_at(&op->cache, job->act, &op->batch, t->row, p->kv_head, start);
        for (uint32_t lane = 0; block->masked && lane < QUAD; lane++) {
            uint32_t position = start / QUAD * QUAD + lane;
            bool listed = i < block->count && position - start < t->piece_tokens;
            block->positions[i * QUAD + lane] = listed ? (int32_t)position : INT32_MAX;
        }
    }
}

/* Takes the next part, and lists its first block. Parts go one head at a time, so that its keys
 * stay in the cache, and with a prompt's longest tile first. */
static part claim_part(attention *job, gl_key_block *block) {
    part p = {0};
    for (size_t index; !p.tile && (index = job->claimed++) < job->parts;) {
        p.unit = index / GL_MAX(job->shared_segments, 1);
        p.kv_head = p.unit / job->tile_count;
        const tile *t = &job->tiles[job->tile_count - 1 - p.unit % job->tile_count];
        p.first_segment = job->shared_segments ? (uint32_t)(index % job->shared_segments) : 0;
        p.end_segment = job->shared_segments ? p.first_segment + 1 : t->segments;
        p.tile = p.first_segment < t->segments ? t : NULL;
    }
    list_keys(block, job, &p, p.tile ? p.first_segment * p.tile->segment_blocks * BLOCK_QUADS : 0);
    return p;
}

/* The part's last block fetches the first of the next part, which it claims as `upcoming`. */
static void summarize(attention *job, room *r, const part *p, uint32_t segment, gl_summary out,
                      part *upcoming) {
    uint32_t length = p->tile->segment_blocks * BLOCK_QUADS, start = segment * length;
    uint32_t end = GL_MIN(start + length, p->tile->pieces);
    for (uint32_t first = start; first < end; first += BLOCK_QUADS, r->turn ^= 1) {
        gl_key_block *next = &r->blocks[r->turn ^ 1];
        if (first + BLOCK_QUADS < end || segment + 1 < p->end_segment)
            list_keys(next, job, p, first + BLOCK_QUADS);
        else
            *upcoming = claim_part(job, next);
        GL_PATH(attend_block)(&r->queries, &r->blocks[r->turn], next, out, first == start);
    }
}

static void merge(const gl_queries *q, gl_summary into, gl_summary later) {
    for (size_t first = 0; first < q->count; first += LANES) {
        vec ours = vec_load(into.largest + first), theirs = vec_load(later.largest + first);
        vec most = vec_max(theirs, ours), keep = vec_exp2(ours - most),
            add = vec_exp2(theirs - most);
        vec_store(into.largest + first, most);
        for (size_t r = first; r < GL_MIN(first + LANES, q->count); r++) {
            vec kept = vec_of(keep[r - first]), added = vec_of(add[r - first]);
            into.totals[r] = vec_fma(into.totals[r], kept, later.totals[r] * added);
            for (size_t i = r * q->value_stride; i < r * q->value_stride + q->dim; i += LANES)
                vec_store(into.values + i, vec_fma(vec_load(into.values + i), kept,
                                                   vec_load(later.values + i) * added));
        }
    }
}

static void load_queries(const attention *job, const tile *t, size_t kv_head, gl_queries *q) {
    const gl_gqa_attend_op *op = job->op;
    gl_dtype operand = attention_operand(job->act);
    size_t dim = job->dim;
    q->count = 0;
    for (size_t row = t->row; row < t->row + t->tokens; row++)
        for (size_t head = kv_head * job->group; head < (kv_head + 1) * job->group; head++) {
            const void *from =
                element_at(op->queries, job->act, (row * op->cache.shape.heads + head) * dim);
            float *to = q->queries + q->count * q->query_stride;
            for (size_t i = 0; i < dim; i += LANES)
                vec_write(to, operand, i, i + LANES, vec_read(from, job->act, i, dim));
            q->positions[q->count++] = op->batch.positions[row];
        }
}

static void write_heads(const attention *job, const tile *t, size_t kv_head, gl_summary all) {
    const gl_gqa_attend_op *op = job->op;
    size_t dim = job->dim, query = 0;
    for (size_t row = t->row; row < t->row + t->tokens; row++)
        for (size_t head = kv_head * job->group; head < (kv_head + 1) * job->group; head++) {
            void *out = element_at(op->out, job->act, (row * op->cache.shape.heads + head) * dim);
            const float *values = all.values + query * job->value_stride;
            const float *gates =
                op->gates ? op->gates + row * op->row_stride + head * op->gate_stride : NULL;
            float factor = 1 / vec_sum(all.totals[query++]);
            for (size_t i = 0; i < dim; i += LANES) {
                vec value = vec_load(values + i) * factor;
                vec_write(out, job->act, i, dim,
                          gates ? vec_gated(value, vec_read(gates, GL_F32, i, dim)) : value);
            }
        }
}

static void attend_all_segments(attention *job, room *r, const part *p, part *upcoming) {
    for (uint32_t segment = 0; segment < p->end_segment; segment++) {
        summarize(job, r, p, segment, segment ? r->next : r->all, upcoming);
        if (segment)
            merge(&r->queries, r->all, r->next);
    }
    write_heads(job, p->tile, p->kv_head, r->all);
}

static gl_summary shared_summary(const attention *job, const part *p, size_t segment) {
    size_t index = p->unit * job->shared_segments + segment;
    gl_arena arena = arena_at(job->summaries, index, job->shared_tokens * job->summary_bytes);
    return take_summary(job, &arena, job->shared_tokens * job->group);
}

/* Whichever thread ends a head's last segment merges them. */
static void attend_one_segment(attention *job, room *r, const part *p, part *upcoming) {
    summarize(job, r, p, p->first_segment, shared_summary(job, p, p->first_segment), upcoming);
    if (++job->finished[p->unit] < p->tile->segments)
        return;
    for (size_t segment = 1; segment < p->tile->segments; segment++)
        merge(&r->queries, shared_summary(job, p, 0), shared_summary(job, p, segment));
    write_heads(job, p->tile, p->kv_head, shared_summary(job, p, 0));
}

/* Threads claim parts themselves, since one must know its next part in time to fetch it. */
static void attend_parts(void *context, size_t task, uint32_t thread) {
    attention *job = context;
    gl_arena arena = arena_at(job->rooms, thread, job->room_bytes);
    room r = take_room(job, &arena);
    r.queries.scale = job->op->scale;
    part upcoming = claim_part(job, r.blocks);
    GL_PATH(fetch_block)(&r.queries, r.blocks);
    for (size_t loaded = SIZE_MAX; upcoming.tile;) {
        part p = upcoming;
        if (loaded != p.unit)
            load_queries(job, p.tile, p.kv_head, &r.queries);
        loaded = p.unit;
        if (job->shared_segments)
            attend_one_segment(job, &r, &p, &upcoming);
        else
            attend_all_segments(job, &r, &p, &upcoming);
    }
}

void GL_PATH(gqa_attend)(gl_device *device, gl_stream stream, const gl_gqa_attend_op *op) {
    gl_cpu *cpu = (gl_cpu *)device;
    gl_gqa_shape shape = op->cache.shape;
    attention job = {.op = op};
    size_t used = lay_out(&job, (gl_arena){cpu->scratch, 0}, cpu, shape, op->batch.rows);
    assert(used <= cpu->scratch_bytes && op->scale > 0);
    size_t row_bytes = job.dim * shape.heads * gl_dtype_size(job.act), segments = 0;
    for (uint32_t row = 0; row < op->batch.rows;) {
        tile t = plan_tile(&job, row);
        if (t.pieces)
            job.tiles[job.tile_count++] = t;
        else
            memset((char *)op->out + row * row_bytes, 0, row_bytes);
        segments = GL_MAX(segments, t.segments);
        job.shared_tokens = GL_MAX(job.shared_tokens, t.tokens);
        row += t.tokens;
    }
    size_t units = job.tile_count * shape.kv_heads;
    bool shares = segments > 1 && units < most_shared(cpu) &&
                  units * segments * job.shared_tokens <= most_shared(cpu) * MOST_SEGMENTS;
    for (size_t unit = 0; shares && unit < units; unit++)
        atomic_init(&job.finished[unit], 0);
    job.shared_segments = shares ? segments : 0;
    job.parts = shares ? units * segments : units;
    gl_pool_run(cpu->pool, GL_MIN(job.parts, gl_pool_threads(cpu->pool)), attend_parts, &job);
}
