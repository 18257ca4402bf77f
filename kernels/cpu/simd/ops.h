/* ops.h: the parts of a gl_device that depend on the instruction set. */
#ifndef GL_KERNELS_CPU_SIMD_OPS_H
#define GL_KERNELS_CPU_SIMD_OPS_H
#include "kernels/cpu/simd/matrix.h"

size_t GL_PATH(matrix_bytes)(gl_device *, const gl_matrix *);
void GL_PATH(pack_rows)(gl_device *, const gl_matrix *, uint32_t group, uint32_t first_row,
                        uint32_t rows, const void *values);
void GL_PATH(write_rows)(gl_device *, const gl_matrix *, uint32_t group, uint32_t first_row,
                         uint32_t rows, const void *staged);
void GL_PATH(randomize)(gl_device *, void *to, gl_dtype, size_t count, uint64_t key, uint64_t first,
                        float bound);
void GL_PATH(randomize_matrix)(gl_device *, const gl_matrix *, uint32_t group, uint64_t key,
                               float bound);

#define GL_DECLARE(name) gl_##name##_fn GL_PATH(name);
GL_OPERATIONS(GL_DECLARE)
#undef GL_DECLARE

/* Each of these operations has a function that gives the bytes of scratch memory that it needs,
 * such as GL_PATH(experts_scratch). */
// clang-format off
#define GL_OPERATIONS_WITH_SCRATCH(X)                                                              \
    X(mla_attend) X(gqa_store) X(gqa_select) X(gqa_attend) X(delta) X(route) X(experts) X(sample)  \
    X(relative_attend) X(glu_convolve)
// clang-format on
#define GL_DECLARE(name) size_t GL_PATH(name##_scratch)(const gl_cpu *, const gl_work_limits *);
GL_OPERATIONS_WITH_SCRATCH(GL_DECLARE)
#undef GL_DECLARE

#endif
