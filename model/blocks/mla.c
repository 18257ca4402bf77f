#include "model/blocks/mla.h"

#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "model/blocks/dense.h"

static size_t slot_bytes(const gl_mla_shape *shape, gl_dtype act) {
    return (shape->kv_rank + shape->rope_dim) * gl_dtype_size(act);
}

static gl_cut cut_heads(const gl_mla_shape *shape, gl_tp tp) {
    return gl_cut_heads(tp, shape->heads, shape->heads).heads;
}

static gl_range own_heads(const gl_mla_shape *shape, gl_tp tp) {
    gl_cut cut = cut_heads(shape, tp);
    return gl_own_part(&cut);
}

gl_context_cost gl_mla_context_cost(const gl_mla_shape *shape, gl_dtype act, gl_tp tp) {
    uint32_t heads = own_heads(shape, tp).count;
    return (gl_context_cost){.kv_bytes = heads > 0 ? slot_bytes(shape, act) : 0,
                             /* The expanded form, which is the least that the result needs. */
                             .key_flops =
                                 2.0 * heads * (shape->nope_dim + shape->rope_dim + shape->v_dim)};
}

/* YaRN's amplitude multiplies only the rotary part of a score by this. We multiply the whole score,
 * and divide the matrices that give the plain part of the keys. */
static double rotary_gain(const gl_mla_config *config) {
    return config->rope.amplitude * config->rope.amplitude;
}

gl_mla_work gl_load_mla_work(gl_loader *loader, const gl_mla_config *config, uint32_t rows) {
    gl_mla_work work = {.config = *config};
    work.config.shape.heads = own_heads(&config->shape, loader->tp).count;
    const gl_mla_shape *shape = &work.config.shape;
    work.heads = gl_load_head_outputs(loader, cut_heads(&config->shape, loader->tp), shape->v_dim,
                                      config->width, rows);
    if (shape->heads == 0)
        return work;
    size_t act = gl_dtype_size(loader->act), query_dim = shape->nope_dim + shape->rope_dim;
    float frequencies[GL_MAX_ROPE_DIM / 2];
    gl_rope_frequencies(&config->rope, shape->rope_dim, frequencies);
    work.score_scale =
        (float)(gl_rope_score_gain(&config->rope) * rotary_gain(config) / sqrt((double)query_dim));
    work.frequencies = gl_load_constants(loader, frequencies, shape->rope_dim / 2);
    work.latents = gl_load_buffer(
        loader, rows, (shape->q_rank + shape->kv_rank + shape->rope_dim) * sizeof(float));
    work.q_latent = gl_load_buffer(loader, rows, shape->q_rank * act);
    work.queries = gl_load_buffer(loader, rows, shape->heads * query_dim * act);
    loader->limits.mla = *shape;
    return work;
}

static void load_up(gl_mla *mla, gl_loader *loader, const gl_mla_config *config, gl_tensor tensor) {
    const gl_mla_shape *shape = &config->shape;
    float key_scale = (float)(1 / rotary_gain(config));
    gl_range held = own_heads(shape, loader->tp);
    tensor.lora_use = GL_LORA_MERGED;
    gl_load_split(loader, tensor, NULL, shape->heads, held, shape->nope_dim, key_scale,
                  &mla->up[0].keys, &mla->up[0].values);
    double flops = loader->flops; /* a row meets only one copy */
    for (uint32_t i = 0; i < gl_lora_count(loader->source.loras); i++) {
        const gl_lora *lora = gl_find_lora(loader->source.loras, i, &tensor);
        gl_mla_up *up = &mla->up[1 + i];
        if (lora)
            gl_load_split(loader, tensor, lora, shape->heads, held, shape->nope_dim, key_scale,
                          &up->keys, &up->values);
        mla->merged |= lora != NULL;
    }
    loader->flops = flops;
}

gl_mla gl_load_mla(gl_loader *loader, const char *name, const gl_mla_config *config) {
    const gl_mla_shape *shape = &config->shape;
    uint32_t width = config->width, heads = shape->heads;
    gl_tensor latents[] = {gl_linear_tensor(shape->q_rank, width, 1, "%s.q_a_proj.weight", name),
                           gl_linear_tensor(shape->kv_rank + shape->rope_dim, width, 1,
                                            "%s.kv_a_proj_with_mqa.weight", name)};
    gl_range held = own_heads(shape, loader->tp);
    gl_mla mla = {0};
    mla.to_latents = gl_load_own_linear(
        loader, latents, 2, gl_all_of(held.count > 0 ? gl_stacked_rows(latents, 2) : 0));
    mla.q_norm = gl_load_vector(
        loader, gl_norm_tensor(gl_name("%s.q_a_layernorm", name).text, shape->q_rank),
        config->q_scale);
    mla.kv_norm = gl_load_vector(
        loader, gl_norm_tensor(gl_name("%s.kv_a_layernorm", name).text, shape->kv_rank),
        config->kv_scale);
    gl_tensor queries = gl_linear_tensor(heads * (shape->nope_dim + shape->rope_dim), shape->q_rank,
                                         1 / config->q_scale, "%s.q_b_proj.weight", name);
    mla.to_queries = gl_load_own_linear(
        loader, &queries, 1,
        gl_one_range(gl_rows_of_heads(held, shape->nope_dim + shape->rope_dim, 0)));
    load_up(&mla, loader, config,
            gl_linear_tensor(heads * (shape->nope_dim + shape->v_dim), shape->kv_rank,
                             1 / config->kv_scale, "%s.kv_b_proj.weight", name));
    gl_tensor output = gl_linear_tensor(width, heads * shape->v_dim, GL_RANDOM_OUTPUT_GAIN,
                                        "%s.o_proj.weight", name);
    mla.output = gl_load_output_linear(loader, &output, cut_heads(shape, loader->tp));
    return mla;
}

