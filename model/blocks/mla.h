/* mla.h: multi-head latent attention. A lane's workers split its heads and its output projection.
 * All heads read the same latents, so each worker that has heads computes and caches those. */
#ifndef GL_MODEL_BLOCKS_MLA_H
#define GL_MODEL_BLOCKS_MLA_H
#include "model/blocks/linear.h"
#include "model/blocks/rope.h"

typedef struct {
    uint32_t width;
    gl_mla_shape shape;
    gl_rope rope;
    double q_scale, kv_scale; /* of the two latents, after their norms */
    double eps;               /* of those norms */
} gl_mla_config;

/* All the attentions of a stage share this working memory. */
typedef struct {
    gl_mla_config config; /* with this worker's heads alone */
    const float *frequencies;
    float score_scale;
    float *latents;
    void *q_latent, *queries;
    gl_head_outputs heads;
} gl_mla_work;

typedef struct {
    gl_matrix keys, values;
} gl_mla_up;

typedef struct {
    gl_linear to_latents, to_queries, output;
    /* Attention absorbs kv_b_proj, so no LoRA can run beside it. A LoRA that targets it has a
     * merged copy here, at the number that a pass gives it. The entries of other LoRAs have no
     * groups. */
    gl_mla_up up[1 + GL_MAX_LORAS];
    bool merged; /* whether any LoRA has such a copy */
    const float *q_norm, *kv_norm;
} gl_mla;

/* Returns what one attention keeps of each token on a worker, and the arithmetic to attend to it.
 */
gl_context_cost gl_mla_context_cost(const gl_mla_shape *shape, gl_dtype act, gl_tp tp);

gl_mla_work gl_load_mla_work(gl_loader *loader, const gl_mla_config *config, uint32_t rows);
gl_mla gl_load_mla(gl_loader *loader, const char *name, const gl_mla_config *config);
/* x += attention(in), with the cache of the stage's attention number `index`. */
void gl_run_mla(const gl_mla *mla, const gl_mla_work *work, const gl_pass *pass, uint32_t index,
                const void *in);
/* Does only as much of that as later rows need. */
void gl_fill_mla_cache(const gl_mla *mla, const gl_mla_work *work, const gl_pass *pass,
                       uint32_t index, const void *in);

#endif
