#include "worker/context.h"

#include "base/memory.h"
#include "kernels/sampling_params.h"
#include "model/cost/costs.h"

/* The stages must cover the layers, and the workers the table's rows. */
static bool shares_are_valid(const gl_setup_message *setup, const gl_model_info *info) {
    uint64_t next_row = 0;
    uint32_t first_layer = 0, end_layer = 0;
    for (size_t rank = 0; rank < setup->n_shares; rank++) {
        const Gramline__Control__Share *share = setup->shares[rank];
        if (rank % ((size_t)setup->lanes * setup->tp_size) == 0) {
            first_layer = end_layer;
            end_layer = share->end_layer;
        }
        if (share->first_layer != first_layer || share->end_layer != end_layer ||
            first_layer > end_layer || share->first_table_row != next_row ||
            share->end_table_row < next_row)
            return false;
        next_row = share->end_table_row;
    }
    return next_row == info->table_rows && end_layer == info->layers;
}

static bool experts_are_valid(const gl_setup_message *setup, const gl_model_info *info) {
    bool valid = setup->expert_slots <= info->experts &&
                 (uint64_t)setup->expert_slots * setup->lanes * setup->tp_size >= info->experts &&
                 setup->n_experts ==
                     (size_t)info->layers * setup->lanes * setup->tp_size * setup->expert_slots;
    for (size_t i = 0; valid && i < setup->n_experts; i++) {
        int32_t expert = setup->experts[i];
        bool after_unused = i % setup->expert_slots > 0 && setup->experts[i - 1] < 0;
        valid = expert == -1 || ((uint32_t)expert < info->experts && !after_unused);
    }
    return valid;
}

gl_status gl_context_plan(gl_worker_context *ctx, gl_error *err) {
    const gl_setup_message *setup = ctx->setup;
    gl_grid grid = ctx->grid = (gl_grid){setup->stages, setup->lanes, setup->tp_size};
    if (grid.tp_size > GL_MAX_TP_SIZE || gl_stage_workers(grid) > GL_MAX_STAGE_WORKERS ||
        setup->n_hosts != setup->n_shares || setup->n_shares != gl_job_place(ctx->job).workers ||
        setup->n_shares != gl_grid_workers(grid) || setup->max_batch_tokens == 0 ||
        !shares_are_valid(setup, &ctx->model->info) || !experts_are_valid(setup, &ctx->model->info))
        return gl_fail(err, GL_FAILED_PRECONDITION,
                       "the layout does not match this job, or this host's copy of %s",
                       setup->model);
    const Gramline__Control__Share *share = setup->shares[ctx->rank];
    ctx->tables = gl_tables_of_layers(&ctx->model->info, share->first_layer, share->end_layer);
    gl_grid_place place = gl_grid_place_of(grid, ctx->rank);
    uint32_t first_rank = place.stage * gl_stage_workers(grid);
    size_t earlier_slots =
        (size_t)share->first_layer * gl_stage_workers(grid) * setup->expert_slots;
    ctx->plan = (gl_stage_plan){.embedding = place.stage == 0,
                                .head = place.stage == setup->stages - 1,
                                .first_layer = share->first_layer,
                                .end_layer = share->end_layer,
                                .experts = setup->n_experts ? setup->experts + earlier_slots : NULL,
                                .expert_slots = setup->expert_slots,
                                .first_rank = first_rank,
                                .lane = place.lane,
                                .lanes = setup->lanes,
                                .tp_rank = place.tp_rank,
                                .tp_size = grid.tp_size,
                                .hosts = setup->hosts + first_rank,
                                .rows = setup->max_batch_tokens};
    ctx->plan.draft_layer = ctx->plan.head && setup->draft_layer;
    return GL_OK;
}

static bool in_vocabulary(const int32_t *ids, size_t count, uint32_t vocab) {
    bool inside = true;
    for (size_t i = 0; i < count; i++)
        inside &= (uint32_t)ids[i] < vocab;
    return inside;
}

static bool sampling_is_valid(const gl_worker_context *ctx, const gl_span_message *span) {
    const gl_sampling_message *sampling = span->sampling;
    uint32_t vocab = ctx->model->info.vocab;
    return sampling->params.len == sizeof(gl_sampling_params) &&
           sampling->top_logprobs <= GL_MIN(vocab, GL_MAX_TOP_LOGPROBS) &&
           sampling->n_seen_tokens == sampling->n_seen_generated &&
           sampling->n_seen_tokens <= GL_MIN(vocab, ctx->setup->max_context) &&
           in_vocabulary(sampling->seen_tokens, sampling->n_seen_tokens, vocab) &&
           sampling->n_biased_tokens == sampling->n_biases &&
           in_vocabulary(sampling->biased_tokens, sampling->n_biases, vocab);
}

