/* gemm_dispatch.c: chooses how each product is computed. */
#include "kernels/cuda/gemm.h"

#include "kernels/cuda/blas.h"
#include "kernels/cuda/ops.h"

/* cuBLAS does not take quantized weights, so the few-row kernel keeps those up to more rows. */
enum {
    MOST_FEW_ROWS = 32,
    MOST_FEW_GROUPED_ROWS = 16,
    MOST_ROWS_WITH_ALL_LEAVES = 16,
    TILED_LEAVES_ROWS = 64,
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
        .weight_rows = gl_matrix_all_rows(matrix),
        .fp8_inputs = matrix->fp8_inputs && matrix->dtype == GL_FP8,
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

/* Returns the tile of the few-row kernel, or 0 where the tiled one is faster. */
static uint32_t few_rows_tile(const gl_gemm *gemm, uint32_t rows) {
    uint32_t most = gemm->scales ? MOST_FEW_QUANTIZED_ROWS : MOST_FEW_ROWS;
    if (gemm->tiles)
        most = MOST_FEW_GROUPED_ROWS;
    else if (gemm->groups * gemm->outputs <= FEW_OUTPUTS && rows <= FEW_OUTPUTS)
        return rows <= 2 * MOST_FEW_ROWS ? 8 : MOST_FEW_ROWS; /* or most of the GPU gets no block */
    return rows <= most || !gl_gemm_stores_packs(gemm) ? tile_for(rows, MOST_FEW_ROWS) : 0;
}

static bool suits_wgmma(const gl_cuda *cuda, const gl_gemm *gemm, uint32_t rows) {
    if (!cuda->has_wgmma || !gl_gemm_stores_packs(gemm) ||
        (gemm->scales && gemm->cols % gl_format_of(gemm->weight_dtype).group))
        return false;
    /* An expert's second product needs its first to round the hidden values, in whole groups. */
    if (gemm->tiles)
        return rows > MOST_FEW_GROUPED_ROWS &&
               (!gemm->fp8_inputs || gemm->outputs % GL_INPUT_GROUP == 0);
    /* Its blocks are large, so it displaces the few-row kernel only if they are many. */
    size_t jobs = (size_t)GL_CEIL_DIV(gemm->weight_rows, GL_GEMM_HOPPER_WEIGHTS) *
                  GL_CEIL_DIV(rows, GL_GEMM_HOPPER_ROWS);
    return gemm->groups == 1 && rows > MOST_FEW_ROWS &&
           (!few_rows_tile(gemm, rows) || 4 * jobs > cuda->multiprocessors);
}

/* A deterministic device keeps to mma.sync, since wgmma may round otherwise. Both of its kernels
 * then sum the same leaves, so the choice between them changes no bits. */
gl_gemm_kernel gl_gemm_choose(const gl_cuda *cuda, const gl_gemm *gemm, uint32_t rows) {
    if (!loads_fit_tensor_cores(gemm))
        return (gl_gemm_kernel){gl_gemm_any, GL_GEMM_ANY_ROWS};
    uint32_t few = few_rows_tile(gemm, rows);
    if (cuda->device.deterministic)
        return few ? (gl_gemm_kernel){gl_gemm_few_rows, GL_MIN(few, MOST_ROWS_WITH_ALL_LEAVES)}
                   : (gl_gemm_kernel){gl_gemm_tiled, TILED_LEAVES_ROWS};
    if (suits_wgmma(cuda, gemm, rows))
        return (gl_gemm_kernel){gl_gemm_hopper, GL_GEMM_HOPPER_ROWS};
    if (few)
        return (gl_gemm_kernel){gl_gemm_few_rows, few};
    return (gl_gemm_kernel){gl_gemm_tiled, GL_MAX(tile_for(rows, gemm->scales ? 64 : 128), 32)};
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
    gl_cuda_swiglu(cuda, gemm->out, gemm->rows, gemm->outputs, gemm->out_stride);
}

void gl_cuda_reserve_products(gl_cuda *cuda) {
    const gl_work_limits *limits = &cuda->limits;
    size_t rows = limits->rows, cols = limits->fp8_cols;
    if (gl_blas_allowed(cuda))
        cuda->gate_and_up = gl_cuda_scratch(cuda, rows * limits->gated_rows, sizeof(gl_bf16));
    for (size_t i = 0; cols && i < GL_COUNT(cuda->rounded); i++)
        cuda->rounded[i] = (gl_rounded_rows){
            gl_cuda_scratch(cuda, rows * cols, gl_dtype_size(cuda->device.dtype)),
            gl_cuda_scratch(cuda, rows * GL_CEIL_DIV(cols, GL_INPUT_GROUP), sizeof(float))};
}

static void run_rounded(gl_cuda *cuda, gl_stream stream, gl_gemm gemm) {
    if (gemm.rows > cuda->limits.rows || gemm.cols > cuda->limits.fp8_cols || gemm.groups > 1) {
        gl_error failure;
        gl_fail(&failure, GL_INTERNAL, "GPU %d has reserved no room to round %u rows of %u to FP8",
                cuda->ordinal, gemm.rows, gemm.cols);
        gl_cuda_fail(cuda, &failure);
        return;
    }
    gl_gemm_kernel kernel = gl_gemm_choose(cuda, &gemm, gemm.rows);
    gl_gemm_round_inputs(cuda, stream, &gemm, kernel, cuda->rounded[stream != GL_STREAM_MAIN],
                         (gl_row_list){.most = gemm.rows, .likely = gemm.rows});
    kernel.run(cuda, stream, &gemm, kernel.tile_rows);
}

void gl_gemm_run(gl_cuda *cuda, gl_stream stream, const gl_gemm *gemm) {
    if (gl_blas_allowed(cuda) && stream == GL_STREAM_MAIN && gemm->rows > MOST_FEW_ROWS &&
        gemm->depth == gemm->cols && !gemm->scales && loads_fit_tensor_cores(gemm) &&
        (!gemm->gated || gl_gemm_stores_packs(gemm))) {
        run_on_blas(cuda, gemm);
    } else if (gemm->fp8_inputs) {
        run_rounded(cuda, stream, *gemm);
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
    gemm.out_stride = gl_stride_or(op->out_stride, gemm.outputs);
    gl_gemm_run(cuda, stream, &gemm);
}
