// cuBLAS and cuBLASLt: column-major GEMMs with f32 sums.
#include <cublasLt.h>
#include <cublas_v2.h>
#include <vector>

#include "base/dtype.h"
#include "tests/emulator/doubles/loading.h"
#include "tests/emulator/doubles/log.h"
#include "tests/emulator/doubles/memory.h"
#include "tests/emulator/doubles/stream.h"

using namespace emu;

struct cublasContext {
    int device;
    cudaStream_t stream = nullptr;
    unsigned char *workspace = nullptr;
    size_t workspace_bytes = 0;
    bool workspace_dropped = false;
};

namespace {

template <typename... Values>
cublasStatus_t reject(cublasStatus_t status, const char *format, Values... values) {
    report(format, values...);
    return status;
}

struct Matrix {
    const void *data;
    cudaDataType type;
    int rows, columns; // after any transposition
    bool transposed;
    int leading;
    long long stride;

    gl_dtype dtype() const {
        return type == CUDA_R_16BF ? GL_BF16 : type == CUDA_R_8F_E4M3 ? GL_FP8 : GL_F32;
    }

    size_t index(int batch, int row, int column) const {
        return batch * stride +
               (transposed ? size_t(row) * leading + column : size_t(column) * leading + row);
    }

    float at(int batch, int row, int column) const {
        size_t place = index(batch, row, column);
        return dtype() == GL_FP8 ? gl_fp8_to_f32(static_cast<const uint8_t *>(data)[place])
                                 : gl_load(data, dtype(), place);
    }

    cublasStatus_t locate(const char *name, int batches, int device) {
        if (rows < 0 || columns < 0 || leading < std::max(1, transposed ? columns : rows))
            return reject(CUBLAS_STATUS_INVALID_VALUE, "%s is %d x %d with leading dimension %d",
                          name, rows, columns, leading);
        if (!rows || !columns || !batches)
            return CUBLAS_STATUS_SUCCESS;
        size_t size = gl_dtype_size(dtype());
        data = on_device(data, (index(batches - 1, rows - 1, columns - 1) + 1) * size, device);
        if (!data || uintptr_t(data) % size)
            return reject(CUBLAS_STATUS_INVALID_VALUE,
                          "%s is misaligned, or not within one allocation of the device", name);
        return CUBLAS_STATUS_SUCCESS;
    }
};

struct Gemm {
    Matrix a, b, c;
    int batches;
    float alpha, beta;

    // Sixteen rows of C at a time, which the compiler vectorises.
    void run(int batch) const {
        constexpr int tile = 16;
        int depth = a.columns;
        std::vector<float> panel(size_t(depth) * tile), right(size_t(depth) * c.columns);
        for (int column = 0; column < c.columns; column++)
            for (int k = 0; k < depth; k++)
                right[size_t(column) * depth + k] = b.at(batch, k, column);
        for (int first = 0; first < c.rows; first += tile) {
            int rows = std::min(tile, c.rows - first);
            for (int row = 0; row < rows; row++)
                for (int k = 0; k < depth; k++)
                    panel[size_t(k) * tile + row] = a.at(batch, first + row, k);
            for (int column = 0; column < c.columns; column++) {
                float sums[tile] = {};
                for (int k = 0; k < depth; k++)
#pragma GCC unroll 16
                    for (int row = 0; row < tile; row++)
                        sums[row] +=
                            panel[size_t(k) * tile + row] * right[size_t(column) * depth + k];
                for (int row = 0; row < rows; row++)
                    store(batch, first + row, column, sums[row]);
            }
        }
    }

    // With beta 0, C is not read.
    void store(int batch, int row, int column, float sum) const {
        float kept = beta == 0 ? 0 : beta * c.at(batch, row, column);
        gl_store(const_cast<void *>(c.data), c.dtype(), c.index(batch, row, column),
                 alpha * sum + kept);
    }
};

cublasStatus_t check_handle(const cublasContext *handle) {
    if (!handle)
        return reject(CUBLAS_STATUS_NOT_INITIALIZED, "a null cuBLAS handle is used");
    if (handle->device != current_device())
        return reject(CUBLAS_STATUS_EXECUTION_FAILED, "a cuBLAS handle is used on another device");
    return CUBLAS_STATUS_SUCCESS;
}

} // namespace

cublasStatus_t cublasCreate(cublasHandle_t *handle) {
    Lock lock;
    if (check_driver() || check_not_capturing("cublasCreate"))
        return CUBLAS_STATUS_NOT_INITIALIZED;
    synchronize_context("cublasCreate");
    *handle = new cublasContext{current_device()};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
    Lock lock;
    EMU_TRY(check_handle(handle));
    finish_device();
    delete handle;
    return CUBLAS_STATUS_SUCCESS;
}

