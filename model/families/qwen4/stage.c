/* stage.c: Qwen4-Exp's tensors and its forward pass. */
#include <math.h>

#include "base/memory.h"
#include "model/families/qwen4/weights.h"

/* Allocates working memory, but only for the kinds of layer that the stage has. */
static void load_work(qwen4_stage *stage, gl_loader *loader) {
    const gl_qwen4_config *config = stage->config;
    uint32_t rows = stage->plan.rows;
    stage->input = gl_load_buffer(loader, rows, config->width * gl_dtype_size(loader->act));
    stage->result = gl_load_buffer(loader, rows, config->width * sizeof(float));
    stage->hyper = gl_load_hyper_work(loader, &config->hyper, rows);
    stage->moe = gl_load_moe_work(loader, &config->moe, &stage->plan);
    bool attention = stage->plan.draft_layer, delta = false, ple = false;
    for (uint32_t i = stage->plan.first_layer; i < stage->plan.end_layer; i++) {
        *(config->attends[i] ? &attention : &delta) = true;
        ple = ple || gl_qwen4_table_of(config, i);
    }
    if (attention)
        stage->attention = gl_load_gqa_work(loader, &config->attention, rows);
    if (delta)
        stage->delta = gl_load_delta_work(loader, &config->delta, rows);
    if (ple)
        stage->ple = gl_load_ple_work(loader, config, rows);
}

static size_t take_state(qwen4_stage *stage, gl_context_cost cost) {
    size_t offset = stage->state_floats;
    stage->state_floats += cost.state_bytes / sizeof(float);
    return offset;
}

static gl_tensor_name in_layer(const gl_qwen4_config *config, uint32_t layer, const char *part) {
    return gl_name("%s.layers.%u.%s", config->prefix, layer, part);
}

static void load_layer(qwen4_stage *stage, gl_loader *loader, uint32_t number) {
    const gl_qwen4_config *config = stage->config;
    layer_weights *layer = &stage->layers[number - stage->plan.first_layer];
    const gl_qwen4_table *table = gl_qwen4_table_of(config, number);
    if (table) {
        layer->ple = gl_load_ple(loader, in_layer(config, number, "ple").text, config, table);
        layer->ple_state = take_state(stage, gl_ple_cost(config));
    }
    layer->mixer_hyper = gl_load_hyper(
        loader, in_layer(config, number, "attn_hyper_connection").text, &config->hyper, true);
    layer->attends = config->attends[number];
    if (layer->attends) {
        layer->attention =
            gl_load_gqa(loader, in_layer(config, number, "self_attn").text, &config->attention);
        layer->attention_index = stage->attentions++;
        layer->attention.state_offset =
            take_state(stage, gl_gqa_context_cost(&config->attention, loader->act, loader->tp));
    } else {
        layer->delta =
            gl_load_delta(loader, in_layer(config, number, "linear_attn").text, &config->delta);
        layer->delta_state = take_state(stage, gl_delta_cost(&config->delta, loader->tp));
    }
    layer->moe_hyper = gl_load_hyper(loader, in_layer(config, number, "mlp_hyper_connection").text,
                                     &config->hyper, true);
    layer->moe = gl_load_moe(loader, in_layer(config, number, "mlp").text, &stage->moe, number);
}

static gl_tensor embedding_tensor(const gl_qwen4_config *config) {
    /* A tied embedding is the head too, whose random logits should be of size 2. */
    return gl_linear_tensor(config->vocab, config->width, config->tied ? 4 : sqrt(config->width),
                            "%s.embed_tokens.weight", config->prefix);
}

static void load_head(qwen4_stage *stage, gl_loader *loader) {
    const gl_qwen4_config *config = stage->config;
    stage->head_hyper = gl_load_hyper(
        loader, gl_name("%s.hyper_connection_mixer", config->prefix).text, &config->hyper, false);
    gl_tensor own = gl_linear_tensor(config->vocab, config->width, 4, "lm_head.weight");
    gl_tensor head = config->tied ? embedding_tensor(config) : own;
    stage->head = gl_load_head(loader, head, stage->plan.rows);
    if (stage->plan.draft_layer)
        gl_load_head_copy(loader, head, &stage->head);
    stage->selected =
        gl_load_buffer(loader, GL_MIN(stage->plan.rows, GL_MAX_LOGIT_ROWS),
                       gl_dtype_size(loader->act) * config->hyper.copies * config->width);
}

