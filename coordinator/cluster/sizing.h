/* sizing.h: a model and the user's options as numbers: the limits of a step, the size of the KV
 * cache, and the question for the planner. */
#ifndef GL_COORDINATOR_CLUSTER_SIZING_H
#define GL_COORDINATOR_CLUSTER_SIZING_H
#include "model/cost/costs.h"
#include "parallel/planner/layout.h"

/* A number that is 0 takes its default. */
typedef struct {
    gl_dtype dtype;
    gl_table_place tables;
    bool graphs, deterministic;
    bool no_checkpoint; /* workers will make random weights */
    uint32_t stages, max_batch_tokens, kv_tokens, state_slots, max_context;
    const uint32_t *split; /* the layers of each stage */
    uint32_t split_count;
    uint64_t table_cache_bytes;
} gl_deploy_options;

typedef struct {
    const gl_model *model;
    gl_deploy_options options;
    bool gpus;
    gl_model_costs *costs;
    uint32_t max_batch_tokens, max_sequences, max_context;
    uint32_t least_kv_tokens, most_kv_tokens; /* of a lane */
    uint32_t least_state_slots;               /* 0 if the model has no recurrent state */
    uint64_t table_cache_bytes;
} gl_sizing;

/* Finds the mistakes that show without starting a worker. */
gl_status gl_check_options(const gl_model *model, uint32_t workers,
                           const gl_deploy_options *options, gl_error *err);
gl_sizing gl_choose_sizing(const gl_model *model, bool gpus, const gl_deploy_options *options);
/* Accepts one that is all zeros. */
void gl_sizing_free(gl_sizing *sizing);
/* No sequence can outgrow the context or the KV cache, and no clip the context. */
uint32_t gl_sizing_longest(const gl_sizing *sizing);
/* It lacks only the workers, and points at `sizing`. */
gl_layout_request gl_sizing_request(const gl_sizing *sizing);

/* Of one lane. */
typedef struct {
    uint32_t kv_tokens; /* whole pages */
    uint32_t state_slots;
} gl_cache_size;

/* Shares out the room that the layout leaves. Neither is less than the least, room or not. */
gl_cache_size gl_sizing_caches(const gl_sizing *sizing, const gl_layout *layout);

#endif
