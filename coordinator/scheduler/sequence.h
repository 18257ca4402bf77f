/* sequence.h: one request inside the scheduler: its tokens, the spans that steps compute for it,
 * and the updates that their results become. */
#ifndef GL_COORDINATOR_SCHEDULER_SEQUENCE_H
#define GL_COORDINATOR_SCHEDULER_SEQUENCE_H
#include <sys/queue.h>

#include "coordinator/grammar/matcher.h"
#include "coordinator/scheduler/cache/cache.h"
#include "coordinator/scheduler/drafts/drafter.h"
#include "coordinator/scheduler/request.h"
#include "coordinator/scheduler/update.h"
#include "coordinator/text/detokenizer.h"
#include "kernels/ops_speech.h"
#include "parallel/control/messages.h"

typedef struct {
    uint64_t number; /* grows with arrival */
    gl_request request;
    double deadline; /* 0 for none */
    gl_update_fn *on_update;
    void *context;
} gl_submission;

/* Invariant: scheduled <= reached <= length, and `hold` has reserved what is scheduled. Drafts are
 * in none of these counts until they are accepted. */
typedef struct gl_sequence {
    gl_submission submitted;
    int32_t *tokens; /* the prompt, the output, then any drafts in flight */
    uint32_t length;
    uint32_t scheduled; /* positions whose KV is written, or will be by a step already planned */
    uint32_t reached;   /* the most that `scheduled` has been, which a preemption keeps */
    uint32_t cached_tokens;
    gl_detokenizer *text;
    double admitted; /* see gl_update */
    bool ended;

    /* For penalties, these list the distinct tokens, sorted, and how often each was generated. */
    int32_t *seen;
    uint32_t *seen_generated;
    uint32_t seen_count;

    /* These are the biases that the request's logit rules give the next token. */
    uint32_t bias_count;
    uint32_t biases_until; /* the length at which they change, or the sequence must end */
    int32_t *biased_tokens;
    float *biases;

    /* A clip collects its emissions here; see clip.h. */
    gl_emission *emissions;
    uint32_t emission_count;

    /* `queue` links it among the waiting or among its lane's running. `run_link` links it in
     * `run_queue`. */
    TAILQ_ENTRY(gl_sequence) queue;
    TAILQ_ENTRY(gl_sequence) run_link;
    struct gl_sequence_queue *run_queue; /* prefilling or ready; NULL while it awaits a result */
    uint64_t round;                      /* of admission, in which it is due */
    bool may_displace;                   /* it may preempt bulk calls' requests, once */
    bool decoding;
    uint32_t read_ahead_end; /* positions that steps have listed for reading ahead */
    struct gl_lane *lane;    /* NULL while it waits */
    gl_cache_hold hold;
    uint32_t spans_in_flight;
    uint32_t failures, failed_first, failed_end, lost_tokens; /* see Recovery in scheduler.c */
    gl_drafter drafter;
} gl_sequence;

/* Takes over the request's arrays. */
gl_sequence *gl_sequence_create(const gl_submission *submitted, const gl_tokenizer *tokenizer);
void gl_sequence_destroy(gl_sequence *sequence);

/* Returns how many positions must be computed before the request can have its next token, or its
 * end. */
uint32_t gl_sequence_goal(const gl_sequence *sequence);
static inline uint32_t gl_sequence_unscheduled(const gl_sequence *sequence) {
    return gl_sequence_goal(sequence) - sequence->scheduled;
}
/* Returns how many positions the prefix cache may supply. It cannot supply one whose logits are
 * needed. */
uint32_t gl_sequence_reusable(const gl_sequence *sequence);

/* Fills a span with just the tokens [first, end) and their history. It points into the sequence. */
void gl_sequence_view(const gl_sequence *sequence, uint32_t first, uint32_t end, uint32_t history,
                      gl_span_message *span);
/* Schedules up to `most` more positions. The span points into the sequence and at `sampling`. */
void gl_sequence_next_span(gl_sequence *sequence, uint32_t most, uint32_t history,
                           gl_span_message *span, gl_sampling_message *sampling);

/* Makes the span that follows one in flight, whose rows end at `after`. See Span.follows. */
void gl_sequence_following_span(gl_sequence *sequence, uint32_t after, uint32_t drafts,
                                uint32_t history, gl_span_message *span,
                                gl_sampling_message *sampling);

/* Returns whether its next `tokens` tokens may be sampled before the first of them is known. */
bool gl_sequence_is_steady(const gl_sequence *sequence, uint32_t tokens);
/* Returns the most drafts that its decode span could have once it is `ahead` tokens longer. */
uint32_t gl_sequence_draft_room(const gl_sequence *sequence, uint32_t ahead);
/* Puts the drafts of its span in flight after its tokens. */
void gl_sequence_set_drafts(gl_sequence *sequence, const int32_t *drafts, uint32_t count);

/* What a span asked for, which is kept until its result comes. */
typedef struct {
    gl_sequence *sequence;
    uint32_t first, end; /* its positions; for a span that follows, the last that they can be */
    uint32_t scored;     /* prompt tokens whose log-probability it wants */
    uint32_t tops;       /* the alternatives, over all its scored and sampled tokens */
    uint32_t samples;    /* rows that sample a token: none, or one and its drafts */
    uint32_t next_drafts;
    bool completes; /* it reaches the goal */
} gl_span_request;

/* Returns where the rows of a sequence's only span in flight end, if that samples. */
static inline uint32_t gl_sequence_reach(const gl_span_request *span_request) {
    return span_request->sequence->length - 1 + span_request->samples;
}

/* The part of a lane's result that is yet to be read. */
typedef struct {
    const gl_step_result *result;
    size_t entry, top, draft;
} gl_span_results;

/* Describes `span`, which must be the sequence's newest. */
gl_span_request gl_span_request_of(gl_sequence *sequence, const gl_span_message *span);
/* A step leaves the coordinator's CPU caches cold. Call this for each of a step's span requests in
 * turn, and it prefetches what the results of the later ones will touch. */
void gl_span_requests_prefetch(const gl_span_request *span_requests, size_t left);
/* Asks for the masks of a span that is next to give the sequence tokens. It points into that. */
gl_mask_query gl_span_mask_query(const gl_span_request *span_request, uint32_t lane);
/* Returns how many of the span's drafts equal the tokens sampled before them. */
uint32_t gl_span_accepted(const gl_span_request *span_request, gl_span_results results);
/* Turns one span's results into updates, as far as `kept` accepted drafts. Any update may end the
 * sequence. */
void gl_sequence_take_results(const gl_span_request *span_request, gl_span_results results,
                              uint32_t kept);
/* Sends the last update. `error` goes with GL_FINISH_ERROR. */
void gl_sequence_end(gl_sequence *sequence, gl_finish finish, const gl_error *error);
extern const gl_error gl_nan_error;

#endif
