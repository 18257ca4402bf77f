/* config.c: a Llama's config.json. */
#include "base/memory.h"
#include "model/config_keys.h"
#include "model/families/llama/llama.h"

enum { MAX_HEADS = 1024, DEFAULT_ROPE_THETA = 10000 };

static gl_status read_heads(const json_t *json, gl_gqa_config *attention, gl_error *err) {
    gl_gqa_shape *shape = &attention->shape;
    GL_TRY(gl_json_count(json, "num_attention_heads", 1, MAX_HEADS, &shape->heads, err));
    shape->kv_heads = shape->heads;
    shape->head_dim = attention->width / shape->heads;
    const gl_size_key sizes[] = {{"num_key_value_heads", 1, shape->heads, &shape->kv_heads},
                                 {"head_dim", 2, GL_MAX_ROPE_DIM, &shape->head_dim}};
    GL_TRY(gl_read_size_keys(json, sizes, GL_COUNT(sizes), err));
    if (shape->heads % shape->kv_heads != 0)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "num_key_value_heads is %u, but must divide the %u attention heads",
                       shape->kv_heads, shape->heads);
    if (shape->head_dim % 2 != 0 || shape->head_dim > GL_MAX_ROPE_DIM)
        return gl_fail(err, GL_INVALID_ARGUMENT, "head_dim is %u, but must be even and at most %d",
                       shape->head_dim, GL_MAX_ROPE_DIM);
    attention->rotary_dims = shape->head_dim;
    return GL_OK;
}

gl_status gl_llama_read_config(const json_t *json, void **out, gl_model_info *info, gl_error *err) {
    gl_llama_config *config = *out = gl_alloc(1, sizeof *config);
    /* Other types have tensors of the same names, and transformers would run their code. */
    GL_TRY(gl_require_text(json, "model_type", "llama", err));
    GL_TRY(gl_json_optional_flag(json, "mlp_bias", &config->ffn_biased, err));
    GL_TRY(gl_require_silu(json, err));
    GL_TRY(gl_json_optional_flag(json, "attention_bias", &config->attention.biased, err));
    const gl_size_key sizes[] = {
        {"vocab_size", 1, GL_MAX_VOCAB, &config->vocab},
        {"hidden_size", 1, GL_MAX_WIDTH, &config->width},
        {"intermediate_size", 1, GL_MAX_WIDTH, &config->ffn_width},
        {"num_hidden_layers", 1, GL_MAX_LAYERS, &info->layers},
    };
    GL_TRY(gl_read_size_keys(json, sizes, GL_COUNT(sizes), err));
    GL_TRY(gl_json_number(json, "rms_norm_eps", 1e-30, 1, &config->eps, err));
    GL_TRY(gl_json_optional_flag(json, "tie_word_embeddings", &config->tied, err));
    info->vocab = config->vocab;
    info->width = info->stream_width = config->attention.width = config->width;
    GL_TRY(read_heads(json, &config->attention, err));
    config->attention.rope.theta = DEFAULT_ROPE_THETA;
    return gl_rope_read(json, false, &config->attention.rope, &info->max_context, err);
}
