/* calibration.h: samples of a model on this host's CPU, with random weights, to time its kernels
 * by. Each is several times the size of the caches, unless the model's own part is smaller. */
#ifndef GL_LAUNCH_BENCH_SIMULATOR_CALIBRATION_H
#define GL_LAUNCH_BENCH_SIMULATOR_CALIBRATION_H
#include "model/cost/costs.h"
#include "model/tables.h"

/* The most in one call: rows; sequences, or rows of logits; and the tokens of all sequences. */
enum { GL_CALIBRATION_ROWS = 256, GL_CALIBRATION_SEQUENCES = 32, GL_CALIBRATION_TOKENS = 1 << 14 };

typedef struct gl_calibration gl_calibration;

/* `sharers` run at once, and share the caches. Close *out even after a failure. */
gl_status gl_calibration_open(const gl_model *model, const gl_model_costs *costs,
                              const gl_device_options *options, uint32_t sharers,
                              gl_calibration **out, gl_error *err);
/* Accepts NULL. */
void gl_calibration_close(gl_calibration *self);
const char *gl_calibration_device(const gl_calibration *self);
uint32_t gl_calibration_layers(const gl_calibration *self);

/* Each runs one call of that shape, and returns what the model's costs count for it. */
typedef gl_step_cost gl_calibrate_fn(gl_calibration *self, gl_span_shape shape);
/* The last few layers, without their experts. */
gl_calibrate_fn gl_calibrate_layers;
/* These take only the shape's `tokens`. The first does nothing in a model without experts. */
gl_calibrate_fn gl_calibrate_experts, gl_calibrate_head, gl_calibrate_sampling;

#endif
