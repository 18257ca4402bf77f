#include "launch/bench/simulator/speeds.h"

#include <stdio.h>

/* Assumed, not measured: the shares of a GPU's peaks that good kernels reach. */
static const double BANDWIDTH_SHARE = 0.8, DENSE_SHARE = 0.7, OTHER_SHARE = 0.5;
static const double LAYER_SECONDS = 30e-6;
/* The f32 rows that a layer's small kernels move for a token, and passes over its logits. */
static const double ROWS_MOVED = 12, LOGIT_PASSES = 4;

double gl_curve_seconds(const gl_speed_curve *curve, gl_effort effort) {
    if (effort.bytes <= 0 || curve->count == 0)
        return 0;
    const double *x = curve->intensity, *y = curve->seconds_per_byte;
    double intensity = effort.flops / effort.bytes;
    uint32_t above = 0;
    while (above < curve->count && x[above] < intensity)
        above++;
    if (above == 0)
        return effort.bytes * y[0];
    if (above == curve->count)
        return effort.bytes * y[above - 1] * intensity / x[above - 1];
    double part = (intensity - x[above - 1]) / (x[above] - x[above - 1]);
    return effort.bytes * (y[above - 1] + part * (y[above] - y[above - 1]));
}

/* Gives the curve of an operation that is bound either by bandwidth or by arithmetic. */
static gl_speed_curve roofline(gl_effort rates) {
    return (gl_speed_curve){1, {rates.flops / rates.bytes}, {1 / rates.bytes}};
}

gl_speeds gl_speeds_of_gpu(const gl_gpu *gpu, const gl_model_info *model, gl_dtype dtype) {
    double bandwidth = BANDWIDTH_SHARE * gpu->bytes_per_second;
    gl_speeds speeds = {.peaks = {gpu->bytes_per_second,
                                  dtype == GL_BF16 ? gpu->bf16_flops : gpu->f32_flops,
                                  gpu->fp8_flops},
                        .layer_seconds = LAYER_SECONDS,
                        .row_seconds = ROWS_MOVED * model->stream_width * sizeof(float) / bandwidth,
                        .sample_seconds = LOGIT_PASSES * model->vocab * sizeof(float) / bandwidth,
                        .peer = gpu->peer,
                        .network = gpu->network,
                        .host_link = gpu->host_link};
    snprintf(speeds.name, sizeof speeds.name, "%s", gpu->title);
    for (gl_cost_kind kind = 0; kind < GL_COST_KINDS; kind++) {
        bool dense = kind == GL_COST_EMBEDDING || kind == GL_COST_DENSE || kind == GL_COST_HEAD;
        double flops = kind == GL_COST_STATE ? gpu->f32_flops : speeds.peaks.flops;
        speeds.curves[kind] =
            roofline((gl_effort){bandwidth, .flops = (dense ? DENSE_SHARE : OTHER_SHARE) * flops});
    }
    return speeds;
}
