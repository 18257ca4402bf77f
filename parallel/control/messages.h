/* messages.h: short names for the messages of proto/control.proto. */
#ifndef GL_PARALLEL_CONTROL_MESSAGES_H
#define GL_PARALLEL_CONTROL_MESSAGES_H
#include "kernels/ops_draft.h"
#include "proto/control.pb-c.h"

typedef Gramline__Control__ToWorker gl_to_worker;
typedef Gramline__Control__FromWorker gl_from_worker;
typedef Gramline__Control__Setup gl_setup_message;
typedef Gramline__Control__Start gl_start_message;
typedef Gramline__Control__Step gl_step_message;
typedef Gramline__Control__Lane gl_lane_message;
typedef Gramline__Control__Span gl_span_message;
typedef Gramline__Control__Sampling gl_sampling_message;
typedef Gramline__Control__StepResult gl_step_result;

static inline uint32_t gl_sampled_rows(const gl_span_message *span) {
    return span->sampling ? 1 + span->drafts : 0;
}

static inline uint32_t gl_masked_rows(const gl_span_message *span) {
    return span->sampling && span->sampling->masked ? 1 + span->drafts : 0;
}

/* Returns whether a Sampling with these options has seen tokens. */
static inline bool gl_has_penalty(const gl_sampling_params *params) {
    return params->repetition_penalty != 1 || params->presence_penalty != 0 ||
           params->frequency_penalty != 0;
}

/* What the workers of every other lane know of a lane's step. */
typedef struct {
    uint32_t rows, sequences;
    uint32_t prompts; /* the spans that do more than decode: they have a chunk, or score */
    uint32_t loras;   /* the spans that use one */
} gl_lane_size;

static inline gl_lane_size gl_size_of_lane(const gl_lane_message *lane) {
    if (lane->n_spans == 0)
        return (gl_lane_size){lane->rows, lane->sequences, lane->prompts, lane->loras};
    gl_lane_size size = {.sequences = (uint32_t)lane->n_spans};
    for (size_t i = 0; i < lane->n_spans; i++) {
        const gl_span_message *span = lane->spans[i];
        size.rows += (uint32_t)span->n_tokens;
        size.prompts += span->n_tokens != 1 + span->drafts || span->n_scored_tokens > 0;
        size.loras += span->lora != 0;
    }
    return size;
}

/* These wrap `body` in a message that lasts to the end of the block, as in GL_TO_WORKER(START,
 * start, &body). */
#define GL_TO_WORKER(KIND, field, body)                                                            \
    (&(gl_to_worker){.base = PROTOBUF_C_MESSAGE_INIT(&gramline__control__to_worker__descriptor),   \
                     .kind_case = GRAMLINE__CONTROL__TO_WORKER__KIND_##KIND,                       \
                     .field = (body)})
#define GL_TO_COORDINATOR(KIND, field, body)                                                       \
    (&(gl_from_worker){.base =                                                                     \
                           PROTOBUF_C_MESSAGE_INIT(&gramline__control__from_worker__descriptor),   \
                       .kind_case = GRAMLINE__CONTROL__FROM_WORKER__KIND_##KIND,                   \
                       .field = (body)})

/* The kind_case of a message to a worker, and of one from a worker. */
#define GL_FOR_WORKER(KIND) GRAMLINE__CONTROL__TO_WORKER__KIND_##KIND
#define GL_FROM_WORKER(KIND) GRAMLINE__CONTROL__FROM_WORKER__KIND_##KIND

#endif
