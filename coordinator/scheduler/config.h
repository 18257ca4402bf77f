/* config.h: the shape of the grid and the limits of a step, as the scheduler sees them. */
#ifndef GL_COORDINATOR_SCHEDULER_CONFIG_H
#define GL_COORDINATOR_SCHEDULER_CONFIG_H
#include "coordinator/scheduler/pacing.h"
#include "coordinator/text/tokenizer/tokenizer.h"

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
    /* NULL unless requests are clips. Tokens are then frames, and the pages are not handed out:
     * they only say how long a whole clip may be. */
    const gl_model_info *speech_model;
} gl_scheduler_config;

/* Returns the most steps that a lane has in flight: one a stage, and in a pipeline one to spare
 * while prompts are queued. */
static inline uint32_t gl_scheduler_depth(const gl_scheduler_config *config) {
    return config->stages + (config->stages > 1);
}

#endif
