/* info.h: the sizes and options of a model of any family. Every layer of this folder reads them. */
#ifndef GL_MODEL_INFO_H
#define GL_MODEL_INFO_H
#include <stdbool.h>

#include "base/dtype.h"
#include "base/status.h"
#include "model/speech.h"
#include "model/weights/quantize.h"

enum { GL_MAX_EOS_IDS = 16, GL_MAX_TABLES = 64, GL_MAX_HISTORY = 15, GL_MAX_LORAS = 64 };

/* This is one --lora NAME=DIR: the name that requests use, and the folder that PEFT saved. */
typedef struct {
    const char *name, *folder;
} gl_lora_place;

typedef struct {
    bool random_weights;
    gl_quantize quantize;
    bool fp8_activations; /* every product with FP8 weights rounds its input to FP8 */
    bool draft_layer;     /* use the checkpoint's, if it is whole; with only a config, assume one */
    uint32_t lora_count;
    gl_lora_place loras[GL_MAX_LORAS];
} gl_model_options;

typedef struct {
    const char *architecture;
    const char *path;         /* absolute; opens the same model again */
    const char *folder;       /* absolute; where config.json and any tokenizer.json are */
    gl_model_options options; /* as opened, but the LoRAs' folders are absolute */
    uint32_t vocab, max_context;
    /* These ids end a generation. They come from config.json and generation_config.json. */
    int32_t eos_ids[GL_MAX_EOS_IDS];
    uint32_t eos_count;
    uint32_t layers, width;
    uint32_t stream_width;            /* floats of a row that pass from one layer to the next */
    uint32_t experts;                 /* of one layer, not counting identity experts */
    double experts_per_token;         /* how many of those a token uses, if routing is uniform */
    uint32_t identity_experts, top_k; /* a token chooses top_k of both kinds */
    /* A token reads one row of each n-gram table. Rows are numbered through the `table_parts`
     * stored tensors; see tables.h. */
    uint32_t tables, table_width, table_parts;
    uint32_t table_layers[GL_MAX_TABLES]; /* which reads each, ascending; the embedding is 0 */
    uint64_t table_rows;
    uint32_t history; /* earlier ids that choose a token's rows */
    uint32_t loras;
    const char *const *lora_names;
    bool split_by_lora; /* what a pass queues depends on which rows have which LoRA */
    /* The last stage holds a draft (MTP) layer, which every cost then counts. Where layers are
     * numbered, it is number `layers`. */
    bool draft_layer;
    uint32_t draft_experts;     /* 0, or `experts` if that layer has a mixture */
    const char *no_draft_layer; /* why not, if the options asked for one; otherwise NULL */
    gl_speech_info speech;
} gl_model_info;

/* A speech model takes clips and no prompts. Its contexts and batches are counted in frames. */
static inline bool gl_is_speech_model(const gl_model_info *info) {
    return info->speech.mel_bins > 0;
}

/* This is what a layer keeps of a sequence's past, and the arithmetic to use it. Any may be 0. */
typedef struct {
    uint64_t kv_bytes;    /* of one token in the pages, index_bytes included */
    double key_flops;     /* for one token to attend to one key */
    uint32_t most_keys;   /* that a token attends to; 0 is no limit */
    uint64_t index_bytes; /* of each earlier token, read to choose those keys */
    double index_flops;   /* for one token to score one earlier token */
    uint64_t state_bytes; /* of one sequence in the state pool */
    double state_flops;   /* for one token to update and read that */
    /* This part of state_bytes is for rewinding drafts, so a step without them leaves it alone. */
    uint64_t rewind_bytes;
} gl_context_cost;

/* This is what a layer queues, apart from routing and its routed experts. */
typedef struct {
    uint32_t products, attentions; /* a latent attention includes its two products by head */
    uint32_t small_kernels;        /* norms, stores and the like */
    uint32_t fused;                /* launches that fusions save in a step of very few rows */
    /* The experts and their exchange run beside this part of the layer, and beside products with so
     * many more weights. */
    double beside_part, beside_weights;
} gl_layer_schedule;

/* A worker fails with this status, which is gRPC's ABORTED, only if it cannot load the draft layer
 * and might run without one. */
#define GL_BAD_DRAFT_LAYER ((gl_status)10)

/* A model does not change once it is open, so any thread may use it. family.h has its members. */
typedef struct gl_model gl_model;

#endif
