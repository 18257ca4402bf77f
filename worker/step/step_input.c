#include "worker/step/step_input.h"

#include <assert.h>
#include <stdlib.h>

#include "base/memory.h"
#include "kernels/sampling_params.h"
#include "model/cost/costs.h"

enum { ALIGNMENT = 16 };

static_assert(sizeof(gl_token_bias) == sizeof(gl_seen_token), "both are counted in one list");

/* Returns gl_batch's span_rows for a lane's decode step: the mean, rounded to a power of two, so
 * that few graphs cover all mixes of drafts. */
static uint32_t typical_span_rows(uint32_t rows, size_t spans) {
    uint32_t power = 1;
    while (rows > spans && 2 * (size_t)rows >= 3 * spans * power)
        power *= 2;
    return rows > spans ? power : 0;
}

static void find_shape(gl_step_shape *shape, const gl_worker_context *ctx,
                       const gl_step_message *step) {
    uint32_t most = 0;
    bool any_lora = false;
    shape->decode = true;
    shape->has_lora = false;
    shape->awaits_masks = step->masked && ctx->plan.head;
    shape->samples = 0;
    for (uint32_t lane = 0; lane < ctx->plan.lanes; lane++) {
        gl_lane_size size = gl_size_of_lane(step->lanes[lane]);
        shape->decode &= size.prompts == 0;
        any_lora |= size.loras > 0;
        shape->lane_rows[lane] = size.rows;
        most = GL_MAX(most, size.rows);
    }
    for (size_t i = 0; i < step->lanes[ctx->plan.lane]->n_spans; i++) {
        const gl_span_message *span = step->lanes[ctx->plan.lane]->spans[i];
        shape->samples += (uint32_t)span->n_scored_tokens + gl_sampled_rows(span);
        shape->has_lora |= span->lora != 0;
    }
    shape->span_rows = shape->decode ? typical_span_rows(shape->lane_rows[ctx->plan.lane],
                                                         step->lanes[ctx->plan.lane]->n_spans)
                                     : 0;
    /* A graph fixes the kernels and their sizes, so it cannot cut a batch by LoRA. Lanes that
     * exchange rows must all replay one, or none. */
    shape->padded = shape->decode && ctx->setup->graphs && ctx->device->begin_graph &&
                    !(any_lora && ctx->model->info.split_by_lora);
    for (uint32_t lane = 0; shape->padded && lane < ctx->plan.lanes; lane++)
        shape->lane_rows[lane] = GL_MIN(gl_bucket_of(most), ctx->plan.rows);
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
    arrays.masks = NULL;
    return arrays;
}

