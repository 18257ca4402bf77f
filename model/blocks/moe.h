/* moe.h: a mixture of experts that are spread over a stage's lanes.
 *
 * Every lane gets all lanes' rows, runs the experts that it holds, and returns one partial sum a
 * row. It all happens on the experts' stream, in three calls, so that the caller can queue other
 * work while each exchange is in flight. A shared expert is such work, on the main stream. */
#ifndef GL_MODEL_BLOCKS_MOE_H
#define GL_MODEL_BLOCKS_MOE_H
#include "model/blocks/dense.h"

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

/* What all the mixtures of a stage share. */
typedef struct {
    gl_moe_config config;
    gl_stage_plan plan;
    float *logits;
    void *inputs, *choices, *partials; /* the rows of all lanes, in lane order */
    void *returned;                    /* each lane's partials for this lane's rows */
    void *shared_hidden;
    float *shared, *shared_logits;
    float *out;
} gl_moe_work;

typedef struct {
    gl_matrix router, gate_up, down;
    const float *bias;
    gl_ffn shared;
    gl_linear shared_gate;
} gl_moe;

gl_moe_work gl_load_moe_work(gl_loader *loader, const gl_moe_config *config,
                             const gl_stage_plan *plan);
gl_moe gl_load_moe(gl_loader *loader, const char *name, const gl_moe_work *work);

/* Where the main stream is to put this lane's rows. They stay until the next layer's replace them.
 */
void *gl_moe_input(const gl_moe_work *work, const gl_pass *pass);
void gl_moe_dispatch(const gl_moe *moe, const gl_moe_work *work, const gl_pass *pass);
void gl_moe_compute(const gl_moe *moe, const gl_moe_work *work, const gl_pass *pass);
/* Returns the result, f32 [rows, width], ready for what the main stream gets next. */
const float *gl_moe_collect(const gl_moe_work *work, const gl_pass *pass);

#endif
