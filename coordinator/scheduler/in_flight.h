/* in_flight.h: builds one lane's part of the step being planned, and remembers what it asked for in
 * each step whose result has not come. */
#ifndef GL_COORDINATOR_SCHEDULER_IN_FLIGHT_H
#define GL_COORDINATOR_SCHEDULER_IN_FLIGHT_H
#include "coordinator/scheduler/sequence.h"

/* One lane's part of a step in flight. */
typedef struct {
    gl_span_request *span_requests;
    uint32_t count;
    size_t entries, tops,
        drafts; /* the tokens, alternatives and drafts that its result must have */
    double prompt_cost;
} gl_lane_step;

typedef struct {
    gl_lane_step *ring; /* by step id, modulo the depth */
    uint32_t depth;
    uint64_t planned, completed; /* steps so far */

    /* The rest is the step being planned. */
    gl_lane_message message;
    gl_span_message *spans;
    gl_sampling_message *samplings;
    gl_sequence **sequences; /* of `spans` */
    uint32_t rows, masked_rows;
    uint64_t seen_tokens;
    double decode_cost, prompt_cost;
} gl_in_flight;

void gl_in_flight_init(gl_in_flight *steps, uint32_t depth, uint32_t max_sequences);
void gl_in_flight_free(gl_in_flight *steps);

/* Starts a new step, with no spans. */
void gl_in_flight_begin(gl_in_flight *steps);
/* Adds a span of up to `most` more positions of a sequence. */
gl_span_message *gl_in_flight_add(gl_in_flight *steps, gl_sequence *sequence, uint32_t most,
                                  uint32_t history);
/* Adds the span that follows span `index` of the only step in flight. */
void gl_in_flight_add_follower(gl_in_flight *steps, uint32_t index, uint32_t history);
/* Sorts the spans as gl_scheduler_plan promises, and remembers what they ask for as step `id`. */
void gl_in_flight_end(gl_in_flight *steps, uint64_t id);

static inline gl_lane_step *gl_in_flight_oldest(const gl_in_flight *steps) {
    return &steps->ring[steps->completed % steps->depth];
}

/* Forgets the oldest step once its result is taken. A sequence that has ended is kept, without
 * pages, until its last span is dropped, and is freed here. */
void gl_in_flight_drop_oldest(gl_in_flight *steps);

#endif
