/* update.h: what the engine reports about a request, and about itself. */
#ifndef GL_COORDINATOR_SCHEDULER_UPDATE_H
#define GL_COORDINATOR_SCHEDULER_UPDATE_H
#include "coordinator/text/reply/parser.h"
#include "coordinator/text/tokenizer/tokenizer.h"
#include "kernels/key_mask.h"

typedef struct {
    int32_t token;
    float logprob;
    uint32_t top_count; /* as many alternatives as the request asked for, best first */
    const int32_t *top_tokens;
    const float *top_logprobs;
} gl_scored_token;

/* A clip's transcript. Each array has `count` entries, special tokens included. */
typedef struct {
    uint32_t count;
    const int32_t *tokens;
    const float *logprobs;
    const uint32_t *frames;    /* where each starts */
    const uint32_t *durations; /* in frames; a predicted one may be 0, or pass the clip's end */
    uint32_t clip_frames;
    gl_key_mask mask; /* the one used */
} gl_transcript;

typedef struct {
    gl_text text;
    float start, end; /* seconds */
} gl_word;

typedef enum { GL_UNFINISHED, GL_FINISH_STOP, GL_FINISH_LENGTH, GL_FINISH_ERROR } gl_finish;

/* The next piece of a request's result. Its pointers last only as long as the call. */
typedef struct {
    /* With prompt_logprobs: the prompt's next tokens, starting from its second. */
    const gl_scored_token *prompt;
    uint32_t prompt_count;
    const gl_scored_token *generated; /* one token, or NULL */
    gl_text text;                     /* whole UTF-8; it may be empty, and may lag behind */
    const gl_reply_piece *reply;      /* what the request's parser took out of it; or NULL */
    gl_finish finish;
    const gl_error *error;                                    /* with GL_FINISH_ERROR */
    uint32_t prompt_tokens, completion_tokens, cached_tokens; /* so far */
    const int32_t *prompt_ids; /* prompt_tokens of them, unless it is a clip */
    double admitted;           /* when it first left the queue, in gl_seconds; 0 if it has not */
    /* A clip gets one update: an error, or GL_FINISH_STOP with this and no text. Its frames count
     * as prompt tokens. */
    const gl_transcript *transcript;
    /* The API layer adds these, and the text. `seconds` is the recording's length. */
    const gl_word *words;
    size_t word_count;
    float seconds;
} gl_update;

typedef void gl_update_fn(void *context, const gl_update *update);

typedef struct {
    uint32_t waiting, running;
    /* Summed over lanes: total = used + cached + free. */
    uint64_t total_pages, used_pages, cached_pages, free_pages;
    uint64_t total_states, used_states, cached_states, free_states;
    /* These count from the start. A recomputation after preemption adds to none of the token
     * counts. */
    uint64_t prompt_tokens, completion_tokens, cached_tokens, preemptions;
    uint64_t drafted_tokens, accepted_tokens; /* drafts that were verified, and those kept */
    uint64_t restarts;                        /* of the workers, before the latest ones started */
} gl_engine_status;

#endif
