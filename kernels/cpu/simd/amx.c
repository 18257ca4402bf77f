/* amx.c: multiplies a block in AMX's tile registers. Only the AMX path compiles this file.
 *
 * The eight registers work as two halves, each of which multiplies up to 16 rows by a panel. The
 * first half has its inputs in 4 and its sums in 0 and 1, and the second in 5, 2 and 3. Registers 6
 * and 7 take the left and right of 16 steps of a panel, which is already in the order that AMX
 * wants. A row's sums do not depend on its place in a register, or on the register's height. */
#include "kernels/cpu/features.h"
#include "kernels/cpu/simd/block.h"

enum { ROW_BYTES = AMX_STEPS * WORD, TILE_PAIR_BYTES = AMX_STEPS * STEP_BYTES };

/* This says what the second half does. It is a constant wherever a loop is inlined. */
typedef enum {
    NOTHING,
    MORE_ROWS,
    OTHER_PANEL, /* for the same rows */
    LOW_BYTES,   /* of the same int16 inputs, whose high bytes the first half takes */
} second_half;

typedef struct {
    const char *in[2], *panel[2];
    size_t in_stride;
    uint32_t rows[2];
} operands;

/* A few lines of what the caller needs next are fetched with each instruction's worth of work. */
typedef struct {
    uintptr_t next, end;
    size_t pace, spacing; /* in bytes; with a spacing, a second panel is fetched too */
} fetcher;

/* GCC does not know that the tile instructions read and write memory. */
INLINE void keep_order(const void *memory) {
    __asm__ volatile("" : : "r"(memory) : "memory");
}

/* Loading a configuration is slow, so each thread does so only when the heights change. It clears
 * the registers. */
static void set_heights(const uint32_t rows[2]) {
    static _Thread_local uint32_t current[2];
    if (current[0] == rows[0] && current[1] == rows[1])
        return;
    memcpy(current, rows, sizeof current);
    uint8_t first = (uint8_t)rows[0], second = (uint8_t)rows[1];
    gl_tile_config config = {
        .palette = 1, .rows = {first, first, second, second, first, second, AMX_STEPS, AMX_STEPS}};
    for (size_t i = 0; i < GL_COUNT(config.rows); i++)
        config.row_bytes[i] = config.rows[i] ? ROW_BYTES : 0;
    keep_order(&config);
    _tile_loadconfig(&config);
    keep_order(&config);
}

static fetcher start_fetching(const gl_block *block, size_t turns) {
    uintptr_t next = (uintptr_t)block->next;
    return (fetcher){next, next + block->next_bytes,
                     GL_ROUND_UP(GL_CEIL_DIV(block->next_bytes, turns), GL_CACHE_LINE),
                     block->more_panels ? block->panel_spacing : 0};
}

INLINE void fetch_some(fetcher *ahead) {
    uintptr_t line = ahead->next, end = GL_MIN(line + ahead->pace, ahead->end);
    for (; line < end; line += GL_CACHE_LINE) {
        __builtin_prefetch((const void *)line, 0, 2);
        if (ahead->spacing)
            __builtin_prefetch((const void *)(line + ahead->spacing), 0, 2);
    }
    ahead->next = line;
}

INLINE void clear_sums(second_half second) {
    _tile_zero(0);
    _tile_zero(1);
    if (second == NOTHING)
        return;
    _tile_zero(2);
    _tile_zero(3);
}

INLINE void load_sums(const float *sums, size_t spacing, size_t stride, second_half second) {
    keep_order(sums);
    _tile_loadd(0, sums, stride * sizeof(float));
    _tile_loadd(1, sums + LANES, stride * sizeof(float));
    if (second == NOTHING)
        return;
    _tile_loadd(2, sums + spacing, stride * sizeof(float));
    _tile_loadd(3, sums + spacing + LANES, stride * sizeof(float));
}

INLINE void store_sums(float *sums, size_t spacing, size_t stride, second_half second) {
    keep_order(sums);
    _tile_stored(0, sums, stride * sizeof(float));
    _tile_stored(1, sums + LANES, stride * sizeof(float));
    if (second != NOTHING) {
        _tile_stored(2, sums + spacing, stride * sizeof(float));
        _tile_stored(3, sums + spacing + LANES, stride * sizeof(float));
    }
    keep_order(sums);
}

