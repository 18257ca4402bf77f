/* internal.h: the scheduler's state, which only its own files see. */
#ifndef GL_COORDINATOR_SCHEDULER_INTERNAL_H
#define GL_COORDINATOR_SCHEDULER_INTERNAL_H
#include "base/memory.h"
#include "coordinator/scheduler/config.h"
#include "coordinator/scheduler/in_flight.h"
#include "coordinator/scheduler/lane.h"
#include "coordinator/scheduler/waiting.h"
#include "model/clip.h"
#include "model/pass.h"

typedef struct {
    gl_lane lane;
    gl_in_flight steps;
    bool short_of_pages; /* a running sequence may lack the page for its newest token */
    /* The backlog is the prompt tokens that are admitted but in no step yet. Each plan measures it
     * anew. */
    uint64_t backlog_tokens;
    double backlog_cost;
    bool ran_piece_last; /* its latest step was a piece of a clip */
} gl_lane_state;

/* The step of clips that is being planned, and the arrays that it points at. */
typedef struct {
    Gramline__Control__ClipStep message;
    Gramline__Control__ClipPart parts[GL_MAX_CLIPS], *listed[GL_MAX_CLIPS];
    ProtobufCBinaryData features[GL_MAX_CLIPS];
} gl_clip_step_message;

typedef struct {
    gl_step_load load;
    double began;
} gl_timed_step;

typedef struct gl_scheduler {
    gl_scheduler_config config;
    gl_lane_state *lanes;
    gl_waiting waiting;
    gl_engine_status status; /* without what the lanes and the queue count */
    double now;              /* as last given to gl_scheduler_expire */
    double next_deadline;    /* no request's is earlier */
    uint64_t planned;        /* steps so far */
    double pace;             /* see gl_step_level */
    bool has_suspects;       /* there may be some; see gl_isolate_suspects */

    gl_guess_record guesses; /* of all sequences */
    gl_row_costs row_costs;
    gl_timed_step *timed_steps; /* those in flight, by id modulo the depth */
    double draft_price;         /* in the latest step that sampled; see gl_draft_price */

    gl_step_message step;
    bool owes_masks, step_follows; /* of that step */
    gl_mask_query *mask_queries;   /* with room for all lanes' spans */
    gl_span_message *ahead;        /* what step.ahead points at */
    size_t ahead_capacity;
    gl_clip_step_message clip_step; /* what step.clips points at */
} gl_scheduler;

/* A step of tokens covers all lanes, whereas a step of clips belongs to one. */
static inline uint32_t gl_count_steps_in_flight(const gl_scheduler *scheduler) {
    uint32_t steps = 0;
    for (uint32_t i = 0; i < scheduler->config.lanes; i++) {
        const gl_in_flight *lane = &scheduler->lanes[i].steps;
        uint32_t open = (uint32_t)(lane->planned - lane->completed);
        steps = scheduler->config.speech_model ? steps + open : GL_MAX(steps, open);
    }
    return steps;
}

#endif
