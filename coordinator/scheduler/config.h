/* config.h: the shape of the grid and the limits of a step, as the scheduler sees them. */
#ifndef GL_COORDINATOR_SCHEDULER_CONFIG_H
#define GL_COORDINATOR_SCHEDULER_CONFIG_H
#include <jansson.h>

#include "coordinator/scheduler/drafts/row_cost.h"
#include "coordinator/scheduler/pacing.h"
#include "coordinator/text/tokenizer/tokenizer.h"
#include "kernels/ops.h"

/* With all zeros there are no drafts. */
typedef struct {
    bool lookup, layer;   /* the sources; a fixed number of tokens goes with only one */
    uint32_t tokens;      /* that are always drafted; 0 drafts as many as pay */
    uint32_t max_context; /* which the draft layer's rows must stay within */
    gl_step_weights weights;
    /* Tests put this in place of the sources. It maps a request's seed to an object: `tokens` are
     * the guesses at its output, and `most` is how many a span may have. */
    const json_t *scripts;
} gl_draft_config;

/* Returns the most drafts in a span. */
static inline uint32_t gl_most_drafts(const gl_draft_config *config) {
    return !config->lookup && !config->layer ? 0 : config->tokens ? config->tokens : GL_MAX_DRAFTS;
}

typedef struct {
    uint32_t stages, lanes;
    uint32_t pages;                           /* of one lane */
    uint32_t max_batch_tokens, max_sequences; /* in one lane's step */
    uint32_t history;                         /* ids before a span that the model needs */
    bool prefix_cache;
    const gl_tokenizer *tokenizer; /* may be NULL */
    uint32_t state_slots;          /* of one lane; 0 if the model has no recurrent state */
    uint64_t max_seen_tokens;      /* seen tokens and biases in one lane's step; 0 is no limit */
    bool read_ahead;               /* steps list the prompt tokens that come next */
    gl_attention_weights attention;
    gl_draft_config drafts;
    bool overlap; /* a span may follow one in flight; only on one stage */
    /* NULL unless requests are clips. Tokens are then frames, and the pages are not handed out:
     * they only say how long a whole clip may be. */
    const gl_model_info *speech_model;
} gl_scheduler_config;

/* Returns the most steps that a lane has in flight: one a stage, and one to spare, in a pipeline
 * while prompts are queued, and with overlap while none is. */
static inline uint32_t gl_scheduler_depth(const gl_scheduler_config *config) {
    return config->stages + (config->stages > 1 || config->overlap);
}

#endif
