/* steady.h: a quick estimate of a grid that only decodes, with all sequences at one context. */
#ifndef GL_MODEL_COST_STEADY_H
#define GL_MODEL_COST_STEADY_H
#include "model/cost/step_time.h"

typedef struct {
    uint32_t sequences;    /* of the whole grid; at least 1 */
    uint32_t context;      /* of each */
    const uint32_t *split; /* the layers of each stage, or NULL for an even split */
    uint32_t drafts;       /* that the draft layer makes for each sequence in each step */
    double acceptance;     /* the share of those that are kept */
} gl_steady_load;

typedef struct {
    double tokens_per_second; /* of the whole grid */
    double user_tokens_per_second;
    /* These follow one step through all stages. It also waits if the slowest stage is full. */
    gl_step_times step;
} gl_steady_estimate;

/* Returns whether a step can be planned before the result of the one before it, as it is for GPUs.
 * A worker that serves table rows to others would not know their tokens. */
static inline bool gl_steps_can_overlap(const gl_model_info *info, gl_grid grid) {
    return grid.stages == 1 && !gl_is_speech_model(info) &&
           (info->tables == 0 || gl_grid_workers(grid) == 1);
}

/* Memory is not checked: the caller knows how many sequences fit. */
gl_steady_estimate gl_estimate_steady(const gl_timed_grid *grid, gl_steady_load load);
/* Returns the most sequences, up to load.sequences, that each get `user_tokens_per_second`. It is 0
 * if even a lone one is slower. */
uint32_t gl_most_sequences_at(const gl_timed_grid *grid, gl_steady_load load,
                              double user_tokens_per_second);

#endif