static void *load_stage(const void *opaque, const gl_stage_plan *plan, gl_loader *loader) {
    qwen4_stage *stage =
        gl_alloc(1, sizeof *stage + (plan->end_layer - plan->first_layer) * sizeof *stage->layers);
    stage->config = opaque;
    stage->plan = *plan;
    loader->tp = gl_plan_tp(plan);
    load_work(stage, loader);
    if (plan->embedding || plan->draft_layer)
        stage->embedding = gl_load_embedding(loader, embedding_tensor(stage->config));
    for (uint32_t i = plan->first_layer; i < plan->end_layer && gl_loader_ok(loader); i++)
        load_layer(stage, loader, i);
    if (plan->head)
        load_head(stage, loader);
    return stage;
}

/* The residual is several copies wide, so a block reads a mix of the copies and its result is
 * shared out among them. A layer first lets in its n-gram rows, if it has a table. Then it runs
 * attention or a DeltaNet, and then the experts. The next layer needs their output at once, so only
 * the shared expert overlaps their exchange.
 *
 * That output is returned and not added, because the next norm can add it in the same pass over the
 * residual. `pending` is that output of the layer before, if any. */
static const float *run_layer(const qwen4_stage *stage, const gl_pass *pass,
                              const layer_weights *layer, const float *pending) {
    const gl_hyper_work *hyper = &stage->hyper;
    if (layer->ple.table) {
        gl_hyper_add(hyper, pass, pending, NULL);
        pending = NULL;
        gl_run_ple(&layer->ple, &stage->ple, pass, layer->ple_state);
    }
    gl_hyper_read(&layer->mixer_hyper, hyper, pass, pending, stage->input);
    if (layer->attends)
        gl_run_gqa(&layer->attention, &stage->attention, pass, layer->attention_index, stage->input,
                   GL_STORE_F32, stage->result);
    else
        gl_run_delta_net(&layer->delta, &stage->delta, pass, layer->delta_state, stage->input,
                         stage->result);

    gl_hyper_read(&layer->moe_hyper, hyper, pass, stage->result, gl_moe_input(&stage->moe, pass));
    return gl_run_moe(&layer->moe, &stage->moe, pass);
}

/* A LoRA on the last mix needs each row's owner, which only the whole pass has. */
static bool mixes_all_rows(const qwen4_stage *stage) {
    return stage->head_hyper.down.owners || stage->head_hyper.up.owners;
}

/* The first stage fills every copy with the embedding, and then each layer runs. The last layer's
 * experts are added before x is sent on. The last stage also normalises the copies for the head. */
static void forward(const void *opaque, const gl_pass *pass) {
    const qwen4_stage *stage = opaque;
    if (stage->plan.embedding) {
        gl_run_embedding(&stage->embedding, pass, 1, stage->result);
        gl_hyper_fill(&stage->hyper, pass, stage->result);
    }
    const float *pending = NULL;
    for (uint32_t i = 0; i < stage->plan.end_layer - stage->plan.first_layer; i++)
        pending = run_layer(stage, pass, &stage->layers[i], pending);
    gl_hyper_add(&stage->hyper, pass, pending, stage->plan.head ? &stage->head_hyper : NULL);
    if (mixes_all_rows(stage))
        gl_hyper_mix(&stage->head_hyper, &stage->hyper, pass, stage->hyper.normed, stage->input);
}

