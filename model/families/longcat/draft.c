/* draft.c: LongCat's draft layer, which is a projection and then half of a trunk's layer. */
#include <stdlib.h>

#include "base/memory.h"
#include "kernels/fusions.h"
#include "model/families/longcat/weights.h"

static gl_tensor_name in_layer(const char *part) {
    return gl_name("model.mtp.layers.0.%s", part);
}

/* Returns two indexes for `gather`. The first copies `rows` rows. The second follows it, and puts
 * row r of each half of a buffer side by side. */
static const int32_t *load_indexes(gl_loader *loader, uint32_t rows) {
    int32_t *indexes = gl_alloc(3 * (size_t)rows, sizeof *indexes);
    for (size_t r = 0; r < rows; r++) {
        indexes[r] = indexes[rows + 2 * r] = (int32_t)r;
        indexes[rows + 2 * r + 1] = (int32_t)(rows + r);
    }
    const int32_t *loaded = gl_load_constants(loader, indexes, 3 * rows);
    free(indexes);
    return loaded;
}

/* The release also has model.mtp.embed_tokens, which its maker's engine does not read. */
static void load(void *opaque, gl_loader *loader) {
    longcat_stage *stage = opaque;
    const gl_longcat_config *config = stage->config;
    draft_weights *draft = &stage->draft;
    half_layer *half = &draft->layer;
    uint32_t width = config->width, rows = stage->plan.rows;
    draft->token_norm = gl_load_norm(loader, in_layer("enorm.m").text, width, config->eps);
    draft->state_norm = gl_load_norm(loader, in_layer("hnorm.m").text, width, config->eps);
    gl_tensor input = gl_linear_tensor(width, 2 * width, 1, "%s.weight", in_layer("eh_proj").text);
    draft->input = gl_load_split_linear(loader, &input, 1);
    half->attention_norm =
        gl_load_norm(loader, in_layer("input_layernorm").text, width, config->eps);
    half->attention = gl_load_mla(loader, in_layer("self_attn").text, &config->mla);
    half->ffn_norm =
        gl_load_norm(loader, in_layer("post_attention_layernorm").text, width, config->eps);
    half->ffn =
        gl_load_split_ffn(loader, in_layer("transformer_layer.mlp").text, width, config->ffn_width);
    draft->last_norm = gl_load_norm(loader, "model.mtp.norm", width, config->eps);
    size_t pair_bytes = 2 * gl_dtype_size(loader->act) * width;
    draft->halves = gl_load_buffer(loader, rows, pair_bytes);
    draft->joined = gl_load_buffer(loader, rows, pair_bytes);
    draft->indexes = load_indexes(loader, rows);
}

/* Puts the norms of x and of stage->normed side by side. It may overwrite x. */
static void join_norms(const longcat_stage *stage, const gl_pass *pass) {
    const draft_weights *draft = &stage->draft;
    gl_device *device = pass->device;
    size_t most_rows = stage->plan.rows, width = stage->config->width;
    gl_joined_norms_fusion all = {.out = draft->joined,
                                  .x = pass->x,
                                  .state = stage->normed,
                                  .x_weight = draft->token_norm.weight,
                                  .state_weight = draft->state_norm.weight,
                                  .rows = pass->batch.rows,
                                  .width = (uint32_t)width,
                                  .eps = draft->token_norm.eps};
    if (GL_FUSE(device, joined_norms, GL_STREAM_MAIN, &all))
        return;
    gl_run_norm(&draft->token_norm, pass, NULL, draft->halves);
    gl_gather_op gather = {.out = pass->x,
                           .table = stage->normed,
                           .index = draft->indexes,
                           .out_dtype = GL_F32,
                           .table_dtype = device->dtype,
                           .rows = pass->batch.rows,
                           .width = (uint32_t)width,
                           .scale = 1};
    device->gather(device, GL_STREAM_MAIN, &gather);
    gl_run_norm(&draft->state_norm, pass, NULL,
                (char *)draft->halves + most_rows * width * gl_dtype_size(device->dtype));
    gather.out = draft->joined;
    gather.table = draft->halves;
    gather.index += most_rows;
    gather.out_dtype = device->dtype;
    gather.rows *= 2;
    device->gather(device, GL_STREAM_MAIN, &gather);
}

/* Sets x to the projection of the token's embedding, which has no n-grams here, and of the state in
 * stage->normed. The attention's input then takes that state's place. */
static void project(const longcat_stage *stage, const gl_pass *pass) {
    const draft_weights *draft = &stage->draft;
    gl_run_embedding(&stage->embedding, pass, 1, pass->x);
    join_norms(stage, pass);
    gl_run_linear(&draft->input, pass, draft->joined, GL_STORE_F32, pass->x);
    gl_run_norm(&draft->layer.attention_norm, pass, NULL, stage->normed);
}

static uint32_t cache_index(const longcat_stage *stage) {
    return 2 * (stage->plan.end_layer - stage->plan.first_layer);
}

/* The trunk's state is its output after the final norm, which it has left in stage->normed. */
static void fill_cache(const void *opaque, const gl_pass *pass) {
    const longcat_stage *stage = opaque;
    project(stage, pass);
    gl_fill_mla_cache(&stage->draft.layer.attention, &stage->mla, pass, cache_index(stage),
                      stage->normed);
}

/* The layer leaves its own state in stage->normed too, for the head and for a chained pass. */
static void forward(const void *opaque, const gl_pass *pass, bool chained) {
    const longcat_stage *stage = opaque;
    const half_layer *half = &stage->draft.layer;
    if (!chained)
        gl_run_norm(&stage->last_norm, pass, NULL, stage->normed);
    project(stage, pass);
    gl_run_mla(&half->attention, &stage->mla, pass, cache_index(stage), stage->normed);
    gl_run_norm(&half->ffn_norm, pass, NULL, stage->normed);
    gl_run_ffn(&half->ffn, pass, stage->normed, stage->ffn_hidden);
    gl_run_norm(&stage->draft.last_norm, pass, NULL, stage->normed);
}

static float *logits(const void *opaque, const gl_pass *pass, uint32_t first, uint32_t count) {
    const longcat_stage *stage = opaque;
    return gl_run_draft_head(&stage->head, pass, stage->normed, first, count);
}

static double count_fill(const void *opaque) {
    const gl_longcat_config *config = opaque;
    const gl_mla_shape *shape = &config->mla.shape;
    return config->width * (2.0 * config->width + shape->q_rank + shape->kv_rank + shape->rope_dim);
}

const gl_draft_family gl_longcat_draft = {.prefix = "model.mtp.",
                                          .count_fill = count_fill,
                                          .load = load,
                                          .fill_cache = fill_cache,
                                          .forward = forward,
                                          .logits = logits};
