/* matmul.c: cuts matrix products into tasks and blocks.
 *
 * A few rows are bound by memory, and read several distant panels at once: a core gets more
 * bandwidth from several streams than from one. More rows take one block of weights at a time, and
 * fetch the next behind the arithmetic. */
#include "kernels/cpu/simd/curves.h"
#include "kernels/cpu/simd/ops.h"

enum {
    MAX_BANDS = 128,
    LEAST_BAND_ROWS = HAS_AMX ? 160 : 48, /* with which a pass over the weights costs little */
    SLAB_ROWS = 32, /* of blocks, where a band is staged in parts: about what the L1 cache holds */
    /* Work counts the bytes of weights, times the tiles that pass over them. */
    TASK_WORK = 512 << 10,
    LEAST_TASK_WORK = 256 << 10,
    MOST_TAIL_CUTS = 4,
};

/* A band is some rows of the input, and a run is some consecutive panels of the weights (see
 * block.h). A unit multiplies one band by one run. Each unit is a task, except that the last few
 * are cut into `cuts` tasks, so that the threads finish together. */
typedef struct {
    gl_cpu *cpu;
    const gl_matrix *matrix;
    gl_epilogue epilogue;
    float add_scale;
    gl_dtype operand;
    size_t pass_rows, depth, blocks, panel_bytes;
    gl_product *bands;
    size_t band_count, runs, whole_units, cuts;
} multiplication;

static gl_dtype output_dtype(const multiplication *job) {
    return job->epilogue == GL_STORE_ACT ? job->cpu->device.dtype : GL_F32;
}

static size_t sums_stride(size_t panels) {
    return panels * PANEL + SUMS_STRIDE - RUN_COLUMNS;
}

/* A slab is the columns of a band that are staged, and the panels that they meet. */
typedef struct {
    const char *staged, *panels;
    float *sums;
    const gl_product *band;
    size_t panel_count, first_col, end_col;
} slab;

/* Multiplies the slab with `together` panels, from `panel` on and `spacing` apart. */
static void multiply_panels(const multiplication *job, const slab *part, size_t panel,
                            size_t together, size_t spacing) {
    const gl_matrix *matrix = job->matrix;
    const char *weights = part->panels + panel * job->panel_bytes;
    gl_block block = {.in = part->staged,
                      .panel = weights + packed_bytes(matrix->dtype, part->first_col),
                      .in_dtype = job->operand,
                      .panel_dtype = matrix->dtype,
                      .rows = part->band->rows,
                      .sums = part->sums + panel * PANEL,
                      .sums_stride = sums_stride(part->panel_count),
                      .more_panels = together - 1,
                      .panel_spacing = spacing * job->panel_bytes,
                      .sums_spacing = spacing * PANEL};
    /* The next call starts on the next panel, or on the next slab's first. */
    bool wraps = panel + 1 == part->panel_count && part->end_col < matrix->cols;
    const char *following = wraps ? part->panels + packed_bytes(matrix->dtype, part->end_col)
                                  : block.panel + job->panel_bytes;
    for (size_t col = part->first_col; col < part->end_col; col += job->depth) {
        size_t cols = GL_MIN(job->depth, part->end_col - col);
        block.steps = words_in(cols, matrix->dtype);
        block.resume = col > 0;
        block.next_bytes = packed_bytes(matrix->dtype, cols);
        /* Fetching stays one whole block ahead, or one slab's part of a panel if that is broken. */
        block.next = part->end_col - part->first_col == matrix->cols
                         ? block.panel + packed_bytes(matrix->dtype, job->depth)
                         : following + packed_bytes(matrix->dtype, col - part->first_col);
        multiply_block(&block);
        block.in += part->band->rows * STAGED_STRIDE;
        block.panel += block.next_bytes;
    }
}

/* Fetches a share of the next slab's inputs, whose rows lie too far apart for the CPU to guess. */
static void fetch_inputs(const multiplication *job, const slab *part, size_t panel) {
    gl_dtype act = job->cpu->device.dtype;
    size_t cols = GL_MIN(part->end_col - part->first_col, job->matrix->cols - part->end_col);
    size_t end = part->band->rows * (panel + 1) / part->panel_count;
    for (size_t r = part->band->rows * panel / part->panel_count; r < end; r++) {
        size_t row = part->band->in_rows ? part->band->in_rows[r] : r;
        const char *from =
            element_at(part->band->in, act, row * part->band->in_stride + part->end_col);
        for (size_t at = 0; at < cols * gl_dtype_size(act); at += GL_CACHE_LINE)
            __builtin_prefetch(from + at, 0, 2);
    }
}

