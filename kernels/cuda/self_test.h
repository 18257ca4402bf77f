/* self_test.h: checks at start-up that the wgmma kernels agree with those of other GPUs. */
#ifndef GL_KERNELS_CUDA_SELF_TEST_H
#define GL_KERNELS_CUDA_SELF_TEST_H
#include "kernels/cuda/context.h"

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
void *gl_self_test_random(gl_cuda *, gl_dtype, size_t count);

/* Clears `has_wgmma` if GRAMLINE_CUDA_WGMMA is 0, or unless it is 1, if the self-test fails. */
gl_status gl_cuda_settle_wgmma(gl_cuda *, gl_error *);

#endif
