/* formats.h: the formats in which a device can hold a matrix. Kernels include this too. */
#ifndef GL_KERNELS_FORMATS_H
#define GL_KERNELS_FORMATS_H
#include <stdbool.h>

#include "base/dtype.h"

/* C++ may use these functions in template arguments, and C folds them wherever the dtype is a
 * constant. */
#ifdef __cplusplus
#define GL_CONSTEXPR GL_INLINE constexpr
#else
#define GL_CONSTEXPR GL_INLINE __attribute__((always_inline))
#endif

/* A weight is (its code's value - its group's zero point) * its group's scale. */
typedef struct {
    uint32_t bits;  /* of one code; where several share a byte, the first is in the lowest bits */
    uint32_t group; /* how many neighbouring weights of a row share a scale, or 0 for no scales */
    gl_dtype scale_dtype;
    bool zero_point; /* each group has one, in a byte; otherwise it is 0 */
} gl_format_traits;

/* This is the one table of quantized formats. The flag, the loader, the planner and every back end
 * follow it. A row gives its gl_dtype without GL_, its name, and then its gl_format_traits. */
// clang-format off
#define GL_WEIGHT_FORMATS(X)                                                                       \
    X(INT8, "int8", 8, 128, GL_F32, false)                                                         \
    X(FP8,  "fp8",  8, 128, GL_F32, false)
// clang-format on

GL_CONSTEXPR gl_format_traits gl_format_of(gl_dtype dtype) {
#define GL_RETURN_ROW(id, name, ...)                                                               \
    if (dtype == GL_##id) {                                                                        \
        const gl_format_traits row = {__VA_ARGS__};                                                \
        return row;                                                                                \
    }
    GL_WEIGHT_FORMATS(GL_RETURN_ROW)
#undef GL_RETURN_ROW
    const gl_format_traits plain = {dtype == GL_F32 ? 32U : 16U, 0, GL_F32, false};
    return plain;
}

GL_CONSTEXPR bool gl_is_quantized(gl_dtype dtype) {
    return gl_format_of(dtype).group != 0;
}

/* The functions below describe the first `cols` weights of one row. */
GL_CONSTEXPR size_t gl_code_bytes(gl_dtype dtype, size_t cols) {
    return (cols * gl_format_of(dtype).bits + 7) / 8;
}

GL_CONSTEXPR size_t gl_group_count(gl_dtype dtype, size_t cols) {
    size_t group = gl_format_of(dtype).group;
    return group ? (cols + group - 1) / group : 0;
}

GL_CONSTEXPR size_t gl_scale_bytes(gl_dtype dtype, size_t cols) {
    return gl_code_bytes(gl_format_of(dtype).scale_dtype, gl_group_count(dtype, cols));
}

GL_CONSTEXPR size_t gl_zero_point_bytes(gl_dtype dtype, size_t cols) {
    return gl_format_of(dtype).zero_point ? gl_group_count(dtype, cols) : 0;
}

GL_CONSTEXPR size_t gl_weight_row_bytes(gl_dtype dtype, size_t cols) {
    return gl_code_bytes(dtype, cols) + gl_scale_bytes(dtype, cols) +
           gl_zero_point_bytes(dtype, cols);
}

/* Rows reach a device staged: the codes of all of them, then from a multiple of GL_STAGED_ALIGNMENT
 * their scales, and then their zero points. Each row's codes start at a whole byte. */
enum { GL_STAGED_ALIGNMENT = 16 };

typedef struct {
    size_t codes, scales, zero_points;
} gl_staged_offsets;

/* Returns where the parts of one row start, in bytes, when `rows` rows are staged together. */
GL_CONSTEXPR gl_staged_offsets gl_staged_row(gl_dtype dtype, size_t rows, size_t cols, size_t row) {
    size_t codes = gl_code_bytes(dtype, cols), scales = gl_scale_bytes(dtype, cols);
    size_t first_scale =
        (rows * codes + GL_STAGED_ALIGNMENT - 1) / GL_STAGED_ALIGNMENT * GL_STAGED_ALIGNMENT;
    const gl_staged_offsets offsets = {row * codes, first_scale + row * scales,
                                       first_scale + rows * scales +
                                           row * gl_zero_point_bytes(dtype, cols)};
    return offsets;
}

GL_CONSTEXPR size_t gl_staged_bytes(gl_dtype dtype, size_t rows, size_t cols) {
    gl_staged_offsets end = gl_staged_row(dtype, rows, cols, rows);
    return gl_is_quantized(dtype) ? end.zero_points : end.codes;
}

#endif
