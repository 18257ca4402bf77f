#include "worker/step/state_pool.h"

#include <stdlib.h>

#include "base/memory.h"

enum { SLOT_ALIGNMENT = 64 };

gl_status gl_state_pool_init(gl_state_pool *pool, const gl_worker_context *ctx, uint32_t slots,
                             uint64_t slot_bytes, gl_error *err) {
    size_t most_pieces = (size_t)ctx->plan.rows + 1; /* all but the last have a row */
    slot_bytes = GL_ROUND_UP(slot_bytes, SLOT_ALIGNMENT);
    *pool = (gl_state_pool){.device = ctx->device,
                            .state.slot_stride = slot_bytes / sizeof(float),
                            .slots = slots,
                            .pieces = gl_alloc(most_pieces, sizeof *pool->pieces),
                            .piece_spans = gl_alloc(most_pieces, sizeof *pool->piece_spans)};
    if (slot_bytes > 0 && ctx->device->allocate(ctx->device, slots * slot_bytes,
                                                (void **)&pool->state.values, err) != GL_OK)
        return gl_fail_within(err, "%u slots of recurrent state", slots);
    return GL_OK;
}

void gl_state_pool_free(gl_state_pool *pool) {
    free(pool->pieces);
    free(pool->piece_spans);
}

static bool span_is_valid(const gl_state_pool *pool, const gl_span_message *span) {
    uint32_t done = 0;
    for (size_t i = 0; i < span->n_snapshots; done = span->snapshots[i++]->tokens)
        if (span->snapshots[i]->tokens <= done || span->snapshots[i]->slot >= pool->slots)
            return false;
    return done <= span->n_tokens && (span->state_slot < pool->slots || !pool->state.values);
}

gl_status gl_state_pool_check(const gl_state_pool *pool, const gl_lane_message *lane,
                              gl_error *err) {
    bool valid = true;
    for (size_t i = 0; i < lane->n_spans; i++)
        valid &= span_is_valid(pool, lane->spans[i]);
    for (size_t i = 0; i < lane->n_state_copies; i++)
        valid &= GL_MAX(lane->state_copies[i]->from, lane->state_copies[i]->to) < pool->slots;
    return valid ? GL_OK
                 : gl_fail(err, GL_INTERNAL, "a step misuses the %u state slots", pool->slots);
}

static void copy_slot(const gl_state_pool *pool, uint32_t from, uint32_t to) {
    gl_state state = pool->state;
    if (state.values)
        pool->device->copy(pool->device, GL_STREAM_MAIN, state.values + to * state.slot_stride,
                           state.values + from * state.slot_stride,
                           state.slot_stride * sizeof(float));
}

void gl_state_pool_restore(const gl_state_pool *pool, const gl_lane_message *lane) {
    for (size_t i = 0; i < lane->n_state_copies; i++)
        copy_slot(pool, lane->state_copies[i]->from, lane->state_copies[i]->to);
}

/* A span with drafts leaves its slot ready to go on from any of its rows, so it is never cut. */
static bool cuts_span(const gl_span_message *span, size_t snapshot) {
    return span->drafts == 0 && span->snapshots[snapshot]->tokens < span->n_tokens;
}

void gl_state_pool_save(const gl_state_pool *pool, const gl_lane_message *lane) {
    for (size_t i = 0; i < lane->n_spans; i++) {
        const gl_span_message *span = lane->spans[i];
        for (size_t j = 0; j < span->n_snapshots; j++)
            if (!cuts_span(span, j))
                copy_slot(pool, span->state_slot, span->snapshots[j]->slot);
    }
}

/* Returns the empty batch that follows the rows and spans of `batch`. */
static gl_batch batch_after(gl_batch batch) {
    return (gl_batch){.positions = batch.positions + batch.rows,
                      .page_starts = batch.page_starts + batch.rows,
                      .pages = batch.pages,
                      .state_slots = batch.state_slots + batch.rows,
                      .spans = batch.spans + batch.span_count};
}

/* Adds the rows [first, end) of a span to a piece, and returns them as a span of the piece. */
static gl_span extend(gl_state_piece *piece, gl_span span, uint32_t first, uint32_t end) {
    span.first_row = piece->batch.rows;
    span.rows = end - first;
    span.first_position += first;
    piece->batch.rows += span.rows;
    piece->batch.span_count++;
    return span;
}

void gl_state_pool_attach(gl_state_pool *pool, const gl_lane_message *lane, gl_pass *pass) {
    gl_state_piece *piece = pool->pieces;
    pass->state = pool->state;
    pass->pieces = piece;
    pass->piece_count = 1;
    piece->batch = pass->batch;
    if (!pass->batch.spans)
        return;
    gl_span *next = pool->piece_spans;
    piece->batch.spans = next;
    piece->batch.rows = piece->batch.span_count = 0;
    for (size_t i = 0; i < lane->n_spans; i++) {
        const gl_span_message *span = lane->spans[i];
        uint32_t done = 0;
        for (size_t j = 0; j < span->n_snapshots && cuts_span(span, j); j++) {
            *next++ = extend(piece, pass->batch.spans[i], done, span->snapshots[j]->tokens);
            done = span->snapshots[j]->tokens;
            piece->slot = span->state_slot;
            piece->snapshot = span->snapshots[j]->slot;
            piece[1].batch = batch_after(piece->batch);
            piece++;
            pass->piece_count++;
        }
        *next++ = extend(piece, pass->batch.spans[i], done, (uint32_t)span->n_tokens);
    }
}
