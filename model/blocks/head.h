/* head.h: the token embedding, and the logits of the rows that need them. */
#ifndef GL_MODEL_BLOCKS_HEAD_H
#define GL_MODEL_BLOCKS_HEAD_H
#include "model/blocks/dense.h"

typedef struct {
    const void *rows;
    gl_dtype dtype;
    uint32_t width;
} gl_embedding;

/* Returns whether a head that the config ties to the module `embedding` stays tied. As in
 * transformers, a checkpoint may store either one for both, and if it stores both then each is
 * used. */
bool gl_head_stays_tied(gl_checkpoint *checkpoint, const char *embedding, bool tied);

gl_embedding gl_load_embedding(gl_loader *loader, gl_tensor tensor);
/* Writes scale times the embedding of each of the pass's tokens to `out`, f32 [rows, width]. */
void gl_run_embedding(const gl_embedding *embedding, const gl_pass *pass, float scale, float *out);

typedef struct {
    gl_matrix matrix;
    void *selected;
    float *logits;
} gl_head;

/* A tied head takes the embedding's tensor. */
gl_head gl_load_head(gl_loader *loader, gl_tensor tensor, uint32_t rows);
/* Returns the act rows that a family's `logits` is asked for. Rows that are given by their indexes
 * are gathered in `buffer`. */
const void *gl_select_rows(gl_device *device, const void *rows, uint32_t width,
                           const int32_t *row_indexes, uint32_t first, uint32_t count,
                           void *buffer);
/* Does a family's `logits` from `normed`, act [rows, width]. */
float *gl_run_head(const gl_head *head, gl_device *device, const void *normed,
                   const int32_t *row_indexes, uint32_t first, uint32_t count);

#endif