// As in cuBLAS, this gives up the caller's workspace.
cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t streamId) {
    EMU_TRY(check_handle(handle));
    handle->stream = streamId;
    handle->workspace_dropped = handle->workspace != nullptr;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void *workspace,
                                  size_t workspaceSizeInBytes) {
    Lock lock;
    EMU_TRY(check_handle(handle));
    unsigned char *memory = on_device(workspace, workspaceSizeInBytes, handle->device);
    if (!memory || uintptr_t(memory) % 256)
        return reject(CUBLAS_STATUS_INVALID_VALUE, "a workspace is not aligned device memory");
    *handle = {handle->device, handle->stream, memory, workspaceSizeInBytes};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t) {
    return check_handle(handle);
}

cublasStatus_t cublasGemmStridedBatchedEx(
    cublasHandle_t handle, cublasOperation_t transa, cublasOperation_t transb, int m, int n, int k,
    const void *alpha, const void *A, cudaDataType Atype, int lda, long long strideA, const void *B,
    cudaDataType Btype, int ldb, long long strideB, const void *beta, void *C, cudaDataType Ctype,
    int ldc, long long strideC, int batchCount, cublasComputeType_t computeType, cublasGemmAlgo_t) {
    Lock lock;
    EMU_TRY(check_handle(handle));
    if (Atype != Btype || (Atype != CUDA_R_16BF && Atype != CUDA_R_32F) ||
        (Ctype != Atype && Ctype != CUDA_R_32F) || computeType != CUBLAS_COMPUTE_32F)
        return reject(CUBLAS_STATUS_NOT_SUPPORTED, "a GEMM's types do not go together");
    if (!alpha || !beta || batchCount < 0)
        return reject(CUBLAS_STATUS_INVALID_VALUE, "a GEMM lacks alpha, beta or a batch count");
    if (handle->workspace_dropped)
        return reject(CUBLAS_STATUS_INVALID_VALUE, "cublasSetStream has dropped the workspace");
    Gemm gemm = {{A, Atype, m, k, transa != CUBLAS_OP_N, lda, strideA},
                 {B, Btype, k, n, transb != CUBLAS_OP_N, ldb, strideB},
                 {C, Ctype, m, n, false, ldc, strideC},
                 batchCount,
                 *static_cast<const float *>(alpha),
                 *static_cast<const float *>(beta)};
    EMU_TRY(gemm.a.locate("A", batchCount, handle->device));
    EMU_TRY(gemm.b.locate("B", batchCount, handle->device));
    EMU_TRY(gemm.c.locate("C", batchCount, handle->device));
    // Any new shape may get a kernel that has not been loaded.
    uint64_t shape = 0;
    for (int part : {m, n, k, batchCount, int(transa), int(transb), int(Atype), int(Ctype)})
        shape = shape * 1000003 + part;
    load_on_first_use(shape, "a cuBLAS product of a new shape");
    auto work = [gemm, used = *handle] {
        std::fill_n(used.workspace, std::min<size_t>(used.workspace_bytes, 4096), 0xFF);
        for (int batch = 0; batch < gemm.batches && gemm.c.rows; batch++)
            gemm.run(batch);
    };
    if (check_stream(handle->stream) || submit_action(handle->stream, work))
        return CUBLAS_STATUS_EXECUTION_FAILED;
    log_work(handle->stream, "cublas", uint64_t(m) * n * batchCount);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t transa,
                            cublasOperation_t transb, int m, int n, int k, const void *alpha,
                            const void *A, cudaDataType Atype, int lda, const void *B,
                            cudaDataType Btype, int ldb, const void *beta, void *C,
                            cudaDataType Ctype, int ldc, cublasComputeType_t computeType,
                            cublasGemmAlgo_t algo) {
    return cublasGemmStridedBatchedEx(handle, transa, transb, m, n, k, alpha, A, Atype, lda, 0, B,
                                      Btype, ldb, 0, beta, C, Ctype, ldc, 0, 1, computeType, algo);
}