/* Multiplies the AMX_STEPS steps from `step` on. Each load comes just before its first use, since
 * it must wait until the register's last user has read it. */
INLINE void add_whole_steps(const operands *of, size_t step, second_half second) {
    const char *panel = of->panel[0] + step * STEP_BYTES;
    const char *first_in = of->in[0] + step * WORD, *second_in = of->in[1] + step * WORD;
    /* A tall band passes through the first level of cache without pushing the panel out. */
    if (second == MORE_ROWS) // NOLINT(bugprone-branch-clone): the twins of both loads are one
        _tile_stream_loadd(4, first_in, of->in_stride);
    else
        _tile_loadd(4, first_in, of->in_stride);
    _tile_loadd(6, panel, STEP_BYTES);
    if (second == LOW_BYTES) {
        _tile_dpbssd(0, 4, 6);
        _tile_loadd(7, panel + ROW_BYTES, STEP_BYTES);
        _tile_dpbssd(1, 4, 7);
        _tile_loadd(5, second_in, of->in_stride);
        _tile_dpbusd(2, 5, 6);
        _tile_dpbusd(3, 5, 7);
        return;
    }
    _tile_dpbf16ps(0, 4, 6);
    _tile_loadd(7, panel + ROW_BYTES, STEP_BYTES);
    _tile_dpbf16ps(1, 4, 7);
    if (second == MORE_ROWS) {
        _tile_stream_loadd(5, second_in, of->in_stride);
        _tile_dpbf16ps(2, 5, 6);
        _tile_dpbf16ps(3, 5, 7);
    } else if (second == OTHER_PANEL) {
        panel = of->panel[1] + step * STEP_BYTES;
        _tile_loadd(6, panel, STEP_BYTES);
        _tile_dpbf16ps(2, 4, 6);
        _tile_loadd(7, panel + ROW_BYTES, STEP_BYTES);
        _tile_dpbf16ps(3, 4, 7);
    }
}

/* Fills up the last few steps with zeros, in copies, because what follows them may be a NaN. */
static void add_last_steps(const operands *of, size_t step, size_t steps, second_half second) {
    _Alignas(GL_CACHE_LINE) char in[2][AMX_HEIGHT * ROW_BYTES] = {0};
    _Alignas(GL_CACHE_LINE) char panel[2][TILE_PAIR_BYTES] = {0};
    for (size_t half = 0; half < 2; half++) {
        for (size_t r = 0; r < of->rows[half]; r++)
            memcpy(in[half] + r * ROW_BYTES, of->in[half] + r * of->in_stride + step * WORD,
                   steps * WORD);
        memcpy(panel[half], of->panel[half] + step * STEP_BYTES, steps * STEP_BYTES);
    }
    operands padded = {.in = {in[0], in[1]}, .panel = {panel[0], panel[1]}, .in_stride = ROW_BYTES};
    keep_order(&padded);
    add_whole_steps(&padded, 0, second);
    keep_order(&padded);
}

INLINE void add_steps(const operands *of, size_t steps, second_half second, fetcher *ahead) {
    const operands held = *of; /* no barrier reaches this copy, so it stays in registers */
    size_t step = 0;
    keep_order(of);
    for (; step + AMX_STEPS <= steps; step += AMX_STEPS) {
        add_whole_steps(&held, step, second);
        fetch_some(ahead);
    }
    if (step < steps)
        add_last_steps(of, step, steps - step, second);
}

/* Shares the block's rows from `row` on between the halves. */
INLINE operands take_rows(const gl_block *block, size_t in_stride, uint32_t row) {
    uint32_t rows = GL_MIN(AMX_ROWS, block->rows - row), first = GL_MIN(AMX_HEIGHT, rows);
    const char *in = block->in + row * in_stride;
    return (operands){.in = {in, rows > first ? in + AMX_HEIGHT * in_stride : in},
                      .panel = {block->panel, block->panel},
                      .in_stride = in_stride,
                      .rows = {first, rows - first}};
}

