// The driver's cuTensorMapEncodeTiled, and the runtime's calls that find it.
#include <cstring>
#include <cuda.h>

#include "tests/emulator/core/barriers.h"
#include "tests/emulator/doubles/memory.h"
#include "tests/emulator/doubles/runtime.h"

using namespace emu;

namespace {

CUresult refuse_map(const char *why) {
    report("cuTensorMapEncodeTiled: %s", why);
    return CUDA_ERROR_INVALID_VALUE;
}

// Stricter than the driver, which does not look at the memory.
CUresult encode_tiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *start,
                      const cuuint64_t *sizes, const cuuint64_t *strides, const cuuint32_t *box,
                      const cuuint32_t *steps, CUtensorMapInterleave interleave,
                      CUtensorMapSwizzle swizzle, CUtensorMapL2promotion,
                      CUtensorMapFloatOOBfill fill) {
    Lock lock(false);
    if (settings().capability < 90)
        return refuse_map("tensor maps need sm_90");
    if (type != CU_TENSOR_MAP_DATA_TYPE_UINT8 || rank != 2 || interleave || fill ||
        swizzle != CU_TENSOR_MAP_SWIZZLE_128B || box[0] != 128 || steps[0] != 1 || steps[1] != 1)
        return refuse_map("only matrices of bytes, in swizzled boxes 128 wide, are emulated");
    if (uintptr_t(map) % 64 || uintptr_t(start) % 16)
        return refuse_map("the map must be aligned to 64 bytes, and the matrix to 16");
    if (sizes[0] - 1 > UINT32_MAX || sizes[1] - 1 > UINT32_MAX || box[1] - 1 > 255)
        return refuse_map("sizes must be from 1 to 2^32, and the box's from 1 to 256");
    if (strides[0] % 16 || strides[0] >> 40 || strides[0] < sizes[0])
        return refuse_map("the stride must hold a row, and be a multiple of 16 below 2^40");
    const unsigned char *reached =
        on_device(start, (sizes[1] - 1) * strides[0] + sizes[0], current_device());
    if (!reached)
        return refuse_map("the matrix is not within one allocation of the device");
    TensorMap kept = {TensorMap::valid, reached, sizes[1], sizes[0], strides[0], box[1]};
    *map = {};
    memcpy(map, &kept, sizeof kept);
    return CUDA_SUCCESS;
}

} // namespace

#if CUDART_VERSION >= 13000
cudaError_t cudaGetDriverEntryPointByVersion(const char *symbol, void **funcPtr, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult *driverStatus) {
#else
cudaError_t cudaGetDriverEntryPoint(const char *symbol, void **funcPtr, unsigned long long,
                                    cudaDriverEntryPointQueryResult *driverStatus) {
#endif
    EMU_TRY(check_driver());
    if (strcmp(symbol, "cuTensorMapEncodeTiled") != 0 || driverStatus)
        return refuse(cudaErrorInvalidValue, "this query for %s is not emulated", symbol);
    decltype(cuTensorMapEncodeTiled) *function = encode_tiled;
    *funcPtr = reinterpret_cast<void *>(function);
    return cudaSuccess;
}
