/* sizing.h: turns a model and the user's options into numbers: the limits of a step, the size of
 * the caches, and the planner's input. */
#ifndef GL_COORDINATOR_CLUSTER_SIZING_H
#define GL_COORDINATOR_CLUSTER_SIZING_H
#include "model/cost/costs.h"
#include "parallel/planner/layout.h"

typedef enum { GL_DRAFT_AUTO, GL_DRAFT_OFF, GL_DRAFT_MTP, GL_DRAFT_LOOKUP } gl_draft_mode;

/* The user's choices. A number that is 0 takes its default. */
typedef struct {
    gl_dtype dtype;
    gl_table_place tables;
    gl_draft_mode draft;
    uint32_t draft_tokens;
    uint32_t acceptance; /* the percentage of those that predictions take to be kept */
    bool graphs, deterministic;
    bool no_checkpoint; /* workers will make random weights */
    uint32_t stages, tp_size, max_batch_tokens, kv_tokens, state_slots, max_context;
    const uint32_t *split; /* the layers of each stage */
    uint32_t split_count;
    uint64_t table_cache_bytes;
    uint32_t user_speed, typical_context; /* for the choice of a layout */
    uint32_t redundant_experts;
} gl_deploy_options;

typedef struct {
    const gl_model *model;
    gl_deploy_options options;
    bool gpus;
    gl_model_costs *costs;
    uint32_t max_batch_tokens, max_sequences, max_context;
    uint32_t least_kv_tokens, most_kv_tokens; /* of a lane */
    uint32_t typical_context;   /* for which speeds are predicted; every lane has room for it */
    uint32_t least_state_slots; /* 0 if the model has no recurrent state */
    uint64_t table_cache_bytes;
    uint32_t max_drafts;        /* in a span; 0 if there are none */
    const char *no_draft_layer; /* why `model` has none, if one was wanted; otherwise NULL */
} gl_sizing;

/* These find the mistakes that show without starting a worker. The planner checks the grid too, so
 * the second is for a caller that has yet to learn its workers' memory. */
gl_status gl_check_options(const gl_model *model, const gl_deploy_options *options, gl_error *err);
gl_status gl_check_grid(const gl_model *model, uint32_t workers, const gl_deploy_options *options,
                        gl_error *err);
gl_sizing gl_choose_sizing(const gl_model *model, bool gpus, const gl_deploy_options *options);
/* Does the same, but under --draft auto leaves out a draft layer that these workers have no room
 * for. */
gl_sizing gl_fit_sizing(const gl_model *model, bool gpus, const gl_deploy_options *options,
                        const gl_layout_worker *workers, uint32_t worker_count);
/* Accepts one that is all zeros. */
void gl_sizing_free(gl_sizing *sizing);
/* Returns the most positions that a sequence can have. None can outgrow the context or the KV
 * cache, and no clip can outgrow the context. */
uint32_t gl_sizing_longest(const gl_sizing *sizing);
/* Returns the planner's input, to which the caller adds the workers. It points at `sizing`. */
gl_layout_request gl_sizing_request(const gl_sizing *sizing);

/* The caches of one lane. */
typedef struct {
    uint32_t kv_tokens; /* whole pages */
    uint32_t state_slots;
} gl_cache_size;

/* Divides the room that the layout leaves between the KV cache and the state slots. Each gets at
 * least the sizing's minimum, even if there is no room for that. */
gl_cache_size gl_sizing_caches(const gl_sizing *sizing, const gl_layout *layout);

#endif
