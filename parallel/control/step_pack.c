#include "parallel/control/step_pack.h"

#include <stdlib.h>

#include "base/memory.h"
#include "proto/wire.h"

/* The field numbers in this file are those of control.proto. test_step_pack.c fails if a field is
 * missing. */

enum { SPAN_FIELDS = 24 }; /* the span, its fields and its Sampling's, without snapshots */

static uint8_t *put_list(uint8_t *at, int field, const void *items, size_t count) {
    return gl_wire_bytes(at, field, items, count * sizeof(int32_t));
}

static uint8_t *put_pair(uint8_t *at, int field, uint32_t first, uint32_t second) {
    uint8_t *body = gl_wire_open(at, field);
    at = gl_wire_number(gl_wire_number(body, 1, first), 2, second);
    gl_wire_close(body, (size_t)(at - body));
    return at;
}

static uint8_t *put_sampling(uint8_t *at, const gl_sampling_message *sampling) {
    uint8_t *body = at = gl_wire_open(at, 7);
    at = gl_wire_fixed64(at, 1, sampling->seed);
    at = gl_wire_bytes(at, 2, sampling->params.data, sampling->params.len);
    at = put_list(at, 9, sampling->seen_tokens, sampling->n_seen_tokens);
    at = put_list(at, 10, sampling->seen_generated, sampling->n_seen_generated);
    at = gl_wire_number(at, 11, sampling->top_logprobs);
    at = put_list(at, 12, sampling->biased_tokens, sampling->n_biased_tokens);
    at = put_list(at, 13, sampling->biases, sampling->n_biases);
    at = gl_wire_number(at, 14, sampling->masked);
    gl_wire_close(body, (size_t)(at - body));
    return at;
}

static uint8_t *put_span(uint8_t *at, const gl_span_message *span, bool full) {
    uint8_t *body = at = gl_wire_open(at, 1);
    at = gl_wire_number(at, 1, span->first_position);
    at = put_list(at, 2, span->tokens, span->n_tokens);
    at = put_list(at, 3, span->history, span->n_history);
    at = put_list(at, 5, span->scored_tokens, span->n_scored_tokens);
    at = gl_wire_number(at, 11, span->drafts);
    at = gl_wire_number(at, 13, span->next_drafts);
    at = gl_wire_number(at, 9, span->lora);
    if (full) {
        at = put_list(at, 4, span->pages, span->n_pages);
        at = gl_wire_number(at, 6, span->scored_top_logprobs);
        at = span->sampling ? put_sampling(at, span->sampling) : at;
        at = gl_wire_number(at, 8, span->state_slot);
        at = gl_wire_number(at, 12, span->follows);
        at = gl_wire_number(at, 14, span->next_token);
        for (size_t i = 0; i < span->n_snapshots; i++)
            at = put_pair(at, 10, span->snapshots[i]->tokens, span->snapshots[i]->slot);
    }
    gl_wire_close(body, (size_t)(at - body));
    return at;
}

static uint8_t *put_lane(uint8_t *at, const gl_lane_message *lane, bool full) {
    uint8_t *body = at = gl_wire_open(at, 2);
    for (size_t i = 0; i < lane->n_spans; i++)
        at = put_span(at, lane->spans[i], full);
    for (size_t i = 0; full && i < lane->n_state_copies; i++)
        at = put_pair(at, 2, lane->state_copies[i]->from, lane->state_copies[i]->to);
    gl_wire_close(body, (size_t)(at - body));
    return at;
}

static uint8_t *put_lane_size(uint8_t *at, const gl_lane_message *lane) {
    gl_lane_size size = gl_size_of_lane(lane);
    uint8_t *body = at = gl_wire_open(at, 2);
    at = gl_wire_number(gl_wire_number(at, 3, size.rows), 4, size.sequences);
    at = gl_wire_number(gl_wire_number(at, 5, size.prompts), 6, size.loras);
    gl_wire_close(body, (size_t)(at - body));
    return at;
}

static size_t most_lane_bytes(const gl_lane_message *lane) {
    size_t fields = 5 + 3 * lane->n_state_copies, items = 0, bytes = 0;
    for (size_t i = 0; i < lane->n_spans; i++) {
        const gl_span_message *span = lane->spans[i];
        fields += SPAN_FIELDS + 3 * span->n_snapshots;
        items += span->n_tokens + span->n_history + span->n_pages + span->n_scored_tokens;
        if (span->sampling) {
            bytes += span->sampling->params.len;
            items += span->sampling->n_seen_tokens + span->sampling->n_seen_generated +
                     span->sampling->n_biased_tokens + span->sampling->n_biases;
        }
    }
    return fields * GL_WIRE_FIELD_BYTES + items * sizeof(int32_t) + bytes;
}

void gl_step_pack(gl_packed_step *packed, const gl_step_message *step) {
    gl_step_message head = *step;
    head.n_lanes = 0;
    size_t most = GL_WIRE_FIELD_BYTES + gramline__control__step__get_packed_size(&head);
    for (size_t i = 0; i < step->n_lanes; i++)
        most += 2 * most_lane_bytes(step->lanes[i]);
    if (most > packed->capacity)
        packed->bytes = gl_resize(packed->bytes, packed->capacity = 2 * most, 1);
    if (packed->lanes != step->n_lanes)
        packed->starts = gl_resize(packed->starts, 2 * step->n_lanes + 1, sizeof(size_t));
    packed->lanes = step->n_lanes;

    uint8_t *at = gl_wire_open(packed->bytes, GL_FOR_WORKER(STEP));
    at += gramline__control__step__pack(&head, at);
    for (size_t i = 0; i < 2 * step->n_lanes; i++) {
        bool full = i >= step->n_lanes;
        packed->starts[i] = (size_t)(at - packed->bytes);
        const gl_lane_message *lane = step->lanes[i % step->n_lanes];
        if (full || step->n_lanes > 1)
            at = full || !packed->only_sizes ? put_lane(at, lane, full) : put_lane_size(at, lane);
    }
    packed->starts[2 * step->n_lanes] = (size_t)(at - packed->bytes);
}

void gl_packed_step_parts(gl_packed_step *packed, size_t lane, struct iovec parts[GL_STEP_PARTS]) {
    const size_t *brief = packed->starts, *full = packed->starts + packed->lanes;
    const size_t ranges[GL_STEP_PARTS][2] = {
        {0, brief[lane]}, {full[lane], full[lane + 1]}, {brief[lane + 1], full[0]}};
    size_t size = 0;
    for (int i = 0; i < GL_STEP_PARTS; size += parts[i++].iov_len)
        parts[i] = (struct iovec){packed->bytes + ranges[i][0], ranges[i][1] - ranges[i][0]};
    gl_wire_close(packed->bytes + GL_WIRE_FIELD_BYTES, size - GL_WIRE_FIELD_BYTES);
}

void gl_packed_step_free(gl_packed_step *packed) {
    free(packed->bytes);
    free(packed->starts);
}
