#include "model/families/parakeet/conformer.h"

#include <math.h>
#include <stdlib.h>

#include "base/memory.h"

static const float EPS = 1e-5F;

typedef struct {
    gl_loader *loader;
    const gl_parakeet_config *config;
    uint32_t layer;
} block_loader;

static gl_tensor_name in_block(const block_loader *from, const char *part) {
    return gl_name("encoder.layers.%u.%s", from->layer, part);
}

static gl_tensor vector(const block_loader *from, const char *part, double center) {
    return gl_vector_tensor(from->config->width, center, 0.1, "%s", in_block(from, part).text);
}

/* Describes the weight of a module that takes a whole row. */
static gl_tensor weight(const block_loader *from, const char *module, uint32_t rows,
                        uint32_t unit_dims) {
    return gl_module_weight(in_block(from, module).text, rows, from->config->width, unit_dims);
}

static gl_layer_norm load_norm(const block_loader *from, const char *name) {
    gl_tensor gain = vector(from, gl_name("norm_%s.weight", name).text, 1);
    gl_layer_norm norm = {.weight = gl_load_vector(from->loader, gain, 1)};
    norm.bias = gl_load_vector(from->loader, gl_bias_of(&gain, gain.cols), 1);
    return norm;
}

static gl_half_ffn load_ffn(const block_loader *from, const char *name) {
    const gl_parakeet_config *config = from->config;
    gl_tensor up = weight(from, gl_name("%s.linear1", name).text, config->ffn_width, 0);
    gl_tensor down = gl_module_weight(in_block(from, gl_name("%s.linear2", name).text).text,
                                      config->width, config->ffn_width, 0);
    gl_half_ffn ffn = {.norm = load_norm(from, name)};
    ffn.up = gl_load_affine(from->loader, up, config->attention_bias);
    ffn.down = gl_load_affine(from->loader, down, config->attention_bias);
    return ffn;
}

static const float *load_head_bias(const block_loader *from, const char *name) {
    uint32_t heads = from->config->heads, shape[] = {heads, from->config->width / heads};
    return gl_load_vector(from->loader, gl_stored_as(vector(from, name, 0), 2, shape), 1);
}

static void load_attention(const block_loader *from, gl_conformer *block) {
    gl_loader *loader = from->loader;
    uint32_t width = from->config->width;
    bool biased = from->config->attention_bias;
    const gl_tensor qkv[] = {weight(from, "self_attn.q_proj", width, 0),
                             weight(from, "self_attn.k_proj", width, 0),
                             weight(from, "self_attn.v_proj", width, 0)};
    block->attention_norm = load_norm(from, "self_att");
    block->qkv = gl_load_affines(loader, qkv, GL_COUNT(qkv), biased);
    block->attention_out =
        gl_load_affine(loader, weight(from, "self_attn.o_proj", width, 0), biased);
    block->content_bias = load_head_bias(from, "self_attn.bias_u");
    block->position_bias = load_head_bias(from, "self_attn.bias_v");

    gl_tensor relative = weight(from, "self_attn.relative_k_proj", width, 0);
    relative.unquantized = true;
    double flops = loader->flops;
    block->relative_keys = gl_load_matrix(loader, relative);
    loader->flops = flops; /* its products are kept, and no frame passes through it */
    loader->limits.relative_head_dim = width / from->config->heads;
}

/* Loads the depthwise filter, and folds into it the batch norm that follows. */
static void load_taps(const block_loader *from, gl_conformer *block) {
    gl_loader *loader = from->loader;
    size_t width = from->config->width, taps = from->config->taps;
    gl_tensor filter =
        gl_linear_tensor(width, taps, 1, "%s", in_block(from, "conv.depthwise_conv.weight").text);
    filter.filter = true;
    float *stored = gl_alloc(2 * taps + 5, width * sizeof(float)), *folded = stored + taps * width;
    float *bias = folded + taps * width, *gain = bias + width, *shift = gain + width;
    float *mean = shift + width, *variance = mean + width;
    gl_read_values(loader, filter, stored);
    if (from->config->convolution_bias)
        gl_read_values(loader, gl_bias_of(&filter, width), bias);
    gl_read_values(loader, vector(from, "conv.norm.weight", 1), gain);
    gl_read_values(loader, vector(from, "conv.norm.bias", 0), shift);
    gl_read_values(loader, vector(from, "conv.norm.running_mean", 0), mean);
    gl_read_values(loader, vector(from, "conv.norm.running_var", 1), variance);
    for (size_t channel = 0; channel < width; channel++) {
        float scale = gain[channel] / sqrtf(variance[channel] + EPS);
        bias[channel] = (bias[channel] - mean[channel]) * scale + shift[channel];
        for (size_t tap = 0; tap < taps; tap++)
            folded[tap * width + channel] = stored[channel * taps + tap] * scale;
    }
    block->taps = gl_load_values(loader, folded, taps * width);
    block->taps_bias = gl_load_values(loader, bias, width);
    loader->limits.glu_taps = taps;
    free(stored);
}

gl_conformer gl_load_conformer(gl_loader *loader, const gl_parakeet_config *config,
                               uint32_t layer) {
    const block_loader from = {loader, config, layer};
    gl_conformer block = {.first_ffn = load_ffn(&from, "feed_forward1")};
    load_attention(&from, &block);
    block.convolution_norm = load_norm(&from, "conv");
    block.convolution_in =
        gl_load_affine(loader, weight(&from, "conv.pointwise_conv1", 2 * config->width, 1),
                       config->convolution_bias);
    load_taps(&from, &block);
    block.convolution_out = gl_load_affine(
        loader, weight(&from, "conv.pointwise_conv2", config->width, 1), config->convolution_bias);
    block.last_ffn = load_ffn(&from, "feed_forward2");
    block.out_norm = load_norm(&from, "out");
    return block;
}

