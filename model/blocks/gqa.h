/* gqa.h: grouped-query attention, with optional head norms, output gate and indexer.
 * A lane's workers split its heads and its output projection. Each caches only the keys and values
 * that its own query heads read, and each that has heads runs the whole indexer. */
#ifndef GL_MODEL_BLOCKS_GQA_H
#define GL_MODEL_BLOCKS_GQA_H
#include "model/blocks/dense.h"
#include "model/blocks/rope.h"

typedef struct {
    uint32_t width;
    gl_gqa_shape shape;
    gl_rope rope;
    uint32_t rotary_dims; /* all of a head, unless it has norms */
    bool head_norms;      /* of queries and keys; like the indexer's, they store weight - 1 */
    bool biased;          /* the projections have biases, and there is no indexer */
    bool gated;           /* q_proj gives each head's query, then its gate */
    gl_index_shape index; /* no heads: every key is seen */
    double eps;
} gl_gqa_config;

/* All the attentions of a stage share this working memory. */
typedef struct {
    gl_gqa_config config; /* with this worker's heads alone */
    gl_rotation rotation;
    float *projected;
    void *queries;
    gl_head_outputs heads;
    int32_t *blocks;
} gl_gqa_work;

typedef struct {
    gl_linear input; /* queries, keys, values, then the indexer's */
    gl_linear output;
    const float *q_norm, *k_norm, *index_q_norm, *index_k_norm;
    size_t state_offset; /* with an indexer, the caller sets where in a slot its raw keys start */
} gl_gqa;

/* Returns what one attention keeps of each token on a worker, and the arithmetic to attend to it.
 */
gl_context_cost gl_gqa_context_cost(const gl_gqa_config *config, gl_dtype act, gl_tp tp);
/* Returns the outputs of the input projection. */
uint32_t gl_gqa_projected_width(const gl_gqa_config *config);
gl_gqa_work gl_load_gqa_work(gl_loader *loader, const gl_gqa_config *whole, uint32_t rows);
gl_gqa gl_load_gqa(gl_loader *loader, const char *name, const gl_gqa_config *config);
/* Attends from `in` into `out`. `index` counts the stage's attentions, and selects this one's part
 * of the KV cache. */
void gl_run_gqa(const gl_gqa *gqa, const gl_gqa_work *work, const gl_pass *pass, uint32_t index,
                const void *in, gl_epilogue epilogue, float *out);
/* Does only as much of that as later rows need. */
void gl_fill_gqa_cache(const gl_gqa *gqa, const gl_gqa_work *work, const gl_pass *pass,
                       uint32_t index, const void *in);

#endif
