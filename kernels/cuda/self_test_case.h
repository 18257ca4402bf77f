/* self_test_case.h: what a row of the self-test's table does. */
#ifndef GL_KERNELS_CUDA_SELF_TEST_CASE_H
#define GL_KERNELS_CUDA_SELF_TEST_CASE_H
#include "kernels/cuda/ops.h"

typedef struct {
    const void *values;
    gl_dtype dtype; /* BF16 or F32 */
    uint32_t count;
} gl_self_test_result;

/* Reserves scratch, allocates and randomizes small operands, and queues operations on MAIN. It
 * is called once with `has_wgmma` and once without, each time on a BF16 device of its own that has
 * two multiprocessors. `variant` comes from the table in self_test.c. */
typedef gl_self_test_result gl_self_test_fn(gl_cuda *, int variant);

/* These are attention's. The variant is the number of heads, or for the third their size. */
gl_self_test_fn gl_self_test_absorbed, gl_self_test_expanded, gl_self_test_gqa;

/* Returns `count` random values up to 1, or NULL after a failure. */
static inline void *gl_self_test_random(gl_cuda *cuda, gl_dtype dtype, size_t count) {
    void *values = gl_cuda_scratch(cuda, count, gl_dtype_size(dtype));
    gl_cuda_randomize(&cuda->device, values, dtype, count, cuda->allocation_count, 0, 1.0F);
    return values;
}

#endif
