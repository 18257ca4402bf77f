/* config.c: Qwen4-Exp's config.json, and which of its layouts a checkpoint has. */
#include "base/memory.h"
#include "model/blocks/head.h"
#include "model/families/qwen4/qwen4.h"

enum { MAX_HEADS = 256, MAX_HEAD_DIM = GL_MAX_ROPE_DIM, DEFAULT_ROPE_THETA = 10000 };

/* Returns whether the field is this string. */
static bool says(const json_t *field, const char *text) {
    return json_is_string(field) && strcmp(json_string_value(field), text) == 0;
}

static gl_status require_multiple(const char *key, uint32_t value, const char *unit_key,
                                  uint32_t unit, gl_error *err) {
    if (value % unit != 0)
        return gl_fail(err, GL_INVALID_ARGUMENT, "%s is %u, which is not a multiple of %s (%u)",
                       key, value, unit_key, unit);
    return GL_OK;
}

static gl_status read_sizes(const json_t *json, gl_qwen4_config *config, gl_error *err) {
    gl_delta_shape *delta = &config->delta.shape;
    gl_gqa_shape *attention = &config->attention.shape;
    gl_moe_config *moe = &config->moe;
    const gl_size_key sizes[] = {
        {"vocab_size", 1, GL_MAX_VOCAB, &config->vocab},
        {"hidden_size", 1, GL_MAX_WIDTH / 16, &config->width},
        {"num_hidden_layers", 1, GL_MAX_LAYERS, &config->layers},
        {"hc_count", 2, 16, &config->hyper.copies},
        {"hc_lowrank", 1, 1 << 16, &config->hyper.rank},
        {"linear_num_key_heads", 1, MAX_HEADS, &delta->key_heads},
        {"linear_num_value_heads", 1, MAX_HEADS, &delta->value_heads},
        {"linear_key_head_dim", 1, MAX_HEAD_DIM, &delta->key_dim},
        {"linear_value_head_dim", 1, MAX_HEAD_DIM, &delta->value_dim},
        {"linear_conv_kernel_dim", 1, 8, &config->delta.taps},
        {"num_attention_heads", 1, MAX_HEADS, &attention->heads},
        {"num_key_value_heads", 1, MAX_HEADS, &attention->kv_heads},
        {"head_dim", 2, MAX_HEAD_DIM, &attention->head_dim},
        {"num_experts", 1, GL_MAX_EXPERTS, &moe->experts},
        {"moe_intermediate_size", 1, 1 << 16, &moe->expert_width},
        {"shared_expert_intermediate_size", 1, 1 << 16, &moe->shared_width},
    };
    GL_TRY(gl_read_size_keys(json, sizes, GL_COUNT(sizes), err));
    config->hyper.width = config->delta.width = config->attention.width = config->width;
    moe->width = config->width;
    GL_TRY(gl_json_count(json, "num_experts_per_tok", 1, moe->experts, &moe->top_k, err));
    GL_TRY(require_multiple("linear_num_value_heads", delta->value_heads, "linear_num_key_heads",
                            delta->key_heads, err));
    return require_multiple("num_attention_heads", attention->heads, "num_key_value_heads",
                            attention->kv_heads, err);
}

static gl_status read_layer_types(const json_t *json, gl_qwen4_config *config, gl_error *err) {
    const json_t *types = gl_json_field(json, "layer_types");
    if (!types) {
        uint32_t interval = 4;
        if (gl_json_field(json, "full_attention_interval"))
            GL_TRY(gl_json_count(json, "full_attention_interval", 1, UINT32_MAX, &interval, err));
        for (uint32_t i = 0; i < config->layers; i++)
            config->attends[i] = (i + 1) % interval == 0;
        return GL_OK;
    }
    if (json_array_size(types) != config->layers)
        return gl_fail(err, GL_INVALID_ARGUMENT, "layer_types must list num_hidden_layers (%u)",
                       config->layers);
    for (uint32_t i = 0; i < config->layers; i++) {
        const json_t *type = json_array_get(types, i);
        config->attends[i] = says(type, "full_attention") || says(type, "qwen_sparse_attention") ||
                             says(type, "indexed_attention");
        if (!config->attends[i] && !says(type, "linear_attention"))
            return gl_fail(err, GL_UNIMPLEMENTED,
                           "layer_types[%u] must be linear_attention, full_attention, "
                           "qwen_sparse_attention or indexed_attention",
                           i);
    }
    return GL_OK;
}

static gl_status read_rotation(const json_t *json, gl_gqa_config *attention, uint32_t *context,
                               gl_error *err) {
    attention->rope.theta = DEFAULT_ROPE_THETA;
    GL_TRY(gl_rope_read(json, true, &attention->rope, context, err));
    attention->rotary_dims = (uint32_t)(attention->shape.head_dim * attention->rope.share);
    if (attention->rotary_dims == 0 || attention->rotary_dims % 2 != 0)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "partial_rotary_factor turns %u entries of a head, but they go in pairs",
                       attention->rotary_dims);
    return GL_OK;
}

