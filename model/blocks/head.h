/* head.h: the token embedding, and the logits of the rows that need them. */
#ifndef GL_MODEL_BLOCKS_HEAD_H
#define GL_MODEL_BLOCKS_HEAD_H
#include "model/blocks/dense.h"

/* A lane's workers split an embedding by its columns. Each then has a part of every token's row, so
 * an all-gather is enough, where a split by tokens would send each worker's mostly empty rows. */
typedef struct {
    const void *rows;
    gl_dtype dtype;
    gl_cut columns;
    float *own; /* [rows, this worker's columns], if they are split */
} gl_embedding;

/* Returns whether a head that the config ties to the module `embedding` stays tied. As in
 * transformers, a checkpoint may store either one for both, and if it stores both then each is
 * used. */
bool gl_head_stays_tied(gl_checkpoint *checkpoint, const char *embedding, bool tied);

gl_embedding gl_load_embedding(gl_loader *loader, gl_tensor tensor);
/* Writes scale times the embedding of each of the pass's tokens to `out`, f32 [rows, width]. */
void gl_run_embedding(const gl_embedding *embedding, const gl_pass *pass, float scale, float *out);
/* These are its two halves, for a family that adds to the embedding. The first returns this
 * worker's columns alone, f32 [rows, their count]. */
float *gl_embed_own_columns(const gl_embedding *embedding, const gl_pass *pass, float scale,
                            float *out);
void gl_gather_embedding(const gl_embedding *embedding, const gl_pass *pass, float *out);

/* A head is split by the vocabulary. Every worker gets all the logits, and so samples the same. */
typedef struct {
    gl_matrix matrix;
    gl_matrix copy; /* in 8 bits, for a draft layer; it has no rows if there is none */
    gl_cut vocab;
    void *selected;
    float *logits;
} gl_head;

/* A tied head takes the embedding's tensor. */
gl_head gl_load_head(gl_loader *loader, gl_tensor tensor, uint32_t rows);
/* Adds the 8-bit copy if the model is quantized and its head is not. A guess is verified anyway, so
 * it can do with half of the bytes. */
void gl_load_head_copy(gl_loader *loader, gl_tensor tensor, gl_head *head);
/* Returns the act rows that a family's `logits` is asked for. Rows that are given by their indexes
 * are gathered in `buffer`. */
const void *gl_select_rows(gl_device *device, const void *rows, uint32_t width,
                           const int32_t *row_indexes, uint32_t first, uint32_t count,
                           void *buffer);
/* Does a family's `logits` from `normed`, act [rows, width]. */
float *gl_run_head(const gl_head *head, const gl_pass *pass, const void *normed,
                   const int32_t *row_indexes, uint32_t first, uint32_t count);
/* A GPU multiplies more rows than this faster by the exact head, for which it has cuBLAS. */
enum { GL_MOST_HEAD_COPY_ROWS = 32 };
/* Does a draft layer's `logits` likewise, with the copy if there is one. */
float *gl_run_draft_head(const gl_head *head, const gl_pass *pass, const void *normed,
                         uint32_t first, uint32_t count);

#endif
