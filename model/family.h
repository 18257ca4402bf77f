/* family.h: what a family of models provides. families/registry.c lists the families.
 *
 * Opening a model calls `read_config` and then `inspect`. It also calls `load_stage` with a loader
 * that has no device, to list the tensors and count their bytes. A worker calls `load_stage` once
 * with its device, and then `forward` and `logits` for each step. */
#ifndef GL_MODEL_FAMILY_H
#define GL_MODEL_FAMILY_H
#include "base/json.h"
#include "model/pass.h"
#include "model/speech_family.h"
#include "model/weights/loader.h"

/* A draft (MTP) layer guesses the token after next. Its row at a position takes the trunk's state
 * there, in the pass's x, and the token after that position, in the pass's `tokens`. Its cache lies
 * after the stage's layers', in the same pages and state slots. No LoRA applies to it. */
typedef struct {
    const char *prefix; /* of the names of all its tensors */
    bool has_experts;
    /* Refuses the settings of config.json that are not implemented, and adjusts the config to the
     * layout of `checkpoint`, which may be NULL. It may be NULL itself. */
    gl_status (*inspect)(void *config, const json_t *json, const gl_checkpoint *checkpoint,
                         gl_error *);
    /* Returns how many multiply-adds `fill_cache` takes for a row. */
    double (*count_fill)(const void *config);
    /* Adds the layer to a stage whose plan has `draft_layer`. */
    void (*load)(void *stage, gl_loader *);
    /* After the trunk's `forward` and `logits`, caches each of the same rows. It overwrites x. */
    void (*fill_cache)(const void *stage, const gl_pass *);
    /* Runs the whole layer. x holds rows as the trunk's `forward` left them or, if `chained`, as
     * this function did. All lanes of the stage make the same calls. */
    void (*forward)(const void *stage, const gl_pass *, bool chained);
    /* After this `forward`, does what a family's `logits` does without `row_indexes`. */
    float *(*logits)(const void *stage, const gl_pass *, uint32_t first, uint32_t count);
} gl_draft_family;

/* A config and a stage are each one allocation, released with free. */
typedef struct {
    const char *const *architectures; /* those that config.json may name, then NULL */
    /* Each architecture's model_type, in the same order. It decides if no architecture matches. */
    const char *const *model_types;
    const char *defaults; /* transformers' for keys that are absent, as JSON; may be NULL */
    gl_fp8_format fp8;
    const char *const *extras; /* patterns for the names of tensors to skip, then NULL */

    /* Reads config.json, and fills the sizes in `info`. It must refuse any setting that would
     * change the arithmetic and is not implemented. */
    gl_status (*read_config)(const json_t *json, void **config, gl_model_info *info, gl_error *);
    /* Adjusts the config to a checkpoint's layout and buffers, before the tensors are checked. It
     * may be NULL. */
    gl_status (*inspect)(void *config, gl_checkpoint *, gl_model_info *info, gl_error *);
    /* Says what a layer keeps of a sequence on one worker. A stage's cache and state pool are the
     * sums over its layers. */
    gl_context_cost (*count_context)(const void *config, uint32_t layer, gl_dtype act, gl_tp);
    /* Says what `forward` queues for a layer, to predict its time. A speech family has none. */
    gl_layer_schedule (*schedule)(const void *config, uint32_t layer);

    /* The next three may be NULL in a family without n-gram tables. This one names a stored
     * part. */
    gl_tensor (*table)(const void *config, uint32_t part);
    /* Names the scalar that multiplies a layer's rows if they are FP8. It is NULL if they never
     * are. */
    gl_tensor (*table_scale)(const void *config, uint32_t layer);
    /* Writes [count, tables] rows for `tokens`, which follow `history` in their sequence. */
    void (*hash)(const void *config, const int32_t *history, size_t history_count,
                 const int32_t *tokens, size_t count, uint64_t *rows);

    /* Loads every tensor of the plan but the tables, and the working buffers. */
    void *(*load_stage)(const void *config, const gl_stage_plan *, gl_loader *);
    /* Queues the embedding and the layers, and waits for nothing. GL_STREAM_MAIN ends up ordered
     * after all of it. */
    void (*forward)(const void *stage, const gl_pass *);
    /* After `forward`, queues the logits of `count` rows, at most GL_MAX_LOGIT_ROWS, and returns
     * them as f32 [count, vocab]. The rows are those from row_indexes[first] on, or without
     * `row_indexes` those from `first` on. All of a lane's workers make the same calls. */
    float *(*logits)(const void *stage, const gl_pass *, const int32_t *row_indexes, uint32_t first,
                     uint32_t count);
    const gl_speech_family *speech; /* a speech family has this in place of those two */
    /* This is NULL unless the family's releases have a draft layer. count_context and schedule then
     * take its number too. */
    const gl_draft_family *draft;
} gl_family;

/* This says how the n-gram tables are stored and held. tables.h fills it in and reads it. */
typedef struct {
    bool needs_f32;              /* some part is stored in a type that BF16 would round */
    bool stored_in_fp8;          /* in the checkpoint, or without one in the config's release */
    bool held_in_fp8;            /* as stored, or by --quantize fp8 */
    float scales[GL_MAX_TABLES]; /* of each table's rows */
} gl_table_format;

struct gl_model {
    gl_model_info info;
    const gl_family *family;
    json_t *json; /* config.json */
    void *config;
    gl_checkpoint *checkpoint; /* NULL with random weights */
    gl_lora_set *loras;        /* NULL if there are none */
    gl_lora_work lora;         /* only the sizes are set */
    gl_source source;
    bool needs_f32_weights; /* some matrix is stored in a type that BF16 would round */
    gl_table_format tables;
    gl_source draft_source;
    gl_checkpoint *draft_file; /* if the draft layer has a file of its own */
    gl_error draft_failure;
    gl_model *without_draft_layer; /* a shallow copy, if there is a draft layer */
};

static inline gl_tp gl_plan_tp(const gl_stage_plan *plan) {
    return (gl_tp){plan->tp_rank, plan->tp_size};
}

/* Returns a loader of this model's weights, with no device yet. */
static inline gl_loader gl_model_loader(const gl_model *model, gl_dtype act) {
    return (gl_loader){.source = model->source,
                       .lora = model->lora,
                       .act = act,
                       .tp.size = 1,
                       .weight_dtype = model->needs_f32_weights ? act : GL_BF16};
}

/* Calls the family's `load_stage`, and adds the draft layer if the plan has it. */
static inline void *gl_load_stage(const gl_model *model, const gl_stage_plan *plan,
                                  gl_loader *loader) {
    void *stage = model->family->load_stage(model->config, plan, loader);
    if (plan->draft_layer && gl_loader_ok(loader)) {
        gl_source trunk = loader->source;
        loader->source = model->draft_source;
        model->family->draft->load(stage, loader);
        loader->source = trunk;
        if (!gl_loader_ok(loader) && loader->error.status != GL_RESOURCE_EXHAUSTED)
            loader->error.status = GL_BAD_DRAFT_LAYER;
    }
    return stage;
}

#endif
