/* config.c: LongCat's config.json, and which of its layouts a checkpoint has. */
#include <math.h>

#include "base/memory.h"
#include "model/blocks/head.h"
#include "model/config_keys.h"
#include "model/families/longcat/longcat.h"

static const double LATENT_NORM_EPS = 1e-6; /* whatever rms_norm_eps is */
static const double DEFAULT_ROPE_THETA = 1e7;

/* Refuses settings that change the arithmetic in ways that are not implemented. */
static gl_status refuse_variants(const json_t *json, const char *architecture, gl_error *err) {
    static const char *const keys[] = {"oe_ignore_tokens",
                                       "ngram_exclude_sp_token",
                                       "ngram_fix_normalize_factor",
                                       "attention_bias",
                                       "router_bias",
                                       "norm_topk_prob"};
    if (strcmp(architecture, GL_LONGCAT_SPARSE) == 0 || gl_key_is_set(json, "index_topk"))
        return gl_fail(err, GL_UNIMPLEMENTED,
                       "LongCat-Flash-Lite-Sparse (%s, with sparse attention) is not supported; "
                       "LongCat-Flash-Lite and LongCat-Flash are",
                       architecture);
    GL_TRY(gl_refuse_set_keys(json, keys, GL_COUNT(keys), err));
    GL_TRY(gl_require_text(json, "zero_expert_type", "identity", err));
    GL_TRY(gl_require_text(json, "attention_method", "MLA", err));
    return gl_require_silu(json, err);
}

static gl_status read_sizes(const json_t *json, gl_longcat_config *config, gl_error *err) {
    gl_mla_shape *mla = &config->mla.shape;
    gl_moe_config *moe = &config->moe;
    const gl_size_key sizes[] = {
        {"vocab_size", 1, GL_MAX_VOCAB, &config->vocab},
        {"hidden_size", 1, GL_MAX_WIDTH, &config->width},
        {"num_layers", 1, GL_MAX_LAYERS, &config->layers},
        {"ffn_hidden_size", 1, GL_MAX_WIDTH, &config->ffn_width},
        {"num_attention_heads", 1, 1024, &mla->heads},
        {"q_lora_rank", 1, GL_MAX_WIDTH, &mla->q_rank},
        {"kv_lora_rank", 1, 1 << 16, &mla->kv_rank},
        {"qk_nope_head_dim", 1, 1024, &mla->nope_dim},
        {"qk_rope_head_dim", 2, GL_MAX_ROPE_DIM, &mla->rope_dim},
        {"v_head_dim", 1, 1024, &mla->v_dim},
        {"expert_ffn_hidden_size", 1, 1 << 16, &moe->expert_width},
        {"n_routed_experts", 1, GL_MAX_EXPERTS, &moe->experts},
        {"zero_expert_num", 0, GL_MAX_EXPERTS, &moe->identity_experts},
    };
    GL_TRY(gl_read_size_keys(json, sizes, GL_COUNT(sizes), err));
    if (mla->rope_dim % 2 != 0)
        return gl_fail(err, GL_INVALID_ARGUMENT, "qk_rope_head_dim is %u, but must be even",
                       mla->rope_dim);
    moe->biased = true;
    moe->width = config->mla.width = config->width;
    /* transformers lets this other name override the first. */
    const char *top_k =
        gl_json_field(json, "num_experts_per_tok") ? "num_experts_per_tok" : "moe_topk";
    return gl_json_count(json, top_k, 1, moe->experts + moe->identity_experts, &moe->top_k, err);
}

static gl_status read_scales(const json_t *json, gl_longcat_config *config, gl_error *err) {
    gl_mla_config *mla = &config->mla;
    bool scale_q = true, scale_kv = true;
    GL_TRY(gl_json_optional_flag(json, "mla_scale_q_lora", &scale_q, err));
    GL_TRY(gl_json_optional_flag(json, "mla_scale_kv_lora", &scale_kv, err));
    mla->q_scale = scale_q ? sqrt((double)mla->width / mla->shape.q_rank) : 1;
    mla->kv_scale = scale_kv ? sqrt((double)mla->width / mla->shape.kv_rank) : 1;
    mla->eps = LATENT_NORM_EPS;
    GL_TRY(gl_json_number(json, "rms_norm_eps", 1e-30, 1, &config->eps, err));
    return gl_json_number(json, "routed_scaling_factor", 0, 1e4, &config->moe.scale, err);
}

gl_status gl_longcat_read_config(const json_t *json, void **out, gl_model_info *info,
                                 gl_error *err) {
    gl_longcat_config *config = *out = gl_alloc(1, sizeof *config);
    GL_TRY(refuse_variants(json, info->architecture, err));
    GL_TRY(read_sizes(json, config, err));
    GL_TRY(read_scales(json, config, err));
    config->mla.rope.theta = DEFAULT_ROPE_THETA;
    GL_TRY(gl_rope_read(json, false, &config->mla.rope, &info->max_context, err));
    GL_TRY(gl_json_optional_flag(json, "tie_word_embeddings", &config->tied, err));
    const gl_moe_config *moe = &config->moe;
    info->vocab = config->vocab;
    info->layers = config->layers;
    info->width = info->stream_width = config->width;
    info->experts = moe->experts;
    info->identity_experts = moe->identity_experts;
    info->top_k = moe->top_k;
    info->experts_per_token =
        (double)moe->top_k * moe->experts / (moe->experts + moe->identity_experts);
    if (strcmp(info->architecture, GL_LONGCAT_LITE) != 0)
        return GL_OK;

    GL_TRY(gl_longcat_read_tables(json, config, err));
    const gl_longcat_table *last = &config->tables[config->table_count - 1];
    info->tables = info->table_parts = config->table_count;
    info->table_width = config->width / config->table_count;
    info->table_rows = last->first_row + last->rows;
    info->history = last->order - 1;
    return GL_OK;
}

/* transformers fuses a layer's experts, and may save them so. Some of its versions also keep gate
 * and up projections for the identity experts. */
gl_status gl_longcat_inspect(void *opaque, gl_checkpoint *checkpoint, gl_model_info *info,
                             gl_error *err) {
    (void)info, (void)err;
    gl_longcat_config *config = opaque;
    gl_moe_config *moe = &config->moe;
    const gl_stored_tensor *fused =
        gl_checkpoint_find(checkpoint, "model.layers.0.mlp.experts.gate_up_proj");
    gl_tensor_name first_spare = gl_name("model.layers.0.mlp.experts.%u.", moe->experts);
    moe->fused = fused != NULL;
    if (fused ? fused->shape[0] > moe->experts
              : gl_checkpoint_has_prefix(checkpoint, first_spare.text))
        moe->spare_experts = moe->identity_experts;
    config->tied = gl_head_stays_tied(checkpoint, "model.embed_tokens", config->tied);
    return GL_OK;
}
