/* draft.c: Qwen4-Exp's draft layer, which is two projections and then a trunk's attention layer. */
#include "base/memory.h"
#include "model/families/qwen4/weights.h"

static gl_status inspect(void *opaque, const json_t *json, const gl_checkpoint *checkpoint,
                         gl_error *err) {
    gl_qwen4_config *config = opaque;
    const json_t *nested = gl_json_field(json, "text_config"), *text = nested ? nested : json;
    const json_t *layers = gl_json_field(text, "mtp_num_hidden_layers");
    if (layers && json_integer_value(layers) != 1)
        return gl_fail(err, GL_UNIMPLEMENTED, "config.json: mtp_num_hidden_layers must be 1");
    if (gl_key_is_set(text, "mtp_use_dedicated_embeddings"))
        return gl_fail(err, GL_UNIMPLEMENTED,
                       "config.json: mtp_use_dedicated_embeddings must be false");
    if (gl_json_field(gl_json_field(text, "mtp"), "mtp_use_hidden_state_from_layer"))
        return gl_fail(err, GL_UNIMPLEMENTED,
                       "config.json: mtp.mtp_use_hidden_state_from_layer must be null");
    /* A fine-tune may have saved its trunk anew, and kept the release's draft layer. */
    config->draft_fused = checkpoint
                              ? !gl_checkpoint_has_prefix(checkpoint, "mtp.layers.0.mlp.experts.0.")
                              : config->moe.fused;
    return GL_OK;
}

static gl_norm load_norm(gl_loader *loader, const char *name, uint32_t width, double eps) {
    return (gl_norm){gl_load_offset_norm(loader, name, width), width, (float)eps};
}

/* These two matrices are too small to repay an all-gather, so every worker holds all of them. */
static gl_linear load_projection(gl_loader *loader, const char *name, uint32_t width) {
    gl_tensor tensor = gl_linear_tensor(width, width, 1, "%s.weight", name);
    return gl_load_linear(loader, &tensor, 1, false);
}

static void load(void *opaque, gl_loader *loader) {
    qwen4_stage *stage = opaque;
    const gl_qwen4_config *config = stage->config;
    const gl_hyper_config *hyper = &config->hyper;
    draft_weights *draft = &stage->draft;
    uint32_t width = config->width;
    draft->token_norm = load_norm(loader, "mtp.pre_fc_norm_embedding", width, hyper->eps);
    draft->state_norm =
        load_norm(loader, "mtp.pre_fc_norm_hidden", hyper->copies * width, hyper->eps);
    draft->from_token = load_projection(loader, "mtp.fc_embedding", width);
    draft->from_state = load_projection(loader, "mtp.fc_hidden", width);
    loader->flops += 2.0 * (hyper->copies - 1) * width * width; /* each copy goes through it */

    layer_weights *layer = &draft->layer;
    layer->mixer_hyper = gl_load_hyper(loader, "mtp.layers.0.attn_hyper_connection", hyper, true);
    layer->attention = gl_load_gqa(loader, "mtp.layers.0.self_attn", &config->attention);
    layer->attention.state_offset = stage->state_floats;
    layer->attention_index = stage->attentions;
    layer->moe_hyper = gl_load_hyper(loader, "mtp.layers.0.mlp_hyper_connection", hyper, true);
    gl_moe_work mixture = stage->moe;
    mixture.config.fused = config->draft_fused;
    layer->moe = gl_load_moe(loader, "mtp.layers.0.mlp", &mixture, config->layers);
    draft->head_hyper = gl_load_hyper(loader, "mtp.hyper_connection_mixer", hyper, false);
}

/* x[c] += from_state * normed[c]. Each copy is a row of this product, and the device is ready for
 * no more rows at once than a step has. */
static void add_state(const qwen4_stage *stage, const gl_pass *pass) {
    size_t width = stage->config->width, act = gl_dtype_size(pass->device->dtype);
    size_t rows = (size_t)pass->batch.rows * stage->config->hyper.copies;
    for (size_t first = 0; first < rows; first += stage->plan.rows) {
        gl_pass part = {.device = pass->device,
                        .batch.rows = (uint32_t)GL_MIN(rows - first, stage->plan.rows)};
        gl_run_linear(&stage->draft.from_state, &part,
                      (char *)stage->hyper.normed + first * width * act, GL_ADD_F32,
                      pass->x + first * width);
    }
}

/* Sets each copy in x to the sum of its own projection and the token's, and then reads the
 * attention's input. One mean over all the copies normalises them. */
static void project(const qwen4_stage *stage, const gl_pass *pass) {
    const draft_weights *draft = &stage->draft;
    gl_pass token = *pass;
    token.x = stage->result;
    gl_run_embedding(&stage->embedding, pass, 1, token.x);
    gl_run_norm(&draft->token_norm, &token, NULL, stage->input);
    gl_run_linear(&draft->from_token, pass, stage->input, GL_STORE_F32, stage->result);
    gl_run_norm(&draft->state_norm, pass, NULL, stage->hyper.normed);
    gl_hyper_fill(&stage->hyper, pass, stage->result);
    add_state(stage, pass);
    gl_hyper_read(&draft->layer.mixer_hyper, &stage->hyper, pass, NULL, stage->input);
}

static void fill_cache(const void *opaque, const gl_pass *pass) {
    const qwen4_stage *stage = opaque;
    const layer_weights *layer = &stage->draft.layer;
    project(stage, pass);
    gl_fill_gqa_cache(&layer->attention, &stage->attention, pass, layer->attention_index,
                      stage->input);
}

/* The trunk's state and the layer's own are both the copies before the last mix, so a chained pass
 * is like the first. Each row selects its blocks afresh. */
static void forward(const void *opaque, const gl_pass *pass, bool chained) {
    (void)chained;
    const qwen4_stage *stage = opaque;
    const layer_weights *layer = &stage->draft.layer;
    const gl_hyper_work *hyper = &stage->hyper;
    project(stage, pass);
    gl_run_gqa(&layer->attention, &stage->attention, pass, layer->attention_index, stage->input,
               GL_STORE_F32, stage->result);
    gl_hyper_read(&layer->moe_hyper, hyper, pass, stage->result, gl_moe_input(&stage->moe, pass));
    gl_hyper_add(hyper, pass, gl_run_moe(&layer->moe, &stage->moe, pass), &stage->draft.head_hyper);
    gl_hyper_mix(&stage->draft.head_hyper, hyper, pass, hyper->normed, stage->input);
}

static float *logits(const void *opaque, const gl_pass *pass, uint32_t first, uint32_t count) {
    const qwen4_stage *stage = opaque;
    return gl_run_draft_head(&stage->head, pass, stage->input, first, count);
}

static double count_fill(const void *opaque) {
    const gl_qwen4_config *config = opaque;
    double copies = config->hyper.copies, width = config->width;
    return width * ((1 + copies) * width + copies * (2 * config->hyper.rank + copies) +
                    gl_gqa_projected_width(&config->attention));
}

const gl_draft_family gl_qwen4_draft = {.prefix = "mtp.",
                                        .has_experts = true,
                                        .inspect = inspect,
                                        .count_fill = count_fill,
                                        .load = load,
                                        .fill_cache = fill_cache,
                                        .forward = forward,
                                        .logits = logits};
