/* matmul.c: cuts matrix products into tasks and blocks.
 *
 * A few rows are bound by memory, and read several distant panels at once: a core gets more
 * bandwidth from several streams than from one. More rows take one block of weights at a time, and
 * fetch the next behind the arithmetic.
 *
 * Inputs are staged once. A thread stages a band for itself if all of it stays in its L2 cache.
 * Larger bands are staged by all the threads first, and then pass through that cache in slabs. */
#include "kernels/cpu/simd/curves.h"
#include "kernels/cpu/simd/ops.h"

enum {
    MAX_BANDS = 128,
    LEAST_BAND_ROWS = HAS_AMX ? 160 : 48, /* with which a pass over the weights costs little */
    SLAB_ROWS = 32, /* of blocks, where a band is taken in parts: about what the L1 cache holds */
    /* Work counts the bytes of weights, times the tiles that pass over them. */
    TASK_WORK = 512 << 10,
    LEAST_TASK_WORK = 256 << 10,
    MOST_TAIL_CUTS = 4,
    STAGING_TASK_ROWS = 16,
    OUTPUT_ROWS_AHEAD = 2,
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
    size_t *starts; /* of each band and of the end, among the staged rows of all the bands */
    bool shares_inputs;
    size_t band_count, runs, whole_units, cuts;
} multiplication;

static gl_dtype output_dtype(const multiplication *job) {
    return job->epilogue == GL_STORE_ACT ? job->cpu->device.dtype : GL_F32;
}

static size_t sums_stride(size_t panels) {
    return panels * PANEL + SUMS_STRIDE - RUN_COLUMNS;
}

/* A slab is some columns of a staged band, and the panels that they meet. */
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

/* AMX's bands are sized for a whole L2 cache. */
static size_t most_whole_rows(const multiplication *job) {
    return (HAS_AMX && job->cpu->shares_caches ? STAGED_ROWS / 2 : STAGED_ROWS) / job->blocks;
}

static bool fits_whole(const multiplication *job, const gl_product *band) {
    return band->rows <= most_whole_rows(job);
}

/* Rows that are too many to meet two panels at once, as those of a span with drafts, may still be
 * bound by memory. So two distant panels take turns, and each turn fetches half of both their next
 * blocks. It returns how many panels it has done. */
static size_t multiply_in_turns(const multiplication *job, const slab *part) {
    const gl_matrix *matrix = job->matrix;
    size_t rows = part->band->rows, rounds = part->panel_count / 2;
    if (rows >= TILE_ROWS || uses_amx(job->operand, matrix->dtype) ||
        streams_panels(job->operand, matrix->dtype, rows, 2) || !fits_whole(job, part->band))
        return 0;
    gl_block block = {.in_dtype = job->operand,
                      .panel_dtype = matrix->dtype,
                      .rows = rows,
                      .sums_stride = sums_stride(part->panel_count),
                      .next_spacing = rounds * job->panel_bytes};
    for (size_t round = 0; round < rounds; round++) {
        const char *weights = part->panels + round * job->panel_bytes;
        block.in = part->staged;
        for (size_t col = 0; col < matrix->cols; col += job->depth) {
            size_t cols = GL_MIN(job->depth, matrix->cols - col);
            block.steps = words_in(cols, matrix->dtype);
            block.resume = col > 0;
            block.next_bytes = packed_bytes(matrix->dtype, cols);
            for (size_t turn = 0; turn < 2; turn++) {
                block.panel = weights + turn * block.next_spacing;
                block.sums = part->sums + (round + turn * rounds) * PANEL;
                block.next =
                    weights + packed_bytes(matrix->dtype, job->depth) + turn * block.next_bytes / 2;
                multiply_block(&block);
            }
            block.in += rows * STAGED_STRIDE;
            weights += block.next_bytes;
        }
    }
    return 2 * rounds;
}

static void multiply_slab(const multiplication *job, const slab *part) {
    size_t done = multiply_in_turns(job, part);
    for (size_t together = MOST_PANELS; together; together /= 2) {
        if (together > 1 &&
            !streams_panels(job->operand, job->matrix->dtype, part->band->rows, together))
            continue;
        size_t rounds = (part->panel_count - done) / together;
        for (size_t round = 0; round < rounds; round++)
            multiply_panels(job, part, done + round, together, rounds);
        done += rounds * together;
    }
}

static char *shared_band(const multiplication *job, size_t band) {
    return job->cpu->staged_inputs + job->starts[band] * job->blocks * STAGED_STRIDE;
}

static void stage_shared_rows(void *context, size_t task, uint32_t thread) {
    const multiplication *job = context;
    size_t first = task * STAGING_TASK_ROWS, end = first + STAGING_TASK_ROWS;
    for (size_t i = 0; i < job->band_count && job->starts[i] < end; i++) {
        size_t start = job->starts[i];
        if (job->starts[i + 1] > first)
            GL_PATH(stage_inputs)
        (shared_band(job, i), &job->bands[i], job->cpu->device.dtype, job->matrix,
         GL_MAX(first, start) - start, GL_MIN(end, job->starts[i + 1]) - start);
    }
}

