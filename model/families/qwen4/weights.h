/* weights.h: what a stage holds on its device, for the trunk and the draft layer. */
#ifndef GL_MODEL_FAMILIES_QWEN4_WEIGHTS_H
#define GL_MODEL_FAMILIES_QWEN4_WEIGHTS_H
#include "model/blocks/head.h"
#include "model/families/qwen4/ple.h"

typedef struct {
    gl_ple ple;
    gl_hyper mixer_hyper, moe_hyper;
    bool attends;
    gl_gqa attention;
    gl_delta delta;
    gl_moe moe;
    uint32_t attention_index;
    size_t ple_state, delta_state; /* in floats, from the start of a slot */
} layer_weights;

typedef struct {
    gl_norm token_norm, state_norm;
    gl_linear from_token, from_state;
    layer_weights layer;
    gl_hyper head_hyper;
} draft_weights;

typedef struct {
    const gl_qwen4_config *config;
    gl_stage_plan plan;
    gl_embedding embedding;
    gl_hyper head_hyper;
    gl_head head;
    draft_weights draft;
    gl_hyper_work hyper;
    gl_ple_work ple;
    gl_gqa_work attention;
    gl_delta_work delta;
    gl_moe_work moe;
    void *input, *selected;
    float *result;
    uint32_t attentions; /* loaded so far */
    size_t state_floats; /* likewise */
    layer_weights layers[];
} qwen4_stage;

extern const gl_draft_family gl_qwen4_draft;

#endif
