/* llama.h: the Llama family, such as SmolLM2. docs/internals/equations.md has the equations. */
#ifndef GL_MODEL_FAMILIES_LLAMA_LLAMA_H
#define GL_MODEL_FAMILIES_LLAMA_LLAMA_H
#include "model/blocks/gqa.h"
#include "model/family.h"

typedef struct {
    uint32_t vocab, width, ffn_width;
    double eps;
    bool tied; /* the head is the embedding, unless the checkpoint stores one all the same */
    bool ffn_biased;
    gl_gqa_config attention;
} gl_llama_config;

gl_status gl_llama_read_config(const json_t *json, void **out, gl_model_info *info, gl_error *err);

#endif
