/* internal.h: what the scheduler's files share. scheduler.c takes requests in and ends them,
 * waiting.c keeps them in order, admission.c chooses those that run, token_steps.c makes steps of
 * them, and scheduler_restart.c carries them over to new workers. For speech, clip_steps.c does
 * the work of admission.c and token_steps.c. */
#ifndef GL_COORDINATOR_SCHEDULER_INTERNAL_H
#define GL_COORDINATOR_SCHEDULER_INTERNAL_H
#include "coordinator/scheduler/clip_steps.h"
#include "coordinator/scheduler/in_flight.h"
#include "coordinator/scheduler/lane.h"
#include "coordinator/scheduler/scheduler.h"

typedef struct {
    gl_lane lane;
    gl_in_flight steps;
    bool short_of_pages; /* a running sequence may lack the page for its newest token */
    /* Of the prompts that are admitted and in no step yet, as of this plan's admissions. */
    uint64_t backlog_tokens;
    double backlog_cost;
    bool cut_last; /* its latest step was a piece of a clip */
} gl_lane_state;

struct gl_scheduler {
    gl_scheduler_config config;
    gl_lane_state *lanes;
    struct gl_sequence_queue waiting; /* by round, then by number */
    uint64_t waiting_tokens;          /* their prompts' */
    gl_sequence *last_enqueued;       /* NULL unless it still waits */
    uint64_t round;                   /* the latest that admission has reached */
    uint32_t displacers;              /* waiting sequences with may_displace */
    gl_engine_status status;          /* but for what the lanes count */
    double now;                       /* as gl_scheduler_expire last heard */
    double next_deadline;             /* no request's is earlier */
    uint64_t planned;                 /* steps so far */
    double pace;                      /* see gl_step_level */
    bool has_suspects;                /* perhaps; see scheduler_restart.c */
    gl_step_message step;
    gl_span_message *ahead; /* what step.ahead points at */
    size_t ahead_capacity;
    gl_clip_step clip_step; /* what step.clips points at */
};

/* These make and free all that depends on the grid. */
void gl_scheduler_open_lanes(gl_scheduler *scheduler);
void gl_scheduler_close_lanes(gl_scheduler *scheduler);

typedef bool gl_sequence_test(const gl_sequence *sequence, void *context);
/* Ends the requests that pass `test`, or all if it is NULL. */
void gl_scheduler_fail_where(gl_scheduler *scheduler, gl_sequence_test *test, void *context,
                             const gl_error *error);

/* Has a new sequence wait. */
void gl_scheduler_enqueue(gl_scheduler *scheduler, gl_sequence *sequence);
/* Takes it out of the queue, or its lane. */
void gl_scheduler_dequeue(gl_scheduler *scheduler, gl_sequence *sequence);
/* Takes it out of its lane, to wait in the place that it had. */
void gl_scheduler_requeue(gl_scheduler *scheduler, gl_sequence *sequence);
/* From now on it gets in only when its turn comes. */
void gl_scheduler_end_privilege(gl_scheduler *scheduler, gl_sequence *sequence);
/* Preempts until every running sequence has its pages, then admits those that there is room for.
 * Returns whether the rest wait only because enough prompts are admitted already. */
bool gl_scheduler_admit(gl_scheduler *scheduler);
/* Admits one suspect at a time. Returns false once none is left, and others may run. */
bool gl_scheduler_try_suspects(gl_scheduler *scheduler);
/* Whether a lane can hold all of it. A request was checked against an earlier grid, perhaps. */
bool gl_scheduler_fits(const gl_scheduler *scheduler, const gl_sequence *sequence);
extern const gl_error gl_outgrown_error;

#endif
