#include "kernels/cpu/simd/block.h"

enum { STREAMED_AHEAD = 1536 }; /* bytes, of all of a tile's panels together */

/* A tile is the rows of a block whose sums stay in registers. */
typedef struct {
    const char *in;
    float *sums;
    uintptr_t next;
    size_t next_stride; /* for each step */
    size_t next_flip;   /* is XORed into the stride, so that two streams can take turns */
} tile;

/* These are constants wherever a tile's loop is inlined, so each kind compiles to its own loop. */
typedef struct {
    int rows, panels;
    gl_dtype in, weights;
    bool vnni;
} tile_kind;

typedef vec tile_sums[TILE_ROWS][2];

/* Returns how many words of an input row meet one word of weights. */
INLINE int parts_of_step(tile_kind kind) {
    return kind.weights == GL_FP8 ? 4 : kind.weights == kind.in ? 1 : 2;
}

/* Loads one part of the weights at `words`. A load that starts early brings a byte to the top of
 * its lane for free. It stays in bounds, because a block of 8-bit steps has its scales before
 * it. */
INLINE vec load_part(const char *words, int part, tile_kind kind) {
    if (kind.weights == GL_INT8)
        return (vec)((vec_i16)vec_load(words + part - 1) >> 8);
    if (kind.weights == GL_FP8) {
        vec bytes = vec_load(words + part - 3);
        bool has_spare_register = kind.rows * kind.panels < TILE_ROWS - 1;
        vec_i32 shifted = has_spare_register && part % 2 == 0 ? vec_sixteenth_by_multiply(bytes)
                                                              : (vec_i32)bytes >> 4;
        return (vec)((vec_u32)shifted & 0x87F00000U);
    }
    if (kind.weights == kind.in)
        return vec_load(words);
    return part ? second_of_pairs(vec_load(words)) : first_of_pairs(vec_load(words));
}

INLINE void add_products(vec sums[2], const char *word, vec left, vec right, tile_kind kind) {
    if (kind.weights == GL_INT8) {
        vec_dot_shorts(vec_of_word(word), left, right, sums, kind.vnni);
    } else if (kind.in == GL_BF16) {
        sums[0] = vec_dot_pairs(vec_of_word(word), left, sums[0]);
        sums[1] = vec_dot_pairs(vec_of_word(word), right, sums[1]);
    } else {
        vec_dot_floats(vec_of(*(const float *)word), left, right, sums);
    }
}

/* Hides that a pointer is unchanged, so that what it points to is loaded again. That leaves AVX2
 * enough registers. */
INLINE const char *afresh(const char *pointer) {
    __asm__ volatile("" : "+r"(pointer));
    return pointer;
}

/* Fetches into the first level of cache, or else into the second. */
INLINE void fetch_step(uintptr_t step, bool first_level) {
#pragma GCC unroll 2
    for (size_t at = 0; at < STEP_BYTES; at += GL_CACHE_LINE) {
        if (first_level)
            __builtin_prefetch((const void *)(step + at), 0, 3);
        else
            __builtin_prefetch((const void *)(step + at), 0, 2);
    }
}

INLINE void add_steps(tile_sums sums, tile *at, const char *step, size_t steps, size_t spacing,
                      tile_kind kind) {
    const char *in = at->in, *words[MOST_PANELS];
#pragma GCC unroll 4
    for (int p = 0; p < kind.panels; p++)
        words[p] = step + p * spacing;
    for (const char *end = step + steps * STEP_BYTES; words[0] < end;) {
        if (kind.panels == 1) {
            fetch_step(at->next, false);
            at->next += at->next_stride;
            at->next_stride ^= at->next_flip;
        }
#pragma GCC unroll 4
        for (int part = 0; part < parts_of_step(kind); part++) {
#pragma GCC unroll 4
            for (int p = 0; p < kind.panels; p++) {
                words[p] = afresh(words[p]);
                if (kind.panels > 1 && part == 0)
                    fetch_step((uintptr_t)words[p] + STREAMED_AHEAD / kind.panels, true);
                vec left = load_part(words[p], part, kind);
                vec right = load_part(words[p] + sizeof(vec), part, kind);
                vec_settle(&left, &right);
                if (kind.panels > 1 && kind.weights == GL_INT8)
                    in = afresh(in);
#pragma GCC unroll 16
                for (int r = 0; r < kind.rows; r++)
                    add_products(sums[p * kind.rows + r],
                                 in + (ptrdiff_t)r * STAGED_STRIDE + (ptrdiff_t)part * WORD, left,
                                 right, kind);
            }
        }
#pragma GCC unroll 4
        for (int p = 0; p < kind.panels; p++)
            words[p] += STEP_BYTES;
        in += (ptrdiff_t)parts_of_step(kind) * WORD;
    }
    at->in = in;
}

