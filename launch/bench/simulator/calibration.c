#include "launch/bench/simulator/calibration.h"

#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/random.h"

enum {
    SAMPLE_BYTES = 256 << 20,
    PAGES = GL_CALIBRATION_TOKENS / GL_PAGE_TOKENS,
    LAYER_PERIOD = 4, /* after which the kinds of layer in a hybrid model repeat */
};

struct gl_calibration {
    const gl_model *model;
    const gl_model_costs *costs;
    gl_device *device;
    gl_links no_links;
    gl_stage_plan plan;
    void *stage;
    gl_pass pass;
    gl_matrix gate_up, down, head;
    uint32_t top_k;
    uint64_t draws;

    /* A CPU device's addresses are the host's. */
    float *first_x, *logits;
    void *inputs, *partials;
    gl_choice *choices;
    int32_t positions[GL_CALIBRATION_ROWS], page_starts[GL_CALIBRATION_ROWS],
        slots[GL_CALIBRATION_ROWS];
    int32_t tokens[GL_CALIBRATION_ROWS], pages[PAGES], no_rows[GL_CALIBRATION_ROWS * GL_MAX_TABLES];
    gl_span spans[GL_CALIBRATION_SEQUENCES];
};

static void join_nothing(gl_links *links, gl_channel channel, gl_stream stream) {
    (void)links, (void)channel, (void)stream;
}

static uint32_t choose_first_layer(const gl_model_costs *costs, double bytes) {
    uint32_t layers = costs->info->layers, first = layers;
    while (first > 0 && bytes > 0)
        bytes -= (double)costs->layers[--first].dense.bytes;
    bool hybrid = false;
    for (uint32_t i = 1; i < layers; i++)
        hybrid |= costs->layers[i].context.state_bytes != costs->layers[0].context.state_bytes;
    return hybrid ? layers - GL_MIN(GL_ROUND_UP(layers - first, LAYER_PERIOD), layers) : first;
}

static void *random_buffer(gl_loader *loader, size_t rows, size_t width, gl_dtype dtype) {
    void *buffer = gl_load_buffer(loader, rows, width * gl_dtype_size(dtype));
    if (gl_loader_ok(loader) && rows * width > 0)
        loader->device->randomize(loader->device, buffer, dtype, rows * width, width, 0, 1);
    return buffer;
}

static void load_layers(gl_calibration *self, gl_loader *loader, double bytes) {
    const gl_model_info *info = &self->model->info;
    self->plan = (gl_stage_plan){.tp_size = 1,
                                 .first_layer = choose_first_layer(self->costs, bytes),
                                 .end_layer = info->layers,
                                 .lanes = 1,
                                 .rows = GL_CALIBRATION_ROWS};
    self->stage = self->model->family->load_stage(self->model->config, &self->plan, loader);
    gl_cache_cost cache =
        gl_model_cache_cost(self->model, loader->act, self->plan.first_layer, info->layers);
    size_t slot_floats = GL_ROUND_UP(cache.state_bytes, 64) / sizeof(float);
    self->first_x = random_buffer(loader, GL_CALIBRATION_ROWS, info->stream_width, GL_F32);
    self->no_links.join = join_nothing;
    for (size_t i = 0; i < GL_COUNT(self->no_rows); i++)
        self->no_rows[i] = -1;
    for (int32_t page = 0; page < PAGES; page++)
        self->pages[page] = page;
    self->pass = (gl_pass){
        .device = self->device,
        .links = &self->no_links,
        .batch = {.positions = self->positions,
                  .page_starts = self->page_starts,
                  .pages = self->pages,
                  .state_slots = self->slots},
        .x = random_buffer(loader, GL_CALIBRATION_ROWS, info->stream_width, GL_F32),
        .cache =
            random_buffer(loader, GL_CALIBRATION_TOKENS,
                          GL_CEIL_DIV(cache.kv_bytes, gl_dtype_size(loader->act)), loader->act),
        .cache_pages = PAGES,
        .state = {.values = random_buffer(loader, GL_CALIBRATION_SEQUENCES, slot_floats, GL_F32),
                  .slot_stride = slot_floats},
        .tokens = self->tokens,
        .tables = {.model = self->model,
                   .index = self->no_rows,
                   .first_table =
                       gl_tables_of_layers(info, self->plan.first_layer, info->layers).first}};
}