static void multiply_slab(const multiplication *job, const slab *part) {
    size_t done = 0;
    for (size_t together = MOST_PANELS; together; together /= 2) {
        if (together > 1 &&
            !streams_panels(job->operand, job->matrix->dtype, part->band->rows, together))
            continue;
        size_t rounds = (part->panel_count - done) / together;
        for (size_t round = 0; round < rounds; round++) {
            multiply_panels(job, part, done + round, together, rounds);
            if (together == 1 && part->end_col < job->matrix->cols)
                fetch_inputs(job, part, done + round);
        }
        done += rounds * together;
    }
}

static void add_up(const multiplication *job, size_t band_index, size_t first_panel, size_t panels,
                   gl_workspace *space) {
    const gl_matrix *matrix = job->matrix;
    const gl_product *band = &job->bands[band_index];
    slab part = {.staged = space->staged,
                 .panels = panel_at(matrix, band->group, first_panel),
                 .sums = space->sums,
                 .band = band,
                 .panel_count = panels};
    bool whole = job->blocks * band->rows <= STAGED_ROWS;
    size_t slab_cols = whole ? matrix->cols : GL_MAX(SLAB_ROWS / band->rows, 1) * job->depth;
    for (; part.first_col < matrix->cols; part.first_col = part.end_col) {
        part.end_col = GL_MIN(part.first_col + slab_cols, matrix->cols);
        if (space->staged_band != 1 + band_index)
            GL_PATH(stage_inputs)
        (space->staged, band, job->cpu->device.dtype, matrix, part.first_col, part.end_col);
        space->staged_band = whole ? 1 + band_index : 0;
        multiply_slab(job, &part);
    }
}

INLINE void store_row(const multiplication *job, void *out, gl_dtype dtype, const float *sums,
                      const float *bias, gl_activation activation, size_t count) {
    if (job->matrix->gated) {
        for (size_t i = 0; i < count; i += LANES) {
            const float *gates = sums + i + i / PANEL * PANEL;
            vec gate = vec_load(gates), up = vec_load(gates + PANEL);
            vec_write(out, dtype, i, count, vec_silu(gate) * up);
        }
        return;
    }
    gl_epilogue epilogue = dtype == GL_F32 ? job->epilogue : GL_STORE_ACT;
    float scale = job->add_scale;
    for (size_t i = 0; i < count; i += LANES) {
        vec value = vec_load(sums + i);
        if (bias)
            value += vec_read(bias, GL_F32, i, count);
        if (epilogue == GL_ADD_F32)
            value = vec_read(out, GL_F32, i, count) + scale * value;
        else if (epilogue == GL_SCALE_F32)
            value *= scale;
        else if (activation != GL_IDENTITY)
            value = activation == GL_SILU ? vec_silu(value) : vec_relu(value);
        vec_write(out, dtype, i, count, value);
    }
}

static void multiply_task(void *context, size_t task, uint32_t thread) {
    const multiplication *job = context;
    size_t unit = task, first_cut = 0, end_cut = job->cuts;
    if (task >= job->whole_units) {
        unit = job->whole_units + (task - job->whole_units) / job->cuts;
        first_cut = (task - job->whole_units) % job->cuts;
        end_cut = first_cut + 1;
    }
    /* These count PANEL outputs at a time. */
    size_t share = panels_per_output(job->matrix), total = panel_count(job->matrix) / share;
    size_t first = total * (unit % job->runs * job->cuts + first_cut) / (job->runs * job->cuts);
    size_t end = total * (unit % job->runs * job->cuts + end_cut) / (job->runs * job->cuts);
    if (first == end)
        return;
    gl_workspace *space = (gl_workspace *)job->cpu->workspaces + thread;
    add_up(job, unit / job->runs, first * share, (end - first) * share, space);

    const gl_product *band = &job->bands[unit / job->runs];
    size_t count = GL_MIN(end * PANEL, output_count(job->matrix)) - first * PANEL;
    const float *bias = band->bias ? band->bias + first * PANEL : NULL;
    for (size_t r = 0; r < band->rows; r++) {
        void *out = element_at(band->out, output_dtype(job), r * band->out_stride + first * PANEL);
        const float *sums = space->sums + r * sums_stride((end - first) * share);
        if (output_dtype(job) == GL_BF16)
            store_row(job, out, GL_BF16, sums, bias, band->activation, count);
        else
            store_row(job, out, GL_F32, sums, bias, band->activation, count);
    }
}

