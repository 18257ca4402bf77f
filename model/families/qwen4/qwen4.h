/* qwen4.h: the text model of Qwen4-Exp, released as Qwen3.8-Flash-Next.
 * docs/internals/equations.md has the equations. */
#ifndef GL_MODEL_FAMILIES_QWEN4_QWEN4_H
#define GL_MODEL_FAMILIES_QWEN4_QWEN4_H
#include "model/blocks/delta.h"
#include "model/blocks/gqa.h"
#include "model/blocks/hyper.h"
#include "model/blocks/moe.h"
#include "model/config_keys.h"
#include "model/families/qwen4/hash.h"
#include "model/family.h"

#define GL_QWEN4_RELEASE_PREFIX "model.language_model"
#define GL_QWEN4_TEXT_PREFIX "model"

enum { GL_QWEN4_MAX_PLES = 8 };

/* This is one layer's n-gram table. It is stored in shards of `shard_rows`; the last may be
 * short. */
typedef struct {
    uint32_t layer, shards;
    bool whole; /* its one shard has no number */
    uint64_t first_row, rows, shard_rows;
    gl_qwen4_hash hash;
} gl_qwen4_table;

typedef struct {
    const char *prefix; /* of every tensor but the head */
    uint32_t vocab, width, layers;
    bool tied;
    bool attends[GL_MAX_LAYERS]; /* or else the layer is a DeltaNet */
    gl_hyper_config hyper;
    gl_delta_config delta;
    gl_gqa_config attention;
    gl_moe_config moe;
    bool draft_fused; /* takes the place of moe.fused in the draft layer */
    uint32_t ple_width, ple_taps, table_count;
    gl_qwen4_table tables[GL_QWEN4_MAX_PLES]; /* by rising layer */
} gl_qwen4_config;

/* stage.c puts these five in the gl_family. config.c and ngram.c define them. */
gl_status gl_qwen4_read_config(const json_t *json, void **out, gl_model_info *info, gl_error *err);
gl_status gl_qwen4_inspect(void *opaque, gl_checkpoint *checkpoint, gl_model_info *info,
                           gl_error *err);
gl_tensor gl_qwen4_table_shard(const void *opaque, uint32_t part);
gl_tensor gl_qwen4_table_scale(const void *opaque, uint32_t layer);
void gl_qwen4_hash_tokens(const void *opaque, const int32_t *history, size_t history_count,
                          const int32_t *tokens, size_t count, uint64_t *rows);

/* Fills the tables of `config` and `info`, once the layers are known. */
gl_status gl_qwen4_read_tables(const json_t *json, gl_qwen4_config *config, gl_model_info *info,
                               gl_error *err);
/* Treats a table that is stored as one tensor as a table of one shard. */
void gl_qwen4_find_whole_tables(gl_qwen4_config *config, const gl_checkpoint *checkpoint,
                                gl_model_info *info);
/* Replaces each derived hash by the checkpoint's own. */
gl_status gl_qwen4_read_hashes(gl_qwen4_config *config, const gl_checkpoint *checkpoint,
                               gl_error *err);
void gl_qwen4_declare_hash(gl_loader *loader, const gl_qwen4_config *config,
                           const gl_qwen4_table *table);
/* Returns NULL unless the layer has a per-layer embedding. */
const gl_qwen4_table *gl_qwen4_table_of(const gl_qwen4_config *config, uint32_t layer);

#endif
