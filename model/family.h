/* family.h: what a family of models provides, and what a worker asks of it. */
#ifndef GL_MODEL_FAMILY_H
#define GL_MODEL_FAMILY_H
#include "base/json.h"
#include "model/pass.h"
#include "model/speech_family.h"
#include "model/weights/loader.h"

/* A config and a stage are each one allocation, released with free. */
typedef struct {
    const char *const *architectures; /* those that config.json may name, then NULL */
    const char *const *model_types;   /* of each, to go by if it names none of those */
    const char *defaults; /* transformers' for keys that are absent, as JSON; may be NULL */
    gl_fp8_format fp8;
    const char *const *extras; /* patterns for the names of tensors to skip, then NULL */

    /* Fills the sizes in `info`. */
    gl_status (*read_config)(const json_t *json, void **config, gl_model_info *info, gl_error *);
    /* Lets the config follow a checkpoint's layout and buffers, before that is checked. May be
     * NULL. */
    gl_status (*inspect)(void *config, gl_checkpoint *, gl_model_info *info, gl_error *);
    /* A stage's cache and state pool are sized by the sums over its layers. */
    gl_context_cost (*count_context)(const void *config, uint32_t layer, gl_dtype act);

    /* These three may be NULL in a family without tables. */
    gl_tensor (*table)(const void *config, uint32_t part);
    /* The scalar that multiplies a layer's rows if they are FP8. NULL if they never are. */
    gl_tensor (*table_scale)(const void *config, uint32_t layer);
    /* Writes [count, tables] rows for `tokens`, which follow `history` in their sequence. */
    void (*hash)(const void *config, const int32_t *history, size_t history_count,
                 const int32_t *tokens, size_t count, uint64_t *rows);

    /* Loads every tensor of the plan but the tables, and the working buffers. */
    void *(*load_stage)(const void *config, const gl_stage_plan *, gl_loader *);
    /* Queues the embedding and the layers. All that it queues ends up ordered before MAIN. */
    void (*forward)(const void *stage, const gl_pass *);
    /* After `forward`, queues the logits of rows picks[first] on, or with no `picks` of rows
     * `first` on: at most GL_MAX_LOGIT_ROWS. Returns them, f32 [count, vocab]. */
    float *(*logits)(const void *stage, gl_device *, const int32_t *row_indexes, uint32_t first,
                     uint32_t count);
    const gl_speech_family *speech; /* NULL unless it takes the place of those two */
} gl_family;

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
    gl_lora_work lora;         /* the sizes alone */
    gl_source source;
    bool needs_f32_weights; /* some matrix is stored in a type that BF16 would round */
    gl_table_format tables;
};

/* A loader of this model's weights, with no device yet. */
static inline gl_loader gl_model_loader(const gl_model *model, gl_dtype act) {
    return (gl_loader){.source = model->source,
                       .lora = model->lora,
                       .act = act,
                       .weight_dtype = model->needs_f32_weights ? act : GL_BF16};
}

/* These serve files that do not yet include what they use. */
#include "model/cost/costs.h"
#include "model/tables.h"
#include "model/tensors.h"

#endif
