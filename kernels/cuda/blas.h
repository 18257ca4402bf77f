/* blas.h: cuBLAS, on the main stream. */
#ifndef GL_KERNELS_CUDA_BLAS_H
#define GL_KERNELS_CUDA_BLAS_H
#include "kernels/cuda/gemm.h"

/* cuBLAS chooses its order of summation by the row count, so it is not deterministic. Nor can it
 * mix F32 with BF16 inputs. */
static inline bool gl_blas_allowed(const gl_cuda *cuda) {
    return !cuda->device.deterministic && cuda->device.dtype == GL_BF16;
}

void gl_blas_open(gl_cuda *);
void gl_blas_close(gl_cuda *);
/* The product may have no tiles, split rows, scales or gate. `transposed` weights are [cols,
 * outputs]. */
void gl_blas_gemm(gl_cuda *, const gl_gemm *, bool transposed);
/* Multiplies two squares of FP8 that lie end to end in `in`, with cuBLASLt's fastest kernel. `out`
 * has room for two squares of BF16, the second as workspace. Returns false, and queues nothing, if
 * there is no such kernel for this GPU. */
bool gl_blas_fp8_squares(gl_cuda *, void *out, const void *in, uint32_t side);

#endif
