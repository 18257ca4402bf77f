/* family.h: what a family of models provides, and what a worker asks of it. */
#ifndef GL_MODEL_FAMILY_H
#define GL_MODEL_FAMILY_H
#include "base/json.h"
#include "model/cost/costs.h"
#include "model/speech_family.h"
#include "model/tables.h"
#include "model/weights/loader.h"
#include "parallel/transport/links.h"

/* No width in a config may exceed this, so one row of any matrix fits a staging buffer. */
enum { GL_MAX_WIDTH = GL_STAGING_BYTES / 8, GL_MAX_LOGIT_ROWS = 256 };

/* The part of a model that one worker runs. Each range is [first, end). */
typedef struct {
    bool embedding, head;
    uint32_t first_layer, end_layer, first_expert, end_expert;
    uint32_t first_rank, lane, lanes; /* the stage's workers have consecutive ranks */
    uint32_t rows;                    /* the most in one lane's step */
} gl_stage_plan;

/* Consecutive rows of a pass. After each piece but the last, `slot` is copied to `snapshot`. */
typedef struct {
    gl_batch batch;
    uint32_t slot, snapshot;
} gl_state_piece;

/* One step on one stage. Pointers are device addresses, except `lane_rows` and `pieces`. */
typedef struct {
    gl_device *device;
    gl_links *links;
    gl_batch batch;
    const uint32_t *lane_rows; /* of each lane in this step */
    /* f32 [rows, stream_width]: what the stage before sent, and afterwards what the next is to get.
     */
    float *x;
    void *cache; /* kv_bytes for each of the stage's layers and each slot of `cache_pages` */
    uint32_t cache_pages;
    /* A slot has state_bytes for each of the stage's layers. See blocks/recurrent.h. */
    gl_state state;
    const gl_state_piece *pieces;
    uint32_t piece_count;
    /* Of each row: 0 for none, else 1 + the adapter's place. NULL if all would be 0; a graph that
     * was recorded so is replayed only for such steps. */
    const int32_t *loras;
    const int32_t *host_loras; /* the same; read it only if the model is split_by_lora */

    const int32_t *tokens; /* -1 in a padding row */
    gl_step_tables tables;
} gl_pass;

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
    float *(*logits)(const void *stage, gl_device *, const int32_t *picks, uint32_t first,
                     uint32_t count);
    const gl_speech_family *speech; /* NULL unless it takes the place of those two */
} gl_family;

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

/* Visits each tensor that a checkpoint of the model must have, once, until `visit` fails. */
gl_status gl_model_list_tensors(const gl_model *model, gl_visit_tensor_fn *visit, void *context,
                                gl_error *err);

#endif
