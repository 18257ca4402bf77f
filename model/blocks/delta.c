#include "model/blocks/delta.h"

#include "kernels/fusions.h"
#include "model/blocks/dense.h"
#include "model/blocks/recurrent.h"

static uint32_t value_width(const gl_delta_shape *shape) {
    return shape->value_heads * shape->value_dim;
}

/* Returns the width of the queries, keys and values, which pass through the convolution. */
static uint32_t channels(const gl_delta_shape *shape) {
    return 2 * shape->key_heads * shape->key_dim + value_width(shape);
}

static uint32_t projected_width(const gl_delta_shape *shape) {
    return channels(shape) + value_width(shape) + 2 * shape->value_heads;
}

static size_t history_floats(const gl_delta_config *config) {
    return gl_state_room((size_t)(config->taps - 1) * channels(&config->shape));
}

gl_context_cost gl_delta_cost(const gl_delta_config *config) {
    size_t state = (size_t)value_width(&config->shape) * config->shape.key_dim;
    /* An entry of the state decays, and is in three multiply-adds: recall, update and read. */
    return (gl_context_cost){
        .state_bytes = (history_floats(config) + gl_state_room(state)) * sizeof(float),
        .state_flops = 7.0 * (double)state + 2.0 * config->taps * channels(&config->shape)};
}

gl_delta_work gl_load_delta_work(gl_loader *loader, const gl_delta_config *config, uint32_t rows) {
    const gl_delta_shape *shape = &config->shape;
    gl_delta_work work = {.config = *config};
    work.projected = gl_load_buffer(loader, rows, projected_width(shape) * sizeof(float));
    work.convolved = gl_load_buffer(loader, rows, channels(shape) * sizeof(float));
    work.heads = gl_load_buffer(loader, rows, value_width(shape) * gl_dtype_size(loader->act));
    loader->limits.delta = *shape;
    return work;
}

gl_delta gl_load_delta(gl_loader *loader, const char *name, const gl_delta_config *config) {
    const gl_delta_shape *shape = &config->shape;
    uint32_t width = config->width, heads = shape->value_heads;
    gl_tensor inputs[] = {
        gl_linear_tensor(channels(shape), width, 1, "%s.in_proj_qkv.weight", name),
        gl_linear_tensor(value_width(shape), width, 1, "%s.in_proj_z.weight", name),
        gl_linear_tensor(heads, width, 1, "%s.in_proj_b.weight", name),
        gl_linear_tensor(heads, width, 1, "%s.in_proj_a.weight", name)};
    gl_tensor output = gl_linear_tensor(width, value_width(shape), GL_RANDOM_OUTPUT_GAIN,
                                        "%s.out_proj.weight", name);
    gl_delta delta;
    delta.input = gl_load_linear(loader, inputs, 4, false);
    delta.filter = gl_load_filter(loader, name, channels(shape), config->taps);
    delta.a_log = gl_load_vector(loader, gl_vector_tensor(heads, -1.5, 1, "%s.A_log", name), 1);
    delta.dt_bias = gl_load_vector(loader, gl_vector_tensor(heads, -2, 1, "%s.dt_bias", name), 1);
    delta.norm =
        gl_load_vector(loader, gl_norm_tensor(gl_name("%s.norm", name).text, shape->value_dim), 1);
    delta.output = gl_load_linear(loader, &output, 1, false);
    return delta;
}

static void project_and_convolve(const gl_delta *delta, const gl_delta_work *work,
                                 const gl_pass *pass, gl_state history, const void *in) {
    const gl_delta_shape *shape = &work->config.shape;
    gl_convolved_product_fusion both = {.product = {.out = work->projected,
                                                    .in = in,
                                                    .matrix = &delta->input.matrix,
                                                    .rows = pass->batch.rows,
                                                    .epilogue = GL_STORE_F32},
                                        .convolve = {.out = work->convolved,
                                                     .in = work->projected,
                                                     .weights = delta->filter,
                                                     .width = channels(shape),
                                                     .in_stride = projected_width(shape),
                                                     .taps = work->config.taps,
                                                     .dilation = 1,
                                                     .history = history,
                                                     .batch = pass->batch}};
    if (pass->piece_count == 1 && gl_linear_is_plain(&delta->input, pass) &&
        GL_FUSE(pass->device, convolved_product, GL_STREAM_MAIN, &both))
        return;
    gl_run_linear(&delta->input, pass, in, GL_STORE_F32, work->projected);
    gl_run_convolve(pass, both.convolve);
}

void gl_run_delta_net(const gl_delta *delta, const gl_delta_work *work, const gl_pass *pass,
                      size_t state_offset, const void *in, float *out) {
    const gl_delta_config *config = &work->config;
    const gl_delta_shape *shape = &config->shape;
    project_and_convolve(delta, work, pass, gl_state_at(pass, state_offset), in);
    gl_run_delta(pass,
                 (gl_delta_op){.out = work->heads,
                               .qkv = work->convolved,
                               .gates = work->projected + channels(shape),
                               .gate_stride = projected_width(shape),
                               .a_log = delta->a_log,
                               .dt_bias = delta->dt_bias,
                               .norm = delta->norm,
                               .eps = (float)config->eps,
                               .silu_gate = config->silu_gate,
                               .shape = *shape,
                               .state = gl_state_at(pass, state_offset + history_floats(config))});
    gl_run_linear(&delta->output, pass, work->heads, GL_STORE_F32, out);
}