/* The last mix is left until here, so that only the rows with logits pay for it. */
static float *logits(const void *opaque, const gl_pass *pass, const int32_t *row_indexes,
                     uint32_t first, uint32_t count) {
    const qwen4_stage *stage = opaque;
    if (mixes_all_rows(stage))
        return gl_run_head(&stage->head, pass, stage->input, row_indexes, first, count);
    const void *normed =
        gl_select_rows(pass->device, stage->hyper.normed, stage->head_hyper.down.matrix.cols,
                       row_indexes, first, count, stage->selected);
    gl_hyper_mix(&stage->head_hyper, &stage->hyper,
                 &(gl_pass){.device = pass->device, .batch.rows = count}, normed, stage->input);
    return gl_run_head(&stage->head, pass, stage->input, NULL, 0, count);
}

static gl_context_cost count_context(const void *opaque, uint32_t layer, gl_dtype act, gl_tp tp) {
    const gl_qwen4_config *config = opaque;
    if (layer == config->layers || config->attends[layer])
        return gl_gqa_context_cost(&config->attention, act, tp);
    gl_context_cost cost = gl_delta_cost(&config->delta, tp);
    if (gl_qwen4_table_of(config, layer)) {
        cost.state_bytes += gl_ple_cost(config).state_bytes;
        cost.rewind_bytes += gl_ple_cost(config).rewind_bytes;
        cost.state_flops += gl_ple_cost(config).state_flops;
    }
    return cost;
}

static gl_layer_schedule schedule(const void *opaque, uint32_t layer) {
    const gl_qwen4_config *config = opaque;
    if (layer == config->layers)
        return (gl_layer_schedule){.products = 13,
                                   .attentions = 1,
                                   .small_kernels = 20,
                                   .fused = 14,
                                   .beside_weights =
                                       3.0 * config->width * config->moe.shared_width};
    bool attends = config->attends[layer], has_table = gl_qwen4_table_of(config, layer) != NULL;
    return (gl_layer_schedule){.products = 9 + has_table,
                               .attentions = attends,
                               .small_kernels = (attends ? 10 : 8) + 4 * has_table,
                               .fused = 14,
                               .beside_weights = 3.0 * config->width * config->moe.shared_width};
}

const gl_family gl_qwen4_family = {
    .architectures =
        (const char *const[]){"Qwen4ExpForConditionalGeneration", "Qwen4ExpForCausalLM", NULL},
    .model_types = (const char *const[]){"qwen4_exp", "qwen4_exp_text", NULL},
    .fp8.tensors = (const char *const[]){"*.mlp.experts.*", "*.ngram_embedding.shard_*", NULL},
    .defaults = "{\"vocab_size\": 248320, \"hidden_size\": 2048, \"num_hidden_layers\": 40,"
                " \"num_attention_heads\": 16, \"num_key_value_heads\": 2, \"head_dim\": 256,"
                " \"max_position_embeddings\": 32768, \"rms_norm_eps\": 1e-6,"
                " \"linear_conv_kernel_dim\": 4, \"linear_key_head_dim\": 128,"
                " \"linear_value_head_dim\": 128, \"linear_num_key_heads\": 16,"
                " \"linear_num_value_heads\": 32, \"moe_intermediate_size\": 512,"
                " \"shared_expert_intermediate_size\": 512, \"num_experts_per_tok\": 10,"
                " \"num_experts\": 512, \"hc_count\": 4, \"hc_lowrank\": 320,"
                " \"ple_conv_kernel_size\": 4, \"ngram_size\": 3, \"heads_per_ngram\": 8,"
                " \"ngram_vocab_size_base\": 20000000, \"split_ngram_parts\": 512,"
                " \"make_ngram_vocab_size_divisible_by\": 128}",
    .extras = (const char *const[]){"mtp.*", "model.visual.*", NULL},
    .read_config = gl_qwen4_read_config,
    .inspect = gl_qwen4_inspect,
    .count_context = count_context,
    .schedule = schedule,
    .table = gl_qwen4_table_shard,
    .table_scale = gl_qwen4_table_scale,
    .hash = gl_qwen4_hash_tokens,
    .load_stage = load_stage,
    .forward = forward,
    .logits = logits,
    .draft = &gl_qwen4_draft,
};
