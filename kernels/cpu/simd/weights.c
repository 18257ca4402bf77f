/* weights.c: packing weights, and making random ones. */
#include <assert.h>

#include "base/random.h"
#include "kernels/cpu/simd/ops.h"

enum { RANDOM_TASK = 1 << 20, PACKED_COLS = 128 /* the most that are packed at once */ };

typedef struct {
    uint64_t key;
    float bound;
} random_tensor;

/* A packing is some rows of a group, which come from `staged` or else are random. A task is a
 * panel. */
typedef struct {
    const gl_matrix *matrix;
    uint32_t group, first_row, end_row;
    const char *staged;
    random_tensor random;
} packing;

typedef struct {
    void *to;
    gl_dtype dtype;
    size_t count;
    uint64_t first;
    random_tensor random;
} filling;

size_t GL_PATH(matrix_bytes)(gl_device *device, const gl_matrix *matrix) {
    return matrix->groups * panel_count(matrix) * packed_bytes(matrix->dtype, matrix->cols);
}

/* Does gl_random for the LANES / 2 draws from number `draw` on. */
INLINE vec_u32 random_bits(uint64_t key, uint64_t draw) {
    static const uint64_t lane_numbers[] = {1, 2, 3, 4, 5, 6, 7, 8};
    vec_u64 x = gl_mix(key) + (draw + (vec_u64)vec_load(lane_numbers)) * 0x9E3779B97F4A7C15U;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9U;
    x = (x ^ x >> 27) * 0x94D049BB133111EBU;
    return (vec_u32)(x ^ x >> 31);
}

/* Does gl_random_weight, as pairs, for the 2 * LANES elements that start at draw number `draw`. */
INLINE vec random_pairs(random_tensor tensor, uint64_t draw) {
    vec_u32 bits = random_bits(tensor.key, draw);
    float unit = tensor.bound / 32768.0F;
    return vec_pair_up(__builtin_convertvector((vec_i32)(bits << 16) >> 16, vec) * unit,
                       __builtin_convertvector((vec_i32)bits >> 16, vec) * unit);
}

static void fill_random(void *to, gl_dtype dtype, size_t count, random_tensor tensor,
                        uint64_t first) {
    for (size_t i = 0; i < count;) {
        if ((first + i) % 4 || count - i < PANEL) {
            gl_bf16 weight = gl_random_weight(tensor.key, first + i, tensor.bound);
            gl_store(to, dtype, i++, gl_bf16_to_f32(weight));
            continue;
        }
        gl_bf16 weights[PANEL];
        vec_store(weights, random_pairs(tensor, (first + i) / 4));
        stage_row(element_at(to, dtype, i), dtype, weights, GL_BF16, PANEL);
        i += PANEL;
    }
}

static void fill_random_quantized(char *to, gl_dtype dtype, size_t count, uint64_t key,
                                  uint64_t first) {
    for (size_t i = 0; i < count;) {
        if ((first + i) % 8 || count - i < sizeof(vec)) {
            to[i] = (char)gl_random_quantized(key, first + i, dtype);
            i++;
            continue;
        }
        vec_u32 bits = random_bits(key, (first + i) / 8);
        vec_store(to + i,
                  (vec)(dtype == GL_FP8 ? (bits & 0x9F9F9F9FU) | 0x40404040U : bits | 0x01010101U));
        i += sizeof(vec);
    }
}

static void fill_task(void *context, size_t task, uint32_t thread) {
    const filling *job = context;
    size_t start = task * RANDOM_TASK;
    fill_random(element_at(job->to, job->dtype, start), job->dtype,
                GL_MIN(RANDOM_TASK, job->count - start), job->random, job->first + start);
}

void GL_PATH(randomize)(gl_device *device, void *to, gl_dtype dtype, size_t count, uint64_t key,
                        uint64_t first, float bound) {
    filling job = {to, dtype, count, first, {key, bound}};
    gl_pool_run(((gl_cpu *)device)->pool, GL_CEIL_DIV(count, RANDOM_TASK), fill_task, &job);
}

/* Puts `bytes` of each row into the lanes that start at `to`. */
static void pack_lanes(char *to, const char *from, size_t stride, size_t rows, size_t bytes) {
    size_t words = bytes / WORD;
    GL_PATH(transpose)(to, STEP_BYTES, from, stride, rows, words);
    for (size_t r = 0; r < rows && bytes % WORD; r++) {
        char last_word[WORD] = {0};
        memcpy(last_word, from + r * stride + words * WORD, bytes % WORD);
        memcpy(to + words * STEP_BYTES + r * WORD, last_word, WORD);
    }
}

/* The kernel would read FP8's NaN as 480, so a NaN goes into the scale of its block. */
static void keep_fp8_nans(char *scales, size_t lane, size_t rows, size_t steps) {
    for (size_t first = 0; first < PANEL; first += LANES) {
        vec_u32 carries = {0};
        for (size_t step = 1; step <= steps; step++)
            carries |=
                ((vec_u32)vec_load(scales + step * STEP_BYTES + first * WORD) & 0x7F7F7F7FU) +
                0x01010101U;
        vec_i32 has_nan = (carries & 0x80808080U) != 0;
        for (size_t i = 0; vec_any(has_nan) && i < LANES; i++)
            if (has_nan[i] && first + i - lane < rows)
                ((float *)scales)[first + i] = NAN;
    }
}

