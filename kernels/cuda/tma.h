/* tma.h: describes a matrix in device memory to Hopper's copy engine. */
#ifndef GL_KERNELS_CUDA_TMA_H
#define GL_KERNELS_CUDA_TMA_H
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Makes the map by which load_panel copies `panel_rows` rows at a time, up to 256. `start` and
 * `row_stride` are multiples of 16 bytes. This only computes, so a graph may be recording. */
cudaError_t gl_cuda_map_matrix(CUtensorMap *map, const void *start, uint64_t rows,
                               uint64_t row_bytes, uint64_t row_stride, uint32_t panel_rows);

#ifdef __cplusplus
}
#endif
#endif
