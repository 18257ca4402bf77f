#include "model/families/parakeet/affine.h"

gl_tensor gl_module_weight(const char *name, uint32_t rows, uint32_t cols, uint32_t unit_dims) {
    gl_tensor weight = gl_linear_tensor(rows, cols, 1, "%s.weight", name);
    return gl_stored_as(weight, 2 + unit_dims, (uint32_t[]){rows, cols, 1, 1});
}

gl_affine gl_load_affines(gl_loader *loader, const gl_tensor *weights, size_t count, bool biased) {
    gl_ranges rows = gl_all_of(gl_stacked_rows(weights, count));
    gl_affine affine = {.matrix = gl_load_stacked(loader, weights, count, false, rows)};
    if (biased)
        affine.bias = gl_load_biases(loader, weights, count, rows);
    return affine;
}

gl_affine gl_load_affine(gl_loader *loader, gl_tensor weight, bool biased) {
    return gl_load_affines(loader, &weight, 1, biased);
}

gl_affine gl_load_unquantized_affine(gl_loader *loader, gl_tensor weight) {
    weight.unquantized = true;
    return gl_load_affine(loader, weight, true);
}

void gl_run_affine(gl_device *device, const gl_affine *affine, gl_matmul_op op) {
    op.matrix = &affine->matrix;
    op.bias = affine->bias;
    device->matmul(device, GL_STREAM_MAIN, &op);
}