// Of cuBLASLt, only products of FP8 with a transposed A are emulated. The opaque structs keep what
// they are given in their first words.
cublasStatus_t cublasLtMatmulDescInit_internal(cublasLtMatmulDesc_t matmulDesc, size_t,
                                               cublasComputeType_t computeType,
                                               cudaDataType_t scaleType) {
    *matmulDesc = {{CUBLAS_OP_N}};
    if (computeType != CUBLAS_COMPUTE_32F || scaleType != CUDA_R_32F)
        return reject(CUBLAS_STATUS_NOT_SUPPORTED, "a product of FP8 needs sums and scales in f32");
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t matmulDesc,
                                              cublasLtMatmulDescAttributes_t attr, const void *buf,
                                              size_t sizeInBytes) {
    if (attr == CUBLASLT_MATMUL_DESC_TRANSA && sizeInBytes == sizeof(int32_t))
        matmulDesc->data[0] = *static_cast<const int32_t *>(buf);
    else if (attr != CUBLASLT_MATMUL_DESC_FAST_ACCUM || sizeInBytes != sizeof(int8_t))
        return reject(CUBLAS_STATUS_INVALID_VALUE, "a product's attribute or its size is wrong");
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutInit_internal(cublasLtMatrixLayout_t matLayout, size_t,
                                                 cudaDataType type, uint64_t rows, uint64_t cols,
                                                 int64_t ld) {
    *matLayout = {{type, rows, cols, uint64_t(ld)}};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceInit_internal(cublasLtMatmulPreference_t pref, size_t) {
    *pref = {};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t,
                                                    cublasLtMatmulPreferenceAttributes_t attr,
                                                    const void *, size_t sizeInBytes) {
    if (attr != CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES || sizeInBytes != sizeof(uint64_t))
        return reject(CUBLAS_STATUS_INVALID_VALUE, "a preference's attribute or its size is wrong");
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(
    cublasLtHandle_t, cublasLtMatmulDesc_t operationDesc, cublasLtMatrixLayout_t Adesc,
    cublasLtMatrixLayout_t Bdesc, cublasLtMatrixLayout_t, cublasLtMatrixLayout_t Ddesc,
    cublasLtMatmulPreference_t, int, cublasLtMatmulHeuristicResult_t heuristicResultsArray[],
    int *returnAlgoCount) {
    if (settings().capability < 89 || operationDesc->data[0] != CUBLAS_OP_T ||
        Adesc->data[0] != CUDA_R_8F_E4M3 || Bdesc->data[0] != CUDA_R_8F_E4M3 ||
        (Adesc->data[3] | Bdesc->data[3] | 2 * Ddesc->data[3]) % 16)
        return CUBLAS_STATUS_NOT_SUPPORTED;
    heuristicResultsArray[0] = {};
    *returnAlgoCount = 1;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t lightHandle, cublasLtMatmulDesc_t, const void *alpha,
                              const void *A, cublasLtMatrixLayout_t Adesc, const void *B,
                              cublasLtMatrixLayout_t Bdesc, const void *beta, const void *C,
                              cublasLtMatrixLayout_t, void *D, cublasLtMatrixLayout_t Ddesc,
                              const cublasLtMatmulAlgo_t *algo, void *workspace,
                              size_t workspaceSizeInBytes, cudaStream_t stream) {
    Lock lock;
    EMU_TRY(check_handle(reinterpret_cast<cublasContext *>(lightHandle)));
    int device = current_device();
    if (!algo || C != D || uintptr_t(workspace) % 256 ||
        !on_device(workspace, workspaceSizeInBytes, device))
        return reject(CUBLAS_STATUS_INVALID_VALUE, "cublasLtMatmul lacks its kernel or workspace");
    auto matrix = [](const void *data, cublasLtMatrixLayout_t layout, bool transposed) {
        const uint64_t *is = layout->data;
        return Matrix{data,
                      cudaDataType(is[0]),
                      int(is[transposed ? 2 : 1]),
                      int(is[transposed ? 1 : 2]),
                      transposed,
                      int(is[3]),
                      0};
    };
    Gemm gemm = {matrix(A, Adesc, true),
                 matrix(B, Bdesc, false),
                 matrix(D, Ddesc, false),
                 1,
                 *static_cast<const float *>(alpha),
                 *static_cast<const float *>(beta)};
    EMU_TRY(gemm.a.locate("A", 1, device));
    EMU_TRY(gemm.b.locate("B", 1, device));
    EMU_TRY(gemm.c.locate("D", 1, device));
    if (check_stream(stream) || submit_action(stream, [gemm] { gemm.run(0); }))
        return CUBLAS_STATUS_EXECUTION_FAILED;
    return CUBLAS_STATUS_SUCCESS;
}

const char *cublasGetStatusString(cublasStatus_t status) {
    return status == CUBLAS_STATUS_SUCCESS ? "success"
                                           : "refused by the emulated GPU, which has printed why";
}
