#include "coordinator/scheduler/in_flight.h"

#include <stdlib.h>

#include "base/memory.h"

void gl_in_flight_init(gl_in_flight *steps, uint32_t depth, uint32_t max_sequences) {
    *steps = (gl_in_flight){.ring = gl_alloc(depth, sizeof *steps->ring),
                            .depth = depth,
                            .message = GRAMLINE__CONTROL__LANE__INIT,
                            .spans = gl_alloc(max_sequences, sizeof *steps->spans),
                            .samplings = gl_alloc(max_sequences, sizeof *steps->samplings),
                            .sequences = gl_alloc(max_sequences, sizeof(gl_sequence *))};
    steps->message.spans = gl_alloc(max_sequences, sizeof(gl_span_message *));
    for (uint32_t i = 0; i < depth; i++)
        steps->ring[i].span_requests = gl_alloc(max_sequences, sizeof(gl_span_request));
}

void gl_in_flight_free(gl_in_flight *steps) {
    for (uint32_t i = 0; i < steps->depth; i++)
        gl_in_flight_drop_oldest(steps);
    for (uint32_t i = 0; i < steps->depth; i++)
        free(steps->ring[i].span_requests);
    free(steps->ring);
    free(steps->message.spans);
    free(steps->spans);
    free(steps->samplings);
    free(steps->sequences);
}

void gl_in_flight_begin(gl_in_flight *steps) {
    steps->message.n_spans = steps->seen_tokens = steps->rows = steps->masked_rows = 0;
    steps->decode_cost = steps->prompt_cost = 0;
}

static gl_span_message *new_span(gl_in_flight *steps, gl_sequence *sequence) {
    size_t index = steps->message.n_spans++;
    sequence->spans_in_flight++;
    steps->sequences[index] = sequence;
    return steps->message.spans[index] = &steps->spans[index];
}

gl_span_message *gl_in_flight_add(gl_in_flight *steps, gl_sequence *sequence, uint32_t most,
                                  uint32_t history) {
    gl_span_message *span = new_span(steps, sequence);
    gl_sequence_next_span(sequence, most, history, span, &steps->samplings[span - steps->spans]);
    steps->rows += (uint32_t)span->n_tokens;
    steps->masked_rows += gl_masked_rows(span);
    steps->seen_tokens += span->sampling ? sequence->seen_count + sequence->bias_count : 0;
    return span;
}

void gl_in_flight_add_follower(gl_in_flight *steps, uint32_t index, uint32_t history) {
    const gl_span_request *before = &gl_in_flight_oldest(steps)->span_requests[index];
    gl_span_message *span = new_span(steps, before->sequence);
    gl_sequence_following_span(before->sequence, gl_sequence_reach(before), before->next_drafts,
                               history, span, &steps->samplings[span - steps->spans]);
    span->follows = 1 + index;
    steps->masked_rows += gl_masked_rows(span);
    steps->rows += (uint32_t)span->n_tokens;
}

static int kind_of(const gl_span_message *span) {
    return span->n_tokens == 1 ? 0 : span->drafts ? 1 : 2;
}

static int compare_spans(const void *a, const void *b) {
    const gl_span_message *left = *(gl_span_message *const *)a;
    const gl_span_message *right = *(gl_span_message *const *)b;
    if (kind_of(left) != kind_of(right))
        return kind_of(left) - kind_of(right);
    if (left->lora != right->lora)
        return left->lora > right->lora ? 1 : -1;
    return (left > right) - (left < right);
}

static void order_spans(gl_lane_message *message) {
    for (size_t i = 1; i < message->n_spans; i++)
        if (compare_spans(&message->spans[i - 1], &message->spans[i]) > 0) {
            qsort(message->spans, message->n_spans, sizeof(gl_span_message *), compare_spans);
            return;
        }
}

void gl_in_flight_end(gl_in_flight *steps, uint64_t id) {
    gl_lane_step *step = &steps->ring[id % steps->depth];
    *step = (gl_lane_step){.span_requests = step->span_requests,
                           .count = (uint32_t)steps->message.n_spans,
                           .prompt_cost = steps->prompt_cost};
    steps->planned = id + 1;
    order_spans(&steps->message);
    for (uint32_t i = 0; i < step->count; i++) {
        const gl_span_message *span = steps->message.spans[i];
        gl_span_request *span_request = &step->span_requests[i];
        *span_request = gl_span_request_of(steps->sequences[span - steps->spans], span);
        step->entries += span_request->scored + span_request->samples;
        step->tops += span_request->tops;
        step->drafts += span_request->next_drafts;
    }
}

void gl_in_flight_drop_oldest(gl_in_flight *steps) {
    gl_lane_step *step = gl_in_flight_oldest(steps);
    for (uint32_t i = 0; i < step->count; i++) {
        gl_sequence *sequence = step->span_requests[i].sequence;
        if (--sequence->spans_in_flight == 0 && sequence->ended)
            gl_sequence_destroy(sequence);
    }
    *step = (gl_lane_step){.span_requests = step->span_requests};
    steps->completed++;
}
