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

static gl_context_cost history_cost(const gl_delta_config *config) {
    return gl_convolve_cost(channels(&config->shape), config->taps, 1);
}

static gl_head_cut cut_heads(const gl_delta_shape *shape, gl_tp tp) {
    return gl_cut_heads(tp, shape->value_heads, shape->key_heads);
}

/* Describes the smaller DeltaNet that one worker runs. */
static gl_delta_config own_config(const gl_delta_config *config, gl_tp tp) {
    gl_head_cut cut = cut_heads(&config->shape, tp);
    gl_delta_config own = *config;
    own.shape.value_heads = gl_own_part(&cut.heads).count;
    own.shape.key_heads = cut.shared.count;
    return own;
}

/* Returns a worker's channels of the convolution: its queries, keys and values. */
static gl_ranges own_channels(const gl_delta_shape *shape, const gl_head_cut *cut) {
    uint32_t keys = shape->key_heads * shape->key_dim;
    return (gl_ranges){{gl_rows_of_heads(cut->shared, shape->key_dim, 0),
                        gl_rows_of_heads(cut->shared, shape->key_dim, keys),
                        gl_rows_of_heads(gl_own_part(&cut->heads), shape->value_dim, 2 * keys)}};
}

/* Returns its rows of the input projection: those channels, and then its z, b and a. */
static gl_ranges own_rows(const gl_delta_shape *shape, const gl_head_cut *cut) {
    gl_range heads = gl_own_part(&cut->heads);
    uint32_t first_b = channels(shape) + value_width(shape);
    gl_ranges rows = own_channels(shape, cut);
    rows.at[3] = gl_rows_of_heads(heads, shape->value_dim, channels(shape));
    rows.at[4] = gl_rows_of_heads(heads, 1, first_b);
    rows.at[5] = gl_rows_of_heads(heads, 1, first_b + shape->value_heads);
    return rows;
}

gl_context_cost gl_delta_cost(const gl_delta_config *whole, gl_tp tp) {
    const gl_delta_config own = own_config(whole, tp), *config = &own;
    size_t state = (size_t)value_width(&config->shape) * config->shape.key_dim;
    size_t with_log = gl_state_room(gl_delta_state_floats(config->shape));
    gl_context_cost cost = history_cost(config);
    cost.state_bytes += with_log * sizeof(float);
    cost.rewind_bytes += (with_log - state) * sizeof(float);
    /* An entry of the state decays, and is in three multiply-adds: recall, update and read. */
    cost.state_flops += 7.0 * (double)state;
    return cost;
}

gl_delta_work gl_load_delta_work(gl_loader *loader, const gl_delta_config *whole, uint32_t rows) {
    gl_delta_work work = {.config = own_config(whole, loader->tp)};
    const gl_delta_shape *shape = &work.config.shape;
    work.heads = gl_load_head_outputs(loader, cut_heads(&whole->shape, loader->tp).heads,
                                      shape->value_dim, whole->width, rows);
    if (shape->value_heads == 0)
        return work;
    work.projected = gl_load_buffer(loader, rows, projected_width(shape) * sizeof(float));
    work.convolved = gl_load_buffer(loader, rows, channels(shape) * sizeof(float));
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
    gl_head_cut cut = cut_heads(shape, loader->tp);
    gl_ranges held = gl_one_range(gl_own_part(&cut.heads));
    gl_delta delta;
    delta.input = gl_load_own_linear(loader, inputs, 4, own_rows(shape, &cut));
    delta.filter =
        gl_load_filter(loader, name, channels(shape), config->taps, own_channels(shape, &cut));
    delta.a_log = gl_load_picked(loader, gl_vector_tensor(heads, -1.5, 1, "%s.A_log", name), held);
    delta.dt_bias =
        gl_load_picked(loader, gl_vector_tensor(heads, -2, 1, "%s.dt_bias", name), held);
    delta.norm =
        gl_load_vector(loader, gl_norm_tensor(gl_name("%s.norm", name).text, shape->value_dim), 1);
    delta.output = gl_load_output_linear(loader, &output, cut.heads);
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

static void run_own_heads(const gl_delta *delta, const gl_delta_work *work, const gl_pass *pass,
                          size_t state_offset, const void *in) {
    const gl_delta_config *config = &work->config;
    const gl_delta_shape *shape = &config->shape;
    project_and_convolve(delta, work, pass, gl_state_at(pass, state_offset), in);
    gl_run_delta(pass, (gl_delta_op){.out = work->heads.own,
                                     .qkv = work->convolved,
                                     .gates = work->projected + channels(shape),
                                     .gate_stride = projected_width(shape),
                                     .a_log = delta->a_log,
                                     .dt_bias = delta->dt_bias,
                                     .norm = delta->norm,
                                     .eps = (float)config->eps,
                                     .silu_gate = config->silu_gate,
                                     .shape = *shape,
                                     .state = gl_state_at(
                                         pass, state_offset + history_cost(config).state_bytes /
                                                                  sizeof(float))});
}

void gl_run_delta_net(const gl_delta *delta, const gl_delta_work *work, const gl_pass *pass,
                      size_t state_offset, const void *in, float *out) {
    if (work->config.shape.value_heads > 0)
        run_own_heads(delta, work, pass, state_offset, in);
    gl_run_output_linear(&delta->output, pass, &work->heads, GL_STORE_F32, out);
}
