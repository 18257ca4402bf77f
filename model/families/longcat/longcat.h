/* longcat.h: LongCat-Flash, and LongCat-Flash-Lite, which adds a hashed n-gram embedding.
 * docs/internals/equations.md has the equations. */
#ifndef GL_MODEL_FAMILIES_LONGCAT_LONGCAT_H
#define GL_MODEL_FAMILIES_LONGCAT_LONGCAT_H
#include "model/blocks/mla.h"
#include "model/blocks/moe.h"
#include "model/family.h"

#define GL_LONGCAT_FLASH "LongcatFlashForCausalLM"
#define GL_LONGCAT_LITE "LongcatFlashNgramForCausalLM"
#define GL_LONGCAT_SPARSE "LongcatCausalLM"

typedef struct {
    uint32_t order; /* ids in its n-grams */
    uint64_t first_row, rows;
    uint64_t powers[GL_MAX_HISTORY + 1]; /* of the vocabulary's size, modulo `rows` */
} gl_longcat_table;

typedef struct {
    uint32_t vocab, width, layers, ffn_width;
    double eps;
    bool tied; /* the head is the embedding */
    gl_mla_config mla;
    gl_moe_config moe;
    int32_t eos; /* no n-gram reaches back past it */
    uint32_t table_count;
    gl_longcat_table tables[GL_MAX_TABLES];
} gl_longcat_config;

/* stage.c puts these in the gl_family. config.c and ngram.c define them. */
gl_status gl_longcat_read_config(const json_t *json, void **out, gl_model_info *info,
                                 gl_error *err);
gl_status gl_longcat_inspect(void *opaque, gl_checkpoint *checkpoint, gl_model_info *info,
                             gl_error *err);
gl_status gl_longcat_read_tables(const json_t *json, gl_longcat_config *config, gl_error *err);
gl_tensor gl_longcat_table_tensor(const void *opaque, uint32_t index);
void gl_longcat_hash(const void *opaque, const int32_t *history, size_t history_count,
                     const int32_t *tokens, size_t count, uint64_t *rows);

#endif