gl_conformer_work gl_load_conformer_work(gl_loader *loader, const gl_parakeet_config *config,
                                         uint32_t tile_rows) {
    size_t act = gl_dtype_size(loader->act);
    gl_conformer_work work = {config, loader->device, .tile_rows = tile_rows};
    work.normed = gl_load_buffer(loader, tile_rows, config->width * act);
    work.hidden = gl_load_buffer(loader, tile_rows, config->ffn_width * act);
    return work;
}

/* A tile is consecutive rows of a call. */
typedef struct {
    const gl_conformer_work *work;
    float *x;
    uint32_t first, rows, total;
} tile;

/* Tiles are even, so that none reads the weights for only a few rows. */
static bool next_tile(tile *at) {
    at->first += at->rows;
    at->x += (size_t)at->rows * at->work->config->width;
    uint32_t left = at->total - at->first;
    at->rows = left ? GL_CEIL_DIV(left, GL_CEIL_DIV(left, at->work->tile_rows)) : 0;
    return left > 0;
}

static void *part_of(const tile *at, const void *rows, uint32_t width) {
    return gl_row_of(rows, at->first, width * gl_dtype_size(at->work->device->dtype));
}

static void normalize(const tile *at, gl_layer_norm norm, void *out, gl_dtype dtype) {
    gl_device *device = at->work->device;
    device->layer_norm(device, GL_STREAM_MAIN,
                       &(gl_layer_norm_op){out, dtype, at->x, norm.weight, norm.bias, at->rows,
                                           at->work->config->width, EPS});
}

static void branch_out(const tile *at, gl_layer_norm norm, const gl_affine *affine,
                       gl_activation activation, void *out) {
    const gl_conformer_work *work = at->work;
    normalize(at, norm, work->normed, work->device->dtype);
    gl_run_affine(
        work->device, affine,
        (gl_matmul_op){.out = out, .in = work->normed, .rows = at->rows, .activation = activation});
}

static void add_back(const tile *at, const gl_affine *affine, const void *in, float scale) {
    gl_run_affine(
        at->work->device, affine,
        (gl_matmul_op){
            .out = at->x, .in = in, .rows = at->rows, .epilogue = GL_ADD_F32, .add_scale = scale});
}

static void run_ffn(const tile *at, const gl_half_ffn *ffn) {
    branch_out(at, ffn->norm, &ffn->up, GL_SILU, at->work->hidden);
    add_back(at, &ffn->down, at->work->hidden, 0.5F);
}

void gl_conformer_open(const gl_conformer *block, const gl_conformer_work *work, float *x,
                       void *qkv, uint32_t rows) {
    for (tile at = {work, x, .total = rows}; next_tile(&at);) {
        run_ffn(&at, &block->first_ffn);
        branch_out(&at, block->attention_norm, &block->qkv, GL_IDENTITY,
                   part_of(&at, qkv, 3 * work->config->width));
    }
}

void gl_conformer_attend(const gl_conformer *block, const gl_conformer_work *work, void *mixed,
                         const void *qkv, gl_positions positions, const gl_clip_span *clips,
                         uint32_t clip_count) {
    uint32_t heads = work->config->heads, head_dim = work->config->width / heads;
    work->device->relative_attend(work->device, GL_STREAM_MAIN,
                                  &(gl_relative_attend_op){.out = mixed,
                                                           .qkv = qkv,
                                                           .positions = positions.rows,
                                                           .content_bias = block->content_bias,
                                                           .position_bias = block->position_bias,
                                                           .heads = heads,
                                                           .head_dim = head_dim,
                                                           .zero_row = positions.zero_row,
                                                           .scale = 1 / sqrtf((float)head_dim),
                                                           .clips = clips,
                                                           .clip_count = clip_count});
}

void gl_conformer_gate(const gl_conformer *block, const gl_conformer_work *work, float *x,
                       const void *mixed, void *glu, uint32_t rows) {
    uint32_t width = work->config->width;
    for (tile at = {work, x, .total = rows}; next_tile(&at);) {
        add_back(&at, &block->attention_out, part_of(&at, mixed, width), 1);
        branch_out(&at, block->convolution_norm, &block->convolution_in, GL_IDENTITY,
                   part_of(&at, glu, 2 * width));
    }
}

void gl_conformer_convolve(const gl_conformer *block, const gl_conformer_work *work, void *mixed,
                           const void *glu, const gl_clip_span *clips, uint32_t clip_count) {
    work->device->glu_convolve(work->device, GL_STREAM_MAIN,
                               &(gl_glu_convolve_op){.out = mixed,
                                                     .in = glu,
                                                     .weights = block->taps,
                                                     .bias = block->taps_bias,
                                                     .width = work->config->width,
                                                     .taps = work->config->taps,
                                                     .clips = clips,
                                                     .clip_count = clip_count});
}

void gl_conformer_close(const gl_conformer *block, const gl_conformer_work *work, float *x,
                        const void *mixed, uint32_t rows) {
    for (tile at = {work, x, .total = rows}; next_tile(&at);) {
        add_back(&at, &block->convolution_out, part_of(&at, mixed, work->config->width), 1);
        run_ffn(&at, &block->last_ffn);
        normalize(&at, block->out_norm, at.x, GL_F32);
    }
}
