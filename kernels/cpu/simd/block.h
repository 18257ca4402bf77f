/* block.h: the inner loop of every matrix product, and the layouts that it reads.
 *
 * A panel is PANEL rows of a weight matrix, transposed: step s holds word s of each row. So one
 * SIMD lane adds up one output from the first column to the last, and the bits of a sum do not
 * depend on how the rows, the panels or the columns are cut up. AMX rounds after every AMX_STEPS
 * steps, so its columns may be cut only at multiples of those. In a quantized panel a step of
 * scales comes before each group of columns, which are added up on their own and then scaled. */
#ifndef GL_KERNELS_CPU_SIMD_BLOCK_H
#define GL_KERNELS_CPU_SIMD_BLOCK_H
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/simd/vector.h"

enum {
    PANEL = 2 * LANES,
    WORD = 4,
    STEP_BYTES = PANEL * WORD,
    MOST_PANELS = 4,                             /* in one tile */
    STREAMED_ROWS = TILE_ROWS > 8 ? 8 : 4,       /* times panels, in a tile of several panels */
    DEPTH_BYTES = 1024,                          /* of each input row in one block */
    STAGED_STRIDE = DEPTH_BYTES + GL_CACHE_LINE, /* the extra line spreads rows over cache sets */
    AMX_STEPS = 16,                              /* that one tile instruction multiplies */
    AMX_HEIGHT = 16,                             /* the most rows of one tile register */
    AMX_ROWS = 2 * AMX_HEIGHT,                   /* whose sums stay in tile registers */
};

#define FITS_A_PANEL(id, name, bits, group, scale_dtype, zero_point)                               \
    static_assert((scale_dtype) == GL_F32 && !(zero_point) &&                                      \
                      (group) * (bits) % (8 * WORD) == 0 &&                                        \
                      DEPTH_BYTES / sizeof(float) % (group) == 0,                                  \
                  "a panel cannot hold " name);
GL_WEIGHT_FORMATS(FITS_A_PANEL)
#undef FITS_A_PANEL

/* The bits of an FP8 value, moved into an f32's fields, are 2^-120 times that value. Half of the
 * factor goes into the inputs, so that no product underflows, and half into their scales. */
#define FP8_GAIN 0x1p60F

/* sums[rows, PANEL] = in[rows, depth] times a part of a panel. */
typedef struct {
    /* Rows are STAGED_STRIDE apart. For quantized weights they are as inputs.c leaves them, with
     * their own scales in the extra line. */
    const char *in;
    const char *panel;
    gl_dtype in_dtype, panel_dtype; /* the first is as operand_dtype says */
    uint32_t rows, steps;           /* steps of scales are not counted */
    float *sums;
    size_t sums_stride;
    bool resume; /* add to the sums */
    /* This is the memory that the caller needs next. It is prefetched at an even pace, behind the
     * arithmetic. */
    const char *next;
    size_t next_bytes;
    /* Unless this is 0, half of those bytes lie this far after `next`. The rows must be one tile.
     */
    size_t next_spacing;
    /* The same rows may meet more panels: none, 1 or 3, as streams_panels allows. */
    uint32_t more_panels;
    size_t panel_spacing, sums_spacing; /* in bytes and in floats */
} gl_block;

/* Returns the dtype in which activations are multiplied with such weights. */
INLINE gl_dtype operand_dtype(gl_dtype act, gl_dtype weights) {
    bool fits = weights == GL_BF16 || (HAS_AMX && weights == GL_FP8);
    return HAS_BF16_DOT && act == GL_BF16 && fits ? GL_BF16 : GL_F32;
}

/* This depends on the dtypes alone, because AMX rounds unlike the vector instructions. */
INLINE bool uses_amx(gl_dtype operand, gl_dtype weights) {
    return HAS_AMX && (operand == GL_BF16 || weights == GL_INT8);
}

/* Returns how many rows share one pass over a panel. */
INLINE size_t rows_at_once(gl_dtype operand, gl_dtype weights) {
    return uses_amx(operand, weights) ? AMX_ROWS : TILE_ROWS;
}

/* Returns whether a block of so many rows can meet so many panels at once. */
INLINE bool streams_panels(gl_dtype operand, gl_dtype weights, size_t rows, size_t panels) {
    if (uses_amx(operand, weights))
        return panels == 2 && rows <= AMX_HEIGHT && weights == GL_BF16;
    return panels * rows <= STREAMED_ROWS;
}

INLINE size_t depth_of(gl_dtype operand) {
    return DEPTH_BYTES / gl_dtype_size(operand);
}

INLINE size_t words_in(size_t count, gl_dtype dtype) {
    return GL_CEIL_DIV(gl_code_bytes(dtype, count), WORD);
}

/* Returns how many steps of a quantized panel follow each step of scales. */
INLINE size_t steps_in_group(gl_dtype dtype) {
    return words_in(gl_format_of(dtype).group, dtype);
}

/* Copies or widens part of a row, and fills up its last vector with zeros. */
INLINE void stage_row(char *to, gl_dtype to_dtype, const void *from, gl_dtype from_dtype,
                      size_t count) {
    if (to_dtype != from_dtype) {
        size_t whole = count / LANES * LANES;
#pragma GCC unroll 4
        for (size_t i = 0; i < whole; i += LANES)
            vec_store(to + i * sizeof(float), vec_read(from, GL_BF16, i, i + LANES));
        if (whole < count)
            vec_store(to + whole * sizeof(float), vec_read(from, GL_BF16, whole, count));
        return;
    }
    size_t bytes = count * gl_dtype_size(to_dtype), done = 0;
    for (; done + sizeof(vec) <= bytes; done += sizeof(vec))
        vec_store(to + done, vec_load((const char *)from + done));
    if (done < bytes) {
        vec_store(to + done, vec_of(0));
        memcpy(to + done, (const char *)from + done, bytes - done);
    }
}

void GL_PATH(multiply_in_vectors)(const gl_block *block);
/* Only the AMX path has this. Rows of an unquantized input may be any number of bytes apart. */
void GL_PATH(multiply_in_amx)(const gl_block *block, size_t in_stride);

INLINE void multiply_block(const gl_block *block) {
    if (HAS_AMX && uses_amx(block->in_dtype, block->panel_dtype))
        GL_PATH(multiply_in_amx)(block, STAGED_STRIDE);
    else
        GL_PATH(multiply_in_vectors)(block);
}

/* Word c of row r of `from` becomes word r of row c of `to`. Strides are in bytes. */
void GL_PATH(transpose)(char *to, size_t to_stride, const char *from, size_t from_stride,
                        size_t rows, size_t words);

#endif
