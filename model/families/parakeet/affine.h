/* affine.h: a matrix with a bias, of which most of Parakeet is made. */
#ifndef GL_MODEL_FAMILIES_PARAKEET_AFFINE_H
#define GL_MODEL_FAMILIES_PARAKEET_AFFINE_H
#include "model/weights/loader.h"

typedef struct {
    gl_matrix matrix;
    const float *bias; /* may be NULL */
} gl_affine;

/* Describes the weight of the module `name`. It is stored with `unit_dims` more dimensions of 1, as
 * a pointwise convolution's is. */
gl_tensor gl_module_weight(const char *name, uint32_t rows, uint32_t cols, uint32_t unit_dims);

/* Stacks `weights`, and their biases. */
gl_affine gl_load_affines(gl_loader *loader, const gl_tensor *weights, size_t count, bool biased);
gl_affine gl_load_affine(gl_loader *loader, gl_tensor weight, bool biased);
/* Loads a matrix that has a bias and that --quantize leaves alone. */
gl_affine gl_load_unquantized_affine(gl_loader *loader, gl_tensor weight);

/* Queues `op` on MAIN, after filling in its matrix and bias. */
void gl_run_affine(gl_device *device, const gl_affine *affine, gl_matmul_op op);

/* Returns row `row` of a device array. */
static inline void *gl_row_of(const void *rows, size_t row, size_t row_bytes) {
    return (char *)rows + row * row_bytes;
}

#endif
