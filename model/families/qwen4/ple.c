#include "model/families/qwen4/ple.h"

#include "model/blocks/recurrent.h"
#include "model/tables.h"

static uint32_t stream_width(const gl_qwen4_config *config) {
    return config->hyper.copies * config->width;
}

static uint32_t dilation(const gl_qwen4_config *config) {
    return config->tables[0].hash.longest;
}

gl_context_cost gl_ple_cost(const gl_qwen4_config *config) {
    return gl_convolve_cost(stream_width(config), config->ple_taps, dilation(config));
}

gl_ple_work gl_load_ple_work(gl_loader *loader, const gl_qwen4_config *config, uint32_t rows) {
    size_t all_copies = stream_width(config);
    gl_ple_work work = {.config = config};
    work.rows = gl_load_buffer(loader, rows, config->ple_width * gl_dtype_size(loader->act));
    work.projected = gl_load_buffer(loader, rows, (all_copies + config->width) * sizeof(float));
    work.normed = gl_load_buffer(loader, rows, all_copies * sizeof(float));
    return work;
}

gl_ple gl_load_ple(gl_loader *loader, const char *name, const gl_qwen4_config *config,
                   const gl_qwen4_table *table) {
    uint32_t all_copies = stream_width(config);
    gl_tensor inputs[] = {
        gl_linear_tensor(all_copies, config->ple_width, 1, "%s.key_proj.weight", name),
        gl_linear_tensor(config->width, config->ple_width, GL_RANDOM_OUTPUT_GAIN,
                         "%s.value_proj.weight", name)};
    gl_ple ple = {.table = table};
    ple.input = gl_load_split_linear(loader, inputs, 2);
    ple.key_norm = gl_load_offset_norm(loader, gl_name("%s.norm_key", name).text, all_copies);
    ple.query_norm = gl_load_offset_norm(loader, gl_name("%s.norm_query", name).text, all_copies);
    ple.filter_norm = gl_load_offset_norm(loader, gl_name("%s.norm_conv", name).text, all_copies);
    ple.filter = gl_load_filter(loader, name, all_copies, config->ple_taps, gl_all_of(all_copies));
    gl_qwen4_declare_hash(loader, config, table);
    return ple;
}

void gl_run_ple(const gl_ple *ple, const gl_ple_work *work, const gl_pass *pass,
                size_t state_offset) {
    const gl_qwen4_config *config = work->config;
    gl_device *device = pass->device;
    gl_gather_table_rows(&pass->tables, device, ple->table->layer, work->rows);
    gl_run_linear(&ple->input, pass, work->rows, GL_STORE_F32, work->projected);
    device->residual_gate(
        device, GL_STREAM_MAIN,
        &(gl_residual_gate_op){.out = work->normed,
                               .x = pass->x,
                               .projected = work->projected,
                               .key_norm = ple->key_norm,
                               .query_norm = ple->query_norm,
                               .out_norm = ple->filter_norm,
                               .eps = (float)config->hyper.eps,
                               .shape = {pass->batch.rows, config->hyper.copies, config->width}});
    gl_run_convolve(pass, (gl_convolve_op){.out = pass->x,
                                           .in = work->normed,
                                           .weights = ple->filter,
                                           .width = stream_width(config),
                                           .in_stride = stream_width(config),
                                           .taps = config->ple_taps,
                                           .dilation = dilation(config),
                                           .add = true,
                                           .history = gl_state_at(pass, state_offset)});
}
