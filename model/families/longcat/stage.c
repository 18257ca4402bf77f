/* stage.c: LongCat's tensors and its forward pass. */
#include <math.h>

#include "base/memory.h"
#include "model/families/longcat/weights.h"
#include "model/tables.h"

static gl_tensor embedding_tensor(const gl_longcat_config *config) {
    double gain = sqrt(config->table_count + 1.0); /* so that the mean of the terms is of size 1 */
    return gl_linear_tensor(config->vocab, config->width,
                            config->tied ? 2 : gain * sqrt(config->width),
                            "model.embed_tokens.weight");
}

static void load_embedding(longcat_stage *stage, gl_loader *loader) {
    const gl_longcat_config *config = stage->config;
    uint32_t width = config->width, tables = config->table_count;
    stage->embedding = gl_load_embedding(loader, embedding_tensor(config));
    if (tables == 0 || !stage->plan.embedding)
        return;
    gl_tensor projections[GL_MAX_TABLES];
    for (uint32_t i = 0; i < tables; i++)
        projections[i] = gl_linear_tensor(width, width / tables, sqrt(tables + 1.0),
                                          "model.ngram_embeddings.post_projs.%u.weight", i);
    stage->table_projection =
        gl_load_side_by_side(loader, projections, tables, gl_own_part(&stage->embedding.columns));
}

static gl_tensor_name in_layer(uint32_t layer, const char *part, uint32_t half) {
    return gl_name("model.layers.%u.%s.%u", layer, part, half);
}

static void load_layer(longcat_stage *stage, gl_loader *loader, uint32_t number) {
    const gl_longcat_config *config = stage->config;
    layer_weights *layer = &stage->layers[number - stage->plan.first_layer];
    for (uint32_t i = 0; i < 2; i++) {
        half_layer *half = &layer->halves[i];
        half->attention_norm = gl_load_norm(loader, in_layer(number, "input_layernorm", i).text,
                                            config->width, config->eps);
        half->attention = gl_load_mla(loader, in_layer(number, "self_attn", i).text, &config->mla);
        half->ffn_norm = gl_load_norm(loader, in_layer(number, "post_attention_layernorm", i).text,
                                      config->width, config->eps);
        half->ffn = gl_load_split_ffn(loader, in_layer(number, "mlps", i).text, config->width,
                                      config->ffn_width);
    }
    layer->moe =
        gl_load_moe(loader, gl_name("model.layers.%u.mlp", number).text, &stage->moe, number);
}

static void *load_stage(const void *opaque, const gl_stage_plan *plan, gl_loader *loader) {
    const gl_longcat_config *config = opaque;
    longcat_stage *stage =
        gl_alloc(1, sizeof *stage + (plan->end_layer - plan->first_layer) * sizeof *stage->layers);
    stage->config = config;
    stage->plan = *plan;
    loader->tp = gl_plan_tp(plan);
    size_t act = gl_dtype_size(loader->act);
    stage->normed = gl_load_buffer(loader, plan->rows, config->width * act);
    stage->ffn_hidden = gl_load_ffn_work(loader, config->width, config->ffn_width, plan->rows);
    stage->mla = gl_load_mla_work(loader, &config->mla, plan->rows);
    stage->moe = gl_load_moe_work(loader, &config->moe, plan);
    if (plan->embedding || plan->draft_layer)
        load_embedding(stage, loader);
    for (uint32_t i = plan->first_layer; i < plan->end_layer && gl_loader_ok(loader); i++)
        load_layer(stage, loader, i);
    if (plan->head) {
        stage->last_norm = gl_load_norm(loader, "model.norm", config->width, config->eps);
        gl_tensor own = gl_linear_tensor(config->vocab, config->width, 2, "lm_head.weight");
        gl_tensor head = config->tied ? embedding_tensor(config) : own;
        stage->head = gl_load_head(loader, head, plan->rows);
        if (plan->draft_layer)
            gl_load_head_copy(loader, head, &stage->head);
    }
    return stage;
}

/* Sets x to the mean of the token's embedding and its projected table rows. A worker has the same
 * columns of both, so one all-gather serves them. */
static void embed(const longcat_stage *stage, const gl_pass *pass) {
    gl_device *device = pass->device;
    uint32_t tables = stage->config->table_count;
    float share = 1.0F / (float)(tables + 1);
    float *own = gl_embed_own_columns(&stage->embedding, pass, share, pass->x);
    if (tables > 0)
        gl_gather_table_rows(&pass->tables, device, 0, stage->normed);
    if (stage->table_projection.rows > 0)
        device->matmul(device, GL_STREAM_MAIN,
                       &(gl_matmul_op){.out = own,
                                       .in = stage->normed,
                                       .matrix = &stage->table_projection,
                                       .rows = pass->batch.rows,
                                       .epilogue = GL_ADD_F32,
                                       .add_scale = share});
    gl_gather_embedding(&stage->embedding, pass, pass->x);
}

