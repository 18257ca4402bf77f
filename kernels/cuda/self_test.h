/* self_test.h: checks at start-up that the wgmma kernels agree with those of other GPUs. */
#ifndef GL_KERNELS_CUDA_SELF_TEST_H
#define GL_KERNELS_CUDA_SELF_TEST_H
#include "kernels/cuda/context.h"

/* Clears `has_wgmma` if GRAMLINE_CUDA_WGMMA is 0, or unless it is 1, if the self-test fails. */
gl_status gl_cuda_settle_wgmma(gl_cuda *, gl_error *);

#endif
