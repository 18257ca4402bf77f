/* attention_self_test.h: the start-up tests of attention's wgmma kernels. */
#ifndef GL_KERNELS_CUDA_ATTENTION_SELF_TEST_H
#define GL_KERNELS_CUDA_ATTENTION_SELF_TEST_H
#include "kernels/cuda/self_test.h"

/* The variant is the number of heads for the first two, and their size for the third. */
gl_self_test_fn gl_self_test_absorbed, gl_self_test_expanded, gl_self_test_gqa;

#endif
