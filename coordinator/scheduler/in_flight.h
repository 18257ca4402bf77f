/* in_flight.h: one lane's part of the step being planned, and what it asked in those in flight. */
#ifndef GL_COORDINATOR_SCHEDULER_IN_FLIGHT_H
#define GL_COORDINATOR_SCHEDULER_IN_FLIGHT_H
#include "coordinator/scheduler/sequence.h"

typedef struct {
    gl_span_request *questions;
    uint32_t count;
    size_t entries, tops; /* of its result */
    double prompt_cost;
} gl_lane_step;

typedef struct {
    gl_lane_step *ring; /* by step id, modulo the depth */
    uint32_t depth;
    uint64_t planned, answered; /* steps so far */

    /* The step being planned. */
    gl_lane_message message;
    gl_span_message *spans;
    gl_sampling_message *samplings;
    gl_sequence **sequences; /* of `spans` */
    uint32_t rows;
    uint64_t seen_tokens;
    double decode_cost, prompt_cost;
} gl_in_flight;

void gl_in_flight_init(gl_in_flight *steps, uint32_t depth, uint32_t max_sequences);
void gl_in_flight_free(gl_in_flight *steps);

void gl_in_flight_begin(gl_in_flight *steps);
/* Schedules up to `most` more positions of a sequence. */
gl_span_message *gl_in_flight_add(gl_in_flight *steps, gl_sequence *sequence, uint32_t most,
                                  uint32_t history);
/* Puts the message's spans in order, and remembers what they ask as step `id`. */
void gl_in_flight_end(gl_in_flight *steps, uint64_t id);

static inline gl_lane_step *gl_in_flight_oldest(const gl_in_flight *steps) {
    return &steps->ring[steps->answered % steps->depth];
}

/* Once it is answered. An ended sequence lives on, without pages, until its last span is. */
void gl_in_flight_drop_oldest(gl_in_flight *steps);

#endif
