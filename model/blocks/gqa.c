#include "model/blocks/gqa.h"

#include <math.h>

#include "base/memory.h"
#include "kernels/fusions.h"
#include "model/blocks/recurrent.h"

static uint32_t query_stride(const gl_gqa_config *config) {
    return config->shape.head_dim * (config->gated ? 2 : 1);
}

static uint32_t kv_width(const gl_gqa_config *config) {
    return config->shape.kv_heads * config->shape.head_dim;
}

static uint32_t index_width(const gl_gqa_config *config) {
    return config->index.heads ? (config->index.heads + 1) * config->index.head_dim : 0;
}

uint32_t gl_gqa_projected_width(const gl_gqa_config *config) {
    return config->shape.heads * query_stride(config) + 2 * kv_width(config) + index_width(config);
}

static size_t key_value_bytes(const gl_gqa_config *config, gl_dtype act) {
    return 2 * gl_dtype_size(act) * kv_width(config);
}

/* Returns a token's share of its block's key, rounded up so that pages stay aligned. */
static size_t index_bytes(const gl_index_shape *index, gl_dtype act) {
    size_t key = index->head_dim * gl_dtype_size(act);
    return index->heads ? GL_CEIL_DIV(key, (size_t)2 * index->block_tokens) * 2 : 0;
}

static gl_head_cut cut_heads(const gl_gqa_config *config, gl_tp tp) {
    return gl_cut_heads(tp, config->shape.heads, config->shape.kv_heads);
}

/* Describes the smaller attention that one worker runs. */
static gl_gqa_config own_config(const gl_gqa_config *config, gl_tp tp) {
    gl_head_cut cut = cut_heads(config, tp);
    gl_gqa_config own = *config;
    own.shape.heads = gl_own_part(&cut.heads).count;
    own.shape.kv_heads = cut.shared.count;
    if (own.shape.heads == 0)
        own.index = (gl_index_shape){0};
    return own;
}

/* Returns a worker's rows of the input projection. */
static gl_ranges own_rows(const gl_gqa_config *config, gl_tp tp) {
    gl_head_cut cut = cut_heads(config, tp);
    gl_gqa_config own = own_config(config, tp);
    uint32_t keys = config->shape.heads * query_stride(config), values = keys + kv_width(config);
    return (gl_ranges){{gl_rows_of_heads(gl_own_part(&cut.heads), query_stride(config), 0),
                        gl_rows_of_heads(cut.shared, config->shape.head_dim, keys),
                        gl_rows_of_heads(cut.shared, config->shape.head_dim, values),
                        {values + kv_width(config), index_width(&own)}}};
}

static gl_context_cost context_cost(const gl_gqa_config *config, gl_dtype act) {
    const gl_index_shape *index = &config->index;
    gl_context_cost cost = {.kv_bytes = key_value_bytes(config, act) + index_bytes(index, act),
                            .key_flops = 2 * 2.0 * config->shape.heads * config->shape.head_dim};
    if (index->heads) {
        cost.most_keys = index->most_blocks * index->block_tokens;
        cost.index_bytes = index_bytes(index, act);
        cost.index_flops = 2.0 * index->heads * index->head_dim / index->block_tokens;
        cost.state_bytes = cost.rewind_bytes =
            gl_state_room((size_t)gl_raw_key_rows(*index) * index->head_dim) * sizeof(float);
    }
    return cost;
}

gl_context_cost gl_gqa_context_cost(const gl_gqa_config *config, gl_dtype act, gl_tp tp) {
    gl_gqa_config own = own_config(config, tp);
    return context_cost(&own, act);
}

