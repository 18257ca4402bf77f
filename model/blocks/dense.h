/* dense.h: norms, and the gated feed-forward network. They run on the main stream. */
#ifndef GL_MODEL_BLOCKS_DENSE_H
#define GL_MODEL_BLOCKS_DENSE_H
#include "model/blocks/linear.h"

/* Random weights shrink what a block adds to the residual stream by this, so that a token's own
 * embedding keeps steering the routers. */
#define GL_RANDOM_OUTPUT_GAIN 0.5

typedef struct {
    const float *weight;
    uint32_t width;
    float eps;
} gl_norm;

/* Describes a norm's tensor, which is `name` followed by ".weight". */
gl_tensor gl_norm_tensor(const char *name, uint32_t width);
gl_norm gl_load_norm(gl_loader *loader, const char *name, uint32_t width, double eps);
/* Loads the weights of a norm whose checkpoint stores them less 1. */
const float *gl_load_offset_norm(gl_loader *loader, const char *name, uint32_t width);
/* Adds `addend`, if any, to the pass's x, and writes the normalised x to `out`. */
void gl_run_norm(const gl_norm *norm, const gl_pass *pass, const float *addend, void *out);

typedef struct {
    gl_tensor gate_up[2], down;
} gl_ffn_tensors;

typedef struct {
    gl_linear gate_up, down;
} gl_ffn;

gl_ffn_tensors gl_name_ffn(const char *name, uint32_t width, uint32_t hidden);
/* Every worker holds all of this one, which suits a network too small to repay an exchange. */
gl_ffn gl_load_ffn(gl_loader *loader, const char *name, uint32_t width, uint32_t hidden);
/* A lane's workers split this one. */
gl_ffn gl_load_split_ffn(gl_loader *loader, const char *name, uint32_t width, uint32_t hidden);
/* Loads a split one with biases. `sums` is f32 [rows, 2 * hidden] of working memory. */
gl_ffn gl_load_biased_ffn(gl_loader *loader, const char *name, uint32_t width, uint32_t hidden,
                          float *sums);
/* Allocates the working memory that a stage's split networks share. */
void *gl_load_ffn_work(gl_loader *loader, uint32_t width, uint32_t hidden, uint32_t rows);
/* x += ffn(in), for a split network. `hidden` is that memory. */
void gl_run_ffn(const gl_ffn *ffn, const gl_pass *pass, const void *in, void *hidden);

#endif
