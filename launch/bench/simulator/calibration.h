/* calibration.h: samples of a model on this host's CPU, with random weights, to time its kernels
 * by. Each is several times the size of the caches, unless the model's own part is smaller. */
#ifndef GL_BENCH_REHEARSAL_H
#define GL_BENCH_REHEARSAL_H
#include "model/family.h"

/* The most in one call: rows; sequences, or rows of logits; and the tokens of all sequences. */
enum { GL_REHEARSED_ROWS = 256, GL_REHEARSED_SEQUENCES = 32, GL_REHEARSED_TOKENS = 1 << 14 };

typedef struct gl_rehearsal gl_rehearsal;

/* `sharers` run at once, and share the caches. Close *out even after a failure. */
gl_status gl_rehearsal_open(const gl_model *model, const gl_model_costs *costs,
                            const gl_device_options *options, uint32_t sharers, gl_rehearsal **out,
                            gl_error *err);
/* Accepts NULL. */
void gl_rehearsal_close(gl_rehearsal *self);
const char *gl_rehearsal_device(const gl_rehearsal *self);
uint32_t gl_rehearsal_layers(const gl_rehearsal *self);

/* Each runs one call of that shape, and returns what the model's costs count for it. */
typedef gl_step_cost gl_rehearse_fn(gl_rehearsal *self, gl_span_shape shape);
/* The last few layers, without their experts. */
gl_rehearse_fn gl_rehearse_layers;
/* These take only the shape's `tokens`. The first does nothing in a model without experts. */
gl_rehearse_fn gl_rehearse_experts, gl_rehearse_head, gl_rehearse_picks;

#endif
