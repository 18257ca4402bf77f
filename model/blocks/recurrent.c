#include "model/blocks/recurrent.h"

const float *gl_load_filter(gl_loader *loader, const char *name, uint32_t width, uint32_t taps,
                            gl_ranges channels) {
    gl_tensor filter = gl_linear_tensor(width, taps, 1, "%s.conv1d.weight", name);
    filter.filter = true;
    return gl_load_picked(loader, filter, channels);
}

gl_context_cost gl_convolve_cost(uint32_t width, uint32_t taps, uint32_t dilation) {
    uint64_t bytes = gl_state_room((size_t)gl_history_rows(taps, dilation) * width) * sizeof(float);
    return (gl_context_cost){.state_bytes = bytes,
                             .state_flops = 2.0 * taps * width,
                             .rewind_bytes = bytes - sizeof(float) * (taps - 1) * dilation * width};
}

static void take_snapshot(const gl_pass *pass, const gl_state_piece *piece, gl_state state,
                          size_t floats) {
    if (piece != pass->pieces + pass->piece_count - 1 && floats > 0)
        pass->device->copy(pass->device, GL_STREAM_MAIN,
                           state.values + piece->snapshot * state.slot_stride,
                           state.values + piece->slot * state.slot_stride, floats * sizeof(float));
}

void gl_run_convolve(const gl_pass *pass, gl_convolve_op op) {
    size_t floats = (size_t)gl_history_rows(op.taps, op.dilation) * op.width;
    for (uint32_t i = 0; i < pass->piece_count; i++) {
        op.batch = pass->pieces[i].batch;
        pass->device->convolve(pass->device, GL_STREAM_MAIN, &op);
        take_snapshot(pass, &pass->pieces[i], op.history, floats);
        op.out += (size_t)op.batch.rows * op.width;
        op.in += (size_t)op.batch.rows * op.in_stride;
    }
}

void gl_run_delta(const gl_pass *pass, gl_delta_op op) {
    size_t keys = (size_t)op.shape.key_heads * op.shape.key_dim;
    size_t values = (size_t)op.shape.value_heads * op.shape.value_dim;
    for (uint32_t i = 0; i < pass->piece_count; i++) {
        op.batch = pass->pieces[i].batch;
        pass->device->delta(pass->device, GL_STREAM_MAIN, &op);
        take_snapshot(pass, &pass->pieces[i], op.state, gl_delta_state_floats(op.shape));
        op.out = (char *)op.out + op.batch.rows * values * gl_dtype_size(pass->device->dtype);
        op.qkv += op.batch.rows * (2 * keys + values);
        op.gates += (size_t)op.batch.rows * op.gate_stride;
    }
}
