/* gemm.h: one description of a product with weights, and the kernels that can compute it. */
#ifndef GL_KERNELS_CUDA_GEMM_H
#define GL_KERNELS_CUDA_GEMM_H
#include "kernels/cuda/context.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Matrices are row-major. Beside BF16 activations an F32 row is split into three BF16 rows, end to
 * end, whose sum it is exactly. So tensor cores can take it. */
static inline bool gl_matrix_is_split(const gl_cuda *cuda, const gl_matrix *matrix) {
    return matrix->dtype == GL_F32 && cuda->device.dtype == GL_BF16;
}

static inline size_t gl_matrix_offset(const gl_cuda *cuda, const gl_matrix *matrix, uint32_t group,
                                      uint32_t row) {
    size_t bytes = gl_matrix_is_split(cuda, matrix) ? 3 * gl_code_bytes(GL_BF16, matrix->cols)
                                                    : gl_code_bytes(matrix->dtype, matrix->cols);
    return ((size_t)group * matrix->rows + row) * bytes;
}

/* A quantized matrix's codes are followed by its scales: the first of every row, then the second,
 * and so on. So the scales that a step of k needs lie together. */
static inline uint32_t gl_matrix_all_rows(const gl_matrix *matrix) {
    return matrix->groups * matrix->rows;
}

static inline float *gl_matrix_scales(const gl_matrix *matrix, uint32_t group, uint32_t row) {
    if (!gl_is_quantized(matrix->dtype))
        return NULL;
    size_t first = gl_staged_row(matrix->dtype, gl_matrix_all_rows(matrix), matrix->cols, 0).scales;
    return (float *)((char *)matrix->data + first) + (size_t)group * matrix->rows + row;
}

/* For each group, out[row, n] = the sum over k < depth of in[row, k % cols] * weights[n, k].
 * Strides count elements. */
typedef struct {
    const void *weights, *in;
    const float *scales; /* of quantized weights, else NULL */
    void *out;
    gl_dtype weight_dtype, act;
    uint32_t outputs; /* a gated matrix has twice as many rows */
    uint32_t cols, depth;
    bool gated;
    gl_epilogue epilogue;
    float add_scale;
    uint32_t in_stride, out_stride;

    /* Without `tiles`, every group takes all the rows, at its own offset. */
    uint32_t rows, groups, in_group_stride, out_group_stride;

    /* With them, an earlier kernel has shared up to `rows` rows out. */
    const gl_row_tile *tiles;
    const uint32_t *tile_count;
    uint32_t most_tiles, likely_tiles; /* the second sizes the grid */
    const uint32_t *in_rows;           /* the input row for each output row; NULL for the same */

    const float *bias; /* these two are as in gl_matmul_op */
    gl_activation activation;

    uint32_t weight_rows; /* of all groups */

    /* With `fp8_inputs`, gl_gemm_round_inputs must come before the kernel. Scales are [groups of
     * columns, stride]. With `out_scales`, gl_gemm_hopper rounds its outputs in the same way. */
    bool fp8_inputs;
    const float *in_scales;
    float *out_scales;
    uint32_t in_scale_stride, out_scale_stride;
} gl_gemm;

/* Returns what the epilogue multiplies the product by. */
static inline float gl_gemm_scale(const gl_gemm *gemm) {
    return gemm->epilogue == GL_ADD_F32 || gemm->epilogue == GL_SCALE_F32 ? gemm->add_scale : 1.0F;
}

/* Describes a product of dense rows that is stored as act. The caller changes what differs. */
gl_gemm gl_gemm_of(const gl_cuda *, const gl_matrix *, void *out, const void *in, uint32_t rows);

typedef struct {
    void (*run)(gl_cuda *, gl_stream, const gl_gemm *, uint32_t tile_rows);
    uint32_t tile_rows;
} gl_gemm_kernel;

/* Returns whether outputs can be stored eight at a time. */
GL_INLINE bool gl_gemm_stores_packs(const gl_gemm *gemm) {
    return (gemm->outputs | gemm->out_stride | gemm->out_group_stride) % 8 == 0;
}

/* The depth is cut into leaves, which depend on nothing else. Of n leaves, leaf i has batches i,
 * i + n and so on. It adds them in order, and then the leaves are added in order. */
enum { GL_BATCH_DEPTH = 128, GL_MOST_LEAVES = 8 };

GL_INLINE uint32_t gl_gemm_leaves(uint32_t depth, uint32_t most) {
    uint32_t batches = GL_CEIL_DIV(depth, GL_BATCH_DEPTH);
    return GL_CEIL_DIV(batches, GL_CEIL_DIV(batches, most));
}

/* Returns the best of our own kernels for groups of about `rows` rows. */
gl_gemm_kernel gl_gemm_choose(const gl_cuda *, const gl_gemm *, uint32_t rows);
/* In gemm_inputs.cu: rounds `rows` of the inputs, and makes the dense result the product's. It is
 * FP8 for gl_gemm_hopper. For other kernels it stays `act`, and `to.values` may be the inputs. */
void gl_gemm_round_inputs(gl_cuda *, gl_stream, gl_gemm *, gl_gemm_kernel, gl_rounded_rows to,
                          gl_row_list rows);
/* Runs a product without tiles, on cuBLAS where that is allowed and faster. */
void gl_gemm_run(gl_cuda *, gl_stream, const gl_gemm *);
/* In rows.cu: applies the bias and activation of a dense product that cuBLAS has stored. */
void gl_cuda_finish_product(gl_cuda *, const gl_gemm *);

/* This kernel takes any size and dtype, and sums in order of k. */
enum { GL_GEMM_ANY_ROWS = 32 };
void gl_gemm_any(gl_cuda *, gl_stream, const gl_gemm *, uint32_t tile_rows);
/* This one takes tiles of 8, 16 or 32 rows, at the speed of memory. Each warp has one leaf, but
 * tiles of 32 have room for only six. */
void gl_gemm_few_rows(gl_cuda *, gl_stream, const gl_gemm *, uint32_t tile_rows);
/* This one takes tiles of 32, 64 or 128 rows, and outputs that can be stored in packs. Quantized
 * weights stop at 64, since converting them takes the registers that 128 rows would need. On a
 * deterministic device it takes tiles of 64, and gives the bits of the few-row kernel. */
void gl_gemm_tiled(gl_cuda *, gl_stream, const gl_gemm *, uint32_t tile_rows);
/* This one needs sm_90a, packs, whole groups of scales, and `tiles` if there are several groups. */
enum { GL_GEMM_HOPPER_ROWS = 128, GL_GEMM_HOPPER_WEIGHTS = 256 };
void gl_gemm_hopper(gl_cuda *, gl_stream, const gl_gemm *, uint32_t tile_rows);

#ifdef __cplusplus
}
#endif
#endif
