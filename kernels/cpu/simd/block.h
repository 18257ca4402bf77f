/* block.h: the inner loop of every matrix product, and the layouts that it reads.
 *
 * A panel is PANEL rows of a weight matrix, transposed: step s holds word s of each row. So one
 * SIMD lane adds up one output from the first column to the last, and the bits of a sum do not
 * depend on how the rows, the panels or the columns are cut up. In an 8-bit panel a step of scales
 * comes before every GL_SCALE_COLS columns, which are added up on their own and then scaled. */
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
};

/* The bits of an FP8 value, moved into an f32's fields, are 2^-120 times that value. Half of the
 * factor goes into the inputs, so that no product underflows, and half into their scales. */
#define FP8_GAIN 0x1p60F

/* sums[rows, PANEL] = in[rows, depth] times a part of a panel. */
typedef struct {
    /* Rows are STAGED_STRIDE apart. For 8-bit weights a row's extra line has its own scales, and
     * for GL_INT8 it holds what vec_round_to_shorts gives. */
    const char *in;
    const char *panel;
    gl_dtype in_dtype, panel_dtype; /* BF16 input needs BF16 weights and HAS_BF16_DOT */
    uint32_t rows, steps;           /* steps of scales are not counted */
    float *sums;
    size_t sums_stride;
    bool resume; /* add to the sums */
    /* This is the memory that the caller needs next. It is prefetched at an even pace, behind the
     * arithmetic. */
    const char *next;
    size_t next_bytes;
    /* The same rows may meet more panels: none, or 1 or 3 within STREAMED_ROWS. */
    uint32_t more_panels;
    size_t panel_spacing, sums_spacing; /* in bytes and in floats */
} gl_block;

/* Returns the dtype in which activations are multiplied with such weights. */
INLINE gl_dtype operand_dtype(gl_dtype act, gl_dtype weights) {
    return HAS_BF16_DOT && act == GL_BF16 && weights == GL_BF16 ? GL_BF16 : GL_F32;
}

INLINE size_t depth_of(gl_dtype operand) {
    return DEPTH_BYTES / gl_dtype_size(operand);
}

INLINE size_t words_in(size_t count, gl_dtype dtype) {
    return GL_CEIL_DIV(count * gl_dtype_size(dtype), WORD);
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

void GL_PATH(multiply_block)(const gl_block *block);

/* Word c of row r of `from` becomes word r of row c of `to`. Strides are in bytes. */
void GL_PATH(transpose)(char *to, size_t to_stride, const char *from, size_t from_stride,
                        size_t rows, size_t words);

#endif
