/* formats.h: the quantized formats in which a device can hold a matrix. */
#ifndef GL_MODEL_WEIGHTS_FORMATS_H
#define GL_MODEL_WEIGHTS_FORMATS_H
#include "kernels/ops.h"

/* Quantizes one row, and writes a scale for each group. Returns whether all values were finite. */
typedef bool gl_quantize_row_fn(const float *values, size_t count, uint8_t *out, float *scales);

typedef struct {
    const char *name; /* as --quantize takes it; system_fingerprint hashes it too */
    gl_dtype dtype;
    uint32_t bits;        /* of one weight */
    uint32_t group;       /* how many neighbouring weights of a row share a scale */
    gl_dtype scale_dtype; /* there is no zero point */
    gl_quantize_row_fn *quantize_row;
    /* Such a format follows the family's own quantized release, and leaves alone the tensors that
     * the release does. Any other applies to every matrix that may be quantized. The n-gram
     * tables are apart: model/tables.c holds them in BF16 or FP8 alone. */
    bool as_released;
} gl_weight_format;

/* This is the one list of formats. The flag, the loader, the planner and the fingerprint all follow
 * it. An entry gives its gl_dtype without GL_, its name, and then the rest of its gl_weight_format.
 * The back ends lay out scales as kernels/ops.h says, so far for one size and type of group. */
// clang-format off
#define GL_QUANTIZERS(X)                                                                       \
    X(INT8, "int8", .bits = 8, .group = GL_SCALE_COLS, .scale_dtype = GL_F32,                      \
      .quantize_row = gl_quantize_int8_row)                                                        \
    X(FP8, "fp8", .bits = 8, .group = GL_SCALE_COLS, .scale_dtype = GL_F32,                        \
      .quantize_row = gl_quantize_fp8_row, .as_released = true)
// clang-format on

/* This is the value of --quantize, such as GL_QUANTIZE_INT8. Workers get it as a number. */
#define GL_ENUMERATOR(id, ...) GL_QUANTIZE_##id,
typedef enum { GL_QUANTIZE_NONE, GL_QUANTIZERS(GL_ENUMERATOR) GL_QUANTIZE_COUNT } gl_quantize;
#undef GL_ENUMERATOR

/* These are the flag's choices in the same order: "none|int8|fp8". */
#define GL_QUANTIZE_CHOICE(id, name, ...) "|" name
#define GL_QUANTIZE_CHOICES "none" GL_QUANTIZERS(GL_QUANTIZE_CHOICE)

/* These two return NULL for GL_QUANTIZE_NONE, and for a dtype that is not quantized. */
const gl_weight_format *gl_weight_format_for(gl_quantize quantize);
const gl_weight_format *gl_weight_format_of(gl_dtype dtype);
const char *gl_quantize_name(gl_quantize quantize);

/* Returns the bytes of a row of `cols` weights of any dtype, with its scales. */
size_t gl_weight_row_bytes(gl_dtype dtype, size_t cols);

#endif
