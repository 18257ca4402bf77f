#include "kernels/cuda/blas.h"

#include <cublasLt.h>
#include <cublas_v2.h>

/* NVIDIA recommends this size from Hopper on. A workspace of our own keeps allocation out of
 * graphs. */
enum { WORKSPACE_BYTES = 32 << 20 };

static bool check(gl_cuda *cuda, cublasStatus_t result) {
    if (result == CUBLAS_STATUS_SUCCESS)
        return true;
    gl_error failure;
    gl_fail(&failure, GL_INTERNAL, "cuBLAS failed on GPU %d: %s", cuda->ordinal,
            cublasGetStatusString(result));
    gl_cuda_fail(cuda, &failure);
    return false;
}

void gl_blas_open(gl_cuda *cuda) {
    void *workspace = gl_cuda_scratch(cuda, WORKSPACE_BYTES, 1);
    if (!gl_cuda_ready(cuda, GL_STREAM_MAIN) || !check(cuda, cublasCreate(&cuda->blas)))
        return;
    /* The order matters, because setting the stream resets the workspace. */
    check(cuda, cublasSetStream(cuda->blas, cuda->streams[GL_STREAM_MAIN]));
    check(cuda, cublasSetWorkspace(cuda->blas, workspace, WORKSPACE_BYTES));
    check(cuda, cublasSetMathMode(cuda->blas, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION));
}

void gl_blas_close(gl_cuda *cuda) {
    if (cuda->blas)
        cublasDestroy(cuda->blas);
}

/* cuBLAS is column-major, so it computes the transpose: weights times the input's transpose. */
void gl_blas_gemm(gl_cuda *cuda, const gl_gemm *gemm, bool transposed) {
    if (!gl_cuda_ready(cuda, GL_STREAM_MAIN))
        return;
    float alpha = gl_gemm_scale(gemm);
    float beta = gemm->epilogue == GL_ADD_F32 ? 1.0F : 0.0F;
    cudaDataType act = gemm->act == GL_BF16 ? CUDA_R_16BF : CUDA_R_32F;
    cudaDataType out = gemm->epilogue == GL_STORE_ACT ? act : CUDA_R_32F;
    cublasOperation_t turn = transposed ? CUBLAS_OP_N : CUBLAS_OP_T;
    int outputs = (int)gemm->outputs;
    int rows = (int)gemm->rows;
    int cols = (int)gemm->cols;
    int weight_stride = transposed ? outputs : cols;
    if (gemm->groups == 1)
        check(cuda, cublasGemmEx(cuda->blas, turn, CUBLAS_OP_N, outputs, rows, cols, &alpha,
                                 gemm->weights, act, weight_stride, gemm->in, act,
                                 (int)gemm->in_stride, &beta, gemm->out, out, (int)gemm->out_stride,
                                 CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
    else
        check(cuda, cublasGemmStridedBatchedEx(
                        cuda->blas, turn, CUBLAS_OP_N, outputs, rows, cols, &alpha, gemm->weights,
                        act, weight_stride, (long long)outputs * cols, gemm->in, act,
                        (int)gemm->in_stride, gemm->in_group_stride, &beta, gemm->out, out,
                        (int)gemm->out_stride, gemm->out_group_stride, (int)gemm->groups,
                        CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
}

bool gl_blas_fp8_squares(gl_cuda *cuda, void *out, const void *in, uint32_t side) {
    /* A cuBLAS handle is also one of cuBLASLt. */
    cublasLtHandle_t handle = (cublasLtHandle_t)cuda->blas;
    const cublasOperation_t turn = CUBLAS_OP_T;
    const int8_t fast_sums = 1;
    const size_t square = (size_t)side * side, out_bytes = square * sizeof(gl_bf16);
    cublasLtMatmulDescOpaque_t product;
    cublasLtMatrixLayoutOpaque_t ins, outs;
    cublasLtMatmulPreferenceOpaque_t preference;
    check(cuda, cublasLtMatmulDescInit(&product, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    check(cuda, cublasLtMatmulDescSetAttribute(&product, CUBLASLT_MATMUL_DESC_TRANSA, &turn,
                                               sizeof turn));
    check(cuda, cublasLtMatmulDescSetAttribute(&product, CUBLASLT_MATMUL_DESC_FAST_ACCUM,
                                               &fast_sums, sizeof fast_sums));
    check(cuda, cublasLtMatrixLayoutInit(&ins, CUDA_R_8F_E4M3, side, side, side));
    check(cuda, cublasLtMatrixLayoutInit(&outs, CUDA_R_16BF, side, side, side));
    check(cuda, cublasLtMatmulPreferenceInit(&preference));
    check(cuda, cublasLtMatmulPreferenceSetAttribute(&preference,
                                                     CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                                     &out_bytes, sizeof out_bytes));
    cublasLtMatmulHeuristicResult_t best;
    int found = 0;
    if (!gl_cuda_ready(cuda, GL_STREAM_MAIN) ||
        cublasLtMatmulAlgoGetHeuristic(handle, &product, &ins, &ins, &outs, &outs, &preference, 1,
                                       &best, &found) != CUBLAS_STATUS_SUCCESS ||
        !found)
        return false;
    const float one = 1, zero = 0;
    return check(cuda,
                 cublasLtMatmul(handle, &product, &one, in, &ins, (const char *)in + square, &ins,
                                &zero, out, &outs, out, &outs, &best.algo, (char *)out + out_bytes,
                                out_bytes, cuda->streams[GL_STREAM_MAIN]));
}