gl_gqa_work gl_load_gqa_work(gl_loader *loader, const gl_gqa_config *whole, uint32_t rows) {
    gl_gqa_work work = {.config = own_config(whole, loader->tp),
                        .rotation.dims = whole->rotary_dims};
    const gl_gqa_config *config = &work.config;
    work.heads = gl_load_head_outputs(loader, cut_heads(whole, loader->tp).heads,
                                      config->shape.head_dim, config->width, rows);
    if (config->shape.heads == 0)
        return work;
    size_t heads_bytes = gl_dtype_size(loader->act) * config->shape.heads * config->shape.head_dim;
    float frequencies[GL_MAX_ROPE_DIM / 2];
    gl_rope_frequencies(&config->rope, config->rotary_dims, frequencies);
    work.rotation.frequencies = gl_load_constants(loader, frequencies, config->rotary_dims / 2);
    work.projected = gl_load_buffer(loader, rows, gl_gqa_projected_width(config) * sizeof(float));
    work.queries = gl_load_buffer(loader, rows, heads_bytes);
    if (config->index.heads)
        work.blocks = gl_load_buffer(loader, rows, config->index.most_blocks * sizeof(int32_t));
    loader->limits.gqa = config->shape;
    loader->limits.index = config->index;
    return work;
}

/* The rotation follows the norm and is linear, so YaRN's amplitude is folded into the weights. */
static const float *load_head_norm(gl_loader *loader, const gl_gqa_config *config, const char *name,
                                   const char *part, uint32_t dim) {
    float weights[GL_MAX_ROPE_DIM] = {0};
    gl_read_values(loader, gl_vector_tensor(dim, 0, 0.1, "%s.%s.weight", name, part), weights);
    for (uint32_t i = 0; i < dim; i++)
        weights[i] =
            (1 + weights[i]) * (i < config->rotary_dims ? (float)config->rope.amplitude : 1);
    return gl_load_values(loader, weights, dim);
}

/* Heads without norms turn whole, so the amplitude of their queries and keys scales the scores. */
static float score_scale(const gl_gqa_config *config) {
    double amplitude = config->head_norms ? 1 : config->rope.amplitude;
    return (float)(amplitude * amplitude / sqrt(config->shape.head_dim));
}

gl_gqa gl_load_gqa(gl_loader *loader, const char *name, const gl_gqa_config *config) {
    uint32_t width = config->width, heads = config->shape.heads, dim = config->shape.head_dim;
    gl_tensor inputs[] = {
        gl_linear_tensor((uint64_t)heads * query_stride(config), width, 1, "%s.q_proj.weight",
                         name),
        gl_linear_tensor(kv_width(config), width, 1, "%s.k_proj.weight", name),
        gl_linear_tensor(kv_width(config), width, 1, "%s.v_proj.weight", name),
        gl_linear_tensor(index_width(config), width, 1, "%s.indexer.index_qk_proj.weight", name)};
    gl_gqa gqa = {.input = gl_load_own_linear(loader, inputs, config->index.heads ? 4 : 3,
                                              own_rows(config, loader->tp))};
    gl_tensor output =
        gl_linear_tensor(width, heads * dim, GL_RANDOM_OUTPUT_GAIN, "%s.o_proj.weight", name);
    gqa.output = gl_load_output_linear(loader, &output, cut_heads(config, loader->tp).heads);
    if (config->biased) {
        gl_load_linear_biases(loader, &gqa.input, inputs, 3);
        gl_load_linear_biases(loader, &gqa.output, &output, 1);
    }
    if (config->head_norms) {
        gqa.q_norm = load_head_norm(loader, config, name, "q_norm", dim);
        gqa.k_norm = load_head_norm(loader, config, name, "k_norm", dim);
    }
    if (config->index.heads) {
        dim = config->index.head_dim;
        gqa.index_q_norm = load_head_norm(loader, config, name, "indexer.q_layernorm", dim);
        gqa.index_k_norm = load_head_norm(loader, config, name, "indexer.k_layernorm", dim);
    }
    return gqa;
}

