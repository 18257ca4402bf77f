/* fusions.h: the CUDA back end's entries in gl_fusions. */
#ifndef GL_KERNELS_CUDA_FUSIONS_H
#define GL_KERNELS_CUDA_FUSIONS_H
#include "kernels/cuda/context.h"

#ifdef __cplusplus
extern "C" {
#endif
#include "kernels/fusions.h"

#define GL_DECLARE(name) gl_fuse_##name##_fn gl_cuda_fuse_##name;
GL_FUSIONS(GL_DECLARE)
#undef GL_DECLARE

/* In indexer.cu: does gqa_store and gl_index_store, on MAIN. */
void gl_index_and_gqa_store(gl_cuda *, const gl_store_and_select_fusion *);

/* A fused product takes one tile of rows. With more, launches are a small part of a step. */
enum { GL_FUSED_ROWS = 8 };

static inline bool gl_cuda_fuses_products(const gl_device *device, uint32_t rows) {
    return device->dtype == GL_BF16 && !device->deterministic && rows <= GL_FUSED_ROWS;
}

#ifdef __cplusplus
}
#endif
#endif
