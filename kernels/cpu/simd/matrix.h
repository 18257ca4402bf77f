/* matrix.h: packed weight matrices, and products with them.
 *
 * A matrix is its panels, one after another. In a gated matrix a panel of the gate and the same
 * rows of the up projection take turns. The lanes that fill up the last panel may hold anything,
 * as their sums are never read. */
#ifndef GL_KERNELS_CPU_SIMD_MATRIX_H
#define GL_KERNELS_CPU_SIMD_MATRIX_H
#include "kernels/cpu/simd/block.h"

enum {
    /* A thread works on a band of rows and a run of panels, which stay in its L2 cache. */
    BAND_ROWS = HAS_AMX ? 256 : 16 * TILE_ROWS,
    RUN_COLUMNS = HAS_AMX ? 512 : 256,
    STAGED_ROWS = HAS_AMX ? 1024 : 192, /* counting each block of a row */
    RUN_PANELS = RUN_COLUMNS / PANEL,
    SUMS_STRIDE = RUN_COLUMNS + GL_CACHE_LINE / sizeof(float),
};

typedef struct {
    _Alignas(GL_CACHE_LINE) char staged[STAGED_ROWS * STAGED_STRIDE];
    float sums[BAND_ROWS * SUMS_STRIDE];
    size_t staged_band; /* 1 + the band of the running product that `staged` holds whole, or 0 */
} gl_workspace;

/* A product is `rows` rows of act times one group of a matrix. Strides are in elements. */
typedef struct {
    const void *in;
    const uint32_t *in_rows; /* which rows of `in`; NULL takes them in order */
    void *out;
    size_t in_stride, out_stride;
    uint32_t group, rows;
    const float *bias; /* these two are as in gl_matmul_op */
    gl_activation activation;
} gl_product;

/* Returns how many panels make PANEL outputs. */
INLINE size_t panels_per_output(const gl_matrix *matrix) {
    return matrix->gated ? 2 : 1;
}

INLINE size_t output_count(const gl_matrix *matrix) {
    return matrix->rows / panels_per_output(matrix);
}

INLINE size_t panel_count(const gl_matrix *matrix) {
    return GL_CEIL_DIV(output_count(matrix), PANEL) * panels_per_output(matrix);
}

/* Returns the bytes of the first `cols` columns of a panel, with their scales. */
INLINE size_t packed_bytes(gl_dtype dtype, size_t cols) {
    return (words_in(cols, dtype) + gl_group_count(dtype, cols)) * STEP_BYTES;
}

INLINE char *panel_at(const gl_matrix *matrix, size_t group, size_t panel) {
    return (char *)matrix->data +
           (group * panel_count(matrix) + panel) * packed_bytes(matrix->dtype, matrix->cols);
}

/* Returns the number of columns in a whole block. */
INLINE size_t matrix_depth(const gl_matrix *matrix, gl_dtype act) {
    return matrix->dtype == GL_INT8 ? DEPTH_BYTES / sizeof(int16_t)
                                    : depth_of(operand_dtype(act, matrix->dtype));
}

/* Lays out some of a band's rows as multiply_block reads them. `to` holds the whole band, one block
 * after another. */
void GL_PATH(stage_inputs)(char *to, const gl_product *band, gl_dtype act, const gl_matrix *matrix,
                           size_t first_row, size_t end_row);

/* Runs products that share a matrix, all at once. Their outputs must not overlap. */
void GL_PATH(multiply)(gl_cpu *cpu, const gl_matrix *matrix, const gl_product *products,
                       size_t count, gl_epilogue epilogue, float add_scale);

#endif