static const gl_mla_up *up_of_row(const gl_mla *mla, const gl_pass *pass, uint32_t row) {
    const gl_mla_up *up = &mla->up[pass->host_loras[row]];
    return up->keys.groups > 0 ? up : mla->up;
}

/* Returns rows [first, end) of a batch, which must be whole spans. It writes those to `spans`. */
static gl_batch part_of(gl_batch batch, uint32_t first, uint32_t end, gl_span *spans) {
    gl_batch part = {.rows = end - first,
                     .positions = batch.positions + first,
                     .page_starts = batch.page_starts + first,
                     .pages = batch.pages,
                     .spans = batch.spans ? spans : NULL};
    for (uint32_t i = 0; batch.spans && i < batch.span_count; i++)
        if (batch.spans[i].first_row >= first && batch.spans[i].first_row < end) {
            spans[part.span_count] = batch.spans[i];
            spans[part.span_count++].first_row -= first;
        }
    return part;
}

/* Runs `whole` once for each run of rows that share their kv_b_proj. */
static void attend_by_lora(const gl_mla *mla, const gl_pass *pass, const gl_mla_attend_op *whole) {
    const gl_mla_shape *shape = &whole->cache.shape;
    size_t head_bytes = shape->heads * gl_dtype_size(pass->device->dtype);
    gl_span *spans = gl_alloc(pass->batch.span_count, sizeof *spans);
    for (uint32_t first = 0, end = 0; first < pass->batch.rows; first = end) {
        const gl_mla_up *up = up_of_row(mla, pass, first);
        while (end < pass->batch.rows && up_of_row(mla, pass, end) == up)
            end++;
        gl_mla_attend_op op = *whole;
        op.out = (char *)op.out + first * head_bytes * shape->v_dim;
        op.queries =
            (const char *)op.queries + first * head_bytes * (shape->nope_dim + shape->rope_dim);
        op.key_up = &up->keys;
        op.value_up = &up->values;
        op.batch = part_of(pass->batch, first, end, spans);
        pass->device->mla_attend(pass->device, GL_STREAM_MAIN, &op);
    }
    free(spans);
}

/* Caches the rows' latents, and leaves the queries' in work->q_latent. */
static gl_mla_cache store(const gl_mla *mla, const gl_mla_work *work, const gl_pass *pass,
                          uint32_t index, const void *in) {
    gl_device *device = pass->device;
    const gl_mla_shape *shape = &work->config.shape;
    size_t cache_bytes =
        (size_t)pass->cache_pages * GL_PAGE_TOKENS * slot_bytes(shape, device->dtype);
    gl_mla_cache cache = {*shape, (char *)pass->cache + index * cache_bytes, work->frequencies};

    gl_run_linear(&mla->to_latents, pass, in, GL_STORE_F32, work->latents);
    device->mla_store(device, GL_STREAM_MAIN,
                      &(gl_mla_store_op){.q_latent = work->q_latent,
                                         .latents = work->latents,
                                         .q_norm = mla->q_norm,
                                         .kv_norm = mla->kv_norm,
                                         .eps = (float)work->config.eps,
                                         .cache = cache,
                                         .batch = pass->batch});
    return cache;
}

void gl_fill_mla_cache(const gl_mla *mla, const gl_mla_work *work, const gl_pass *pass,
                       uint32_t index, const void *in) {
    if (work->config.shape.heads > 0)
        store(mla, work, pass, index, in);
}

static void attend_own_heads(const gl_mla *mla, const gl_mla_work *work, const gl_pass *pass,
                             uint32_t index, const void *in) {
    gl_device *device = pass->device;
    gl_mla_cache cache = store(mla, work, pass, index, in);
    gl_run_linear(&mla->to_queries, pass, work->q_latent, GL_STORE_ACT, work->queries);
    gl_mla_attend_op attend = {.out = work->heads.own,
                               .queries = work->queries,
                               .key_up = &mla->up[0].keys,
                               .value_up = &mla->up[0].values,
                               .scale = work->score_scale,
                               .cache = cache,
                               .batch = pass->batch};
    if (mla->merged && pass->loras)
        attend_by_lora(mla, pass, &attend);
    else
        device->mla_attend(device, GL_STREAM_MAIN, &attend);
}

void gl_run_mla(const gl_mla *mla, const gl_mla_work *work, const gl_pass *pass, uint32_t index,
                const void *in) {
    if (work->config.shape.heads > 0)
        attend_own_heads(mla, work, pass, index, in);
    gl_run_output_linear(&mla->output, pass, &work->heads, GL_ADD_F32, pass->x);
}
