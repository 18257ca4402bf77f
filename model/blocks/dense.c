#include "model/blocks/dense.h"

#include "base/memory.h"

gl_tensor gl_norm_tensor(const char *name, uint32_t width) {
    return gl_vector_tensor(width, 1, 0.1, "%s.weight", name);
}

gl_norm gl_load_norm(gl_loader *loader, const char *name, uint32_t width, double eps) {
    return (gl_norm){gl_load_vector(loader, gl_norm_tensor(name, width), 1), width, (float)eps};
}

static float plus_one(float value) {
    return 1 + value;
}

const float *gl_load_offset_norm(gl_loader *loader, const char *name, uint32_t width) {
    return gl_load_mapped(loader, gl_vector_tensor(width, 0, 0.1, "%s.weight", name), plus_one,
                          false);
}

void gl_run_norm(const gl_norm *norm, const gl_pass *pass, const float *addend, void *out) {
    gl_norm_op op = {.out = out,
                     .x = pass->x,
                     .addend = addend,
                     .weight = norm->weight,
                     .rows = pass->batch.rows,
                     .width = norm->width,
                     .eps = norm->eps};
    pass->device->norm(pass->device, GL_STREAM_MAIN, &op);
}

gl_ffn_tensors gl_name_ffn(const char *name, uint32_t width, uint32_t hidden) {
    return (gl_ffn_tensors){
        .gate_up = {gl_linear_tensor(hidden, width, 1, "%s.gate_proj.weight", name),
                    gl_linear_tensor(hidden, width, 1, "%s.up_proj.weight", name)},
        .down = gl_linear_tensor(width, hidden, GL_RANDOM_OUTPUT_GAIN, "%s.down_proj.weight", name),
    };
}

gl_ffn gl_load_ffn(gl_loader *loader, const char *name, uint32_t width, uint32_t hidden) {
    gl_ffn_tensors tensors = gl_name_ffn(name, width, hidden);
    gl_ffn ffn;
    ffn.gate_up = gl_load_linear(loader, tensors.gate_up, 2, true);
    ffn.down = gl_load_linear(loader, &tensors.down, 1, false);
    return ffn;
}

gl_ffn gl_load_split_ffn(gl_loader *loader, const char *name, uint32_t width, uint32_t hidden) {
    gl_ffn_tensors tensors = gl_name_ffn(name, width, hidden);
    gl_cut cut = gl_cut_inputs(loader, &tensors.down);
    gl_ffn ffn;
    ffn.gate_up = gl_load_split_gate(loader, tensors.gate_up, cut);
    ffn.down = gl_load_second_linear(loader, &tensors.down, cut);
    return ffn;
}

gl_ffn gl_load_biased_ffn(gl_loader *loader, const char *name, uint32_t width, uint32_t hidden,
                          float *sums) {
    gl_ffn_tensors tensors = gl_name_ffn(name, width, hidden);
    gl_cut cut = gl_cut_inputs(loader, &tensors.down);
    gl_ffn ffn;
    ffn.gate_up = gl_load_split_biased_gate(loader, tensors.gate_up, cut, sums);
    ffn.down = gl_load_second_linear(loader, &tensors.down, cut);
    gl_load_linear_biases(loader, &ffn.down, &tensors.down, 1);
    return ffn;
}

/* A worker that keeps only its own hidden values has its partial sums after those. No cut's unit is
 * larger than the one that is rounded to here, which also keeps the sums aligned. */
static size_t hidden_room(uint32_t own) {
    return GL_ROUND_UP((size_t)own, GL_INPUT_GROUP);
}

void *gl_load_ffn_work(gl_loader *loader, uint32_t width, uint32_t hidden, uint32_t rows) {
    size_t with_partials =
        gl_may_cut_inputs(loader) ? hidden_room(GL_CEIL_DIV(hidden, loader->tp.size)) + width : 0;
    return gl_load_buffer(loader, rows, GL_MAX(hidden, with_partials) * gl_dtype_size(loader->act));
}

void gl_run_ffn(const gl_ffn *ffn, const gl_pass *pass, const void *in, void *hidden) {
    size_t own = pass->batch.rows * hidden_room(gl_own_part(&ffn->down.inputs).count);
    void *partials = (char *)hidden + own * gl_dtype_size(pass->device->dtype);
    gl_run_linear(&ffn->gate_up, pass, in, GL_STORE_ACT, hidden);
    gl_run_second_linear(&ffn->down, pass, hidden, partials, GL_ADD_F32, pass->x);
}
