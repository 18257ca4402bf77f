/* costs.h: what a model holds, reads and computes, in bytes and arithmetic. No device is needed. */
#ifndef GL_MODEL_COST_COSTS_H
#define GL_MODEL_COST_COSTS_H
#include "kernels/key_mask.h"
#include "model/model.h"
#include "model/pass.h"
#include "model/weights/loader.h"

/* Here and below, a multiply-add counts as two flops, and `fp8_flops` is the part of `flops` whose
 * weights and inputs are both FP8. The same type holds a device's rates a second. */
typedef struct {
    double bytes, flops, fp8_flops;
} gl_effort;

typedef struct {
    uint64_t bytes;           /* of its weights on a device */
    double flops, fp8_flops;  /* for one token */
    uint64_t quantized_bytes; /* these two are the parts that quantized matrices have */
    double quantized_flops;
    double gathers, gathered_bytes; /* among a lane's workers; the bytes are one whole row's */
    double reduces, reduced_values; /* the same of all-reduces */
} gl_part_cost;

typedef struct {
    gl_part_cost dense;  /* all but its experts */
    gl_part_cost expert; /* one */
    gl_context_cost context;
    /* Latent attention either takes `absorbed_flops` in place of context.key_flops, or first
     * rebuilds each cached token's keys and values. Both are 0 for other kinds. */
    double absorbed_flops, expansion_flops;
    gl_layer_schedule schedule;
} gl_layer_cost;

typedef struct {
    const gl_model_info *info;
    gl_part_cost embedding; /* on the first stage; without the tables */
    gl_part_cost head;      /* on the last stage */
    uint64_t lookup_bytes;  /* the part of the embedding of which a token reads just one row */
    uint64_t table_row_bytes;
    /* These are zero without a draft layer. Each guess takes a row through `draft` and `head`, and
     * every row of every step goes through `draft_fill`, the part that fills that layer's cache.
     * The layer also needs `lookup_bytes` on the last stage, which `draft` leaves out. */
    gl_layer_cost draft;
    gl_part_cost draft_fill;
    uint64_t head_copy_bytes; /* of the 8-bit head that a quantized model's guesses read instead */
    gl_layer_cost layers[];
} gl_model_costs;

typedef struct {
    gl_dtype dtype;
    bool gpu, deterministic;
} gl_device_traits;

/* Returns a loader that counts what such a device would load. */
gl_loader gl_planning_loader(const gl_model *model, gl_device_traits device);

/* Counts each part of the model. Release the result with free, before the model. */
gl_model_costs *gl_model_count_costs(const gl_model *model, gl_dtype dtype);
/* The same for the worker with the largest share of a lane of `tp_size`. An expert stays whole. */
gl_model_costs *gl_model_count_share(const gl_model *model, gl_device_traits device,
                                     uint32_t tp_size);

typedef struct {
    uint64_t kv_bytes;    /* of one token */
    uint64_t state_bytes; /* of one sequence */
} gl_cache_cost;

/* Returns the sums over layers [first_layer, end_layer), and over a draft layer after the last.
 * Either may be 0. */
gl_cache_cost gl_model_cache_cost(const gl_model *model, gl_dtype dtype, uint32_t first_layer,
                                  uint32_t end_layer);
/* Returns the same for one worker, which keeps only what its own heads need. */
gl_cache_cost gl_worker_cache_cost(const gl_model *model, gl_dtype dtype,
                                   const gl_stage_plan *plan);

/* This counts the tensors that are loaded from a release of the model's config. */
typedef struct {
    uint64_t tensors, bytes;
    uint64_t table_bytes, expert_bytes; /* of those */
} gl_release_size;

gl_release_size gl_model_release_size(const gl_model *model);

/* With a plan's rows, these limits describe the largest step of one lane. */
typedef struct {
    uint32_t sequences, context;
} gl_step_limits;

/* Returns how many seen tokens the rows with penalties may have together, in one lane's step. */
uint64_t gl_most_seen_tokens(const gl_model_info *info, uint32_t sequences, uint32_t context);
/* Returns the most bytes that the rows of one lane's step have in masks and seen drafts. */
uint64_t gl_row_list_bytes(const gl_model_info *info, uint32_t rows);

static inline size_t gl_mask_words(const gl_model_info *info) {
    return ((size_t)info->vocab + 31) / 32;
}

/* This is one worker's memory, without experts and table rows. */
typedef struct {
    uint64_t weight_bytes;
    uint64_t working_bytes, host_bytes; /* estimates, on the device and beside it */
    uint64_t frame_bytes; /* for each frame of the longest clip that a speech model takes whole */
    gl_cache_cost cache;
} gl_stage_cost;

gl_stage_cost gl_model_stage_cost(const gl_model *model, gl_device_traits device,
                                  gl_step_limits limits, const gl_stage_plan *plan);

typedef enum {
    GL_COST_EMBEDDING,
    GL_COST_DENSE,
    GL_COST_ATTENTION,
    GL_COST_STATE,
    GL_COST_EXPERTS,
    GL_COST_HEAD,
    GL_COST_KINDS
} gl_cost_kind;

typedef struct {
    double bytes, flops, fp8_flops; /* the sums of `operations` */
    gl_effort operations[GL_COST_KINDS];
} gl_step_cost;

/* A shape stands for sequences that each add `tokens` tokens to `cached` earlier ones, and need
 * `logits` rows of logits. */
typedef struct {
    uint32_t sequences, tokens, cached, logits;
} gl_span_shape;

/* A share is one worker's part of a step. Routing is taken to be uniform. */
typedef struct {
    uint32_t first_layer, end_layer;
    uint32_t experts;           /* that it holds of each layer */
    const gl_span_shape *spans; /* of its lane */
    size_t span_count;
    uint32_t other_rows; /* of the other lanes, which use its experts too */
} gl_step_share;

/* Returns what a worker must read and compute for its share. */
gl_step_cost gl_share_cost(const gl_model_costs *costs, const gl_step_share *share);
/* Returns the part of that which one layer's attention and state take for one shape. */
gl_step_cost gl_context_step_cost(const gl_context_cost *context, gl_span_shape span);
/* Returns the arithmetic of one layer of a speech model for a clip, which has at least one
 * frame. */
double gl_clip_layer_flops(const gl_layer_cost *layer, uint32_t frames, gl_key_mask mask);
/* Returns that of subsampling and all layers. Decoding depends on what is said, and is left out. */
double gl_clip_flops(const gl_model_costs *costs, uint32_t frames, gl_key_mask mask);
/* Returns the flops that take as long at rates.flops as the effort's do at their own rates. FP8 is
 * never the slower, since a device can always widen it. */
double gl_equivalent_flops(gl_effort effort, gl_effort rates);
/* Returns the least time at these rates a second. Each operation is bound by memory or by
 * arithmetic. */
double gl_step_limit_seconds(const gl_step_cost *cost, gl_effort rates);

#endif