INLINE void multiply_halves(const gl_block *block, const operands *of, float *sums, size_t spacing,
                            second_half second, fetcher *ahead) {
    set_heights(of->rows);
    if (block->resume)
        load_sums(sums, spacing, block->sums_stride, second);
    else
        clear_sums(second);
    add_steps(of, block->steps, second, ahead);
    store_sums(sums, spacing, block->sums_stride, second);
}

static void multiply_bf16(const gl_block *block, size_t in_stride) {
    size_t turns =
        GL_CEIL_DIV(block->rows, AMX_ROWS) * GL_CEIL_DIV((size_t)block->steps, AMX_STEPS);
    fetcher ahead = start_fetching(block, turns);
    for (uint32_t row = 0; row < block->rows; row += AMX_ROWS) {
        operands of = take_rows(block, in_stride, row);
        float *sums = block->sums + row * block->sums_stride;
        if (block->more_panels) {
            of.panel[1] += block->panel_spacing;
            of.rows[1] = of.rows[0];
            multiply_halves(block, &of, sums, block->sums_spacing, OTHER_PANEL, &ahead);
        } else if (of.rows[1]) {
            multiply_halves(block, &of, sums, AMX_HEIGHT * block->sums_stride, MORE_ROWS, &ahead);
        } else {
            multiply_halves(block, &of, sums, 0, NOTHING, &ahead);
        }
    }
}

/* These are the sums of one group of quantized weights, which have left the registers. Vector
 * instructions scale them while the tiles multiply the next group. */
typedef struct {
    _Alignas(GL_CACHE_LINE) float sums[AMX_ROWS * PANEL];
    uint32_t row, rows;
    size_t group;
} group_sums;

INLINE const char *scales_of(const gl_block *block, size_t group, gl_dtype weights) {
    return block->panel + group * (1 + steps_in_group(weights)) * STEP_BYTES;
}

INLINE void scale_sums(const gl_block *block, const group_sums *part, gl_dtype weights) {
    const char *scales = scales_of(block, part->group, weights);
    const vec scale[2] = {vec_load(scales), vec_load(scales + sizeof(vec))};
    const char *in_scale =
        block->in + (size_t)part->row * STAGED_STRIDE + DEPTH_BYTES + part->group * WORD;
    size_t stride = block->sums_stride;
    float *totals = block->sums + part->row * stride;
    bool resume = block->resume || part->group;
    for (size_t r = 0, rows = part->rows; r < rows; r++) {
        vec row_scale = vec_of_word(in_scale + r * STAGED_STRIDE);
#pragma GCC unroll 2
        for (size_t side = 0; side < 2; side++) {
            const float *sums = part->sums + r * PANEL + side * LANES;
            float *total = totals + r * stride + side * LANES;
            vec sum = vec_load(sums);
            if (weights == GL_INT8) {
                vec_u32 low = (vec_u32)vec_load(sums + (size_t)AMX_HEIGHT * PANEL);
                sum = __builtin_convertvector((vec_i32)(((vec_u32)sum << 8) + low), vec);
            }
            vec before = resume ? vec_load(total) : vec_of(0);
            vec_store(total, vec_fma(sum * row_scale, scale[side], before));
        }
    }
}

/* `widened` is the block's FP8 weights as a panel of BF16, with no scales. */
INLINE void multiply_groups(const gl_block *block, operands of, uint32_t row, second_half second,
                            const char *widened, group_sums *part, fetcher *ahead) {
    const gl_dtype weights = second == LOW_BYTES ? GL_INT8 : GL_FP8;
    const size_t spread = weights == GL_FP8 ? 2 : 1, group_steps = steps_in_group(weights);
    set_heights(of.rows);
    for (size_t group = 0, step = 0; step < block->steps; group++, step += group_steps) {
        of.panel[0] = of.panel[1] = weights == GL_FP8
                                        ? widened + spread * step * STEP_BYTES
                                        : scales_of(block, group, weights) + STEP_BYTES;
        clear_sums(second);
        add_steps(&of, spread * GL_MIN(group_steps, block->steps - step), second, ahead);
        scale_sums(block, part, weights);
        store_sums(part->sums, (size_t)AMX_HEIGHT * PANEL, PANEL, second);
        part->row = row;
        part->rows = of.rows[0] + (second == MORE_ROWS ? of.rows[1] : 0);
        part->group = group;
        of.in[0] += spread * group_steps * WORD;
        of.in[1] += spread * group_steps * WORD;
    }
}