/* Caches the projected keys and values, and chooses each row's blocks if there is an indexer. */
static void store_and_select(const gl_gqa *gqa, const gl_gqa_work *work, const gl_pass *pass,
                             gl_gqa_cache cache, void *index_pages) {
    gl_device *device = pass->device;
    const gl_gqa_config *config = &work->config;
    uint32_t stride = gl_gqa_projected_width(config);
    gl_store_and_select_fusion both = {
        .store = {.queries = work->queries,
                  .projected = work->projected,
                  .row_stride = stride,
                  .query_stride = query_stride(config),
                  .q_norm = gqa->q_norm,
                  .k_norm = gqa->k_norm,
                  .eps = (float)config->eps,
                  .rotation = work->rotation,
                  .cache = cache,
                  .batch = pass->batch},
        .select = {.blocks = work->blocks,
                   .projected = work->projected + (stride - index_width(config)),
                   .row_stride = stride,
                   .q_norm = gqa->index_q_norm,
                   .k_norm = gqa->index_k_norm,
                   .eps = (float)config->eps,
                   .rotation = work->rotation,
                   .shape = config->index,
                   .pages = index_pages,
                   .batch = pass->batch}};
    if (config->index.heads)
        both.select.raw_keys = gl_state_at(pass, gqa->state_offset);
    if (config->index.heads && GL_FUSE(device, store_and_select, GL_STREAM_MAIN, &both))
        return;
    device->gqa_store(device, GL_STREAM_MAIN, &both.store);
    if (config->index.heads)
        device->gqa_select(device, GL_STREAM_MAIN, &both.select);
}

static gl_gqa_cache project_and_store(const gl_gqa *gqa, const gl_gqa_work *work,
                                      const gl_pass *pass, uint32_t index, const void *in) {
    gl_device *device = pass->device;
    const gl_gqa_config *config = &work->config;
    size_t slots = (size_t)pass->cache_pages * GL_PAGE_TOKENS;
    char *pages =
        (char *)pass->cache + index * slots * context_cost(config, device->dtype).kv_bytes;
    gl_gqa_cache cache = {config->shape, pages};

    gl_run_linear(&gqa->input, pass, in, GL_STORE_F32, work->projected);
    store_and_select(gqa, work, pass, cache,
                     pages + slots * key_value_bytes(config, device->dtype));
    return cache;
}

void gl_fill_gqa_cache(const gl_gqa *gqa, const gl_gqa_work *work, const gl_pass *pass,
                       uint32_t index, const void *in) {
    gl_gqa_work unselected = *work;
    unselected.blocks = NULL;
    if (work->config.shape.heads > 0)
        project_and_store(gqa, &unselected, pass, index, in);
}

static void attend_own_heads(const gl_gqa *gqa, const gl_gqa_work *work, const gl_pass *pass,
                             uint32_t index, const void *in) {
    gl_device *device = pass->device;
    const gl_gqa_config *config = &work->config;
    gl_gqa_cache cache = project_and_store(gqa, work, pass, index, in);
    device->gqa_attend(device, GL_STREAM_MAIN,
                       &(gl_gqa_attend_op){
                           .out = work->heads.own,
                           .queries = work->queries,
                           .gates = config->gated ? work->projected + config->shape.head_dim : NULL,
                           .row_stride = gl_gqa_projected_width(config),
                           .gate_stride = query_stride(config),
                           .blocks = work->blocks,
                           .block_tokens = config->index.block_tokens,
                           .most_blocks = config->index.most_blocks,
                           .scale = score_scale(config),
                           .cache = cache,
                           .batch = pass->batch});
}

void gl_run_gqa(const gl_gqa *gqa, const gl_gqa_work *work, const gl_pass *pass, uint32_t index,
                const void *in, gl_epilogue epilogue, float *out) {
    if (work->config.shape.heads > 0)
        attend_own_heads(gqa, work, pass, index, in);
    gl_run_output_linear(&gqa->output, pass, &work->heads, epilogue, out);
}