/* Returns where pair `index` of a tile's sums belongs. */
INLINE float *sums_of(const gl_block *block, const tile *at, int index, tile_kind kind) {
    return at->sums + index % kind.rows * block->sums_stride +
           index / kind.rows * block->sums_spacing;
}

INLINE void multiply_unquantized_tile(const gl_block *block, tile at, tile_kind kind) {
    tile_sums sums;
#pragma GCC unroll 16
    for (int i = 0; i < kind.rows * kind.panels; i++) {
        sums[i][0] = block->resume ? vec_load(sums_of(block, &at, i, kind)) : vec_of(0);
        sums[i][1] = block->resume ? vec_load(sums_of(block, &at, i, kind) + LANES) : vec_of(0);
    }
    add_steps(sums, &at, block->panel, block->steps, block->panel_spacing, kind);
#pragma GCC unroll 16
    for (int i = 0; i < kind.rows * kind.panels; i++) {
        vec_store(sums_of(block, &at, i, kind), sums[i][0]);
        vec_store(sums_of(block, &at, i, kind) + LANES, sums[i][1]);
    }
}

INLINE void multiply_quantized_tile(const gl_block *block, tile at, tile_kind kind) {
    const size_t group_steps = steps_in_group(kind.weights);
    const char *scales = block->panel, *in_scales = at.in + DEPTH_BYTES;
    for (size_t done = 0; done < block->steps; done += group_steps) {
        tile_sums sums;
#pragma GCC unroll 16
        for (int i = 0; i < kind.rows * kind.panels; i++)
            sums[i][0] = sums[i][1] = vec_of(0);
        add_steps(sums, &at, scales + STEP_BYTES, GL_MIN(group_steps, block->steps - done),
                  block->panel_spacing, kind);
        uint32_t kept = block->resume || done ? ~0U : 0;
#pragma GCC unroll 32
        for (int half = 0; half < 2 * kind.rows * kind.panels; half++) {
            int i = half / 2, side = half % 2;
            float *total = sums_of(block, &at, i, kind) + (ptrdiff_t)side * LANES;
            vec sum = sums[i][side];
            if (kind.weights == GL_INT8)
                sum = __builtin_convertvector((vec_i32)sum, vec);
            sum *= vec_of_word(in_scales + (ptrdiff_t)(i % kind.rows) * STAGED_STRIDE);
            vec scale =
                vec_load(scales + i / kind.rows * block->panel_spacing + side * sizeof(vec));
            vec_store(total, vec_fma(sum, scale, (vec)((vec_u32)vec_load(total) & kept)));
        }
        scales += (ptrdiff_t)(1 + group_steps) * STEP_BYTES;
        in_scales += WORD;
    }
}

/* Chooses the loop that was compiled for `rows`. */
INLINE void multiply_tile(const gl_block *block, tile at, uint32_t rows, tile_kind kind) {
    int tallest = kind.panels > 1 ? STREAMED_ROWS / kind.panels : TILE_ROWS;
#pragma GCC unroll 16
    for (kind.rows = 1; kind.rows <= tallest; kind.rows++) {
        if (rows == (uint32_t)kind.rows && gl_is_quantized(kind.weights))
            multiply_quantized_tile(block, at, kind);
        else if (rows == (uint32_t)kind.rows)
            multiply_unquantized_tile(block, at, kind);
    }
}

