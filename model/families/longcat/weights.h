/* weights.h: what a stage holds on its device, for the trunk and the draft layer. */
#ifndef GL_MODEL_FAMILIES_LONGCAT_WEIGHTS_H
#define GL_MODEL_FAMILIES_LONGCAT_WEIGHTS_H
#include "model/blocks/head.h"
#include "model/families/longcat/longcat.h"

/* A layer is two of these, and a mixture of experts that runs beside them. */
typedef struct {
    gl_norm attention_norm, ffn_norm;
    gl_mla attention;
    gl_ffn ffn;
} half_layer;

typedef struct {
    half_layer halves[2];
    gl_moe moe;
} layer_weights;

typedef struct {
    gl_norm token_norm, state_norm, last_norm;
    gl_linear input;
    half_layer layer;
    /* These hold the normalised token and state of each row: apart, and then side by side. */
    void *halves, *joined;
    const int32_t *indexes;
} draft_weights;

typedef struct {
    const gl_longcat_config *config;
    gl_stage_plan plan;
    gl_embedding embedding;
    gl_matrix table_projection;
    gl_norm last_norm;
    gl_head head;
    draft_weights draft;
    gl_mla_work mla;
    gl_moe_work moe;
    void *normed, *ffn_hidden;
    layer_weights layers[];
} longcat_stage;

extern const gl_draft_family gl_longcat_draft;

#endif