static gl_staged_offsets staged_row(const packing *job, size_t row) {
    return gl_staged_row(job->matrix->dtype, job->end_row - job->first_row, job->matrix->cols,
                         row - job->first_row);
}

static float scale_of(const packing *job, size_t row, size_t col) {
    const gl_matrix *matrix = job->matrix;
    if (!job->staged)
        return gl_random_scale(matrix->dtype, job->random.bound);
    gl_staged_offsets at = staged_row(job, row);
    return ((const float *)(job->staged + at.scales))[gl_group_count(matrix->dtype, col)];
}

static void pack_columns(const packing *job, char *to, size_t row, size_t rows, size_t col,
                         size_t cols) {
    const gl_matrix *matrix = job->matrix;
    size_t stride = gl_code_bytes(matrix->dtype, matrix->cols);
    size_t start = gl_code_bytes(matrix->dtype, col), bytes = gl_code_bytes(matrix->dtype, cols);
    if (job->staged) {
        pack_lanes(to, job->staged + staged_row(job, row).codes + start, stride, rows, bytes);
        return;
    }
    _Alignas(vec) char made[PANEL][PACKED_COLS * sizeof(float)];
    assert(rows > 0 && bytes <= sizeof *made);
    for (size_t r = row; r < row + rows; r++) {
        if (gl_is_quantized(matrix->dtype))
            fill_random_quantized(made[r - row], matrix->dtype, bytes, job->random.key,
                                  r * stride + start);
        else
            fill_random(made[r - row], matrix->dtype, cols, job->random, r * matrix->cols + col);
    }
    pack_lanes(to, (const char *)made, sizeof *made, rows, bytes);
}

static void pack_rows(const packing *job, char *panel, size_t lane, size_t row, size_t rows) {
    const gl_matrix *matrix = job->matrix;
    bool scaled = gl_is_quantized(matrix->dtype);
    size_t width = scaled ? gl_format_of(matrix->dtype).group : PACKED_COLS;
    for (size_t col = 0; col < matrix->cols; col += width) {
        size_t cols = GL_MIN(width, matrix->cols - col);
        char *block = panel + packed_bytes(matrix->dtype, col);
        for (size_t r = 0; scaled && r < rows; r++)
            ((float *)block)[lane + r] = scale_of(job, row + r, col);
        pack_columns(job, block + (scaled ? STEP_BYTES : 0) + lane * WORD, row, rows, col, cols);
        if (matrix->dtype == GL_FP8 && job->staged)
            keep_fp8_nans(block, lane, rows, words_in(cols, GL_FP8));
    }
}

/* Tasks count panels in the order of their rows, in which the gate's come first. */
static size_t task_of_row(const gl_matrix *matrix, size_t row) {
    size_t outputs = output_count(matrix);
    return row / outputs * GL_CEIL_DIV(outputs, PANEL) + row % outputs / PANEL;
}

static void pack_panel(void *context, size_t task, uint32_t thread) {
    const packing *job = context;
    const gl_matrix *matrix = job->matrix;
    size_t outputs = output_count(matrix), in_half = GL_CEIL_DIV(outputs, PANEL);
    task += task_of_row(matrix, job->first_row);
    size_t half = task / in_half, start = half * outputs + task % in_half * PANEL;
    size_t first = GL_MAX(start, job->first_row);
    size_t end = GL_MIN(GL_MIN(start + PANEL, (half + 1) * outputs), job->end_row);
    char *panel = panel_at(matrix, job->group, task % in_half * panels_per_output(matrix) + half);
    pack_rows(job, panel, first - start, first, end - first);
}

static void pack(gl_device *device, packing *job, bool alone) {
    if (job->first_row == job->end_row)
        return;
    if (job->matrix->dtype == GL_INT8)
        ((gl_cpu *)device)->holds_int8 = true;
    size_t first = task_of_row(job->matrix, job->first_row);
    size_t last = task_of_row(job->matrix, job->end_row - 1);
    for (size_t task = 0; alone && task <= last - first; task++)
        pack_panel(job, task, 0);
    if (!alone)
        gl_pool_run(((gl_cpu *)device)->pool, last - first + 1, pack_panel, job);
}

void GL_PATH(pack_rows)(gl_device *device, const gl_matrix *matrix, uint32_t group,
                        uint32_t first_row, uint32_t rows, const void *values) {
    pack(device, &(packing){matrix, group, first_row, first_row + rows, .staged = values}, true);
}

void GL_PATH(write_rows)(gl_device *device, const gl_matrix *matrix, uint32_t group,
                         uint32_t first_row, uint32_t rows, const void *staged) {
    pack(device, &(packing){matrix, group, first_row, first_row + rows, .staged = staged}, false);
}

void GL_PATH(randomize_matrix)(gl_device *device, const gl_matrix *matrix, uint32_t group,
                               uint64_t key, float bound) {
    pack(device, &(packing){matrix, group, 0, matrix->rows, .random = {key, bound}}, false);
}