static void add_up(const multiplication *job, size_t band_index, size_t first_panel, size_t panels,
                   gl_workspace *space) {
    const gl_matrix *matrix = job->matrix;
    const gl_product *band = &job->bands[band_index];
    if (!job->shares_inputs && space->staged_band != 1 + band_index) {
        GL_PATH(stage_inputs)(space->staged, band, job->cpu->device.dtype, matrix, 0, band->rows);
        space->staged_band = 1 + band_index;
    }
    slab part = {.staged = job->shares_inputs ? shared_band(job, band_index) : space->staged,
                 .panels = panel_at(matrix, band->group, first_panel),
                 .sums = space->sums,
                 .band = band,
                 .panel_count = panels};
    size_t blocks = fits_whole(job, band) ? job->blocks : GL_MAX(SLAB_ROWS / band->rows, 1);
    for (size_t done = 0; done < job->blocks; done += blocks) {
        part.first_col = done * job->depth;
        part.end_col = GL_MIN((done + blocks) * job->depth, matrix->cols);
        multiply_slab(job, &part);
        part.staged += blocks * band->rows * STAGED_STRIDE;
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

/* Fetches a later row of the output, because a run's rows lie too far apart for the CPU to guess.
 */
INLINE void fetch_outputs(const multiplication *job, const void *out, const gl_product *band,
                          size_t row, size_t count) {
    if (row + OUTPUT_ROWS_AHEAD >= band->rows)
        return;
    const char *later = element_at(out, output_dtype(job), OUTPUT_ROWS_AHEAD * band->out_stride);
    for (size_t at = 0; at < count * gl_dtype_size(output_dtype(job)); at += GL_CACHE_LINE)
        __builtin_prefetch(later + at, 1);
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
        fetch_outputs(job, out, band, r, count);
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
    if (!job->band_count)
        return;
    plan_tasks(job);
    for (size_t thread = 0; thread < gl_pool_threads(job->cpu->pool); thread++)
        ((gl_workspace *)job->cpu->workspaces)[thread].staged_band = 0;
    if (job->shares_inputs)
        gl_pool_run(job->cpu->pool, GL_CEIL_DIV(job->starts[job->band_count], STAGING_TASK_ROWS),
                    stage_shared_rows, job);
    size_t cut_units = job->band_count * job->runs - job->whole_units;
    gl_pool_run(job->cpu->pool, job->whole_units + cut_units * job->cuts, multiply_task, job);
    job->band_count = 0;
    job->shares_inputs = false;
}

static size_t most_shared_rows(const multiplication *job) {
    return GL_STAGED_INPUT_BYTES / STAGED_STRIDE / job->blocks;
}

/* Runs the bands so far first, if there is no room for one more. */
static void add_band(multiplication *job, gl_product band) {
    if (job->band_count == MAX_BANDS ||
        job->starts[job->band_count] + band.rows > most_shared_rows(job))
        run_bands(job);
    job->shares_inputs |= !fits_whole(job, &band);
    job->bands[job->band_count] = band;
    job->starts[job->band_count + 1] = job->starts[job->band_count] + band.rows;
    job->band_count++;
}

/* A band that fits whole is the best, unless it would be too low. */
static size_t tallest_band(const multiplication *job) {
    size_t passes = most_whole_rows(job) / job->pass_rows, most = BAND_ROWS / job->pass_rows;
    bool fits = passes * job->pass_rows >= LEAST_BAND_ROWS;
    assert(most_shared_rows(job) > 0);
    return GL_MIN((fits ? GL_MIN(passes, most) : most) * job->pass_rows, most_shared_rows(job));
}

void GL_PATH(multiply)(gl_cpu *cpu, const gl_matrix *matrix, const gl_product *products,
                       size_t count, gl_epilogue epilogue, float add_scale) {
    gl_product all_bands[MAX_BANDS];
    size_t starts[MAX_BANDS + 1];
    starts[0] = 0;
    multiplication job = {.cpu = cpu,
                          .matrix = matrix,
                          .epilogue = epilogue,
                          .add_scale = add_scale,
                          .operand = operand_dtype(cpu->device.dtype, matrix->dtype),
                          .depth = matrix_depth(matrix, cpu->device.dtype),
                          .panel_bytes = packed_bytes(matrix->dtype, matrix->cols),
                          .bands = all_bands,
                          .starts = starts};
    job.pass_rows = rows_at_once(job.operand, matrix->dtype);
    job.blocks = GL_CEIL_DIV(matrix->cols, job.depth);
    for (size_t i = 0; i < count && matrix->rows && matrix->cols; i++) {
        gl_product rest = products[i];
        size_t tallest = tallest_band(&job);
        while (rest.rows) {
            size_t even = GL_CEIL_DIV(rest.rows, GL_CEIL_DIV(rest.rows, tallest));
            size_t rows = GL_MIN(GL_ROUND_UP(even, job.pass_rows), GL_MIN(rest.rows, tallest));
            gl_product band = rest;
            band.rows = rows;
            add_band(&job, band);
            if (rest.in_rows)
                rest.in_rows += rows;
            else
                rest.in = element_at(rest.in, cpu->device.dtype, rows * rest.in_stride);
            rest.out = element_at(rest.out, output_dtype(&job), rows * rest.out_stride);
            rest.rows -= rows;
        }
    }
    run_bands(&job);
}

void GL_PATH(matmul)(gl_device *device, gl_stream stream, const gl_matmul_op *op) {
    const gl_matrix *matrix = op->matrix;
    gl_product product = {.in = op->in,
                          .out = op->out,
                          .in_stride = matrix->cols,
                          .out_stride = gl_stride_or(op->out_stride, output_count(matrix)),
                          .rows = op->rows,
                          .bias = op->bias,
                          .activation = op->activation};
    GL_PATH(multiply)((gl_cpu *)device, matrix, &product, 1, op->epilogue, op->add_scale);
}