/* A worker is not sent the `sampling` of another lane's spans. */
static bool drafts_are_valid(const gl_worker_context *ctx, const gl_span_message *span, bool own) {
    uint32_t most = GL_MAX(span->drafts, span->next_drafts);
    return most <= GL_MIN(ctx->setup->max_drafts, GL_MAX_DRAFTS) &&
           (most == 0 || span->sampling || !own) &&
           (span->next_drafts == 0 || ctx->setup->draft_layer) &&
           (span->drafts == 0 ||
            (span->n_tokens == 1 + span->drafts && span->n_scored_tokens == 0)) &&
           span->next_token < ctx->model->info.vocab;
}

static bool span_is_valid(const gl_worker_context *ctx, const gl_span_message *span, bool own) {
    const gl_model_info *info = &ctx->model->info;
    size_t end = gl_span_reach(span);
    return span->n_tokens > 0 && drafts_are_valid(ctx, span, own) &&
           end <= ctx->setup->max_context && span->lora <= ctx->setup->n_loras &&
           (!own || span->n_pages >= GL_CEIL_DIV(end, GL_PAGE_TOKENS)) &&
           span->n_history >= GL_MIN(span->first_position, info->history) &&
           span->n_scored_tokens + (span->sampling != NULL) <= span->n_tokens &&
           span->scored_top_logprobs <= GL_MIN(info->vocab, GL_MAX_TOP_LOGPROBS) &&
           in_vocabulary(span->tokens, span->n_tokens, info->vocab) &&
           in_vocabulary(span->history, span->n_history, info->vocab) &&
           in_vocabulary(span->scored_tokens, span->n_scored_tokens, info->vocab) &&
           (!span->sampling || sampling_is_valid(ctx, span));
}

/* A lone sequence is scheduled even if its biases take it beyond what a step's sequences share. */
uint64_t gl_context_most_seen_tokens(const gl_worker_context *ctx) {
    const gl_model_info *info = &ctx->model->info;
    uint32_t context = ctx->setup->max_context;
    uint64_t shared = gl_most_seen_tokens(info, ctx->setup->max_sequences, context);
    uint64_t lone = gl_most_seen_tokens(info, 1, context) + GL_MIN(info->vocab, GL_MAX_BIASES);
    return GL_MAX(shared, lone);
}

gl_status gl_context_check_step(const gl_worker_context *ctx, const gl_step_message *step,
                                gl_error *err) {
    if (step->n_lanes != ctx->plan.lanes)
        return gl_fail(err, GL_INTERNAL, "a step has %zu lanes, not %u", step->n_lanes,
                       ctx->plan.lanes);
    for (size_t i = 0; i < step->n_lanes; i++) {
        const gl_lane_message *lane = step->lanes[i];
        size_t seen = 0, masks = 0;
        for (size_t j = 0; j < lane->n_spans; j++) {
            const gl_span_message *span = lane->spans[j];
            if (!span_is_valid(ctx, span, i == ctx->plan.lane))
                return gl_fail(err, GL_INTERNAL, "span %zu of a step's lane %zu is invalid", j, i);
            seen += span->sampling ? span->sampling->n_seen_tokens + span->sampling->n_biases : 0;
            masks += gl_masked_rows(span);
        }
        gl_lane_size size = gl_size_of_lane(lane);
        if (size.rows > ctx->plan.rows || size.sequences > ctx->setup->max_sequences ||
            seen > gl_context_most_seen_tokens(ctx) ||
            masks > (step->masked ? GL_MAX_LOGIT_ROWS : 0))
            return gl_fail(err, GL_INTERNAL, "lane %zu of a step is too large", i);
    }
    for (size_t i = 0; i < step->n_ahead; i++)
        if (!span_is_valid(ctx, step->ahead[i], false) || step->ahead[i]->n_tokens > ctx->plan.rows)
            return gl_fail(err, GL_INTERNAL, "span %zu that a step reads ahead is invalid", i);
    return GL_OK;
}