static void plan_tasks(multiplication *job) {
    size_t threads = gl_pool_threads(job->cpu->pool), tallest = 1;
    for (size_t i = 0; i < job->band_count; i++)
        tallest = GL_MAX(tallest, job->bands[i].rows);
    size_t share = panels_per_output(job->matrix), panels = panel_count(job->matrix);
    size_t panel_work = job->panel_bytes * GL_CEIL_DIV(tallest, job->pass_rows);
    size_t room = ((size_t)BAND_ROWS * SUMS_STRIDE / tallest - sums_stride(0)) / PANEL;
    size_t run = GL_MIN(GL_MAX(TASK_WORK / panel_work, RUN_PANELS), room);
    job->runs = GL_CEIL_DIV(panels / share, run / share);
    /* Give each thread as many units as the next, where they are few. */
    size_t units = job->band_count * job->runs;
    if (units < MOST_TAIL_CUTS * threads && job->band_count < threads)
        job->runs = GL_MIN(GL_ROUND_UP(units, threads) / job->band_count, panels / share);
    units = job->band_count * job->runs;
    size_t cuts =
        GL_MIN(panel_work * panels / job->runs / LEAST_TASK_WORK, panels / job->runs / MOST_PANELS);
    job->cuts = threads > 1 ? GL_MIN(GL_MAX(cuts, 1), MOST_TAIL_CUTS) : 1;
    job->whole_units = units - GL_MIN(units, threads);
}

static void run_bands(multiplication *job) {
    plan_tasks(job);
    for (size_t thread = 0; thread < gl_pool_threads(job->cpu->pool); thread++)
        ((gl_workspace *)job->cpu->workspaces)[thread].staged_band = 0;
    size_t cut_units = job->band_count * job->runs - job->whole_units;
    gl_pool_run(job->cpu->pool, job->whole_units + cut_units * job->cuts, multiply_task, job);
    job->band_count = 0;
}

/* A band that is staged whole is staged once for all its runs. */
static size_t tallest_band(const multiplication *job) {
    size_t passes = STAGED_ROWS / job->blocks / job->pass_rows, most = BAND_ROWS / job->pass_rows;
    bool fits = passes * job->pass_rows >= LEAST_BAND_ROWS;
    return (fits ? GL_MIN(passes, most) : most) * job->pass_rows;
}

void GL_PATH(multiply)(gl_cpu *cpu, const gl_matrix *matrix, const gl_product *products,
                       size_t count, gl_epilogue epilogue, float add_scale) {
    gl_product all_bands[MAX_BANDS];
    multiplication job = {.cpu = cpu,
                          .matrix = matrix,
                          .epilogue = epilogue,
                          .add_scale = add_scale,
                          .operand = operand_dtype(cpu->device.dtype, matrix->dtype),
                          .depth = matrix_depth(matrix, cpu->device.dtype),
                          .panel_bytes = packed_bytes(matrix->dtype, matrix->cols),
                          .bands = all_bands};
    job.pass_rows = rows_at_once(job.operand, matrix->dtype);
    job.blocks = GL_CEIL_DIV(matrix->cols, job.depth);
    for (size_t i = 0; i < count && matrix->rows && matrix->cols; i++) {
        gl_product rest = products[i];
        for (uint32_t bands = GL_CEIL_DIV(rest.rows, tallest_band(&job)); bands; bands--) {
            uint32_t rows =
                GL_MIN(GL_ROUND_UP(GL_CEIL_DIV(rest.rows, bands), job.pass_rows), rest.rows);
            job.bands[job.band_count] = rest;
            job.bands[job.band_count++].rows = rows;
            if (job.band_count == MAX_BANDS)
                run_bands(&job);
            if (rest.in_rows)
                rest.in_rows += rows;
            else
                rest.in = element_at(rest.in, cpu->device.dtype, rows * rest.in_stride);
            rest.out = element_at(rest.out, output_dtype(&job), rows * rest.out_stride);
            rest.rows -= rows;
        }
    }
    if (job.band_count)
        run_bands(&job);
}

void GL_PATH(matmul)(gl_device *device, gl_stream stream, const gl_matmul_op *op) {
    const gl_matrix *matrix = op->matrix;
    gl_product product = {.in = op->in,
                          .out = op->out,
                          .in_stride = matrix->cols,
                          .out_stride = output_count(matrix),
                          .rows = op->rows,
                          .bias = op->bias,
                          .activation = op->activation};
    GL_PATH(multiply)((gl_cpu *)device, matrix, &product, 1, op->epilogue, op->add_scale);
}