INLINE void multiply_tiles(const gl_block *block, gl_dtype in, gl_dtype weights, bool vnni) {
    tile at = {block->in, block->sums, (uintptr_t)block->next, 0, 0};
    if (block->more_panels == 3) {
        multiply_tile(block, at, block->rows, (tile_kind){0, 4, in, weights, vnni});
        return;
    }
    if (block->more_panels == 1) {
        multiply_tile(block, at, block->rows, (tile_kind){0, 2, in, weights, vnni});
        return;
    }
    uint32_t tiles = GL_CEIL_DIV(block->rows, TILE_ROWS);
    at.next_stride = GL_CEIL_DIV(block->next_bytes, (size_t)tiles * block->steps);
    if (block->next_spacing) {
        at.next_flip = block->next_spacing ^ (at.next_stride - block->next_spacing);
        at.next_stride = block->next_spacing;
    }
    /* Tiles are of even height, since a low one would wait on the latency of its few sums. */
    for (uint32_t left = block->rows; tiles; tiles--) {
        uint32_t rows = GL_CEIL_DIV(left, tiles);
        multiply_tile(block, at, rows, (tile_kind){0, 1, in, weights, vnni});
        at.in += (size_t)rows * STAGED_STRIDE;
        at.sums += rows * block->sums_stride;
        at.next += at.next_stride * block->steps;
        left -= rows;
    }
}

void GL_PATH(multiply_in_vectors)(const gl_block *block) {
    GL_CHOOSES_AMONG_DTYPES(4);
    if (!HAS_AMX && block->panel_dtype == GL_INT8 && has_vnni())
        multiply_tiles(block, GL_F32, GL_INT8, true);
    else if (!HAS_BF16_DOT && block->panel_dtype == GL_INT8)
        multiply_tiles(block, GL_F32, GL_INT8, false);
    else if (block->panel_dtype == GL_FP8)
        multiply_tiles(block, GL_F32, GL_FP8, false);
    else if (HAS_BF16_DOT && !HAS_AMX && block->in_dtype == GL_BF16)
        multiply_tiles(block, GL_BF16, GL_BF16, false);
    else if (block->panel_dtype == GL_BF16)
        multiply_tiles(block, GL_F32, GL_BF16, false);
    else
        multiply_tiles(block, GL_F32, GL_F32, false);
}

typedef uint32_t quad __attribute__((vector_size(16)));

INLINE void transpose_square(char *to, size_t to_stride, const char *from, size_t from_stride) {
    quad in[4];
#pragma GCC unroll 4
    for (size_t r = 0; r < 4; r++)
        memcpy(&in[r], from + r * from_stride, sizeof(quad));
    quad top_left = __builtin_shufflevector(in[0], in[1], 0, 4, 1, 5);
    quad top_right = __builtin_shufflevector(in[0], in[1], 2, 6, 3, 7);
    quad bottom_left = __builtin_shufflevector(in[2], in[3], 0, 4, 1, 5);
    quad bottom_right = __builtin_shufflevector(in[2], in[3], 2, 6, 3, 7);
    quad out[4] = {__builtin_shufflevector(top_left, bottom_left, 0, 1, 4, 5),
                   __builtin_shufflevector(top_left, bottom_left, 2, 3, 6, 7),
                   __builtin_shufflevector(top_right, bottom_right, 0, 1, 4, 5),
                   __builtin_shufflevector(top_right, bottom_right, 2, 3, 6, 7)};
#pragma GCC unroll 4
    for (size_t c = 0; c < 4; c++)
        memcpy(to + c * to_stride, &out[c], sizeof(quad));
}

void GL_PATH(transpose)(char *to, size_t to_stride, const char *from, size_t from_stride,
                        size_t rows, size_t words) {
    size_t square_rows = rows / 4 * 4, square_words = words / 4 * 4;
    for (size_t c = 0; c < square_words; c += 4)
        for (size_t r = 0; r < square_rows; r += 4)
            transpose_square(to + c * to_stride + r * WORD, to_stride,
                             from + r * from_stride + c * WORD, from_stride);
    for (size_t r = 0; r < rows; r++)
        for (size_t c = r < square_rows ? square_words : 0; c < words; c++)
            memcpy(to + c * to_stride + r * WORD, from + r * from_stride + c * WORD, WORD);
}
