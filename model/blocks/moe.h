/* moe.h: a mixture of experts that are spread over a stage's workers.
 *
 * A layer calls gl_moe_dispatch, gl_moe_compute and gl_moe_collect in that order, on every worker.
 * It may queue other work on MAIN between them. A lane's workers all give it the same whole rows,
 * and all get the whole result. */
#ifndef GL_MODEL_BLOCKS_MOE_H
#define GL_MODEL_BLOCKS_MOE_H
#include "model/blocks/dense.h"
#include "model/blocks/exchange.h"

typedef struct {
    uint32_t width, expert_width;
    uint32_t experts, identity_experts, top_k;
    uint32_t shared_width;  /* of an expert that every token uses, behind a gate; 0 is none */
    double scale;           /* of a chosen expert's probability */
    bool normalize;         /* the chosen probabilities are made to sum to 1 */
    bool biased;            /* the router is `router.classifier`, in F32 with a bias, not `gate` */
    bool fused;             /* a layer's experts are stored as two tensors, not three for each */
    uint32_t spare_experts; /* stored gate and up projections past `experts`, which are not read */
} gl_moe_config;

/* All the mixtures of a stage share this working memory. */
typedef struct {
    gl_moe_config config;
    gl_stage_plan plan;
    float *logits;
    void *inputs;
    gl_choice *choices;
    void *partials;   /* of a stage's only worker */
    gl_path paths[2]; /* of several, by whether the step is padded */
    void *shared_hidden;
    float *shared, *shared_logits;
    float *out;
} gl_moe_work;

typedef struct {
    gl_matrix router, gate_up, down;
    const float *bias;
    gl_ffn shared;
    gl_linear shared_gate;
    uint32_t layer, slots;
    const int32_t *destinations; /* these two are as in gl_route_op */
    uint32_t spread;
} gl_moe;

/* This is one mixture's way through a pass. */
typedef struct {
    const gl_moe *moe;
    const gl_moe_work *work;
    const gl_pass *pass;
    bool fused; /* the device took all of it at once */
} gl_moe_call;

gl_moe_work gl_load_moe_work(gl_loader *loader, const gl_moe_config *config,
                             const gl_stage_plan *plan);
/* `layer` counts through the model. One past the stage's, such as a draft layer, has its experts
 * spread evenly and its loads not counted. */
gl_moe gl_load_moe(gl_loader *loader, const char *name, const gl_moe_work *work, uint32_t layer);

/* Returns where MAIN is to put this lane's rows. They stay until the next layer's replace them. */
void *gl_moe_input(const gl_moe_work *work, const gl_pass *pass);
/* Routes this lane's rows, and starts to send them to their experts. */
gl_moe_call gl_moe_dispatch(const gl_moe *moe, const gl_moe_work *work, const gl_pass *pass);
/* Runs this worker's experts on the rows that came, and may start to send their sums back. */
void gl_moe_compute(const gl_moe_call *call);
/* Adds up the partial sums, after any further passes. The result, f32 [rows, width], is ready for
 * what MAIN gets next. */
const float *gl_moe_collect(const gl_moe_call *call);
/* Does all three, for a layer that has nothing to queue between them. */
const float *gl_run_moe(const gl_moe *moe, const gl_moe_work *work, const gl_pass *pass);

#endif
