/* gemm_dispatch.c: chooses how each product is computed. */
#include "kernels/cuda/gemm.h"

#include "kernels/cuda/blas.h"
#include "kernels/cuda/ops.h"

/* cuBLAS does not take quantized weights, so the few-row kernel keeps those up to more rows. */
enum {
    MOST_FEW_ROWS = 32,
    MOST_FEW_GROUPED_ROWS = 16,
    MOST_FEW_QUANTIZED_ROWS = 128,
    FEW_OUTPUTS = 512
};

gl_gemm gl_gemm_of(const gl_cuda *cuda, const gl_matrix *matrix, void *out, const void *in,
                   uint32_t rows) {
    bool split = gl_matrix_is_split(cuda, matrix);
    uint32_t outputs = matrix->gated ? matrix->rows / 2 : matrix->rows;
    return (gl_gemm){
        .weights = matrix->data,
        .in = in,
        .scales = gl_matrix_scales(matrix, 0, 0),
        .out = out,
        .weight_dtype = split ? GL_BF16 : matrix->dtype,
        .act = cuda->device.dtype,
        .outputs = outputs,
        .cols = matrix->cols,
        .depth = split ? 3 * matrix->cols : matrix->cols,
        .gated = matrix->gated,
        .epilogue = GL_STORE_ACT,
        .in_stride = matrix->cols,
        .out_stride = outputs,
        .rows = rows,
        .groups = matrix->groups,
    };
}

static bool loads_fit_tensor_cores(const gl_gemm *gemm) {
    return gemm->act == GL_BF16 && gemm->cols % 64 == 0 &&
           (gemm->in_stride | gemm->in_group_stride) % 8 == 0;
}

static uint32_t tile_for(uint32_t rows, uint32_t most) {
    uint32_t tile_rows = 8;
    while (tile_rows < rows && tile_rows < most)
        tile_rows *= 2;
    return tile_rows;
}

/* Returns the tile of the few-row kernel, or 0 where another kernel is faster. */
static uint32_t few_rows_tile(const gl_gemm *gemm, uint32_t rows) {
    if (gemm->tiles)
        return rows <= MOST_FEW_GROUPED_ROWS ? tile_for(rows, MOST_FEW_ROWS) : 0;
    /* The tiled kernel would leave most of the GPU without a block. */
    if (gemm->groups * gemm->outputs <= FEW_OUTPUTS && rows <= FEW_OUTPUTS)
        return rows <= 2 * MOST_FEW_ROWS ? 8 : MOST_FEW_ROWS;
    uint32_t most = gemm->scales ? MOST_FEW_QUANTIZED_ROWS : MOST_FEW_ROWS;
    return rows <= most || !gl_gemm_stores_packs(gemm) ? tile_for(rows, MOST_FEW_ROWS) : 0;
}

gl_gemm_kernel gl_gemm_choose(const gl_cuda *cuda, const gl_gemm *gemm, uint32_t rows) {
    if (!loads_fit_tensor_cores(gemm))
        return (gl_gemm_kernel){gl_gemm_any, GL_GEMM_ANY_ROWS};
    uint32_t tile_rows = tile_for(rows, !gl_gemm_stores_packs(gemm) ? 32 : gemm->scales ? 64 : 128);
    if (!cuda->device.deterministic) {
        if (few_rows_tile(gemm, rows))
            return (gl_gemm_kernel){gl_gemm_few_rows, few_rows_tile(gemm, rows)};
        bool whole_blocks = gemm->outputs * (gemm->gated ? 2 : 1) % GL_GEMM_HOPPER_WEIGHTS == 0;
        if (cuda->has_wgmma && gemm->tiles && whole_blocks && tile_rows == GL_GEMM_HOPPER_ROWS)
            return (gl_gemm_kernel){gl_gemm_hopper, tile_rows};
    }
    return (gl_gemm_kernel){gl_gemm_tiled, GL_MAX(tile_rows, 32)};
}

static void run_on_blas(gl_cuda *cuda, const gl_gemm *gemm) {
    if (!gemm->gated) {
        gl_blas_gemm(cuda, gemm, false);
        if (gemm->bias || gemm->activation != GL_IDENTITY)
            gl_cuda_finish_product(cuda, gemm);
        return;
    }
    gl_gemm both = *gemm;
    both.out = cuda->gate_and_up;
    both.outputs = both.out_stride = 2 * gemm->outputs;
    gl_blas_gemm(cuda, &both, false);
    gl_cuda_swiglu(cuda, gemm->out, gemm->rows, gemm->outputs);
}

void gl_gemm_run(gl_cuda *cuda, gl_stream stream, const gl_gemm *gemm) {
    if (gl_blas_allowed(cuda) && stream == GL_STREAM_MAIN && gemm->rows > MOST_FEW_ROWS &&
        gemm->depth == gemm->cols && !gemm->scales && loads_fit_tensor_cores(gemm) &&
        (!gemm->gated || gl_gemm_stores_packs(gemm))) {
        run_on_blas(cuda, gemm);
    } else {
        gl_gemm_kernel kernel = gl_gemm_choose(cuda, gemm, gemm->rows);
        kernel.run(cuda, stream, gemm, kernel.tile_rows);
    }
}

void gl_cuda_matmul(gl_device *device, gl_stream stream, const gl_matmul_op *op) {
    gl_cuda *cuda = gl_cuda_of(device);
    gl_gemm gemm = gl_gemm_of(cuda, op->matrix, op->out, op->in, op->rows);
    gemm.epilogue = op->epilogue;
    gemm.add_scale = op->add_scale;
    gemm.bias = op->bias;
    gemm.activation = op->activation;
    gl_gemm_run(cuda, stream, &gemm);
}
