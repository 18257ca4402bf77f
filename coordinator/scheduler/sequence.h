/* sequence.h: one request inside the scheduler: its tokens, what a step must ask for it, and the
 * updates that the answers become. */
#ifndef GL_COORDINATOR_SCHEDULER_SEQUENCE_H
#define GL_COORDINATOR_SCHEDULER_SEQUENCE_H
#include <sys/queue.h>

#include "coordinator/scheduler/cache/kv_pages.h"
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

/* Invariant: scheduled <= reached <= length, and scheduled <= page_count * GL_PAGE_TOKENS. */
typedef struct gl_sequence {
    gl_submission submitted;
    int32_t *tokens; /* the prompt, then the output */
    uint32_t length;
    uint32_t scheduled; /* positions whose KV is written, or will be by a step already planned */
    uint32_t reached;   /* the most that `scheduled` has been: a preemption resets only that */
    uint32_t cached_tokens;
    gl_detokenizer *text;
    double admitted; /* see gl_update */
    bool ended;

    /* For penalties: the distinct tokens in order, and the times that each was generated. */
    int32_t *seen;
    uint32_t *seen_generated;
    uint32_t seen_count;

    /* What the request's logit rules come to for the next token. */
    uint32_t bias_count;
    int32_t *biased_tokens;
    float *biases;

    /* Of a clip, so far; see clip.h. */
    gl_emission *heard;
    uint32_t heard_count;

    /* The scheduler's. */
    TAILQ_ENTRY(gl_sequence) queue;
    TAILQ_ENTRY(gl_sequence) turn;
    struct gl_sequence_queue *turns; /* which of its lane's it is in; NULL while it awaits a pick */
    uint64_t round;                  /* of admission, in which it is due */
    bool may_displace;               /* a bulk call's request, once */
    bool decoding;
    uint32_t announced;   /* positions that steps have told of in advance */
    struct gl_lane *lane; /* NULL while it waits */
    int32_t *pages;
    uint32_t page_count, published_pages;
    gl_prefix prefix; /* of the published pages */
    uint32_t state_slot;
    uint32_t fork;             /* where it parts from the longest prefix whose pages are cached */
    gl_prefix output_snapshot; /* the latest that it took past its prompt */
    uint32_t spans_in_flight;
    uint32_t strikes, struck_first, struck_end, lost_tokens; /* see scheduler_restart.c */
} gl_sequence;

/* Takes the request's arrays. */
gl_sequence *gl_sequence_create(const gl_submission *submitted, const gl_tokenizer *tokenizer);
void gl_sequence_destroy(gl_sequence *sequence);

/* The positions that must be computed before the request can have its next token, or its end. */
uint32_t gl_sequence_goal(const gl_sequence *sequence);
static inline uint32_t gl_sequence_unscheduled(const gl_sequence *sequence) {
    return gl_sequence_goal(sequence) - sequence->scheduled;
}
/* How many positions the prefix cache may supply. */
uint32_t gl_sequence_reusable(const gl_sequence *sequence);

/* A span with just the tokens [first, end) and their history. It points into the sequence. */
void gl_sequence_show(const gl_sequence *sequence, uint32_t first, uint32_t end, uint32_t history,
                      gl_span_message *span);
/* Schedules up to `most` more positions. The span points into the sequence and at `sampling`. */
void gl_sequence_next_span(gl_sequence *sequence, uint32_t most, uint32_t history,
                           gl_span_message *span, gl_sampling_message *sampling);

/* What a span asked for. */
typedef struct {
    gl_sequence *sequence;
    uint32_t first, end; /* its positions */
    uint32_t targets;
    uint32_t tops; /* the alternatives of all its answers */
    bool picks;
    bool completes; /* it reaches the goal */
} gl_span_request;

/* The part of a lane's result that is yet to be read. */
typedef struct {
    const gl_step_result *result;
    size_t entry, top;
} gl_span_results;

/* For the sequence's newest span. */
gl_span_request gl_span_request_of(gl_sequence *sequence, const gl_span_message *span);
/* A step leaves the coordinator's caches cold. Call this for each of a step's questions in turn,
 * and it fetches what the answers to the later ones will touch. */
void gl_span_requests_prefetch(const gl_span_request *questions, size_t left);
/* Reports the answers to one span, which may end the sequence. */
void gl_sequence_take_results(const gl_span_request *question, gl_span_results answers);
/* `error` goes with GL_FINISH_ERROR. */
void gl_sequence_end(gl_sequence *sequence, gl_finish finish, const gl_error *error);
extern const gl_error gl_nan_error;

#endif
