#include "worker/step/step_input.h"

#include <assert.h>
#include <stdlib.h>

#include "base/memory.h"
#include "kernels/sampling_params.h"

enum { ALIGNMENT = 16 };

static_assert(sizeof(gl_token_bias) == sizeof(gl_seen_token), "both are counted in one list");

/* Rounds a number of rows up to one of 1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192 and so on, so
 * that few graphs cover all decode steps. */
static uint32_t bucket_of(uint32_t rows) {
    uint32_t power = 1;
    while (power < rows)
        power *= 2;
    return power >= 32 && rows <= power / 4 * 3 ? power / 4 * 3 : power;
}

static void find_shape(gl_step_shape *shape, const gl_worker_context *ctx,
                       const gl_step_message *step) {
    uint32_t most = 0;
    shape->decode = true;
    shape->has_lora = false;
    shape->samples = 0;
    for (uint32_t lane = 0; lane < ctx->plan.lanes; lane++) {
        uint32_t rows = 0;
        for (size_t i = 0; i < step->lanes[lane]->n_spans; i++) {
            const gl_span_message *span = step->lanes[lane]->spans[i];
            rows += (uint32_t)span->n_tokens;
            shape->decode &= span->n_tokens == 1 && span->n_scored_tokens == 0;
            if (lane != ctx->plan.lane)
                continue;
            shape->samples += (uint32_t)span->n_scored_tokens + (span->sampling != NULL);
            shape->has_lora |= span->lora != 0;
        }
        shape->lane_rows[lane] = rows;
        most = GL_MAX(most, rows);
    }
    shape->padded = shape->decode && ctx->setup->graphs && ctx->device->begin_graph;
    for (uint32_t lane = 0; shape->padded && lane < ctx->plan.lanes; lane++)
        shape->lane_rows[lane] = GL_MIN(bucket_of(most), ctx->plan.rows);
    shape->rows = shape->lane_rows[ctx->plan.lane];
    shape->samples = !ctx->plan.head ? 0 : shape->decode ? shape->rows : shape->samples;
}

static void *take(uintptr_t *next, size_t count, size_t size) {
    void *array = (void *)*next;
    *next += GL_ROUND_UP(count * size, ALIGNMENT);
    return array;
}

/* Places the arrays from `base` on. `table_index` comes first because it may be uploaded later than
 * the rest, and `lists` last because only its size is not fixed by the shape. */
static gl_step_arrays lay_out(const gl_worker_context *ctx, void *base, uint32_t rows,
                              uint32_t samples) {
    uintptr_t next = (uintptr_t)base;
    gl_step_arrays arrays;
    arrays.table_index = take(&next, (size_t)rows * ctx->tables.count, sizeof(int32_t));
    arrays.tokens = take(&next, rows, sizeof(int32_t));
    arrays.positions = take(&next, rows, sizeof(int32_t));
    arrays.page_starts = take(&next, rows, sizeof(int32_t));
    arrays.state_slots = take(&next, rows, sizeof(int32_t));
    arrays.loras = take(&next, rows, sizeof(int32_t));
    arrays.sample_rows = take(&next, samples, sizeof(int32_t));
    arrays.sampling = take(&next, samples, sizeof(gl_sampling));
    arrays.lists = (void *)next;
    return arrays;
}

gl_status gl_step_input_init(gl_step_input *input, const gl_worker_context *ctx, gl_error *err) {
    uint32_t rows = ctx->plan.rows, context = ctx->setup->max_context;
    size_t spans = GL_MIN(ctx->setup->max_sequences, rows);
    *input = (gl_step_input){.ctx = ctx, .spans = gl_alloc(spans, sizeof *input->spans)};
    size_t seen = ctx->plan.head ? gl_context_most_seen_tokens(ctx) : 0;
    size_t page_bytes = GL_CEIL_DIV((size_t)context, GL_PAGE_TOKENS) * sizeof(int32_t);
    /* Each span may lose the size of a seen token to alignment. */
    size_t bytes = (uintptr_t)lay_out(ctx, NULL, rows, rows).lists + spans * page_bytes +
                   (seen + spans) * sizeof(gl_seen_token);
    GL_TRY(ctx->device->allocate_pinned(ctx->device, bytes, (void **)&input->pinned, err));
    return ctx->device->allocate(ctx->device, bytes, (void **)&input->uploaded, err);
}

void gl_step_input_free(gl_step_input *input) {
    free(input->spans);
}

/* How far the arrays are filled. */
typedef struct {
    const gl_step_arrays *arrays;
    uint32_t rows, samples;
    size_t list_bytes;
} filling;

static void add_sample(filling *fill, uint32_t row, gl_sampling sampling) {
    fill->arrays->sample_rows[fill->samples] = (int32_t)row;
    fill->arrays->sampling[fill->samples++] = sampling;
}

/* Returns a sampling row that only reports the log-probability of `token`. It also fills the rows
 * of a decode step whose sample nobody wants. */
static gl_sampling scoring(int32_t token, uint32_t top_logprobs) {
    return (gl_sampling){.forced_token = token,
                         .params = {.top_p = 1, .repetition_penalty = 1},
                         .top_logprobs = top_logprobs};
}

