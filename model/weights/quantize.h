/* quantize.h: converts weights from f32 to each quantized format, and between f32 and BF16. */
#ifndef GL_MODEL_WEIGHTS_QUANTIZE_H
#define GL_MODEL_WEIGHTS_QUANTIZE_H
#include <stdbool.h>

#include "kernels/ops.h"

/* These are the formats' `quantize_row`. Each group of GL_SCALE_COLS values gets the scale that
 * maps its largest to the format's largest. */
bool gl_quantize_int8_row(const float *values, size_t count, uint8_t *out, float *scales);
bool gl_quantize_fp8_row(const float *values, size_t count, uint8_t *out, float *scales);
/* Rounds values / scale to the nearest FP8, ties to even. What is too large becomes the largest. */
void gl_quantize_to_fp8(const float *values, size_t count, float scale, uint8_t *out);
/* These convert BF16 to F32, and back. `values` may have any alignment. */
void gl_widen_bf16(const void *values, size_t count, float *out);
void gl_round_to_bf16(const void *values, size_t count, gl_bf16 *out);

#endif
