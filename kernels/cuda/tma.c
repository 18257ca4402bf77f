#include "kernels/cuda/tma.h"

#include <pthread.h>

/* The runtime finds the driver's function, so the module also loads on a host with no driver. */
static union {
    void *address;
    __typeof__(cuTensorMapEncodeTiled) *call;
} encode;

static void find_encode(void) {
    const char *name = "cuTensorMapEncodeTiled";
#if CUDART_VERSION >= 13000
    cudaGetDriverEntryPointByVersion(name, &encode.address, 12000, cudaEnableDefault, NULL);
#else
    cudaGetDriverEntryPoint(name, &encode.address, cudaEnableDefault, NULL);
#endif
}

cudaError_t gl_cuda_map_matrix(CUtensorMap *map, const void *start, uint64_t rows,
                               uint64_t row_bytes, uint64_t row_stride, uint32_t panel_rows) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_encode);
    if (!encode.address)
        return cudaErrorSymbolNotFound;
    const cuuint64_t sizes[] = {row_bytes, rows}, strides[] = {row_stride};
    const cuuint32_t panel[] = {128, panel_rows}, steps[] = {1, 1};
    CUresult result =
        encode.call(map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 2, (void *)start, sizes, strides, panel,
                    steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                    CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}
