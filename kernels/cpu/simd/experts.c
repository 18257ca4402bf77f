/* experts.c: the grouped products of a layer's experts.
 * A pair is a row and one of its choices. Pairs are sorted by expert, and run in waves of a fixed
 * size, so that a large step needs little scratch memory. */
#include <assert.h>

#include "kernels/cpu/simd/ops.h"

enum { WAVE_PAIRS = 768, SUM_COLUMNS = 512 };

typedef struct {
    const gl_experts_op *op;
    size_t width;
    uint32_t *group_ends; /* in the sorted pairs */
    uint32_t *rows;       /* of each pair */
    float *weights;       /* of each pair */
    /* The rest describes the wave that is running. */
    size_t first_pair, pairs;
    gl_product *products;
    void *hidden;   /* act [pairs, expert_width] */
    float *outputs; /* [pairs, width] */
} mixture;

static size_t lay_out(mixture *job, gl_arena arena, const gl_work_limits *size) {
    size_t pairs = (size_t)size->expert_rows * size->top_k, wave = GL_MIN(pairs, WAVE_PAIRS);
    job->group_ends = gl_take(&arena, size->experts, sizeof(uint32_t));
    job->rows = gl_take(&arena, pairs, sizeof(uint32_t));
    job->weights = gl_take(&arena, pairs, sizeof(float));
    job->products = gl_take(&arena, size->experts, sizeof(gl_product));
    job->hidden = gl_take(&arena, wave * size->expert_width, sizeof(float));
    job->outputs = gl_take(&arena, wave * size->width, sizeof(float));
    return arena.used;
}

size_t GL_PATH(experts_scratch)(const gl_cpu *cpu, const gl_work_limits *limits) {
    return lay_out(&(mixture){0}, (gl_arena){0}, limits);
}

/* Counts each pair in its group's entry of `next`, and with `place` lists it there first. */
static void walk_pairs(const mixture *job, uint32_t *next, bool place) {
    const gl_experts_op *op = job->op;
    for (uint32_t index = 0; index < gl_row_indexes(op->records, op->rows); index++) {
        int32_t row = gl_row_at(op->records, op->rows, index);
        for (size_t k = 0; row >= 0 && k < op->top_k; k++) {
            gl_choice choice = gl_choices_of(op->records, op->choices, op->top_k, row)[k];
            /* An expert below the first, or -1, wraps around to a large group. */
            uint32_t group = (uint32_t)choice.expert - op->first_expert;
            if (group >= op->gate_up->groups)
                continue;
            if (place) {
                job->rows[next[group]] = row;
                job->weights[next[group]] = choice.weight;
            }
            next[group]++;
        }
    }
}

/* Sorts the pairs by expert, by counting. Returns how many have an expert that is held here. */
static uint32_t sort_pairs(const mixture *job) {
    uint32_t groups = job->op->gate_up->groups, *next = job->group_ends, total = 0;
    memset(next, 0, groups * sizeof *next);
    walk_pairs(job, next, false);
    for (uint32_t group = 0; group < groups; group++) {
        total += next[group];
        next[group] = total - next[group];
    }
    walk_pairs(job, next, true);
    return total;
}

/* Takes whole experts while they fit, so that their weights are read once. Returns how many. */
static size_t plan_wave(mixture *job, gl_dtype act) {
    const gl_experts_op *op = job->op;
    size_t count = 0;
    job->pairs = 0;
    for (uint32_t group = 0; group < op->gate_up->groups; group++) {
        size_t start = job->first_pair + job->pairs;
        if (job->group_ends[group] <= start)
            continue;
        size_t rows = job->group_ends[group] - start;
        if (count && job->pairs + rows > WAVE_PAIRS)
            break;
        gl_product product = {.in = op->in,
                              .in_rows = job->rows + start,
                              .out = element_at(job->hidden, act, job->pairs * op->down->cols),
                              .in_stride = gl_row_stride(op->records, op->down->rows, act),
                              .out_stride = op->down->cols,
                              .group = group,
                              .rows = GL_MIN(rows, WAVE_PAIRS)};
        job->products[count++] = product;
        job->pairs += product.rows;
    }
    return count;
}

/* A task has some columns of every pair, since a row may be in several. */
static void add_outputs(void *context, size_t task, uint32_t thread) {
    const mixture *job = context;
    const double rounder = 0x1.8p52 / GL_SUM_GRID; /* its last bit is one step of the grid */
    size_t first = task * SUM_COLUMNS, count = GL_MIN(SUM_COLUMNS, job->width - first);
    for (size_t pair = 0; pair < job->pairs; pair++) {
        const float *output = job->outputs + pair * job->width + first;
        float weight = job->weights[job->first_pair + pair];
        double *partials =
            (double *)job->op->partials + job->rows[job->first_pair + pair] * job->width + first;
        for (size_t i = 0; i < count; i += LANES) {
            vec_f64 term = f64_of(weight * vec_read(output, GL_F32, i, count));
            term = (vec_f64){term.low + rounder - rounder, term.high + rounder - rounder};
            f64_write(partials, i, count, f64_add(f64_read(partials, i, count), term));
        }
    }
}

static void run_wave(gl_cpu *cpu, mixture *job) {
    const gl_experts_op *op = job->op;
    size_t count = plan_wave(job, cpu->device.dtype);
    GL_PATH(multiply)(cpu, op->gate_up, job->products, count, GL_STORE_ACT, 0);
    float *outputs = job->outputs;
    for (gl_product *product = job->products; product < job->products + count; product++) {
        *product = (gl_product){.in = product->out,
                                .out = outputs,
                                .in_stride = product->out_stride,
                                .out_stride = job->width,
                                .group = product->group,
                                .rows = product->rows};
        outputs += product->rows * job->width;
    }
    GL_PATH(multiply)(cpu, op->down, job->products, count, GL_STORE_F32, 0);
    gl_pool_run(cpu->pool, GL_CEIL_DIV(job->width, SUM_COLUMNS), add_outputs, job);
}

static void clear_row(void *context, size_t index, uint32_t thread) {
    const mixture *job = context;
    int32_t row = gl_row_at(job->op->records, job->op->rows, index);
    if (row >= 0)
        memset((double *)job->op->partials + row * job->width, 0, job->width * sizeof(double));
}

void GL_PATH(experts)(gl_device *device, gl_stream stream, const gl_experts_op *op) {
    gl_cpu *cpu = (gl_cpu *)device;
    mixture job = {.op = op, .width = op->down->rows};
    gl_work_limits size = {.expert_rows = gl_row_indexes(op->records, op->rows),
                           .experts = op->gate_up->groups,
                           .top_k = op->top_k,
                           .width = op->down->rows,
                           .expert_width = op->down->cols};
    size_t used = lay_out(&job, (gl_arena){cpu->scratch, 0}, &size);
    assert(used <= cpu->scratch_bytes);
    gl_pool_run(cpu->pool, size.expert_rows, clear_row, &job);
    for (size_t total = sort_pairs(&job); job.first_pair < total; job.first_pair += job.pairs)
        run_wave(cpu, &job);
}
