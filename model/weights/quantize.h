/* quantize.h: what --quantize may ask for, and the conversions of weights from and to f32. */
#ifndef GL_MODEL_WEIGHTS_QUANTIZE_H
#define GL_MODEL_WEIGHTS_QUANTIZE_H
#include <stdbool.h>

#include "kernels/ops.h"

/* This is the value of --quantize, such as GL_QUANTIZE_INT8. Workers get it as a number. */
#define GL_ENUMERATOR(id, ...) GL_QUANTIZE_##id,
typedef enum { GL_QUANTIZE_NONE, GL_WEIGHT_FORMATS(GL_ENUMERATOR) GL_QUANTIZE_COUNT } gl_quantize;
#undef GL_ENUMERATOR

/* These are the flag's choices in the same order: "none|int8|fp8". */
#define GL_QUANTIZE_CHOICE(id, name, ...) "|" name
#define GL_QUANTIZE_CHOICES "none" GL_WEIGHT_FORMATS(GL_QUANTIZE_CHOICE)

/* Returns the choice as the flag takes it. system_fingerprint hashes it too. */
const char *gl_quantize_name(gl_quantize quantize);
/* Returns the dtype that the choice asks for, or `otherwise` for GL_QUANTIZE_NONE. */
gl_dtype gl_quantize_dtype(gl_quantize quantize, gl_dtype otherwise);

/* Quantizes one row into its place `at` among staged rows. Each group gets the scale that maps its
 * largest value to the format's largest. Returns whether all values were finite. */
bool gl_quantize_row(gl_dtype dtype, const float *values, size_t count, void *staged,
                     gl_staged_offsets at);
/* Rounds values / scale to the nearest FP8, ties to even. What is too large becomes the largest. */
void gl_quantize_to_fp8(const float *values, size_t count, float scale, uint8_t *out);
/* These convert BF16 to F32, and back. `values` may have any alignment. */
void gl_widen_bf16(const void *values, size_t count, float *out);
void gl_round_to_bf16(const void *values, size_t count, gl_bf16 *out);

#endif