/* A layer is two halves, each an attention and a dense feed-forward network. The experts are a
 * shortcut around most of it: they read what the first half's network reads, and nothing needs
 * their output until the layer ends. So the rows travel between the lanes while the first network
 * runs, and the experts and their results' way back overlap the second half.
 *
 * The experts' output is returned and not added, because the next norm can add it in the same pass
 * over x. `pending` is that output of the layer before, if any. */
static const float *run_layer(const longcat_stage *stage, const gl_pass *pass, uint32_t index,
                              const float *pending) {
    const layer_weights *layer = &stage->layers[index];
    const half_layer *first = &layer->halves[0], *second = &layer->halves[1];
    void *normed = stage->normed, *shortcut = gl_moe_input(&stage->moe, pass);

    gl_run_norm(&first->attention_norm, pass, pending, normed);
    gl_run_mla(&first->attention, &stage->mla, pass, 2 * index, normed);
    gl_run_norm(&first->ffn_norm, pass, NULL, shortcut);
    gl_moe_call experts = gl_moe_dispatch(&layer->moe, &stage->moe, pass);
    gl_run_ffn(&first->ffn, pass, shortcut, stage->ffn_hidden);

    gl_moe_compute(&experts);
    gl_run_norm(&second->attention_norm, pass, NULL, normed);
    gl_run_mla(&second->attention, &stage->mla, pass, 2 * index + 1, normed);
    gl_run_norm(&second->ffn_norm, pass, NULL, normed);
    gl_run_ffn(&second->ffn, pass, normed, stage->ffn_hidden);
    return gl_moe_collect(&experts);
}

/* The first stage embeds, and then each layer runs. The last layer's experts are added by the final
 * norm, or on an earlier stage by a norm that only adds, so that x is whole before it is sent
 * on. */
static void forward(const void *opaque, const gl_pass *pass) {
    const longcat_stage *stage = opaque;
    if (stage->plan.embedding)
        embed(stage, pass);
    const float *pending = NULL;
    for (uint32_t i = 0; i < stage->plan.end_layer - stage->plan.first_layer; i++)
        pending = run_layer(stage, pass, i, pending);
    if (stage->plan.head)
        gl_run_norm(&stage->last_norm, pass, pending, stage->normed);
    else if (pending)
        gl_run_norm(&(gl_norm){.width = stage->config->width}, pass, pending, NULL);
}

static float *logits(const void *opaque, const gl_pass *pass, const int32_t *row_indexes,
                     uint32_t first, uint32_t count) {
    const longcat_stage *stage = opaque;
    return gl_run_head(&stage->head, pass, stage->normed, row_indexes, first, count);
}

static gl_context_cost count_context(const void *opaque, uint32_t layer, gl_dtype act, gl_tp tp) {
    const gl_longcat_config *config = opaque;
    gl_context_cost half = gl_mla_context_cost(&config->mla.shape, act, tp);
    if (layer == config->layers)
        return half;
    return (gl_context_cost){.kv_bytes = 2 * half.kv_bytes, .key_flops = 2 * half.key_flops};
}

static gl_layer_schedule schedule(const void *opaque, uint32_t layer) {
    const gl_longcat_config *config = opaque;
    if (layer == config->layers)
        return (gl_layer_schedule){.products = 6, .attentions = 1, .small_kernels = 12, .fused = 3};
    return (gl_layer_schedule){.products = 10,
                               .attentions = 2,
                               .small_kernels = 6,
                               .beside_part = 0.5,
                               .beside_weights = 3.0 * config->width * config->ffn_width};
}

const gl_family gl_longcat_family = {
    /* The sparse model is listed so that it can be refused by name. */
    .architectures =
        (const char *const[]){GL_LONGCAT_LITE, GL_LONGCAT_FLASH, GL_LONGCAT_SPARSE, NULL},
    .model_types = (const char *const[]){"longcat_flash_ngram", "longcat_flash", NULL},
    .defaults = "{\"vocab_size\": 131072, \"hidden_size\": 6144, \"num_layers\": 28,"
                " \"num_attention_heads\": 64, \"max_position_embeddings\": 131072,"
                " \"rms_norm_eps\": 1e-5, \"eos_token_id\": 2, \"ffn_hidden_size\": 12288,"
                " \"q_lora_rank\": 1536, \"kv_lora_rank\": 512, \"qk_nope_head_dim\": 128,"
                " \"qk_rope_head_dim\": 64, \"v_head_dim\": 128, \"moe_topk\": 12,"
                " \"n_routed_experts\": 512, \"zero_expert_num\": 256,"
                " \"expert_ffn_hidden_size\": 2048, \"routed_scaling_factor\": 6}",
    .extras = (const char *const[]){"model.mtp.*", NULL},
    .fp8 = {(const char *const[]){"model.layers.*", "model.mtp.layers.*", NULL},
            .f32_scales = true},
    .read_config = gl_longcat_read_config,
    .inspect = gl_longcat_inspect,
    .count_context = count_context,
    .schedule = schedule,
    .table = gl_longcat_table_tensor,
    .hash = gl_longcat_hash,
    .load_stage = load_stage,
    .forward = forward,
    .logits = logits,
    .draft = &gl_longcat_draft,
};
