/* hyper.h: hyper-connections. The residual is several copies wide. A block reads a gated mean of
 * the copies, and each copy takes its own share of the block's result. */
#ifndef GL_MODEL_BLOCKS_HYPER_H
#define GL_MODEL_BLOCKS_HYPER_H
#include "model/blocks/linear.h"

typedef struct {
    uint32_t copies, width, rank;
    double eps;
} gl_hyper_config;

/* All the connections of a stage share this working memory. */
typedef struct {
    gl_hyper_config config;
    void *normed, *hidden;
    float *lowered; /* a row has `rank` values, then the logit of each copy's share */
    float *gates;
} gl_hyper_work;

typedef struct {
    const float *norm;
    gl_linear down, up;
} gl_hyper;

gl_hyper_work gl_load_hyper_work(gl_loader *loader, const gl_hyper_config *config, uint32_t rows);
/* Only a connection that `writes` gives the copies their shares. */
gl_hyper gl_load_hyper(gl_loader *loader, const char *name, const gl_hyper_config *config,
                       bool writes);

/* Sets every copy to `values`, f32 [rows, width]. */
void gl_hyper_fill(const gl_hyper_work *work, const gl_pass *pass, const float *values);
/* Adds `result`, if any, by the shares of the last gl_hyper_mix. Then, with `next`, writes the
 * residual under that connection's norm to work->normed. */
void gl_hyper_add(const gl_hyper_work *work, const gl_pass *pass, const float *result,
                  const gl_hyper *next);
/* Mixes rows that gl_hyper_add normalised into a block's input, act [rows, width]. */
void gl_hyper_mix(const gl_hyper *hyper, const gl_hyper_work *work, const gl_pass *pass,
                  const void *normed, void *out);
/* Does gl_hyper_add for `hyper` and then gl_hyper_mix, but may leave work->normed unwritten. */
void gl_hyper_read(const gl_hyper *hyper, const gl_hyper_work *work, const gl_pass *pass,
                   const float *result, void *out);

#endif