/* Makes the kernel's row for a sampled token, with its seen tokens and biases in `lists`. */
static void add_sampled_row(filling *fill, uint32_t row, const gl_sampling_message *wanted) {
    size_t start = GL_CEIL_DIV(fill->list_bytes, sizeof(gl_seen_token));
    gl_seen_token *seen = (gl_seen_token *)fill->arrays->lists + start;
    for (size_t i = 0; i < wanted->n_seen_tokens; i++)
        seen[i] = (gl_seen_token){wanted->seen_tokens[i], wanted->seen_generated[i]};
    size_t bias_start = start + wanted->n_seen_tokens;
    gl_token_bias *biases = (gl_token_bias *)fill->arrays->lists + bias_start;
    for (size_t i = 0; i < wanted->n_biases; i++)
        biases[i] = (gl_token_bias){wanted->biased_tokens[i], wanted->biases[i]};
    fill->list_bytes = (bias_start + wanted->n_biases) * sizeof *seen;
    uint32_t position = (uint32_t)fill->arrays->positions[row];
    gl_sampling_params params;
    memcpy(&params, wanted->params.data, sizeof params);
    add_sample(fill, row,
               (gl_sampling){.forced_token = -1,
                             .random = gl_row_random(wanted->seed, position),
                             .params = params,
                             .seen_start = (uint32_t)start,
                             .seen_count = (uint32_t)wanted->n_seen_tokens,
                             .top_logprobs = wanted->top_logprobs,
                             .bias_start = (uint32_t)bias_start,
                             .bias_count = (uint32_t)wanted->n_biases});
}

static gl_status add_rows(filling *fill, const gl_span_message *span, uint32_t kv_pages,
                          gl_span *added, gl_error *err) {
    const gl_step_arrays *arrays = fill->arrays;
    *added = (gl_span){.first_row = fill->rows,
                       .rows = (uint32_t)span->n_tokens,
                       .first_position = span->first_position,
                       .page_start = (uint32_t)(fill->list_bytes / sizeof(int32_t))};
    size_t page_count = GL_CEIL_DIV(span->first_position + span->n_tokens, GL_PAGE_TOKENS);
    int32_t *pages = (int32_t *)arrays->lists + added->page_start;
    for (size_t i = 0; i < page_count; i++) {
        pages[i] = span->pages[i];
        if ((uint32_t)pages[i] >= kv_pages)
            return gl_fail(err, GL_INTERNAL, "a step names page %d of %u", pages[i], kv_pages);
    }
    fill->list_bytes += page_count * sizeof *pages;
    for (uint32_t i = 0; i < added->rows; i++, fill->rows++) {
        arrays->tokens[fill->rows] = span->tokens[i];
        arrays->positions[fill->rows] = (int32_t)(span->first_position + i);
        arrays->page_starts[fill->rows] = (int32_t)added->page_start;
        arrays->state_slots[fill->rows] = (int32_t)span->state_slot;
        arrays->loras[fill->rows] = (int32_t)span->lora;
    }
    return GL_OK;
}

/* Adds a row that only fills a bucket. Its position of -1 keeps it out of the caches. */
static void add_padding(filling *fill) {
    const gl_step_arrays *arrays = fill->arrays;
    arrays->tokens[fill->rows] = arrays->positions[fill->rows] = -1;
    arrays->page_starts[fill->rows] = arrays->state_slots[fill->rows] = 0;
    arrays->loras[fill->rows] = 0;
    fill->rows++;
}

gl_status gl_step_input_fill(gl_step_input *input, const gl_step_message *step, uint32_t kv_pages,
                             gl_error *err) {
    const gl_worker_context *ctx = input->ctx;
    const gl_lane_message *lane = step->lanes[ctx->plan.lane];
    gl_step_shape *shape = &input->shape;
    find_shape(shape, ctx, step);
    input->host = lay_out(ctx, input->pinned, shape->rows, shape->samples);
    input->device = lay_out(ctx, input->uploaded, shape->rows, shape->samples);
    filling fill = {.arrays = &input->host};
    for (size_t i = 0; i < lane->n_spans; i++) {
        const gl_span_message *span = lane->spans[i];
        uint32_t first = fill.rows;
        GL_TRY(add_rows(&fill, span, kv_pages, &input->spans[i], err));
        if (!ctx->plan.head)
            continue;
        for (uint32_t j = 0; j < span->n_scored_tokens; j++)
            add_sample(&fill, first + j,
                       scoring(span->scored_tokens[j], span->scored_top_logprobs));
        if (span->sampling)
            add_sampled_row(&fill, fill.rows - 1, span->sampling);
        else if (shape->decode)
            add_sample(&fill, first, scoring(0, 0));
    }
    while (fill.rows < shape->rows)
        add_padding(&fill);
    while (fill.samples < shape->samples)
        add_sample(&fill, fill.samples, scoring(0, 0));
    input->bytes = (size_t)((char *)input->host.lists - input->pinned) + fill.list_bytes;
    return GL_OK;
}