static gl_status read_indexer(const json_t *json, gl_gqa_config *attention, gl_error *err) {
    gl_index_shape *index = &attention->index;
    uint32_t key_heads = 0, budget = 0;
    GL_TRY(gl_json_count(json, "indexer_n_heads", 1, MAX_HEADS, &index->heads, err));
    GL_TRY(gl_json_count(json, "indexer_kv_heads", 1, 1, &key_heads, err));
    GL_TRY(gl_json_count(json, "indexer_head_dim", attention->rotary_dims, MAX_HEAD_DIM,
                         &index->head_dim, err));
    GL_TRY(gl_json_count(json, "indexer_compress_ratio", 1, GL_PAGE_TOKENS, &index->block_tokens,
                         err));
    if (GL_PAGE_TOKENS % index->block_tokens != 0)
        return gl_fail(err, GL_UNIMPLEMENTED,
                       "indexer_compress_ratio is %u, but must divide a page's %d tokens",
                       index->block_tokens, GL_PAGE_TOKENS);
    GL_TRY(gl_json_count(json, "indexer_budget", 1, 1 << 18, &budget, err));
    index->most_blocks = budget / index->block_tokens;
    return require_multiple("indexer_budget", budget, "indexer_compress_ratio", index->block_tokens,
                            err);
}

static gl_status read_choices(const json_t *json, gl_qwen4_config *config, gl_error *err) {
    GL_TRY(gl_require_silu(json, err));
    GL_TRY(gl_refuse_set_keys(json, (const char *const[]){"attention_bias"}, 1, err));
    const json_t *gate = gl_json_field(json, "output_gate_type");
    config->delta.silu_gate = !gate || says(gate, "silu");
    if (!config->delta.silu_gate && !says(gate, "sigmoid"))
        return gl_fail(err, GL_UNIMPLEMENTED, "output_gate_type must be \"sigmoid\" or \"silu\"");
    GL_TRY(gl_json_optional_flag(json, "norm_topk_prob", &config->moe.normalize, err));
    GL_TRY(gl_json_optional_flag(json, "tie_word_embeddings", &config->tied, err));
    GL_TRY(gl_json_number(json, "rms_norm_eps", 1e-30, 1, &config->hyper.eps, err));
    config->delta.eps = config->attention.eps = config->hyper.eps;
    return GL_OK;
}

static gl_status read_text_config(const json_t *json, gl_qwen4_config *config, gl_model_info *info,
                                  gl_error *err) {
    GL_TRY(read_sizes(json, config, err));
    GL_TRY(read_layer_types(json, config, err));
    GL_TRY(read_rotation(json, &config->attention, &info->max_context, err));
    GL_TRY(read_indexer(json, &config->attention, err));
    GL_TRY(read_choices(json, config, err));
    info->vocab = config->vocab;
    info->layers = config->layers;
    info->width = config->width;
    info->stream_width = config->hyper.copies * config->width;
    info->experts = config->moe.experts;
    info->experts_per_token = info->top_k = config->moe.top_k;
    return gl_qwen4_read_tables(json, config, info, err);
}

gl_status gl_qwen4_read_config(const json_t *json, void **out, gl_model_info *info, gl_error *err) {
    gl_qwen4_config *config = *out = gl_alloc(1, sizeof *config);
    const json_t *text = gl_json_field(json, "text_config");
    config->prefix = text ? GL_QWEN4_RELEASE_PREFIX : GL_QWEN4_TEXT_PREFIX;
    config->attention = (gl_gqa_config){.head_norms = true, .gated = true};
    config->moe = (gl_moe_config){.scale = 1,
                                  .normalize = true,
                                  .fused = text && !gl_json_field(json, "quantization_config")};
    if (!text)
        return read_text_config(json, config, info, err);
    if (read_text_config(text, config, info, err) != GL_OK)
        return gl_fail_within(err, "text_config");
    /* The multimodal class goes by this key, and the text class by its own. */
    config->tied |= gl_key_is_set(json, "tie_word_embeddings");
    return GL_OK;
}

/* A fine-tune may be saved in any layout, whichever form its config has. */
gl_status gl_qwen4_inspect(void *opaque, gl_checkpoint *checkpoint, gl_model_info *info,
                           gl_error *err) {
    gl_qwen4_config *config = opaque;
    config->prefix = gl_checkpoint_has_prefix(checkpoint, GL_QWEN4_RELEASE_PREFIX ".")
                         ? GL_QWEN4_RELEASE_PREFIX
                         : GL_QWEN4_TEXT_PREFIX;
    config->moe.fused = !gl_checkpoint_has_prefix(
        checkpoint, gl_name("%s.layers.0.mlp.experts.0.", config->prefix).text);
    config->tied = gl_head_stays_tied(checkpoint, gl_name("%s.embed_tokens", config->prefix).text,
                                      config->tied);
    gl_qwen4_find_whole_tables(config, checkpoint, info);
    return gl_qwen4_read_hashes(config, checkpoint, err);
}
