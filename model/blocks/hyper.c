#include "model/blocks/hyper.h"

#include "kernels/fusions.h"
#include "model/blocks/dense.h"

gl_hyper_work gl_load_hyper_work(gl_loader *loader, const gl_hyper_config *config, uint32_t rows) {
    size_t act = gl_dtype_size(loader->act), all_copies = (size_t)config->copies * config->width;
    gl_hyper_work work = {.config = *config};
    work.normed = gl_load_buffer(loader, rows, all_copies * act);
    work.lowered = gl_load_buffer(loader, rows, (config->rank + config->copies) * sizeof(float));
    work.hidden = gl_load_buffer(loader, rows, config->rank * act);
    work.gates = gl_load_buffer(loader, rows, all_copies * sizeof(float));
    return work;
}

gl_hyper gl_load_hyper(gl_loader *loader, const char *name, const gl_hyper_config *config,
                       bool writes) {
    uint32_t copies = config->copies, all_copies = copies * config->width;
    gl_tensor down[] = {
        gl_linear_tensor(config->rank, all_copies, copies, "%s.input_mix_weight_down.weight", name),
        gl_linear_tensor(copies, all_copies, copies, "%s.block_inject_weight.weight", name)};
    gl_tensor up =
        gl_linear_tensor(all_copies, config->rank, 1, "%s.input_mix_weight_up.weight", name);
    gl_hyper hyper;
    hyper.norm = gl_load_offset_norm(loader, gl_name("%s.hc_norm", name).text, all_copies);
    hyper.down = gl_load_linear(loader, down, writes ? 2 : 1, false);
    hyper.up = gl_load_linear(loader, &up, 1, false);
    return hyper;
}

static gl_residual_shape shape_of(const gl_hyper_work *work, const gl_pass *pass) {
    return (gl_residual_shape){pass->batch.rows, work->config.copies, work->config.width};
}

void gl_hyper_fill(const gl_hyper_work *work, const gl_pass *pass, const float *values) {
    pass->device->residual_norm(
        pass->device, GL_STREAM_MAIN,
        &(gl_residual_norm_op){.x = pass->x, .addend = values, .shape = shape_of(work, pass)});
}

static gl_residual_norm_op norm_op(const gl_hyper_work *work, const gl_pass *pass,
                                   const float *result, const gl_hyper *next) {
    const gl_hyper_config *config = &work->config;
    return (gl_residual_norm_op){.out = next ? work->normed : NULL,
                                 .x = pass->x,
                                 .addend = result,
                                 .logits = work->lowered + config->rank,
                                 .logit_stride = config->rank + config->copies,
                                 .weight = next ? next->norm : NULL,
                                 .eps = (float)config->eps,
                                 .shape = shape_of(work, pass)};
}

void gl_hyper_add(const gl_hyper_work *work, const gl_pass *pass, const float *result,
                  const gl_hyper *next) {
    gl_residual_norm_op op = norm_op(work, pass, result, next);
    if (result || next)
        pass->device->residual_norm(pass->device, GL_STREAM_MAIN, &op);
}

void gl_hyper_mix(const gl_hyper *hyper, const gl_hyper_work *work, const gl_pass *pass,
                  const void *normed, void *out) {
    gl_device *device = pass->device;
    gl_run_linear(&hyper->down, pass, normed, GL_STORE_F32, work->lowered);
    device->activate(device, GL_STREAM_MAIN,
                     &(gl_activate_op){.out = work->hidden,
                                       .in = work->lowered,
                                       .rows = pass->batch.rows,
                                       .width = work->config.rank,
                                       .in_stride = hyper->down.matrix.rows,
                                       .activation = GL_SILU,
                                       .scale = 1.0F / (float)work->config.copies});
    gl_run_linear(&hyper->up, pass, work->hidden, GL_STORE_F32, work->gates);
    device->residual_mix(
        device, GL_STREAM_MAIN,
        &(gl_residual_mix_op){
            .out = out, .normed = normed, .logits = work->gates, .shape = shape_of(work, pass)});
}

void gl_hyper_read(const gl_hyper *hyper, const gl_hyper_work *work, const gl_pass *pass,
                   const float *result, void *out) {
    gl_residual_read_fusion fusion = {.out = out,
                                      .norm = norm_op(work, pass, result, hyper),
                                      .down = &hyper->down.matrix,
                                      .up = &hyper->up.matrix,
                                      .lowered = work->lowered,
                                      .work = work->gates};
    if (gl_linear_is_plain(&hyper->down, pass) && gl_linear_is_plain(&hyper->up, pass) &&
        GL_FUSE(pass->device, residual_read, GL_STREAM_MAIN, &fusion))
        return;
    gl_hyper_add(work, pass, result, hyper);
    gl_hyper_mix(hyper, work, pass, work->normed, out);
}