gl_status gl_step_input_init(gl_step_input *input, const gl_worker_context *ctx, gl_error *err) {
    uint32_t rows = ctx->plan.rows, context = ctx->setup->max_context;
    size_t spans = GL_MIN(ctx->setup->max_sequences, rows);
    *input = (gl_step_input){.ctx = ctx, .spans = gl_alloc(spans, sizeof *input->spans)};
    size_t seen = ctx->plan.head ? gl_context_most_seen_tokens(ctx) : 0;
    size_t row_lists = ctx->plan.head ? gl_row_list_bytes(&ctx->model->info, rows) : 0;
    size_t page_bytes = GL_CEIL_DIV((size_t)context, GL_PAGE_TOKENS) * sizeof(int32_t);
    /* Each span may lose the size of a seen token to alignment. */
    size_t bytes = (uintptr_t)lay_out(ctx, NULL, rows, rows).lists + spans * page_bytes +
                   (seen + spans) * sizeof(gl_seen_token) + row_lists;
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
    uint32_t mask_words;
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

/* Adds `count` items to the lists. It returns them, and in `start` their place counted in items. */
static void *extend_lists(filling *fill, size_t count, size_t size, uint32_t *start) {
    *start = (uint32_t)GL_CEIL_DIV(fill->list_bytes, size);
    fill->list_bytes = (*start + count) * size;
    return (char *)fill->arrays->lists + *start * size;
}

static size_t place_of(int32_t token, const gl_seen_token *list, size_t count) {
    size_t place = 0;
    while (place < count && list[place].token != token)
        place++;
    return place;
}

/* These are the seen tokens that are among a span's drafts, as the next row is to have them. */
typedef struct {
    gl_seen_token tokens[GL_MAX_DRAFTS];
    size_t count;
} drafted_tokens;

static void count_draft(drafted_tokens *own, int32_t token) {
    size_t place = place_of(token, own->tokens, own->count);
    if (place == own->count)
        own->tokens[own->count++] = (gl_seen_token){token, 0};
    own->tokens[place].generated++;
}

/* Lists the seen tokens that are the same for all rows, and leaves the others in `own`. */
static void share_seen_tokens(filling *fill, const gl_sampling_message *wanted,
                              const int32_t *drafts, size_t draft_count, gl_sampling *rule,
                              drafted_tokens *own) {
    gl_seen_token *seen =
        extend_lists(fill, wanted->n_seen_tokens, sizeof *seen, &rule->seen_start);
    for (size_t i = 0; i < wanted->n_seen_tokens; i++) {
        gl_seen_token token = {wanted->seen_tokens[i], wanted->seen_generated[i]};
        bool drafted = false;
        for (size_t j = 0; j < draft_count; j++)
            drafted |= drafts[j] == token.token;
        if (!drafted)
            seen[rule->seen_count++] = token;
        else if (place_of(token.token, own->tokens, own->count) == own->count)
            own->tokens[own->count++] = token;
    }
}

/* Makes the kernel's rows for the sampled tokens of the span that was added last. */
static void add_sampled_rows(filling *fill, const gl_span_message *span, size_t mask_words) {
    const gl_sampling_message *wanted = span->sampling;
    gl_sampling rule = {.forced_token = -1,
                        .top_logprobs = wanted->top_logprobs,
                        .bias_count = (uint32_t)wanted->n_biases,
                        .masked = wanted->masked};
    memcpy(&rule.params, wanted->params.data, sizeof rule.params);
    bool penalized = gl_has_penalty(&rule.params);
    const int32_t *drafts = span->tokens + span->n_tokens - span->drafts;
    drafted_tokens own = {0};
    share_seen_tokens(fill, wanted, drafts, span->drafts, &rule, &own);
    gl_token_bias *biases = extend_lists(fill, wanted->n_biases, sizeof *biases, &rule.bias_start);
    for (size_t i = 0; i < wanted->n_biases; i++)
        biases[i] = (gl_token_bias){wanted->biased_tokens[i], wanted->biases[i]};
    for (uint32_t i = 0, row = fill->rows - 1 - span->drafts; row < fill->rows; i++, row++) {
        if (i > 0 && penalized)
            count_draft(&own, drafts[i - 1]);
        memcpy(extend_lists(fill, own.count, sizeof *own.tokens, &rule.own_seen_start), own.tokens,
               own.count * sizeof *own.tokens);
        rule.own_seen_count = (uint32_t)own.count;
        rule.random = gl_row_random(wanted->seed, (uint32_t)fill->arrays->positions[row]);
        rule.mask_start = fill->mask_words;
        fill->mask_words += rule.masked ? (uint32_t)mask_words : 0;
        add_sample(fill, row, rule);
    }
}

static gl_status add_rows(filling *fill, const gl_span_message *span, uint32_t kv_pages,
                          gl_span *added, gl_error *err) {
    const gl_step_arrays *arrays = fill->arrays;
    *added = (gl_span){.first_row = fill->rows,
                       .rows = (uint32_t)span->n_tokens,
                       .first_position = span->first_position,
                       .page_start = (uint32_t)(fill->list_bytes / sizeof(int32_t))};
    size_t page_count = GL_CEIL_DIV(gl_span_reach(span), GL_PAGE_TOKENS);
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
            add_sampled_rows(&fill, span, gl_mask_words(&ctx->model->info));
        else if (shape->decode)
            add_sample(&fill, first, scoring(0, 0));
    }
    while (fill.rows < shape->rows)
        add_padding(&fill);
    while (fill.samples < shape->samples)
        add_sample(&fill, fill.samples, scoring(0, 0));
    input->bytes = (size_t)((char *)input->host.lists - input->pinned) + fill.list_bytes;
    input->host.masks = (uint32_t *)(input->pinned + input->bytes);
    input->device.masks = (uint32_t *)(input->uploaded + input->bytes);
    input->mask_bytes = fill.mask_words * sizeof(uint32_t);
    return GL_OK;
}
