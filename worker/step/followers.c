#include "worker/step/followers.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "model/info.h"

enum { MOST_ROWS = 1 + GL_MAX_DRAFTS, RECENT = GL_MAX_HISTORY + 1 };
_Static_assert(RECENT >= MOST_ROWS, "all that a span yields is among the recent tokens");

/* What a span left its sequence with. */
typedef struct gl_span_outcome {
    uint32_t position; /* of its newest token */
    uint32_t yield;    /* the tokens that the span gave it */
    uint32_t drafts;
    int32_t ids[RECENT + GL_MAX_DRAFTS]; /* its RECENT last tokens, then the drafts */
} outcome;

typedef struct gl_follower {
    gl_span_message span;
    gl_sampling_message sampling;
    outcome before; /* a copy, since this step's outcomes replace the last one's */
} follower;

gl_followers gl_followers_create(uint32_t lane, uint32_t lanes, uint32_t max_sequences,
                                 uint32_t history) {
    return (gl_followers){.own_lane = lane,
                          .lane_count = lanes,
                          .history = history,
                          .outcomes = gl_alloc(max_sequences, sizeof(outcome)),
                          .lane.spans = gl_alloc(max_sequences, sizeof(gl_span_message *)),
                          .lanes = gl_alloc(lanes, sizeof(gl_lane_message *)),
                          .spans = gl_alloc(max_sequences, sizeof(follower))};
}

void gl_followers_free(gl_followers *self) {
    free(self->lanes);
    free(self->outcomes);
    free(self->spans);
    free(self->lane.spans);
    free(self->seen);
}

static void find_outcome(outcome *out, const gl_span_message *span, const int32_t *samples) {
    size_t rows = span->n_tokens - span->drafts;
    for (out->yield = 1; rows < span->n_tokens && span->tokens[rows] == samples[out->yield - 1];
         rows++)
        out->yield++;
    out->position = span->first_position + (uint32_t)rows;
    int32_t *id = &out->ids[RECENT - 1];
    *id = samples[out->yield - 1];
    while (id > out->ids && rows > 0)
        *--id = span->tokens[--rows];
    for (size_t i = span->n_history; id > out->ids && i > 0;)
        *--id = span->history[--i];
}

void gl_followers_remember(gl_followers *self, const gl_step_message *step,
                           const gl_step_result *result) {
    const gl_lane_message *lane = step->lanes[self->own_lane];
    self->outcome_count = lane->n_spans;
    for (size_t i = 0, entry = 0, draft = 0; i < lane->n_spans; i++) {
        const gl_span_message *span = lane->spans[i];
        outcome *out = &self->outcomes[i];
        *out = (outcome){.drafts = span->next_drafts};
        entry += span->n_scored_tokens;
        if (span->sampling)
            find_outcome(out, span, result->tokens + entry);
        entry += gl_sampled_rows(span);
        for (uint32_t j = 0; j < span->next_drafts; j++)
            out->ids[RECENT + j] = result->drafts[draft++];
    }
}

static int compare_tokens(const void *a, const void *b) {
    return (*(const int32_t *)a > *(const int32_t *)b) -
           (*(const int32_t *)a < *(const int32_t *)b);
}

static size_t seen_room(const gl_sampling_message *sampling) {
    return sampling->n_seen_tokens + MOST_ROWS;
}

/* Copies the lists of seen tokens to `room`, and counts the `fresh` tokens in them. */
static void add_seen(gl_sampling_message *sampling, int32_t *room, const int32_t *fresh,
                     uint32_t count) {
    size_t sorted = sampling->n_seen_tokens, size = sorted;
    uint32_t *generated = (uint32_t *)room + seen_room(sampling);
    if (sorted > 0) {
        memcpy(room, sampling->seen_tokens, sorted * sizeof *room);
        memcpy(generated, sampling->seen_generated, sorted * sizeof *generated);
    }
    for (uint32_t i = 0; i < count; i++) {
        const int32_t *found = bsearch(&fresh[i], room, sorted, sizeof *room, compare_tokens);
        size_t at = found ? (size_t)(found - room) : sorted;
        while (at < size && room[at] != fresh[i])
            at++;
        generated[at] = at < size ? generated[at] + 1 : 1;
        room[at] = fresh[i];
        size += at == size;
    }
    sampling->seen_tokens = room;
    sampling->seen_generated = generated;
    sampling->n_seen_tokens = sampling->n_seen_generated = size;
}

static bool can_follow(const gl_followers *self, const gl_span_message *span) {
    const gl_sampling_message *sampling = span->sampling;
    if (span->follows - 1 >= self->outcome_count || !sampling)
        return false;
    const outcome *before = &self->outcomes[span->follows - 1];
    return before->yield > 0 && span->drafts <= before->drafts &&
           span->n_tokens == 1 + span->drafts &&
           sampling->n_seen_tokens == sampling->n_seen_generated &&
           sampling->params.len == sizeof(gl_sampling_params);
}

static gl_span_message *complete_span(follower *out, const gl_span_message *given,
                                      const outcome *before, uint32_t history, int32_t *room) {
    *out = (follower){*given, *given->sampling, *before};
    gl_span_message *span = &out->span;
    span->sampling = &out->sampling;
    span->first_position = before->position;
    span->tokens = &out->before.ids[RECENT - 1];
    span->n_history = GL_MIN(history, before->position);
    span->history = span->tokens - span->n_history;
    gl_sampling_params params;
    memcpy(&params, out->sampling.params.data, sizeof params);
    if (gl_has_penalty(&params))
        add_seen(&out->sampling, room, span->tokens + 1 - before->yield, before->yield);
    return span;
}

gl_status gl_followers_complete(gl_followers *self, const gl_step_message **step, gl_error *err) {
    const gl_lane_message *lane =
        (*step)->n_lanes == self->lane_count ? (*step)->lanes[self->own_lane] : NULL;
    if (!lane || lane->n_spans == 0 || !lane->spans[0]->follows)
        return GL_OK;
    size_t room = 0;
    for (size_t i = 0; i < lane->n_spans; i++) {
        if (i >= self->outcome_count || !can_follow(self, lane->spans[i]))
            return gl_fail(err, GL_INTERNAL, "span %zu of a step follows none of the last step", i);
        room += 2 * seen_room(lane->spans[i]->sampling);
    }
    if (room > self->seen_capacity)
        self->seen = gl_resize(self->seen, self->seen_capacity = 2 * room, sizeof *self->seen);

    gl_span_message **spans = self->lane.spans;
    int32_t *seen = self->seen;
    for (size_t i = 0; i < lane->n_spans; i++) {
        const gl_span_message *given = lane->spans[i];
        spans[i] = complete_span(&self->spans[i], given, &self->outcomes[given->follows - 1],
                                 self->history, seen);
        seen += 2 * seen_room(given->sampling);
    }
    self->lane = *lane;
    self->lane.spans = spans;
    self->step = **step;
    self->step.lanes =
        memcpy(self->lanes, (*step)->lanes, self->lane_count * sizeof(gl_lane_message *));
    self->lanes[self->own_lane] = &self->lane;
    *step = &self->step;
    return GL_OK;
}
