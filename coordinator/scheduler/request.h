/* request.h: a request that has passed every check, with all defaults applied. */
#ifndef GL_COORDINATOR_SCHEDULER_REQUEST_H
#define GL_COORDINATOR_SCHEDULER_REQUEST_H
#include <stdbool.h>
#include <stdint.h>

#include "coordinator/text/reply/parser.h"
#include "kernels/key_mask.h"
#include "kernels/sampling_params.h"

enum { GL_NO_LOGPROBS = -1 };

/* What is done to one token's logit. */
typedef struct {
    int32_t token;
    float bias;
    uint32_t forbidden_for; /* this many tokens of the output, from its start */
} gl_logit_rule;

/* A call with more requests than this is a bulk one. */
enum { GL_SMALL_CALL_REQUESTS = 16 };

/* What the scheduler needs in order to be fair among calls. */
typedef struct {
    uint64_t ahead; /* open requests of the same batch, which go first */
    bool bulk;      /* it gives way to a small call */
} gl_request_share;

/* A recording. Invariant: gl_frames_of(mel_frames) is at most the engine's max_context. */
typedef struct {
    float *features;     /* normalised, [mel_frames, mel_bins] */
    uint32_t mel_frames; /* fewer than 2 give an empty transcript */
    bool has_mask;       /* otherwise its length chooses one */
    gl_key_mask mask;
} gl_clip_request;

/* For a speech model only `clip` is read.
 * Invariants: every id is in the vocabulary, prompt_length >= 1, and prompt_length + max_tokens
 * fits both the context and one lane's KV cache. The request owns its arrays, from gl_alloc. */
typedef struct {
    int32_t *prompt;
    uint32_t prompt_length;
    uint32_t max_tokens;  /* 0 scores the prompt only */
    int32_t *stop_tokens; /* with the model's end-of-text ids, unless the request ignores them */
    uint32_t stop_token_count;
    char **stop; /* UTF-8, none empty */
    uint32_t stop_count;
    uint32_t min_tokens;        /* a stop string that ends within this many tokens is ignored */
    bool keeps_special_tokens;  /* in the text */
    bool keeps_stop;            /* the stop string or token is part of the text */
    gl_int_list shown_tokens;   /* special ones that the text keeps in any case; not owned */
    gl_reply_parser *reply;     /* takes thoughts and tool calls out of the text; or NULL */
    gl_logit_rule *logit_rules; /* for distinct tokens, at most GL_MAX_BIASES */
    uint32_t logit_rule_count;
    struct gl_matcher *matcher; /* NULL unless the output has a format */
    gl_sampling_params sampling;
    uint64_t seed;
    uint32_t lora; /* 0 for none, else 1 + its place among the model's */
    /* GL_NO_LOGPROBS, or the number of alternatives: at most GL_MAX_TOP_LOGPROBS and the
     * vocabulary's size. */
    int32_t logprobs, prompt_logprobs;
    /* Requests share cached prefixes only if this is equal. It is a hash of the caller's
     * credentials and the request's cache_salt. */
    uint8_t cache_scope[32];
    gl_clip_request clip;
    gl_request_share share;
} gl_request;

/* Frees the arrays and zeroes the request. */
void gl_request_clear(gl_request *request);

#endif
