/* ple.h: the per-layer embedding, which lets a token's n-gram rows into the residual. */
#ifndef GL_MODEL_FAMILIES_QWEN4_PLE_H
#define GL_MODEL_FAMILIES_QWEN4_PLE_H
#include "model/families/qwen4/qwen4.h"

/* All the PLE layers of a stage share this working memory. */
typedef struct {
    const gl_qwen4_config *config;
    void *rows;
    float *projected, *normed;
} gl_ple_work;

typedef struct {
    const gl_qwen4_table *table; /* NULL in a layer that has none */
    gl_linear input;             /* the keys, then the value */
    const float *key_norm, *query_norm, *filter_norm, *filter;
} gl_ple;

gl_context_cost gl_ple_cost(const gl_qwen4_config *config);

gl_ple_work gl_load_ple_work(gl_loader *loader, const gl_qwen4_config *config, uint32_t rows);
gl_ple gl_load_ple(gl_loader *loader, const char *name, const gl_qwen4_config *config,
                   const gl_qwen4_table *table);
/* Adds to the pass's x. Its state starts `state_offset` floats into each slot. */
void gl_run_ple(const gl_ple *ple, const gl_ple_work *work, const gl_pass *pass,
                size_t state_offset);

#endif