/* The two bytes of each input are multiplied apart, which gives the exact sums of the other
 * paths. */
static void multiply_int8(const gl_block *block) {
    size_t turns =
        GL_CEIL_DIV(block->rows, AMX_HEIGHT) * GL_CEIL_DIV((size_t)block->steps, AMX_STEPS);
    fetcher ahead = start_fetching(block, turns);
    group_sums part;
    part.row = part.rows = part.group = 0;
    for (uint32_t row = 0; row < block->rows; row += AMX_HEIGHT) {
        operands of = take_rows(block, STAGED_STRIDE, row);
        of.in[1] = of.in[0] + DEPTH_BYTES / 2;
        of.rows[1] = of.rows[0];
        multiply_groups(block, of, row, LOW_BYTES, NULL, &part, &ahead);
    }
    scale_sums(block, &part, GL_INT8);
}

/* Makes two steps of BF16 from one of FP8: bytes 0 and 2 of each word, then bytes 1 and 3. The
 * shifted bits lack 120 in their exponent. A subnormal code lacks less, and AMX would read it as
 * zero, so a table gives what to add. */
INLINE void widen_fp8(char *to, const char *from) {
    typedef uint16_t vec_u16 __attribute__((vector_size(sizeof(vec))));
    static const vec_u16 lacking = {0,        943 << 4, 950 << 4, 953 << 4, 956 << 4,
                                    957 << 4, 958 << 4, 959 << 4, 960 << 4};
    vec_u16 codes = (vec_u16)vec_load(from);
    vec_u16 kinds = (vec_u16)_mm512_min_epu8((__m512i)(codes & 0x7F7FU), _mm512_set1_epi8(8));
#pragma GCC unroll 2
    for (size_t odd = 0; odd < 2; odd++) {
        vec_u16 shifted = (vec_u16)((vec_i16)(odd ? codes : codes << 8) >> 4) & 0x87F0U;
        __m512i kind = (__m512i)(odd ? kinds >> 8 : kinds); /* only its low 5 bits count */
        vec_u16 added = (vec_u16)_mm512_permutexvar_epi16(kind, (__m512i)lacking);
        vec_store(to + odd * STEP_BYTES, (vec)(shifted + added));
    }
}

static void multiply_fp8(const gl_block *block) {
    _Alignas(GL_CACHE_LINE) char widened[DEPTH_BYTES / WORD * STEP_BYTES];
    /* Widening is most of the work with few rows, so it does the fetching then. */
    bool few = block->rows <= AMX_ROWS;
    size_t turns =
        GL_CEIL_DIV(block->rows, AMX_ROWS) * GL_CEIL_DIV(2 * (size_t)block->steps, AMX_STEPS);
    fetcher ahead = start_fetching(block, few ? block->steps : turns);
    for (size_t step = 0; step < block->steps; step++) {
        const char *codes = block->panel + (1 + step / steps_in_group(GL_FP8) + step) * STEP_BYTES;
        char *to = widened + 2 * step * STEP_BYTES;
        widen_fp8(to, codes);
        widen_fp8(to + sizeof(vec), codes + sizeof(vec));
        if (few)
            fetch_some(&ahead);
    }
    group_sums part;
    part.row = part.rows = part.group = 0;
    for (uint32_t row = 0; row < block->rows; row += AMX_ROWS) {
        operands of = take_rows(block, STAGED_STRIDE, row);
        if (of.rows[1])
            multiply_groups(block, of, row, MORE_ROWS, widened, &part, &ahead);
        else
            multiply_groups(block, of, row, NOTHING, widened, &part, &ahead);
    }
    scale_sums(block, &part, GL_FP8);
}

void GL_PATH(multiply_in_amx)(const gl_block *block, size_t in_stride) {
    GL_CHOOSES_AMONG_DTYPES(4);
    if (block->panel_dtype == GL_INT8)
        multiply_int8(block);
    else if (block->panel_dtype == GL_FP8)
        multiply_fp8(block);
    else
        multiply_bf16(block, in_stride);
}