static gl_dtype dtype_of(const gl_model_info *info, gl_part_cost part) {
    double weight_bytes = 2 * (double)part.bytes / part.flops;
    /* Checkpoints store no other quantized format than FP8. */
    gl_dtype quantized = gl_quantize_dtype(info->options.quantize, GL_FP8);
    return weight_bytes < 1.5 ? quantized : weight_bytes < 3 ? GL_BF16 : GL_F32;
}

static gl_matrix random_matrix(gl_loader *loader, gl_matrix shape) {
    gl_matrix matrix = gl_place_matrix(loader, shape);
    for (uint32_t group = 0; group < matrix.groups && gl_loader_ok(loader); group++)
        loader->device->randomize_matrix(loader->device, &matrix, group, group, 0.05F);
    return matrix;
}

static gl_part_cost expert_cost(const gl_calibration *self) {
    return self->costs->layers[self->model->info.layers - 1].expert;
}

static void load_experts(gl_calibration *self, gl_loader *loader, double bytes) {
    const gl_model_info *info = &self->model->info;
    gl_work_limits *limits = &loader->limits;
    gl_part_cost one = expert_cost(self);
    if (one.bytes == 0)
        return;
    uint32_t count = (uint32_t)fmin(ceil(bytes / (double)one.bytes), info->experts);
    gl_dtype dtype = dtype_of(info, one);
    self->gate_up = random_matrix(
        loader, (gl_matrix){count, 2 * limits->expert_width, limits->width, dtype, .gated = true});
    self->down = random_matrix(
        loader, (gl_matrix){count, limits->width, limits->expert_width, .dtype = dtype});
    self->top_k = GL_MIN(GL_MAX((uint32_t)lround(info->experts_per_token), 1), count);
    self->choices = gl_load_buffer(loader, GL_CALIBRATION_ROWS, self->top_k * sizeof(gl_choice));
    self->partials = gl_load_buffer(loader, GL_CALIBRATION_ROWS, limits->width * sizeof(double));
    limits->experts = count;
}

static void load_head(gl_calibration *self, gl_loader *loader, double bytes) {
    const gl_model_info *info = &self->model->info;
    gl_dtype dtype = dtype_of(info, self->costs->head);
    double row_bytes = (double)gl_weight_row_bytes(dtype, info->width);
    uint32_t rows = (uint32_t)fmin(ceil(bytes / row_bytes), info->vocab);
    self->head = random_matrix(loader, (gl_matrix){1, rows, info->width, .dtype = dtype});
    if (self->head.fp8_inputs)
        loader->limits.fp8_cols = GL_MAX(loader->limits.fp8_cols, info->width);
    self->inputs = random_buffer(loader, GL_CALIBRATION_ROWS, info->width, loader->act);
    self->logits = random_buffer(loader, GL_CALIBRATION_SEQUENCES, info->vocab, GL_F32);
    loader->limits.sample_rows = GL_CALIBRATION_SEQUENCES;
    loader->limits.vocab = info->vocab;
}

gl_status gl_calibration_open(const gl_model *model, const gl_model_costs *costs,
                              const gl_device_options *options, uint32_t sharers,
                              gl_calibration **out, gl_error *err) {
    gl_calibration *self = *out = gl_alloc(1, sizeof *self);
    self->model = model;
    self->costs = costs;
    GL_TRY(gl_device_open(options, &self->device, err));
    gl_loader loader = gl_model_loader(model, options->dtype);
    loader.device = self->device;
    loader.limits.rows = GL_CALIBRATION_ROWS;
    loader.limits.context = GL_CALIBRATION_TOKENS;
    double bytes = (double)SAMPLE_BYTES / sharers;
    load_layers(self, &loader, bytes);
    load_experts(self, &loader, bytes);
    load_head(self, &loader, bytes);
    if (!gl_loader_ok(&loader)) {
        *err = loader.error;
        return gl_fail_within(err, "timing this CPU");
    }
    return self->device->reserve(self->device, &loader.limits, err);
}

void gl_calibration_close(gl_calibration *self) {
    if (!self)
        return;
    if (self->device)
        self->device->close(self->device);
    free(self->stage);
    free(self);
}

const char *gl_calibration_device(const gl_calibration *self) {
    return self->device->name;
}

uint32_t gl_calibration_layers(const gl_calibration *self) {
    return self->plan.end_layer - self->plan.first_layer;
}

gl_step_cost gl_calibrate_layers(gl_calibration *self, gl_span_shape shape) {
    uint32_t rows = shape.sequences * shape.tokens;
    for (uint32_t row = 0; row < rows; row++) {
        uint32_t sequence = row / shape.tokens, first_page = sequence * (PAGES / shape.sequences);
        self->positions[row] = (int32_t)(shape.cached + row % shape.tokens);
        self->page_starts[row] = (int32_t)first_page;
        self->slots[row] = (int32_t)sequence;
        self->spans[sequence] =
            (gl_span){sequence * shape.tokens, shape.tokens, shape.cached, first_page};
    }
    gl_pass pass = self->pass;
    pass.batch.rows = pass.tables.tokens = rows;
    if (shape.tokens > 1) {
        pass.batch.spans = self->spans;
        pass.batch.span_count = shape.sequences;
    }
    pass.lane_rows = &rows;
    pass.pieces = &(gl_state_piece){.batch = pass.batch};
    pass.piece_count = 1;
    memcpy(pass.x, self->first_x, sizeof(float) * rows * self->model->info.stream_width);
    self->model->family->forward(self->stage, &pass);
    return gl_share_cost(self->costs, &(gl_step_share){.first_layer = self->plan.first_layer,
                                                       .end_layer = self->plan.end_layer,
                                                       .spans = &shape,
                                                       .span_count = 1});
}

/* Each row takes a run of experts from a random one on. Returns how many were chosen at all. */
static uint32_t choose_experts(gl_calibration *self, uint32_t rows) {
    uint32_t experts = self->down.groups, distinct = 0;
    bool *chosen = gl_alloc(experts, sizeof *chosen);
    for (uint32_t row = 0; row < rows; row++) {
        uint64_t first = gl_random(0, self->draws++) % experts;
        for (uint32_t k = 0; k < self->top_k; k++) {
            uint32_t expert = (uint32_t)((first + k) % experts);
            self->choices[row * self->top_k + k] = (gl_choice){(int32_t)expert, 0.1F};
            distinct += !chosen[expert];
            chosen[expert] = true;
        }
    }
    free(chosen);
    return distinct;
}

gl_step_cost gl_calibrate_experts(gl_calibration *self, gl_span_shape shape) {
    gl_step_cost cost = {0};
    if (self->down.groups == 0)
        return cost;
    gl_part_cost one = expert_cost(self);
    cost.operations[GL_COST_EXPERTS] =
        (gl_effort){choose_experts(self, shape.tokens) * (double)one.bytes,
                    .flops = shape.tokens * self->top_k * one.flops};
    self->device->experts(self->device, GL_STREAM_MAIN,
                          &(gl_experts_op){.partials = self->partials,
                                           .in = self->inputs,
                                           .choices = self->choices,
                                           .gate_up = &self->gate_up,
                                           .down = &self->down,
                                           .rows = shape.tokens,
                                           .top_k = self->top_k});
    return cost;
}

gl_step_cost gl_calibrate_head(gl_calibration *self, gl_span_shape shape) {
    self->device->matmul(self->device, GL_STREAM_MAIN,
                         &(gl_matmul_op){.out = self->logits,
                                         .in = self->inputs,
                                         .matrix = &self->head,
                                         .rows = shape.tokens,
                                         .epilogue = GL_STORE_F32});
    double part = (double)self->head.rows / self->model->info.vocab;
    gl_part_cost whole = self->costs->head;
    return (gl_step_cost){.operations[GL_COST_HEAD] = {part * (double)whole.bytes,
                                                       .flops = part * shape.tokens * whole.flops}};
}

gl_step_cost gl_calibrate_sampling(gl_calibration *self, gl_span_shape shape) {
    gl_sampling sampling[GL_CALIBRATION_SEQUENCES];
    gl_sample samples[GL_CALIBRATION_SEQUENCES];
    for (uint32_t row = 0; row < shape.tokens; row++)
        sampling[row] = (gl_sampling){.forced_token = -1,
                                      .random = (uint32_t)gl_random(0, self->draws++),
                                      .params = gl_neutral_sampling()};
    self->device->sample(self->device, GL_STREAM_MAIN,
                         &(gl_sample_op){.samples = samples,
                                         .logits = self->logits,
                                         .sampling = sampling,
                                         .rows = shape.tokens,
                                         .vocab = self->model->info.vocab});
    return (gl_step_cost){0};
}
